//! Commands on namespaces, policies and tokens.

use std::sync::Arc;

use super::{namespaces, tokens};
use crate::model::{Applied, Index, Labels, Name, Policy, Token, TokenId, TokenKind, Txn};

#[derive(Clone, Debug)]
pub enum AclCommand {
    PutNamespace { name: Name, description: String, meta: Labels },
    DeleteNamespace { name: Name },
    PutPolicy(Arc<Policy>),
    DeletePolicy { name: Name },
    Bootstrap { token: Arc<Token>, reset: Index },
    CreateToken(Arc<Token>),
    UpdateToken { token: TokenId, name: String, kind: TokenKind, policies: Vec<Name> },
    DeleteToken { token: TokenId },
}

impl AclCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>) -> Applied {
        match self {
            Self::PutNamespace { name, description, meta } => namespaces::put(txn, name, description, meta),
            Self::DeleteNamespace { name } => namespaces::delete(txn, name),
            Self::PutPolicy(policy) => tokens::put_policy(txn, policy),
            Self::DeletePolicy { name } => tokens::delete_policy(txn, name),
            Self::Bootstrap { token, reset } => tokens::bootstrap(txn, token, *reset),
            Self::CreateToken(token) => tokens::create_token(txn, token),
            Self::UpdateToken { token, name, kind, policies } => {
                tokens::update_token(txn, *token, name, *kind, policies)
            }
            Self::DeleteToken { token } => tokens::delete_token(txn, *token),
        }
    }
}
