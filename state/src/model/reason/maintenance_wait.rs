//! Every reason for which a node waits for maintenance or for its fence, as a code and data.

use super::{
    advice::Advice,
    upcoming::{Upcoming, UpcomingEvent},
};
use crate::model::{Failing, FleetDrainId, Name, NodeId, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MaintenanceWait {
    /// Other nodes of its fleet drain come first.
    Turn,
    Paused {
        why: String,
    },
    /// The server's configuration lacks the table `[section.name]`, which the fleet drain names.
    Undefined {
        section: &'static str,
        name: Name,
    },
    WindowClosed {
        window: Name,
        opens_at: Timestamp,
    },
    /// The rules together have as many nodes out as they may.
    RuleLimit {
        limit: u32,
    },
    GateRunning {
        gate: Name,
    },
    GateClosed {
        gate: Name,
        failing: Failing,
    },
    HookRunning {
        hook: Name,
    },
    /// Its step is done, and it still reports the boot from before.
    Reboot,
    /// Its step is done, and it is not ready.
    Return,
    Soak {
        until: Timestamp,
    },
    /// The rule's fleet drain is open, or was cancelled.
    RuleBusy {
        rule: Name,
    },
    RuleCooldown {
        rule: Name,
        until: Timestamp,
    },
    /// The rule has run its hook, and the node has matched ever since.
    RuleStillMatches {
        rule: Name,
    },
    /// Other nodes that were cut off at the same moment have until then to show as silent.
    FenceDelay {
        until: Timestamp,
    },
    FenceBrake,
    /// More of the datacenter's nodes are silent than are heard.
    FenceMajority {
        silent: usize,
        heard: usize,
    },
    /// A fleet drain's step has taken the node down.
    FenceInStep,
    FenceLimit {
        limit: u32,
        until: Timestamp,
    },
    FenceRunning {
        hook: Name,
    },
    FenceFailed {
        hook: Name,
        failing: Failing,
    },
}

impl MaintenanceWait {
    /// A stable name for scripts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Turn => "fleet-turn",
            Self::Paused { .. } => "fleet-paused",
            Self::Undefined { .. } => "not-configured",
            Self::WindowClosed { .. } => "window-closed",
            Self::RuleLimit { .. } => "rule-limit",
            Self::GateRunning { .. } => "gate-running",
            Self::GateClosed { .. } => "gate-closed",
            Self::HookRunning { .. } => "hook-running",
            Self::Reboot => "awaiting-reboot",
            Self::Return => "awaiting-return",
            Self::Soak { .. } => "soaking",
            Self::RuleBusy { .. } => "rule-busy",
            Self::RuleCooldown { .. } => "rule-cooldown",
            Self::RuleStillMatches { .. } => "rule-still-matches",
            Self::FenceDelay { .. } => "fence-delay",
            Self::FenceBrake => "fence-brake",
            Self::FenceMajority { .. } => "fence-majority",
            Self::FenceInStep => "fence-in-step",
            Self::FenceLimit { .. } => "fence-limit",
            Self::FenceRunning { .. } => "fence-running",
            Self::FenceFailed { .. } => "fence-failed",
        }
    }

    pub fn advice(&self, node: NodeId, fleet_drain: Option<FleetDrainId>) -> Option<Advice> {
        match self {
            Self::Paused { .. } | Self::Undefined { .. } => {
                Some(Advice::InspectFleetDrain { fleet_drain: fleet_drain? })
            }
            Self::RuleStillMatches { .. } => Some(Advice::InspectHistory { node }),
            Self::FenceBrake
            | Self::FenceMajority { .. }
            | Self::FenceLimit { .. }
            | Self::FenceFailed { .. } => Some(Advice::Fence { node }),
            // These end by themselves.
            Self::Turn
            | Self::WindowClosed { .. }
            | Self::RuleLimit { .. }
            | Self::GateRunning { .. }
            | Self::GateClosed { .. }
            | Self::HookRunning { .. }
            | Self::Reboot
            | Self::Return
            | Self::Soak { .. }
            | Self::RuleBusy { .. }
            | Self::RuleCooldown { .. }
            | Self::FenceDelay { .. }
            | Self::FenceInStep
            | Self::FenceRunning { .. } => None,
        }
    }

    /// What happens if nobody acts, and when.
    pub fn next(&self) -> Option<Upcoming> {
        match self {
            Self::WindowClosed { opens_at, .. } => Some(UpcomingEvent::WindowOpens.at(*opens_at)),
            Self::GateClosed { failing, .. } | Self::FenceFailed { failing, .. } => {
                Some(UpcomingEvent::HookRetried.at(failing.retry_at))
            }
            Self::Soak { until }
            | Self::RuleCooldown { until, .. }
            | Self::FenceDelay { until }
            | Self::FenceLimit { until, .. } => Some(UpcomingEvent::WaitEnds.at(*until)),
            _ => None,
        }
    }
}
