//! Every reason for which a volume is not yet attached, or not yet free.

use super::{
    advice::Advice,
    upcoming::{Upcoming, UpcomingEvent},
};
use crate::model::{AttachmentKey, CallKind, Failure, Name, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimBlocker {
    /// The claim's allocation is running.
    InUse,
    /// The node is connected, and has not reported the allocation's end.
    Stopping,
    /// The node is disconnected, and its allocations are not lost yet.
    Disconnected,
    Brake,
    /// `[volumes.lost] after` has not passed, or a purged node may still register again.
    ReleaseDelay {
        until: Timestamp,
    },
    Manual,
    /// Nothing shows that the lost node can no longer write. The node fences itself at `until`.
    Unfenced {
        until: Option<Timestamp>,
    },
    /// A call is due, and waits only for its turn at the plugin.
    Due(CallKind),
    Unanswered {
        kind: CallKind,
        until: Timestamp,
    },
    /// The failure stays the reason through every retry, until a call succeeds.
    Failed {
        failure: Failure,
        retry: Retry,
    },
    NoController {
        plugin: Name,
    },
    /// The volume's detach from another node is not confirmed.
    DetachPendingElsewhere(AttachmentKey),
}

/// What follows a failed call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    At(Timestamp),
    /// Another call has gone out, and has no answer yet.
    Out {
        until: Timestamp,
    },
    /// The error is final, until something changes or an operator asks.
    OnRequest,
}

impl ClaimBlocker {
    /// A stable name for scripts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::InUse => "claim-in-use",
            Self::Stopping => "claim-stopping",
            Self::Disconnected => "claim-node-silent",
            Self::Brake => "claim-brake",
            Self::ReleaseDelay { .. } => "claim-delay",
            Self::Manual => "claim-manual",
            Self::Unfenced { .. } => "claim-unfenced",
            Self::Due(_) => "call-due",
            Self::Unanswered { .. } => "call-unanswered",
            Self::Failed { .. } => "call-failed",
            Self::NoController { .. } => "no-controller",
            Self::DetachPendingElsewhere(_) => "detach-owed",
        }
    }

    /// What happens if nobody acts, and when.
    pub fn next(&self) -> Option<Upcoming> {
        match self {
            Self::ReleaseDelay { until } => Some(UpcomingEvent::ReleaseBegins.at(*until)),
            Self::Unanswered { until, .. } | Self::Failed { retry: Retry::Out { until }, .. } => {
                Some(UpcomingEvent::CallTimesOut.at(*until))
            }
            Self::Unfenced { until: Some(until) } => Some(UpcomingEvent::ClaimFreed.at(*until)),
            Self::Failed { retry: Retry::At(at), .. } => Some(UpcomingEvent::CallRetried.at(*at)),
            _ => None,
        }
    }

    pub fn until(&self) -> Option<Timestamp> {
        self.next().map(|next| next.at)
    }
}

/// A blocker, with the volume and the node that it is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClaimWait {
    pub at: AttachmentKey,
    pub node_name: Name,
    pub blocker: ClaimBlocker,
    /// A forced release would end the wait.
    pub yields_to_force: bool,
    pub holder: Holder,
}

/// Whether the node of a claim, or of a pending detach, can still write to the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// The node may have the volume mounted, or is about to.
    Live,
    /// The node is down or purged, and nothing proves that it has stopped writing.
    Lost,
    /// The node has unmounted the volume, or is fenced. Only the provider's attachment is left.
    Finished,
}

impl ClaimWait {
    /// The safest thing that can be done about the wait.
    pub fn advice(&self) -> Option<Advice> {
        let fence = Advice::Fence { node: self.at.node };
        let advice = match &self.blocker {
            ClaimBlocker::Disconnected
            | ClaimBlocker::ReleaseDelay { .. }
            | ClaimBlocker::Unfenced { .. } => fence,
            ClaimBlocker::Failed { .. } | ClaimBlocker::NoController { .. }
                if self.holder == Holder::Lost =>
            {
                fence
            }
            ClaimBlocker::Failed { .. } if self.is_safe_to_force() => {
                Advice::ForceRelease { at: self.at.clone() }
            }
            ClaimBlocker::Failed { .. } => Advice::InspectVolume { volume: self.at.volume.clone() },
            ClaimBlocker::NoController { plugin } => Advice::InspectPlugin { plugin: plugin.clone() },
            ClaimBlocker::Brake => Advice::ReleaseBrake,
            ClaimBlocker::Manual => Advice::Detach { at: self.at.clone() },
            ClaimBlocker::InUse
            | ClaimBlocker::Stopping
            | ClaimBlocker::Due(_)
            | ClaimBlocker::Unanswered { .. }
            | ClaimBlocker::DetachPendingElsewhere(_) => return None,
        };
        Some(advice)
    }

    fn is_safe_to_force(&self) -> bool {
        self.yields_to_force && self.holder == Holder::Finished
    }
}
