//! Access control: who sent a request, and whether that caller may use the route.

mod authorization;
pub mod browsers;
mod caller;
mod node_identity;
mod permission;
pub mod policy;

pub use authorization::Authorization;
use axum::http::{HeaderMap, header};
pub use caller::Caller;
pub use permission::{Capabilities, MOUNT_VOLUME, Permission, READ_JOB, READ_VOLUME};

use crate::{
    api::{Error, ErrorKind},
    wire::protocol::TOKEN_HEADER,
};

pub fn denied(why: impl std::fmt::Display) -> Error {
    // The nomad CLI recognises a refusal by these words.
    Error::new(ErrorKind::Denied, format!("Permission denied: {why}"))
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The secret in `X-Nomad-Token`, or else in `Authorization: Bearer`.
pub fn secret_in(headers: &HeaderMap) -> Option<&str> {
    if let Some(secret) = header_text(headers, TOKEN_HEADER)
        && !secret.is_empty()
    {
        return Some(secret);
    }
    let (scheme, secret) = header_text(headers, header::AUTHORIZATION.as_str())?.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("bearer") {
        return None;
    }
    Some(secret.trim())
}
