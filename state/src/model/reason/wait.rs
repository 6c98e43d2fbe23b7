//! Every reason for which something is not happening yet.

use std::fmt;

use super::{advice::Advice, claim_conflict::ClaimConflict, claim_wait::ClaimWait, crash::Crash};
use crate::model::{
    Alloc, AllocId, ClockOffset, DEFAULT_NAMESPACE, NodeId, PlacementFailure, Stage, Timestamp, VolumeKey,
    shell_operand, shell_word,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wait {
    /// Moving it would take its group below `count - max_parallel`.
    TooFewHealthy {
        healthy: u32,
        floor: u32,
    },
    /// Its group's `migrate.max_parallel` is 0.
    MayNotMigrate,
    NoRoom(PlacementFailure),
    BatchRunning,
    EarlierStage(Stage),
    /// That allocation has a lower `unmoor.drain_order`, and is still on the node.
    EarlierTier {
        first: AllocId,
    },
    /// It moves start-first, and that replacement is not healthy yet.
    HandingOver {
        to: AllocId,
    },
    /// It was told to stop, and its node has not reported the end.
    Stopping,
    /// It was told to stop, and its node cannot confirm that every process is gone, for this reason.
    StopUnverified(String),
    /// Nothing stands in its way; an actor is about to act.
    InHand,
    /// It runs an older version, and enough new copies are still unproven.
    RolloutInFlight {
        unready: u32,
    },
    RolloutFailed,
    /// It has started, or is about to, and its node has given no verdict.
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
    /// Its node is heard again but has not reported it.
    Unreported,
    SelfFencing {
        node: NodeId,
        until: Timestamp,
    },
    EndUnconfirmed {
        node: NodeId,
    },
    /// Its volume is held by that other allocation, or is on its way.
    Volume {
        holder: Option<String>,
        cause: Box<ClaimWait>,
    },
    VolumeBarred {
        volume: VolumeKey,
        bar: ClaimConflict,
    },
    /// It is a storage plugin that a claim on a draining node still needs.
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
            Self::InHand => "in-hand",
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
            Self::VolumeBarred { .. } => "volume-unusable",
            Self::NeededByClaim => "needed-by-claim",
        }
    }

    /// What an operator can do about this wait of `alloc`.
    pub fn advice(&self, alloc: &Alloc) -> Option<Advice> {
        let within = match &*alloc.job.namespace {
            DEFAULT_NAMESPACE => String::new(),
            namespace => format!("-namespace={} ", shell_word(namespace)),
        };
        let id = alloc.id.short();
        let job = shell_operand(&alloc.job.id);
        let advice = match self {
            Self::MayNotMigrate | Self::BatchRunning => Advice::Fix(format!("nomad alloc stop {within}{id}")),
            // It has not failed: its replacement waits in case its node comes back.
            Self::RescheduleDelay { .. } if alloc.observed.unknown.is_some() => Advice::fence(alloc.node),
            Self::RescheduleDelay { .. } | Self::NoAttemptsLeft => {
                Advice::Fix(format!("nomad job eval -force-reschedule {within}{job}"))
            }
            Self::Brake { .. } => Advice::Fix("unmoor brake release".into()),
            Self::NodeSilent { node, .. }
            | Self::SelfFencing { node, .. }
            | Self::EndUnconfirmed { node }
            | Self::VolumeBarred { bar: ClaimConflict::StaleTwin(node), .. } => Advice::fence(*node),
            Self::NoRoom(_) => Advice::See("nomad node status".into()),
            Self::Unhealthy | Self::CrashLoop(_) | Self::StopUnverified(_) => {
                Advice::See(format!("nomad alloc status {within}{id}"))
            }
            Self::RolloutFailed => Advice::See(format!("nomad job status {within}{job}")),
            Self::VolumeBarred { volume, .. } => {
                Advice::See(format!("nomad volume status {}", volume.arguments("-")))
            }
            // These end by themselves, or with their causes.
            Self::TooFewHealthy { .. }
            | Self::EarlierStage(_)
            | Self::EarlierTier { .. }
            | Self::HandingOver { .. }
            | Self::Stopping
            | Self::InHand
            | Self::RolloutInFlight { .. }
            | Self::NotYetHealthy
            | Self::Unreported
            | Self::Volume { .. }
            | Self::NeededByClaim => return None,
        };
        Some(advice)
    }

    /// What time alone will bring, and when.
    pub fn next(&self) -> Option<(&'static str, Timestamp)> {
        match self {
            Self::RescheduleDelay { until } | Self::SelfFencing { until, .. } => {
                Some(("it is replaced", *until))
            }
            Self::NodeSilent { lost_at, .. } => lost_at.map(|at| ("it counts as lost", at)),
            Self::Volume { cause, .. } => cause.blocker.next(),
            _ => None,
        }
    }
}

