//! Tokens and policies as Nomad shows them.

use serde_json::{Value, json};
use unmoor_state::model::{Policy, State, Token, TokenKind};

use super::{merged, spelled, time};

pub const TOKEN_KINDS: [(&str, TokenKind); 3] =
    [("client", TokenKind::Client), ("management", TokenKind::Management), ("node", TokenKind::Node)];

/// The secret is not stored, so only a caller who has it can have it shown.
pub fn token(state: &State, token: &Token, secret: &str) -> Value {
    json!({
        "AccessorID": token.accessor,
        "SecretID": secret,
        "Name": token.name,
        "Type": spelled(&TOKEN_KINDS, token.kind),
        "Policies": token.policies,
        "Global": token.global,
        "CreateTime": time(state, token.created_at),
        "ExpirationTime": token.expires_at.map(|at| time(state, at)),
        "CreateIndex": token.create_index,
        "ModifyIndex": token.modify_index,
    })
}

/// A policy in a listing, which leaves out its rules.
pub fn policy_stub(policy: &Policy) -> Value {
    json!({
        "Name": policy.name,
        "Description": policy.description,
        "Rules": null,
        "CreateIndex": policy.create_index,
        "ModifyIndex": policy.modify_index,
    })
}

pub fn policy(policy: &Policy) -> Value {
    merged(policy_stub(policy), json!({ "Rules": policy.source }))
}
