//! Tokens and policies.

use std::{ops::RangeBounds, sync::Arc};

use super::{multi::reindex, write::replace};
use crate::model::{Grants, Index, Name, Policy, SecretHash, State, Token, TokenId};

impl State {
    pub(super) fn set_token(&mut self, id: TokenId, new: Option<Arc<Token>>) {
        let old = replace(&mut self.tokens, &id, new.clone());
        for (token, op) in reindex(old, new) {
            self.derived.tokens_by_secret.set(&token.secret.bucket(), id, op);
        }
    }

    pub fn token(&self, id: TokenId) -> Option<&Arc<Token>> {
        self.tokens.get(&id)
    }

    pub fn tokens(&self, range: impl RangeBounds<TokenId>) -> impl Iterator<Item = &Arc<Token>> {
        self.tokens.range(range).map(|(_, token)| token)
    }

    /// The comparison takes constant time.
    pub fn token_with(&self, secret: &SecretHash) -> Option<&Arc<Token>> {
        self.derived
            .tokens_by_secret
            .get(&secret.bucket())
            .filter_map(|id| self.token(*id))
            .find(|token| token.secret == *secret)
    }

    pub fn policy(&self, name: &str) -> Option<&Arc<Policy>> {
        self.policies.get(name)
    }

    pub fn policies(&self) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.values()
    }

    /// What those policies allow together. One that does not exist allows nothing.
    pub fn grants_of(&self, policies: &[Name]) -> Grants {
        let mut grants = Grants::default();
        for policy in policies.iter().filter_map(|name| self.policy(name)) {
            grants.add(&policy.grants);
        }
        grants
    }

    pub fn bootstrapped_at(&self) -> Option<Index> {
        self.bootstrapped_at
    }
}
