//! Writing tokens and policies.

use crate::model::{
    Applied, Checker, Index, Key, Name, Policy, Record, Refusal, Token, TokenId, TokenKind, Txn, limits,
};

pub(super) fn put_policy(txn: &mut Txn<'_>, policy: &Policy) -> Applied {
    let old = txn.policy(&policy.name);
    Refusal::unless_empty(Checker::run(|check| {
        check.name("the policy's name", &policy.name);
        check.require(policy.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'), || {
            "a policy's name may hold only letters, digits and hyphens".into()
        });
        check.text("the description", &policy.description, limits::TEXT_BYTES);
    }))?;
    let create_index = old.map_or(txn.index, |old| old.create_index);
    txn.put(Record::Policy(Policy { create_index, modify_index: txn.index, ..policy.clone() }.into()));
    Ok(Vec::new())
}

pub(super) fn delete_policy(txn: &mut Txn<'_>, name: &Name) -> Applied {
    txn.policy(name).ok_or_else(|| Refusal::NoSuchPolicy(name.clone()))?;
    txn.delete(&Key::Policy(name.clone()));
    Ok(Vec::new())
}

fn check_token(token: &Token) -> Result<(), Refusal> {
    Refusal::unless_empty(Checker::run(|check| {
        check.text("the token's name", &token.name, limits::TEXT_BYTES);
        check.at_most("policies", token.policies.len(), limits::POLICIES);
        for name in token.policies.iter().take(limits::POLICIES) {
            check.name("a policy's name", name);
        }
        let has_policies = !token.policies.is_empty();
        let needs_policies = token.kind == TokenKind::Client;
        check.require(has_policies == needs_policies, || {
            "a client token needs at least one policy, and no other type of token takes any".into()
        });
    }))
}

pub(super) fn create_token(txn: &mut Txn<'_>, token: &Token) -> Applied {
    check_token(token)?;
    if txn.token(token.accessor).is_some() || txn.token_with(&token.secret).is_some() {
        return Err(Refusal::Conflict("that secret is in use; choose another".into()));
    }
    txn.put(Record::Token(
        Token { created_at: txn.now, create_index: txn.index, modify_index: txn.index, ..token.clone() }
            .into(),
    ));
    Ok(Vec::new())
}

pub(super) fn update_token(
    txn: &mut Txn<'_>,
    id: TokenId,
    name: &str,
    kind: TokenKind,
    policies: &[Name],
) -> Applied {
    let old = txn.token(id).ok_or(Refusal::NoSuchToken(id))?;
    let token = Token {
        name: name.into(),
        kind,
        policies: policies.into(),
        modify_index: txn.index,
        ..Token::clone(old)
    };
    check_token(&token)?;
    txn.put(Record::Token(token.into()));
    Ok(Vec::new())
}

pub(super) fn delete_token(txn: &mut Txn<'_>, id: TokenId) -> Applied {
    txn.token(id).ok_or(Refusal::NoSuchToken(id))?;
    txn.delete(&Key::Token(id));
    Ok(Vec::new())
}

/// Bootstrapping works once, and once more each time that the server's file names the index of the last time.
pub(super) fn bootstrap(txn: &mut Txn<'_>, token: &Token, reset: Index) -> Applied {
    if let Some(index) = txn.bootstrapped_at().filter(|index| *index != reset) {
        return Err(Refusal::Invalid(vec![format!(
            "ACL bootstrap already done (reset index: {index}); to do it again, set [acl] bootstrap_reset = {index} on the server"
        )]));
    }
    create_token(txn, token)?;
    txn.put(Record::Bootstrap(txn.index));
    Ok(Vec::new())
}
