//! What can be done about a wait. The caller turns it into a command or a library call.

use crate::model::{AllocId, AttachmentKey, FleetDrainId, JobKey, Name, NodeId, VolumeKey};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Declare that the node is powered off.
    Fence {
        node: NodeId,
    },
    ReleaseBrake,
    StopAlloc {
        job: JobKey,
        alloc: AllocId,
    },
    /// Replace the job's failed allocations now, whatever its reschedule policy says.
    ForceReschedule {
        job: JobKey,
    },
    /// Approve the detach that `release = "manual"` waits for.
    Detach {
        at: AttachmentKey,
    },
    /// Free the claims without the plugin's confirmation.
    ForceRelease {
        at: AttachmentKey,
    },
    InspectNodes,
    InspectAlloc {
        job: JobKey,
        alloc: AllocId,
    },
    InspectJob {
        job: JobKey,
    },
    InspectVolume {
        volume: VolumeKey,
    },
    InspectPlugin {
        plugin: Name,
    },
    InspectFleetDrain {
        fleet_drain: FleetDrainId,
    },
    InspectHistory {
        node: NodeId,
    },
}

impl Advice {
    /// Whether following the advice ends the wait. If not, it only shows what to repair.
    pub fn ends_the_wait(&self) -> bool {
        match self {
            Self::Fence { .. }
            | Self::ReleaseBrake
            | Self::StopAlloc { .. }
            | Self::ForceReschedule { .. }
            | Self::Detach { .. }
            | Self::ForceRelease { .. } => true,
            Self::InspectNodes
            | Self::InspectAlloc { .. }
            | Self::InspectJob { .. }
            | Self::InspectVolume { .. }
            | Self::InspectPlugin { .. }
            | Self::InspectFleetDrain { .. }
            | Self::InspectHistory { .. } => false,
        }
    }
}
