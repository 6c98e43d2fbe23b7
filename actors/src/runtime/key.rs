//! The keys that watchers reconcile.

use std::fmt;

use unmoor_state::{
    gc::GcKind,
    model::{AttachmentKey, FleetDrainId, JobKey, Name, NodeId},
};

use super::actor::ActorName;

/// A key: what an actor should look at. It carries no facts, so a duplicate is harmless.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReconcileKey {
    Node(NodeId),
    Job(JobKey),
    /// Work might now fit on this node.
    Capacity(NodeId),
    /// The jobs that were offered the node's capacity may have left some for the jobs behind them.
    SpareCapacity(NodeId),
    Attachment(AttachmentKey),
    /// Its controllers have changed.
    Plugin(Name),
    /// Work that needs a volume might now be placed.
    Storage,
    Garbage(GcKind),
    FleetDrain(FleetDrainId),
    /// A standing rule.
    Rule(Name),
    AllNodes,
    /// The entries of the history that the webhook has yet to get.
    Outbox,
    /// All that may be stuck.
    Stalls,
}

impl ReconcileKey {
    /// A hint only names other keys that new capacity may help, and is planned first. `SpareCapacity` is none, since
    /// it must be planned after the jobs.
    pub(crate) fn is_hint(&self) -> bool {
        matches!(self, Self::Capacity(_) | Self::Storage)
    }

    /// The span of all that is logged while this is worked on, at any level.
    pub(crate) fn span(&self, actor: ActorName) -> tracing::Span {
        match self {
            Self::Node(node) | Self::Capacity(node) | Self::SpareCapacity(node) => {
                tracing::error_span!("plan", %actor, node_id = %node)
            }
            Self::Job(job) => tracing::error_span!("plan", %actor, %job),
            Self::Attachment(at) => {
                tracing::error_span!("plan", %actor, volume = %at.volume, node_id = %at.node)
            }
            _ => tracing::error_span!("plan", %actor, subject = %self),
        }
    }
}

impl fmt::Display for ReconcileKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(node) => write!(f, "node {node}"),
            Self::Job(job) => write!(f, "job {job}"),
            Self::Capacity(node) | Self::SpareCapacity(node) => write!(f, "capacity on node {node}"),
            Self::Attachment(at) => at.fmt(f),
            Self::Plugin(plugin) => write!(f, "plugin {plugin}"),
            Self::Storage => write!(f, "storage"),
            Self::FleetDrain(fleet_drain) => write!(f, "fleet drain {fleet_drain}"),
            Self::Rule(rule) => write!(f, "rule {rule}"),
            Self::AllNodes => write!(f, "all nodes"),
            Self::Outbox => write!(f, "the webhook"),
            Self::Stalls => write!(f, "what is stuck"),
            Self::Garbage(kind) => write!(f, "the collection of {}", format!("{kind:?}").to_lowercase()),
        }
    }
}
