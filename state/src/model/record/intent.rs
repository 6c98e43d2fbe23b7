//! An intent: an action that the host is asked to carry out. It is stored before it is first sent.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{AllocId, IntentId, JobKey, Name, NodeId, Timestamp};

/// A node has at most one intent for each target.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct IntentKey {
    pub node: NodeId,
    pub target: Target,
}

/// The targets of a node are planned in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Target {
    Eligibility,
    Power,
    Volume(Name),
    Alloc(AllocId),
    Emptiness,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    /// The host may use it as an idempotency key, so a different request gets a new one.
    pub id: IntentId,
    pub node: NodeId,
    pub node_name: Name,
    pub kind: IntentKind,
    /// Raised before a call, to force a write that the store refuses if this engine has been deposed.
    #[serde(rename = "attempts")]
    pub term_checks: u32,
    pub created_at: Timestamp,
    /// The same action may have begun under an earlier ID, so the host may carry it out twice.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_renewed: bool,
    #[serde(skip, default = "Progress::after_restart")]
    pub progress: Progress,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IntentKind {
    Cordon,
    Uncordon,
    Fence,
    ReleaseClaim {
        volume: Name,
    },
    Remove(Removal),
    /// Asks for a fresh listing of the node, which must show it cordoned and empty. It changes nothing.
    ConfirmEmpty,
}

/// Takes one allocation off its node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Removal {
    pub alloc: AllocId,
    /// The host's ID for the allocation.
    pub allocation: Name,
    pub job: JobKey,
    pub method: RemovalMethod,
    pub cause: RemovalCause,
    /// A replacement has been seen beside the allocation, so the handover goes on even if the drain is cancelled.
    pub has_replacement: bool,
    /// Its drain's deadline must keep the budgets. That still holds once the drain has run out of time.
    #[serde(default)]
    pub keeps_budget: bool,
    /// A `Stop` was sent for a replacement that has gone since. It may take effect until then, so the allocation does
    /// not count as healthy while it waits for another replacement.
    #[serde(default)]
    pub stop_may_land_until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemovalMethod {
    Move,
    /// The first half of a start-first move. The second half is a `Stop`.
    StartReplacement,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RemovalCause {
    /// A drain moves a service within its budget.
    Budget,
    /// A drain has reached the stage of this system allocation.
    Stage,
    Deadline,
    LostNode,
}

impl RemovalCause {
    pub fn is_forced(self) -> bool {
        matches!(self, Self::Deadline | Self::LostNode)
    }
}

/// How the calls for an intent have gone. None of it is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    pub status: IntentStatus,
    /// A call that has ended was accepted, failed or timed out, so the host may be carrying the action out.
    pub past_call_may_have_begun: bool,
    /// The action has been sent under this ID.
    pub was_sent: bool,
    /// When the host first accepted this ID.
    pub accepted_at: Option<Timestamp>,
    pub in_flight: Option<HostCall>,
    /// The kind of the latest call, even if it has ended.
    pub last_call: Option<HostCallKind>,
    /// The latest answer to the action, or why an inspection has not helped.
    pub answer: Option<HostAnswer>,
    /// An inspection has shown that the action is safe to send, once.
    pub is_inspected: bool,
    /// Calls in a row that have not led to the result. The pause before the next grows with it.
    pub calls: u32,
    pub last_sent_at: Option<Timestamp>,
    /// When an earlier ID that may have begun was last sent. A refusal of this ID says nothing of that one.
    pub earlier_id_sent_at: Option<Timestamp>,
    pub next_call_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IntentStatus {
    Open,
    /// The host refused an action that an earlier call may have begun. An inspection settles which is true.
    Disputed,
    Refused,
    /// The inspection of a `ConfirmEmpty` has shown the node empty.
    Confirmed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostCall {
    pub kind: HostCallKind,
    pub expires: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostCallKind {
    Perform,
    Inspect,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HostAnswer {
    Accepted,
    NotYet {
        reason: String,
        retry_after: Option<Duration>,
    },
    Refused {
        reason: String,
    },
    Unsupported,
    /// The call returned an error, or panicked.
    Failed {
        error: String,
    },
    TimedOut,
    /// An inspection did not show what the intent needs.
    Contradicted(Contradiction),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Contradiction {
    NodeNotListed,
    NodeSchedulable,
    NodeNotUp,
    AllocListed(Name),
    VolumeListed(Name),
}

impl Progress {
    pub const UNSENT: Self = Self {
        status: IntentStatus::Open,
        past_call_may_have_begun: false,
        was_sent: false,
        accepted_at: None,
        in_flight: None,
        last_call: None,
        answer: None,
        is_inspected: false,
        calls: 0,
        last_sent_at: None,
        earlier_id_sent_at: None,
        next_call_at: Timestamp::EPOCH,
    };

    /// An earlier leader may have sent the action.
    pub fn after_restart() -> Self {
        Self { past_call_may_have_begun: true, was_sent: true, ..Self::UNSENT }
    }
}

impl IntentKind {
    pub fn target(&self) -> Target {
        match self {
            Self::Cordon | Self::Uncordon => Target::Eligibility,
            Self::Fence => Target::Power,
            Self::ReleaseClaim { volume } => Target::Volume(volume.clone()),
            Self::Remove(removal) => Target::Alloc(removal.alloc),
            Self::ConfirmEmpty => Target::Emptiness,
        }
    }
}

impl Intent {
    pub fn key(&self) -> IntentKey {
        IntentKey { node: self.node, target: self.kind.target() }
    }

    pub fn removal(&self) -> Option<&Removal> {
        match &self.kind {
            IntentKind::Remove(removal) => Some(removal),
            _ => None,
        }
    }

    pub fn may_have_begun(&self) -> bool {
        let is_being_sent = self.progress.in_flight.is_some_and(|call| call.kind == HostCallKind::Perform);
        self.progress.past_call_may_have_begun || is_being_sent
    }

    /// Whether this is a move that the host has refused, and whose budget is free again.
    pub fn is_withdrawn(&self) -> bool {
        let Some(removal) = self.removal() else { return false };
        self.progress.status == IntentStatus::Refused
            && removal.cause == RemovalCause::Budget
            && removal.method != RemovalMethod::Stop
            && removal.stop_may_land_until.is_none()
    }
}
