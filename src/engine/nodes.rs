//! Calls about nodes: what a host reports for its machines, and what an operator decides about them.

use std::time::Duration;

use unmoor_state::{
    liveness::NodeCommand,
    model::{NodeId, SecretHash, Topic},
};

use super::Engine;
use crate::{
    api::{Assignment, Error, Node, NodeSummary, Report, attach::Observation, lookup},
    operator,
};

/// No header can hold a newline, so nobody can speak for a host's node over HTTP.
const HOST_NODE_SECRET: &str = "\n";

impl Engine {
    /// Adds a node, or changes or revives the one of that name. Returns its TTL, as [`Self::heartbeat`] does.
    pub async fn register_node(&self, node: Node) -> Result<Duration, Error> {
        self.require_standalone("register_node", "describe the node with `Engine::observe`")?;
        let id = NodeId::named(&node.name);
        let secret = SecretHash::of(HOST_NODE_SECRET);
        let profile = node.into_profile();
        let contact = self
            .while_leading(|context| async move { context.nodes.register(id, secret, profile).await })
            .await?;
        Ok(contact.map_err(Error::unsubmitted)?.ttl)
    }

    /// Says that the node is alive, and returns its TTL. Call it again after half of that.
    ///
    /// After a silence, [report](Self::report) on all of the node's allocations; it takes no work until then.
    ///
    /// An attached engine takes heartbeats only with `[attach] heartbeats = true`.
    pub async fn heartbeat(&self, node: &str) -> Result<Duration, Error> {
        if !self.shared.config.settings.attach.heartbeats {
            self.require_standalone(
                "heartbeat",
                "report the node's state with `Engine::observe`, or set `[attach] heartbeats = true`",
            )?;
        }
        // A heartbeat waits for the writer only if its node may be among the observations that are still queued.
        let id = match self.node_id(node) {
            Ok(id) => id,
            Err(_) => self.observed_node_id(node).await?,
        };
        let state = self.state()?;
        let contact = self.while_leading(|context| async move { context.nodes.heartbeat(id).await }).await?;
        Ok(contact.map_err(|error| Error::unsubmitted_in(&state, error))?.ttl)
    }

    /// Waits until the node's list has changed after `index`, and returns it with the next index. Begin with 0.
    ///
    /// Stop whatever is not listed at all, and let it end before starting anything new.
    pub async fn assignments(&self, node: &str, index: u64) -> Result<(Vec<Assignment>, u64), Error> {
        self.require_standalone("assignments", "it asks for work through `Orchestrator::perform`")?;
        let id = self.node_id(node)?;
        let state = self.changed(Topic::Assignments(id), index).await?;
        let assignments = state.assigned_to(id).map(|alloc| Assignment::of(&state, alloc)).collect();
        Ok((assignments, state.index_of(&Topic::Assignments(id))))
    }

    /// Stores what the node says of these allocations, each named by its ID.
    pub async fn report(&self, node: &str, reports: &[(&str, Report)]) -> Result<(), Error> {
        self.require_standalone("report", "describe the allocations with `Engine::observe`")?;
        let id = self.node_id(node)?;
        let updates =
            reports.iter().map(|(alloc, report)| report.into_update(alloc)).collect::<Result<_, Error>>()?;
        self.leading()?.nodes.report(id, updates).await.map(drop).map_err(Error::unsubmitted)
    }

    /// Whether the node takes new work. A drained node does not until this says so.
    pub async fn set_eligible(&self, node: &str, eligible: bool) -> Result<(), Error> {
        self.submit(NodeCommand::SetEligibility { node: self.observed_node_id(node).await?, eligible }).await
    }

    /// Forgets a node. That says nothing of the machine; see [`Self::fence`].
    pub async fn purge_node(&self, node: &str) -> Result<(), Error> {
        let node = lookup::node(&*self.observed_state().await?, node, lookup::CAREFUL_PREFIX)?;
        let context = self.leading()?;
        if context.store.feed().is_none() {
            return self.submit(NodeCommand::Purge { node: node.id }).await;
        }
        self.observe(Observation::node_gone(&node.profile.name))?;
        context.store.flush_feed().await.map_err(Error::unsubmitted)
    }

    /// Gives up on the nodes that the brake holds, so that their work is replaced. Returns how many.
    pub async fn release_brake(&self) -> Result<usize, Error> {
        self.observed_state().await?;
        self.leading()?.nodes.release_brake(None, &self.audit("")).await.map_err(Error::unsubmitted)
    }

    /// Every node.
    pub fn nodes(&self) -> Result<Vec<NodeSummary>, Error> {
        let state = self.state()?;
        Ok(state.nodes(..).map(|node| NodeSummary::of(&state, node)).collect())
    }

    /// Declares that a machine is powered off, as a cloud's termination hook would.
    ///
    /// The node is down at once and its work is replaced, past any disconnect window, self-fencing
    /// countdown or brake. If the machine is in fact running, its work then runs twice. `node` is
    /// a name, an ID or the first eight digits of one, or if attached the host's ID; `reason` goes into the node's events and the history.
    ///
    /// Of several servers only the leader can do this; the others give [`ErrorKind::Unavailable`](crate::api::ErrorKind::Unavailable).
    pub async fn fence(&self, node: &str, reason: &str) -> Result<(), Error> {
        self.shared.lifecycle.check_running()?;
        operator::fence(&self.leader_state.context(), node, self.audit(reason)).await.map(drop)
    }
}
