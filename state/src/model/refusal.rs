//! Why a command was not applied.

use super::ids::{AllocId, FleetDrainId, Index, JobKey, Name, NodeId, TokenId};
use crate::model::VolumeKey;

/// A refused command changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("node not found: {0}; `nomad node status` lists the nodes")]
    NoSuchNode(NodeId),
    #[error("job not found: {0}; `nomad job status -namespace='*'` lists the jobs")]
    NoSuchJob(JobKey),
    #[error("alloc not found: {0}; `nomad job allocs JOB` lists a job's allocations")]
    NoSuchAlloc(AllocId),
    #[error("namespace not found: {0:?}; `nomad namespace apply` creates one")]
    NoSuchNamespace(Name),
    #[error("volume not found: {0}; `nomad volume status` lists the volumes")]
    NoSuchVolume(VolumeKey),
    #[error("plugin not found: {0}; `nomad plugin status` lists the plugins")]
    NoSuchPlugin(Name),
    #[error("ACL policy not found: {0:?}; `nomad acl policy list` lists them")]
    NoSuchPolicy(Name),
    #[error("ACL token not found: {0}; `nomad acl token list` lists their accessor IDs")]
    NoSuchToken(TokenId),
    #[error("fleet drain not found: {0}; `unmoor fleet list` lists them")]
    NoSuchFleetDrain(FleetDrainId),
    #[error("{}", .0.join("; "))]
    Invalid(Vec<String>),
    #[error("node {0} is registered with another secret; use its own data directory, or purge the node")]
    WrongSecret(NodeId),
    #[error("{}: {}", .0.code(), .0.text())]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdentityRefusal {
    /// The node belongs to another cluster, and this one does not know it.
    OtherCluster,
    /// Another agent is this node.
    DuplicateAgent,
    /// The node's last agent may still run. Register again shortly.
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

    pub fn text(self) -> &'static str {
        match self {
            Self::OtherCluster => {
                "the node belongs to another cluster; restore this server with `unmoor server --restore FILE`, \
                 give the agent its own server, or start the agent with --new-identity"
            }
            Self::DuplicateAgent => {
                "another agent is this node, so this one has a copy of its data directory; \
                 start it with --new-identity to join as a node of its own"
            }
            Self::SessionPending => {
                "the node's last agent may still run, so this one waits; if that machine is off, fence the node"
            }
        }
    }
}
