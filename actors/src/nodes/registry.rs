//! Takes heartbeats and reports from nodes.

use std::time::Duration;

use unmoor_state::{
    command::Command,
    liveness::{AllocUpdate, NodeCommand},
    model::{AuditInfo, NodeId, NodeStatus, Outcome, Refusal},
};

use super::{
    heartbeats::Heartbeats,
    refused_agents::{RefusedAgent, RefusedAgents},
};
use crate::{
    settings::SharedSettings,
    store::{ClusterClock, Store, SubmitError},
};

/// The engine's side of its nodes' requests.
pub struct NodeRegistry {
    pub(super) store: Store,
    pub(super) clock: ClusterClock,
    settings: SharedSettings,
    pub(crate) heartbeats: Heartbeats,
    pub(super) refused: RefusedAgents,
}

/// The answer to a node that got in touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    pub ttl: Duration,
    pub status: NodeStatus,
}

impl NodeRegistry {
    pub(crate) fn new(store: Store, clock: ClusterClock, settings: SharedSettings) -> Self {
        let heartbeats = Heartbeats::new(settings.load().heartbeat.min_ttl);
        Self { store, clock, settings, heartbeats, refused: RefusedAgents::default() }
    }

    pub(crate) fn ttl(&self) -> Duration {
        self.settings.load().heartbeat.ttl(self.store.snapshot().node_count())
    }

    fn status_of(&self, node: NodeId) -> Result<NodeStatus, Refusal> {
        self.store.snapshot().node(node).map(|node| node.status).ok_or(Refusal::NoSuchNode(node))
    }

    /// Writes to the store only if the node is, or may be about to be, marked disconnected or down.
    ///
    /// A node that gets `Ok` renews its self-fencing lease, so no expiry decided before this call
    /// may go unnoticed: hence the heartbeat is recorded first, and the status read after it.
    pub async fn heartbeat(&self, node: NodeId) -> Result<Contact, SubmitError> {
        if let Some(failure) = self.store.why_given_up() {
            return Err(SubmitError::Unavailable(failure));
        }
        self.status_of(node)?;
        let ttl = self.ttl();
        let expiry_pending = self.heartbeats.record(node, ttl, self.settings.load().heartbeat.grace);
        let mut status = self.status_of(node)?;
        if expiry_pending || !status.is_connected() {
            self.store.submit(NodeCommand::Heartbeat { node }).await?;
            status = self.status_of(node)?;
        }
        Ok(Contact { ttl, status })
    }

    pub async fn report(&self, node: NodeId, updates: Vec<AllocUpdate>) -> Result<Outcome, SubmitError> {
        // The report may bring the node back, and the node then needs time to send a heartbeat.
        if self.status_of(node)? == NodeStatus::Disconnected {
            self.heartbeats.record(node, self.ttl(), self.settings.load().heartbeat.grace);
        }
        self.store.submit(NodeCommand::Report { node, updates }).await
    }

    /// Lets go of the nodes that the brake holds, in one datacenter or in all. Returns how many.
    pub async fn release_brake(
        &self,
        datacenter: Option<&str>,
        audit: &AuditInfo,
    ) -> Result<usize, SubmitError> {
        let state = self.store.snapshot();
        let commands: Vec<Command> = state
            .braked_nodes()
            .filter(|node| datacenter.is_none_or(|name| &*node.profile.datacenter == name))
            .map(|node| Command::Node(NodeCommand::LiftBrake { node: node.id }).audited(audit.clone()))
            .collect();
        let batch_size = self.settings.load().limiter.keys_per_pass.get() as usize;
        for batch in commands.chunks(batch_size) {
            self.store.submit_all(batch.to_vec()).await?;
        }
        Ok(commands.len())
    }

    /// The agents that were refused lately, and that need an operator.
    pub fn refused_agents(&self) -> Vec<RefusedAgent> {
        self.refused.needing_attention(self.heartbeats.now())
    }
}
