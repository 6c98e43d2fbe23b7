//! The one error type of the public API.

use unmoor_actors::SubmitError;
use unmoor_state::model::Refusal;

/// Something went wrong. The text names the cause and the next step; match on [`Error::kind`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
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
        Self { kind, message: message.into() }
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
            Refusal::Invalid(_) => ErrorKind::Invalid,
            Refusal::WrongSecret(_) => ErrorKind::Denied,
            Refusal::Identity(_)
            | Refusal::WrongRevision { .. }
            | Refusal::Conflict(_)
            | Refusal::Stale(_) => ErrorKind::Conflict,
        };
        Self::new(kind, refusal.to_string())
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

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}
