//! One wait for each reason code, for tests that must cover them all.

use std::iter::successors;

use unmoor_state::{
    model::{
        AllocId, AttachmentKey, CallKind, ClaimBlocker, ClaimConflict, ClaimWait, Code, Crash, Failure,
        Holder, PlacementFailure, Retry, Stage, Timestamp, Wait,
    },
    testing::PLUGIN,
};

pub(crate) fn every_wait(at: &AttachmentKey) -> Vec<Wait> {
    successors(Some(Wait::Unblocked), |wait| next_wait(wait, at)).collect()
}

/// The variant after this one. A new variant has to get its place here, or this does not compile.
fn next_blocker(blocker: &ClaimBlocker, at: &AttachmentKey) -> Option<ClaimBlocker> {
    let until = Timestamp::MAX;
    let kind = CallKind::Unpublish;
    let failure = Failure {
        kind,
        via: None,
        code: Code::Internal,
        message: "busy".into(),
        count: 4,
        at: until,
        located: false,
        retry_now: false,
    };
    Some(match blocker {
        ClaimBlocker::InUse => ClaimBlocker::Stopping,
        ClaimBlocker::Stopping => ClaimBlocker::Disconnected,
        ClaimBlocker::Disconnected => ClaimBlocker::Brake,
        ClaimBlocker::Brake => ClaimBlocker::ReleaseDelay { until },
        ClaimBlocker::ReleaseDelay { .. } => ClaimBlocker::Manual,
        ClaimBlocker::Manual => ClaimBlocker::Unfenced { until: Some(until) },
        ClaimBlocker::Unfenced { .. } => ClaimBlocker::Due(kind),
        ClaimBlocker::Due(_) => ClaimBlocker::Unanswered { kind, until },
        ClaimBlocker::Unanswered { .. } => ClaimBlocker::Failed { failure, retry: Retry::At(until) },
        ClaimBlocker::Failed { .. } => ClaimBlocker::NoController { plugin: PLUGIN.into() },
        ClaimBlocker::NoController { .. } => ClaimBlocker::DetachPendingElsewhere(at.clone()),
        ClaimBlocker::DetachPendingElsewhere(_) => return None,
    })
}

/// As [`next_blocker`]. A wait for a volume comes once with each blocker.
fn next_wait(wait: &Wait, at: &AttachmentKey) -> Option<Wait> {
    let until = Timestamp::MAX;
    let node = at.node;
    let other = AllocId::MAX;
    let for_volume = |blocker| {
        let cause = ClaimWait {
            at: at.clone(),
            node_name: "a".into(),
            blocker,
            yields_to_force: true,
            holder: Holder::Finished,
        };
        Wait::Volume { holder: None, cause: Box::new(cause) }
    };
    Some(match wait {
        Wait::Unblocked => Wait::TooFewHealthy { healthy: 2, floor: 2 },
        Wait::TooFewHealthy { .. } => Wait::MayNotMigrate,
        Wait::MayNotMigrate => Wait::NoRoom(PlacementFailure::default()),
        Wait::NoRoom(_) => Wait::BatchRunning,
        Wait::BatchRunning => Wait::EarlierStage(Stage::Work),
        Wait::EarlierStage(_) => Wait::EarlierTier { first: other },
        Wait::EarlierTier { .. } => Wait::HandingOver { to: other },
        Wait::HandingOver { .. } => Wait::Stopping,
        Wait::Stopping => Wait::StopUnverified("no permission".into()),
        Wait::StopUnverified(_) => Wait::RolloutInFlight { unready: 2 },
        Wait::RolloutInFlight { .. } => Wait::RolloutFailed,
        Wait::RolloutFailed => Wait::NotYetHealthy,
        Wait::NotYetHealthy => {
            Wait::CrashLoop(Crash { task: "main".into(), restarts: 2, last_exit: "exit code 1".into() })
        }
        Wait::CrashLoop(_) => Wait::Unhealthy,
        Wait::Unhealthy => Wait::RescheduleDelay { until },
        Wait::RescheduleDelay { .. } => Wait::NoAttemptsLeft,
        Wait::NoAttemptsLeft => Wait::Brake { node },
        Wait::Brake { .. } => Wait::NodeSilent { node, lost_at: Some(until) },
        Wait::NodeSilent { .. } => Wait::Unreported,
        Wait::Unreported => Wait::SelfFencing { node, until },
        Wait::SelfFencing { .. } => Wait::EndUnconfirmed { node },
        Wait::EndUnconfirmed { .. } => for_volume(ClaimBlocker::InUse),
        Wait::Volume { cause, .. } => {
            next_blocker(&cause.blocker, at).map_or(Wait::NeededByClaim, for_volume)
        }
        Wait::NeededByClaim => {
            Wait::VolumeConflict { volume: at.volume.clone(), conflict: ClaimConflict::AttachedOtherwise }
        }
        Wait::VolumeConflict { .. } => return None,
    })
}
