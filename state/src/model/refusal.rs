//! Why a command was not applied.

use super::ids::{AllocId, FleetDrainId, Index, JobKey, Name, NodeId, TokenId};
use crate::model::VolumeKey;

/// A refused command changes nothing.
///
/// The text gives the cause and never names a command. The caller knows who is asking, and adds the next step.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("node not found: {0}")]
    NoSuchNode(NodeId),
    #[error("job not found: {0}")]
    NoSuchJob(JobKey),
    #[error("alloc not found: {0}")]
    NoSuchAlloc(AllocId),
    #[error("namespace not found: {0:?}")]
    NoSuchNamespace(Name),
    #[error("volume not found: {0}")]
    NoSuchVolume(VolumeKey),
    #[error("plugin not found: {0}")]
    NoSuchPlugin(Name),
    #[error("ACL policy not found: {0:?}")]
    NoSuchPolicy(Name),
    #[error("ACL token not found: {0}")]
    NoSuchToken(TokenId),
    #[error("fleet drain not found: {0}")]
    NoSuchFleetDrain(FleetDrainId),
    /// A volume names a plugin that is not registered.
    #[error("no CSI plugin named: {0} could be found")]
    UnknownPlugin(Name),
    #[error("job {0} cannot change its type")]
    JobTypeChanged(JobKey),
    #[error("node {name} cannot be made eligible while it drains")]
    NodeIsDraining { node: NodeId, name: Name },
    #[error("node {name} is part of fleet drain {}", fleet_drain.short())]
    NodeInFleetDrain { name: Name, fleet_drain: FleetDrainId },
    #[error("node {name} is in the step of a cancelled fleet drain")]
    NodeInCancelledStep { node: NodeId, name: Name },
    #[error("node {} is not at that step", node.short())]
    NodeNotAtStep { node: NodeId, fleet_drain: FleetDrainId },
    /// No running allocation uses the volume, but a claim or a detach is still outstanding.
    #[error("volume in use: {volume} is claimed by or attached to {node_name}")]
    VolumeNotReleased { volume: VolumeKey, node_name: Name },
    #[error("{}", .0.join("; "))]
    Invalid(Vec<String>),
    #[error("node {0} is registered with another secret; use its own data directory, or purge the node")]
    WrongSecret(NodeId),
    #[error("{}: {}", .0.code(), .0)]
    Identity(IdentityRefusal),
    #[error("the job is at index {actual}, not {expected}; read it again before you change it")]
    WrongRevision { expected: Index, actual: Index },
    /// The request is sound, but something stands in its way. The text says what, and what to do.
    #[error("{0}")]
    Conflict(String),
    /// A planner worked from a snapshot that has been overtaken, and should plan again.
    #[error("the plan no longer holds: {0}")]
    Stale(String),
}

impl Refusal {
    pub(crate) fn unless_empty(problems: Vec<String>) -> Result<(), Self> {
        if problems.is_empty() { Ok(()) } else { Err(Self::Invalid(problems)) }
    }
}

/// Why the server will not take an agent as its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdentityRefusal {
    /// The node belongs to another cluster, and this one does not know it.
    #[error("the node belongs to another cluster")]
    OtherCluster,
    /// Another agent is this node.
    #[error("another agent is already registered as this node; this data directory looks like a copy")]
    DuplicateAgent,
    /// The node's last agent may still run. Register again shortly.
    #[error("the node's previous agent may still be running; waiting for its heartbeat to expire")]
    SessionPending,
}

impl IdentityRefusal {
    /// In the node protocol, the refusal is a 409 that starts with this and a colon.
    pub fn code(self) -> &'static str {
        match self {
            Self::OtherCluster => "other-cluster",
            Self::DuplicateAgent => "duplicate-agent",
            Self::SessionPending => "session-pending",
        }
    }
}