impl Wait {
    /// The reason, for a person.
    pub fn text(&self, offset: ClockOffset) -> impl fmt::Display {
        fmt::from_fn(move |f| self.write_text(f, offset))
    }

    fn write_text(&self, f: &mut fmt::Formatter<'_>, offset: ClockOffset) -> fmt::Result {
        let if_off = |node: &NodeId| format!("if the machine is off, run `unmoor fence {}`", node.short());
        match self {
            Self::TooFewHealthy { healthy, floor } => {
                write!(
                    f,
                    "its group has {healthy} healthy and must keep {floor}; it goes when another copy turns healthy"
                )
            }
            Self::Volume { holder: Some(holder), cause } => {
                write!(
                    f,
                    "it waits for volume {}, which {holder} holds: {}",
                    cause.at.volume,
                    cause.text(offset)
                )
            }
            Self::Volume { holder: None, cause } => {
                write!(f, "it waits for volume {}: {}", cause.at.volume, cause.text(offset))
            }
            Self::VolumeBarred { volume, bar } => write!(f, "it waits for volume {volume}: {bar}"),
            Self::NeededByClaim => {
                write!(f, "it keeps running while a claim on a draining node needs this plugin")
            }
            Self::MayNotMigrate => {
                write!(f, "its group has migrate.max_parallel = 0; raise that, or give the drain a deadline")
            }
            Self::NoRoom(shortfall) => {
                write!(f, "no node can take its replacement ({shortfall}); add or free one")
            }
            Self::BatchRunning => write!(f, "batch work is left to finish, until the drain's deadline"),
            Self::EarlierStage(stage) => write!(f, "it is stopped once the node is rid of its {stage}"),
            Self::EarlierTier { .. } => write!(f, "it leaves after the work with a lower unmoor.drain_order"),
            Self::HandingOver { to } => {
                write!(f, "it serves until its replacement {} is healthy", to.short())
            }
            Self::Stopping => write!(f, "it was told to stop, and its node has not yet reported the end"),
            Self::StopUnverified(why) => {
                write!(f, "it was told to stop, and its node cannot confirm the end: {why}")
            }
            Self::CrashLoop(crash) => write!(f, "it is in a crash loop: {crash}"),
            Self::InHand => write!(f, "nothing holds it up; it is about to be handled"),
            Self::RolloutInFlight { unready } => {
                write!(f, "it is updated once the {unready} new copies before it are healthy")
            }
            Self::RolloutFailed => write!(
                f,
                "it keeps its old version, since the deployment of the new one failed; run a changed job"
            ),
            Self::NotYetHealthy => write!(f, "its node has not yet reported it healthy"),
            Self::Unhealthy => {
                write!(f, "its node reports it unhealthy; `nomad alloc status` shows its tasks")
            }
            Self::RescheduleDelay { until } => {
                write!(f, "its reschedule policy replaces it at {}", offset.time_of_day(*until))
            }
            Self::NoAttemptsLeft => {
                write!(
                    f,
                    "it failed with no reschedule attempt left; `nomad job eval -force-reschedule` tries again"
                )
            }
            Self::Brake { node } => write!(
                f,
                "its node fell silent with most of its datacenter, so the brake holds; see `unmoor brake`, or {}",
                if_off(node)
            ),
            Self::NodeSilent { node, lost_at: Some(at) } => {
                let at = offset.time_of_day(*at);
                write!(f, "its node is silent, and it counts as lost at {at}; {}", if_off(node))
            }
            Self::NodeSilent { node, lost_at: None } => {
                write!(
                    f,
                    "its node is silent, and its group has disconnect.replace = false; {}",
                    if_off(node)
                )
            }
            Self::Unreported => write!(f, "its node is back, but has not yet reported on it"),
            Self::SelfFencing { node, until } => {
                let until = offset.time_of_day(*until);
                write!(f, "it is replaced at {until}, when its node has surely stopped it; {}", if_off(node))
            }
            Self::EndUnconfirmed { node } => {
                write!(
                    f,
                    "it may still run, so it is replaced when its node reports the end; {}",
                    if_off(node)
                )
            }
        }
    }
}
