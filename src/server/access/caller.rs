//! Who is asking, and whether that is enough for a route.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use unmoor_state::model::{ANONYMOUS, Area, Grants, Level, SecretHash, State, Timestamp, Token, TokenKind};

use super::policy;
use crate::{
    api::{Error, ErrorKind},
    wire::protocol::TOKEN_HEADER,
};

/// Any one of these capabilities will do.
pub type Capabilities = &'static [&'static str];

pub const READ_JOB: Capabilities = &["read-job"];
pub const READ_VOLUME: Capabilities = &["csi-read-volume", "csi-mount-volume", "read-job"];
pub const MOUNT_VOLUME: Capabilities = &["csi-mount-volume"];

/// What a route asks of its caller.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Nothing,
    /// Any token that is valid. The handler shows what that may see.
    Token,
    /// That, or an anonymous policy.
    Caller,
    Management,
    Area(Area, Level),
    /// That capability of the `operator` block, which `write` includes.
    Operator(&'static str),
    /// A capability in the namespace of the query.
    InQuery(Capabilities),
    /// A capability in the namespace of the record or of the body, which the handler checks.
    InRecord(Capabilities),
    Both(&'static Need, &'static Need),
    /// The secret of the node in the path.
    OwnNode,
    /// That, or for a new node a token that lets it join.
    Joining,
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub token: Option<Arc<Token>>,
    /// `None` allows everything.
    grants: Option<Arc<Grants>>,
}

pub fn denied(why: impl std::fmt::Display) -> Error {
    // The CLI knows a refusal by these words.
    Error::new(ErrorKind::Denied, format!("Permission denied: {why}"))
}

pub fn secret_in(headers: &HeaderMap) -> Option<&str> {
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    let bearer = || {
        text(header::AUTHORIZATION.as_str())?
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
    };
    text(TOKEN_HEADER)
        .filter(|secret| !secret.is_empty())
        .or_else(|| bearer().map(|(_, secret)| secret.trim()))
}

impl Caller {
    pub fn nobody() -> Self {
        Self { token: None, grants: Some(Arc::default()) }
    }

    pub fn of(state: &State, is_guarded: bool, secret: Option<&str>, now: Timestamp) -> Result<Self, Error> {
        let Some(secret) = secret.filter(|_| is_guarded) else {
            return Ok(Self {
                token: None,
                grants: is_guarded.then(|| policy::grants_of(state, &[ANONYMOUS.into()]).into()),
            });
        };
        let token = state.token_with(&SecretHash::of(secret)).ok_or_else(|| denied("ACL token not found"))?;
        if token.expires_at.is_some_and(|at| at <= now) {
            return Err(denied("ACL token expired"));
        }
        let grants =
            (token.kind != TokenKind::Management).then(|| policy::grants_of(state, &token.policies).into());
        Ok(Self { token: Some(token.clone()), grants })
    }

    fn has(&self, test: impl FnOnce(&Grants) -> bool) -> bool {
        self.grants.as_deref().is_none_or(test)
    }

    pub fn is_manager(&self) -> bool {
        self.grants.is_none()
    }

    pub fn reaches(&self, area: Area, level: Level) -> bool {
        self.has(|grants| grants.reaches(area, level))
    }

    pub fn may(&self, namespace: &str, wanted: &[&str]) -> bool {
        self.has(|grants| grants.allows(namespace, wanted))
    }

    /// Whether it holds any capability at all there.
    pub fn knows(&self, namespace: &str) -> bool {
        self.may(namespace, &policy::capabilities::all())
    }

    pub fn require(&self, namespace: &str, wanted: &[&str]) -> Result<(), Error> {
        let lack = || {
            denied(format!(
                "this takes the capability {} in namespace {:?}",
                wanted[0],
                crate::text::clipped(namespace, 128)
            ))
        };
        self.may(namespace, wanted).then_some(()).ok_or_else(lack)
    }

    /// `namespace` is the query's.
    pub fn check(&self, need: Need, namespace: &str) -> Result<(), Error> {
        let (holds, what) = match need {
            Need::Nothing => return Ok(()),
            Need::Both(one, other) => {
                return self.check(*one, namespace).and_then(|()| self.check(*other, namespace));
            }
            Need::InQuery(wanted) if namespace != "*" => return self.require(namespace, wanted),
            Need::InQuery(wanted) | Need::InRecord(wanted) => {
                (self.has(|it| it.allows_somewhere(wanted)), format!("the capability {}", wanted[0]))
            }
            Need::Token => (self.token.is_some() || self.is_manager(), "a token, in NOMAD_TOKEN".into()),
            Need::Caller => (
                self.token.is_some() || self.has(|grants| *grants != Grants::default()),
                "a token, in NOMAD_TOKEN".into(),
            ),
            Need::Management => (self.is_manager(), "a management token".into()),
            Need::Area(area, level) => {
                (self.reaches(area, level), format!("{area:?} {{ policy = \"{level:?}\" }}").to_lowercase())
            }
            Need::Operator(capability) => {
                let holds = self.reaches(Area::Operator, Level::Write)
                    || self.has(|grants| grants.may_operate(capability));
                (holds, format!("the operator's capability {capability}"))
            }
            Need::Joining => {
                let is_for_nodes = self.token.as_ref().is_some_and(|token| token.kind == TokenKind::Node);
                (
                    is_for_nodes || self.reaches(Area::Node, Level::Write),
                    "a node token, from `nomad acl token create -type=node`".into(),
                )
            }
            Need::OwnNode => (false, "the node's own secret in X-Nomad-Token".into()),
        };
        holds.then_some(()).ok_or_else(|| denied(format!("this takes {what}")))
    }

    /// For the record. `claimed` is what it says of itself.
    pub fn name(&self, claimed: Option<&str>) -> String {
        match (&self.token, claimed) {
            (Some(token), _) => {
                format!("token {} ({})", token.accessor, crate::text::clipped(&token.name, 128))
            }
            (None, Some(name)) => format!("{} (unverified)", crate::text::clipped(name, 128)),
            (None, None) => "anonymous".into(),
        }
    }
}
