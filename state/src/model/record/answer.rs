//! What a storage plugin answers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::Labels;

/// A gRPC status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Code {
    #[default]
    Ok,
    Cancelled,
    Unknown,
    InvalidArgument,
    DeadlineExceeded,
    NotFound,
    AlreadyExists,
    PermissionDenied,
    ResourceExhausted,
    FailedPrecondition,
    Aborted,
    OutOfRange,
    Unimplemented,
    Internal,
    Unavailable,
    DataLoss,
    Unauthenticated,
}

impl Code {
    /// In the order of their numbers.
    pub const SPELLINGS: [(&str, Self); 17] = [
        ("OK", Self::Ok),
        ("CANCELLED", Self::Cancelled),
        ("UNKNOWN", Self::Unknown),
        ("INVALID_ARGUMENT", Self::InvalidArgument),
        ("DEADLINE_EXCEEDED", Self::DeadlineExceeded),
        ("NOT_FOUND", Self::NotFound),
        ("ALREADY_EXISTS", Self::AlreadyExists),
        ("PERMISSION_DENIED", Self::PermissionDenied),
        ("RESOURCE_EXHAUSTED", Self::ResourceExhausted),
        ("FAILED_PRECONDITION", Self::FailedPrecondition),
        ("ABORTED", Self::Aborted),
        ("OUT_OF_RANGE", Self::OutOfRange),
        ("UNIMPLEMENTED", Self::Unimplemented),
        ("INTERNAL", Self::Internal),
        ("UNAVAILABLE", Self::Unavailable),
        ("DATA_LOSS", Self::DataLoss),
        ("UNAUTHENTICATED", Self::Unauthenticated),
    ];

    pub fn named(name: &str) -> Option<Self> {
        Self::SPELLINGS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|(_, code)| *code)
    }

    /// CSI forbids another try until something has been fixed.
    pub fn is_final(self) -> bool {
        use Code::*;
        matches!(
            self,
            InvalidArgument | AlreadyExists | PermissionDenied | OutOfRange | Unimplemented | Unauthenticated
        )
    }

    /// The caller stopped waiting, so the plugin may still be at work.
    pub fn is_timeout(self) -> bool {
        matches!(self, Self::Cancelled | Self::DeadlineExceeded)
    }

    /// The plugin has turned the call down, so nothing comes of it. After any other error the provider may still act.
    pub fn is_refusal(self) -> bool {
        self.is_final() || matches!(self, Self::NotFound | Self::FailedPrecondition | Self::ResourceExhausted)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::SPELLINGS[*self as usize].0)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub code: Code,
    pub message: String,
    /// Of a publish, what the node needs to find the device. Of a creation, the volume's context.
    pub context: Labels,
    /// The provider's IDs of the nodes where it is published, if the plugin said.
    pub published_on: Option<Vec<String>>,
    pub external_id: String,
    pub capacity_bytes: u64,
    pub topologies: Vec<Labels>,
    /// The call never left this server, so it cannot land.
    pub was_not_sent: bool,
    /// Of a creation: the plugin was found to support the snapshot or clone that was asked for.
    pub source_supported: bool,
}

impl Answer {
    pub fn not_sent(why: impl Into<String>) -> Self {
        Self { was_not_sent: true, ..Self::failed(Code::Unavailable, why) }
    }

    pub fn failed(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), ..Self::default() }
    }
}
