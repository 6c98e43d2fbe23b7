//! The one error type of the public API.

use std::fmt;

use unmoor_actors::SubmitError;
use unmoor_state::model::{NodeId, Refusal, State};

use crate::api::{
    lookup,
    wording::{self, Audience},
};

/// Something went wrong. The text names the cause and the next step; match on [`Error::kind`].
#[derive(Clone, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    /// For an embedder, so it names no command.
    message: String,
    /// What the HTTP API and the command line show instead, if that differs.
    operator_message: Option<String>,
}

// Not derived, since a host's `unwrap` or `main` prints this, and must not show the operator's message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error").field("kind", &self.kind).field("message", &self.message).finish()
    }
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A request, a name or a file is malformed, or asks for something unsupported.
    Invalid,
    /// The caller may not do this.
    Denied,
    /// What was named does not exist.
    NotFound,
    /// The request is sound, but the cluster's state stands in its way.
    Conflict,
    /// An input is over its size limit.
    TooLarge,
    /// Too much is being asked at once. Try again shortly.
    Busy,
    /// The store or the machine failed. A write may or may not have been stored.
    Unavailable,
    /// A fault in unmoor itself.
    Internal,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), operator_message: None }
    }

    /// An error whose next step depends on who reads it.
    pub(crate) fn worded(kind: ErrorKind, text: impl Fn(Audience) -> String) -> Self {
        Self { kind, message: text(Audience::Embedder), operator_message: Some(text(Audience::Operator)) }
    }

    /// `Display` gives the embedder's text, so the HTTP API and the command line must call this instead.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) fn operator_text(&self) -> &str {
        self.operator_message.as_deref().unwrap_or(&self.message)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::NotFound, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    // Not `From`, which would make the inner crates' types part of the public API.
    pub(crate) fn refused(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::NoSuchNode(_)
            | Refusal::NoSuchJob(_)
            | Refusal::NoSuchAlloc(_)
            | Refusal::NoSuchVolume(_)
            | Refusal::NoSuchPlugin(_)
            | Refusal::NoSuchPolicy(_)
            | Refusal::NoSuchToken(_)
            | Refusal::NoSuchFleetDrain(_)
            | Refusal::NoSuchNamespace(_) => ErrorKind::NotFound,
            Refusal::Invalid(_) | Refusal::UnknownPlugin(_) => ErrorKind::Invalid,
            Refusal::WrongSecret(_) => ErrorKind::Denied,
            Refusal::Identity(_)
            | Refusal::WrongRevision { .. }
            | Refusal::JobTypeChanged(_)
            | Refusal::NodeIsDraining { .. }
            | Refusal::NodeInFleetDrain { .. }
            | Refusal::NodeInCancelledStep { .. }
            | Refusal::NodeNotAtStep { .. }
            | Refusal::VolumeNotReleased { .. }
            | Refusal::Conflict(_)
            | Refusal::Stale(_) => ErrorKind::Conflict,
        };
        Self::worded(kind, |audience| wording::refusal::text(&refusal, audience))
    }

    pub(crate) fn unsubmitted(error: SubmitError) -> Self {
        let kind = match error {
            SubmitError::Refused(refusal) => return Self::refused(refusal),
            SubmitError::Busy => ErrorKind::Busy,
            SubmitError::Unavailable(_) => ErrorKind::Unavailable,
            SubmitError::Panicked(_) => ErrorKind::Internal,
        };
        Self::new(kind, error.to_string())
    }

    /// As [`Self::unsubmitted`], for a command that was made from `state`. An attached engine names the host's node.
    pub(crate) fn unsubmitted_in(state: &State, error: SubmitError) -> Self {
        let host_id = |node: &NodeId| {
            state.node(*node).filter(|node| node.host.is_some()).map(|node| &node.profile.name)
        };
        match &error {
            SubmitError::Refused(Refusal::NoSuchNode(node)) if let Some(id) = host_id(node) => {
                lookup::not_observed("node", id)
            }
            SubmitError::Refused(Refusal::NodeNotAtStep { node, .. }) if state.is_attached() => {
                let node = host_id(node).map_or("that node".into(), |id| format!("node {id}"));
                Self::new(
                    ErrorKind::Conflict,
                    format!("{node} is not at that step; `Engine::fleet_drains` shows each node's phase"),
                )
            }
            _ => Self::unsubmitted(error),
        }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
