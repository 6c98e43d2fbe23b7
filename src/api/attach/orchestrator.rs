//! The port through which an attached engine acts, with its actions and their answers.

use std::{error::Error as StdError, sync::Arc, time::Duration};

use unmoor_state::model::{HostAnswer, Intent, IntentKind, RemovalMethod, limits};

use super::Observation;
use crate::text::{clipped, is_harmful};

/// Any error of the host's. Its text appears in reasons and in the log, so it must hold no secret.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// The system that owns placement and processes.
///
/// Each call runs on a thread of its own, within the runtime that opened the engine, so it may block. It is dropped
/// after `[attach] call_timeout`. An error, a panic or a time-out leaves the action in doubt: it keeps spending its
/// budget, and is sent again.
pub trait Orchestrator: Send + Sync + 'static {
    /// Begins an action, which need not be finished on return. It is sent again until its result is observed.
    fn perform(&self, action: Action) -> impl Future<Output = Result<Answer, BoxError>> + Send;

    /// Lists the node itself and all allocations and attachments on it, read now and not from a cache.
    ///
    /// Observations may be late, so a drain ends only once this shows the node cordoned and empty. Anything else in the
    /// list is ignored, so a small host may return all that it would give to a sync.
    fn inspect(&self, node: &str) -> impl Future<Output = Result<Vec<Observation>, BoxError>> + Send;
}

impl<T: Orchestrator> Orchestrator for Arc<T> {
    fn perform(&self, action: Action) -> impl Future<Output = Result<Answer, BoxError>> + Send {
        T::perform(self, action)
    }

    fn inspect(&self, node: &str) -> impl Future<Output = Result<Vec<Observation>, BoxError>> + Send {
        T::inspect(self, node)
    }
}

/// Something that the engine asks of the host. It was stored before it was first sent.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Action {
    /// An idempotency key. It is the same in each repeat, also after a restart, and is never used after a refusal.
    pub id: String,
    /// The engine's term. A host with its own election refuses an action whose term is over.
    pub term: u64,
    /// A deadline has passed or the node is lost, so do not wait for room or for a graceful handover.
    /// It is false on a fence or a release. If an allocation's removal becomes forced, it is asked for again under a new ID.
    pub is_forced: bool,
    /// What to do.
    pub kind: ActionKind,
}

/// Each action has a result that the host must then observe.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ActionKind {
    /// Place no more work on the node. Result: the node is not schedulable.
    Cordon {
        /// The node.
        node: String,
    },
    /// Result: the node is schedulable.
    Uncordon {
        /// The node.
        node: String,
    },
    /// Take the allocation off the node, and replace it elsewhere. Result: it is gone, or on another node.
    Move {
        /// The allocation.
        allocation: String,
        /// The node that it is to leave.
        node: String,
    },
    /// Start a replacement elsewhere, and leave this one running. Result: an allocation that
    /// [replaces](super::Allocation::replaces) it.
    StartReplacement {
        /// The allocation to replace.
        allocation: String,
        /// The node that it is on.
        node: String,
    },
    /// Stop the allocation, and do not replace it. Result: it is gone.
    Stop {
        /// The allocation.
        allocation: String,
        /// The node that it is on.
        node: String,
    },
    /// Power the lost machine off, since it may still write to a volume. Result: the node is [off](super::NodeState::Off).
    Fence {
        /// The node.
        node: String,
    },
    /// Detach the volume from the node, which no longer writes to it. Result: the attachment is gone.
    ReleaseClaim {
        /// The volume.
        volume: String,
        /// The node.
        node: String,
    },
}

impl Action {
    /// `None` for an intent that only inspects.
    pub(crate) fn of(intent: &Intent, term: u64) -> Option<Self> {
        let node = intent.node_name.to_string();
        let kind = match &intent.kind {
            IntentKind::Cordon => ActionKind::Cordon { node },
            IntentKind::Uncordon => ActionKind::Uncordon { node },
            IntentKind::Fence => ActionKind::Fence { node },
            IntentKind::ReleaseClaim { volume } => {
                ActionKind::ReleaseClaim { volume: volume.to_string(), node }
            }
            IntentKind::Remove(removal) => {
                let allocation = removal.allocation.to_string();
                match removal.method {
                    RemovalMethod::Move => ActionKind::Move { allocation, node },
                    RemovalMethod::StartReplacement => ActionKind::StartReplacement { allocation, node },
                    RemovalMethod::Stop => ActionKind::Stop { allocation, node },
                }
            }
            IntentKind::ConfirmEmpty => return None,
        };
        let is_forced = intent.removal().is_some_and(|removal| removal.cause.is_forced());
        Some(Self { id: intent.id.to_string(), term, is_forced, kind })
    }
}

/// The host's answer to an action. A reason appears in `explain`, as one line of at most 1,024 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Answer(pub(crate) HostAnswer);

impl Answer {
    /// The host has done it, or will see it through. Say the same to a repeat.
    pub fn accepted() -> Self {
        Self(HostAnswer::Accepted)
    }

    /// The host has not begun, as when there is no room, or leadership must move first. The budget stays spent.
    pub fn not_yet(reason: impl AsRef<str>) -> Self {
        Self(HostAnswer::NotYet { reason: reason_text(reason.as_ref()), retry_after: None })
    }

    /// As [`Self::not_yet`], with the time after which to ask again, from 10 ms to 1 h, in place of the back-off.
    pub fn retry_after(pause: Duration, reason: impl AsRef<str>) -> Self {
        Self(HostAnswer::NotYet { reason: reason_text(reason.as_ref()), retry_after: Some(pause) })
    }

    /// Nothing has come of this action's ID, and nothing will. The budget is free again, and the engine asks anew later.
    pub fn refused(reason: impl AsRef<str>) -> Self {
        Self(HostAnswer::Refused { reason: reason_text(reason.as_ref()) })
    }

    /// The host never does this kind of action. It counts as a refusal.
    pub fn unsupported() -> Self {
        Self(HostAnswer::Unsupported)
    }
}

pub(super) fn reason_text(text: &str) -> String {
    clipped(text, limits::TEXT_BYTES).replace(is_harmful, " ")
}
