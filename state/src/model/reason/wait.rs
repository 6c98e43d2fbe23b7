//! Every reason for which an allocation waits, as a code and data.

use super::{
    advice::Advice,
    claim_conflict::ClaimConflict,
    claim_wait::ClaimWait,
    crash::Crash,
    upcoming::{Upcoming, UpcomingEvent},
};
use crate::model::{Alloc, AllocId, NodeId, PlacementFailure, Stage, Timestamp, VolumeKey};

/// Why an allocation is not yet moved, stopped, replaced or healthy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Moving the allocation would take its group below `count - max_parallel`.
    TooFewHealthy {
        healthy: u32,
        floor: u32,
    },
    /// The group's `migrate.max_parallel` is 0.
    MayNotMigrate,
    NoRoom(PlacementFailure),
    BatchRunning,
    EarlierStage(Stage),
    /// The allocation `first` has a lower `unmoor.drain_order`, and is still on the node.
    EarlierTier {
        first: AllocId,
    },
    /// The move is start-first, and the replacement `to` is not healthy yet.
    HandingOver {
        to: AllocId,
    },
    /// The node was told to stop the allocation, and has not reported that it has.
    Stopping,
    /// The node cannot confirm that every process of the allocation is gone. Holds the node's reason.
    StopUnverified(String),
    /// Nothing blocks the allocation, and a watcher is about to act.
    Unblocked,
    /// The allocation runs an older version, and `unready` new ones are not healthy yet.
    RolloutInFlight {
        unready: u32,
    },
    RolloutFailed,
    /// The node has not reported the allocation's health yet.
    NotYetHealthy,
    CrashLoop(Crash),
    Unhealthy,
    RescheduleDelay {
        until: Timestamp,
    },
    NoAttemptsLeft,
    Brake {
        node: NodeId,
    },
    NodeSilent {
        node: NodeId,
        lost_at: Option<Timestamp>,
    },
    /// The node has reconnected, and has not reported on the allocation.
    Unreported,
    SelfFencing {
        node: NodeId,
        until: Timestamp,
    },
    EndUnconfirmed {
        node: NodeId,
    },
    /// A volume is held by the allocation named `holder`, or is still being attached.
    Volume {
        holder: Option<String>,
        cause: Box<ClaimWait>,
    },
    VolumeConflict {
        volume: VolumeKey,
        conflict: ClaimConflict,
    },
    /// The allocation runs a storage plugin that a claim on a draining node still needs.
    NeededByClaim,
}

impl Wait {
    /// A stable name for scripts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::TooFewHealthy { .. } => "too-few-healthy",
            Self::MayNotMigrate => "may-not-migrate",
            Self::NoRoom(_) => "no-room",
            Self::BatchRunning => "batch-running",
            Self::EarlierStage(_) => "earlier-stage",
            Self::EarlierTier { .. } => "earlier-tier",
            Self::HandingOver { .. } => "handing-over",
            Self::Stopping => "stopping",
            Self::StopUnverified(_) => "stop-unverified",
            Self::Unblocked => "in-hand",
            Self::RolloutInFlight { .. } => "rollout-in-flight",
            Self::RolloutFailed => "rollout-failed",
            Self::NotYetHealthy => "not-yet-healthy",
            Self::CrashLoop(_) => "crash-loop",
            Self::Unhealthy => "unhealthy",
            Self::RescheduleDelay { .. } => "reschedule-delay",
            Self::NoAttemptsLeft => "no-attempts-left",
            Self::Brake { .. } => "brake",
            Self::NodeSilent { .. } => "node-silent",
            Self::Unreported => "unreported",
            Self::SelfFencing { .. } => "self-fencing",
            Self::EndUnconfirmed { .. } => "end-unconfirmed",
            Self::Volume { cause, .. } => cause.blocker.code(),
            Self::VolumeConflict { .. } => "volume-unusable",
            Self::NeededByClaim => "needed-by-claim",
        }
    }

    /// What can be done about this wait of `alloc`.
    pub fn advice(&self, alloc: &Alloc) -> Option<Advice> {
        let job = alloc.job.clone();
        let advice = match self {
            Self::MayNotMigrate | Self::BatchRunning => Advice::StopAlloc { job, alloc: alloc.id },
            // The allocation has not failed: its replacement waits in case the node comes back.
            Self::RescheduleDelay { .. } if alloc.observed.unknown.is_some() => {
                Advice::Fence { node: alloc.node }
            }
            Self::RescheduleDelay { .. } | Self::NoAttemptsLeft => Advice::ForceReschedule { job },
            Self::Brake { .. } => Advice::ReleaseBrake,
            Self::NodeSilent { node, .. }
            | Self::SelfFencing { node, .. }
            | Self::EndUnconfirmed { node }
            | Self::VolumeConflict { conflict: ClaimConflict::StaleIdentity(node), .. } => {
                Advice::Fence { node: *node }
            }
            Self::NoRoom(_) => Advice::InspectNodes,
            Self::Unhealthy | Self::CrashLoop(_) | Self::StopUnverified(_) => {
                Advice::InspectAlloc { job, alloc: alloc.id }
            }
            Self::RolloutFailed => Advice::InspectJob { job },
            Self::VolumeConflict { volume, .. } => Advice::InspectVolume { volume: volume.clone() },
            // These end by themselves, or with their causes.
            Self::TooFewHealthy { .. }
            | Self::EarlierStage(_)
            | Self::EarlierTier { .. }
            | Self::HandingOver { .. }
            | Self::Stopping
            | Self::Unblocked
            | Self::RolloutInFlight { .. }
            | Self::NotYetHealthy
            | Self::Unreported
            | Self::Volume { .. }
            | Self::NeededByClaim => return None,
        };
        Some(advice)
    }

    /// What happens if nobody acts, and when.
    pub fn next(&self) -> Option<Upcoming> {
        match self {
            Self::RescheduleDelay { until } | Self::SelfFencing { until, .. } => {
                Some(UpcomingEvent::AllocReplaced.at(*until))
            }
            Self::NodeSilent { lost_at: Some(at), .. } => Some(UpcomingEvent::AllocLost.at(*at)),
            Self::Volume { cause, .. } => cause.blocker.next(),
            _ => None,
        }
    }
}
