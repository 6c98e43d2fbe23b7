//! Keeps each node's record in line with what the host says of the node.
//!
//! | The host says | The node |
//! |---|---|
//! | up | is ready |
//! | down | is marked down by the liveness watcher, after the grace and past the brake |
//! | off | is down at once |
//! | gone | counts as down while anything is listed on it, and is then deleted |
//! | nothing, in a sync | is deleted, unless a drain needs it: the listing may be wrong, and the drain must not be lost |

use std::sync::Arc;

use super::{inventory::Dirty, observation::NodeView, projection::Projector};
use crate::{
    liveness::{lost_nodes, reconnect},
    model::{
        AllocId, HostFeed, HostLiveness, HostNode, IntentKey, Name, Node, NodeEventKind, NodeId, NodeStatus,
        Presence, Profile, Record, SecretHash, Stage, Target,
    },
};

impl Projector<'_> {
    pub fn project_feed(&mut self, dirty: &Dirty) {
        if dirty.feed_broke || !self.inventory.is_synced {
            self.mark_unsynced();
        }
        let synced_at = self.txn.host_feed().and_then(|feed| feed.synced_at);
        if self.inventory.is_synced && synced_at.is_none() {
            let synced_at = Some(self.txn.now);
            let uses_heartbeats = self.inventory.uses_heartbeats;
            self.txn.put(Record::HostFeed(HostFeed { synced_at, uses_heartbeats }));
        }
    }

    fn mark_unsynced(&mut self) {
        let feed = HostFeed { synced_at: None, uses_heartbeats: self.inventory.uses_heartbeats };
        if self.txn.host_feed() == Some(feed) {
            return;
        }
        self.txn.put(Record::HostFeed(feed));
        self.forget_evidence();
    }

    /// While the feed is broken, an empty node may get work and a fenced machine may start again, unseen.
    fn forget_evidence(&mut self) {
        let nodes: Vec<Arc<Node>> = self.txn.projected_nodes().cloned().collect();
        for node in nodes {
            self.txn.delete_intent(&IntentKey { node: node.id, target: Target::Emptiness });
            self.txn.put_node(Node { fenced: false, ..Node::clone(&node) });
            self.settle_node(node.id);
        }
    }

    pub fn project_node(&mut self, name: &Name, dirty: &Dirty) {
        let id = NodeId::named(name);
        let is_gone = dirty.gone_nodes.contains(name) || self.inventory.is_gone(name);
        let was_gone =
            self.txn.node(id).and_then(|node| node.host).is_some_and(|host| host.presence == Presence::Gone);
        match self.inventory.node(name) {
            Some(view) => self.put_known_node(id, view),
            None if is_gone || was_gone => self.put_gone_node(id, name),
            None => self.put_unknown_node(id),
        }
        self.settle_node(id);
    }

    fn put_known_node(&mut self, id: NodeId, view: &NodeView) {
        let mut node = self.txn.node_to_edit(id).unwrap_or_else(|_| self.new_node(id, &view.profile));
        let old = node.host.unwrap_or_default();
        let is_left_to_heartbeats = self.inventory.uses_heartbeats && view.liveness == HostLiveness::Down;
        let liveness = if is_left_to_heartbeats { HostLiveness::Up } else { view.liveness };
        if liveness == HostLiveness::Up && old.liveness != HostLiveness::Up {
            node.fenced = false;
        }
        // The node may have been back in between, unseen.
        if view.silent_since != old.silent_since {
            node.fenced = false;
        }
        // An observation from before a sync may be older than the cordon.
        let keeps_its_drain = node.drain.is_some() || (node.is_drained() && self.txn.awaits_sync());
        if !old.is_eligibility_pending && !keeps_its_drain {
            node.eligible = view.is_schedulable;
        }
        if node.status == NodeStatus::Initializing && liveness == HostLiveness::Up {
            node.set_status(NodeStatus::Ready, self.txn.now);
        }
        node.profile = view.profile.clone();
        node.host = Some(HostNode {
            presence: Presence::Known,
            liveness,
            is_schedulable: view.is_schedulable,
            silent_since: view.silent_since,
            replaces_lost_work: view.replaces_lost_work,
            ..old
        });
        self.txn.put_node(node);
    }

    fn new_node(&self, id: NodeId, profile: &Arc<Profile>) -> Node {
        Node {
            id,
            secret: SecretHash::NONE,
            session: None,
            profile: profile.clone(),
            status: NodeStatus::Initializing,
            status_since: self.txn.now,
            braked_at: None,
            fenced: false,
            eligible: true,
            drain: None,
            last_drain: None,
            fleet_member: None,
            host: Some(HostNode::default()),
            events: Vec::new(),
            create_index: self.txn.index,
            modify_index: self.txn.index,
        }
    }

    /// That a node is gone does not prove that its machine is off, so what is still on it is lost in the usual way.
    fn put_gone_node(&mut self, id: NodeId, name: &Name) {
        if !self.inventory.has_anything_on(name) {
            return self.delete_node(id);
        }
        let profile = || Arc::new(Profile { name: name.clone(), ..Profile::default() });
        let mut node = self.txn.node_to_edit(id).unwrap_or_else(|_| self.new_node(id, &profile()));
        let host = node.host.get_or_insert_default();
        host.presence = Presence::Gone;
        if host.liveness == HostLiveness::Up {
            host.liveness = HostLiveness::Down;
        }
        self.txn.put_node(node);
    }

    fn put_unknown_node(&mut self, id: NodeId) {
        let Ok(mut node) = self.txn.node_to_edit(id) else { return };
        if !self.is_still_needed(&node) {
            return self.delete_node(id);
        }
        node.host.get_or_insert_default().presence = Presence::Unknown;
        if node.status != NodeStatus::Down {
            node.set_status(NodeStatus::Initializing, self.txn.now);
            node.braked_at = None;
        }
        self.txn.put_node(node);
    }

    /// For a node that no observation describes.
    fn is_still_needed(&self, node: &Node) -> bool {
        if node.status == NodeStatus::Down && self.inventory.has_anything_on(&node.profile.name) {
            return true;
        }
        !self.inventory.is_synced || node.drain.is_some() || self.txn.fleet_drain_holding(node).is_some()
    }

    fn delete_node(&mut self, id: NodeId) {
        let intents: Vec<IntentKey> = self.txn.intents_on(id).map(|intent| intent.key()).collect();
        for key in &intents {
            self.txn.delete_intent(key);
        }
        self.set_projected(id, false);
        self.txn.delete_node(id);
        self.refresh_allocs(id);
    }

    /// Derives all that follows from the node's record, after an observation or a command has changed it.
    pub fn settle_node(&mut self, id: NodeId) {
        let Some(node) = self.txn.node(id).cloned() else { return };
        self.follow_liveness(&node);
        let Ok(mut node) = self.txn.node_to_edit(id) else { return };
        let is_pending = self.is_eligibility_pending(&node);
        if let Some(host) = &mut node.host {
            host.is_eligibility_pending = is_pending;
            if let Some(drain) = node.drain {
                host.drain_covers_system = !drain.spec.ignore_system_jobs;
            }
        }
        self.txn.put_node(node);
        self.set_projected(id, self.must_be_projected(id));
        self.refresh_allocs(id);
        let Ok(mut node) = self.txn.node_to_edit(id) else { return };
        self.project_attachments(&node);
        // A release that may still land counts against whichever allocation has the claim now.
        let claimants: Vec<AllocId> = self.txn.claims_on(id).map(|(_, claimant, _)| claimant).collect();
        for claimant in claimants {
            self.txn.refresh_host_alloc(claimant);
        }
        if self.has_taken_work_since_its_drain(&node)
            && let Some(last) = &mut node.last_drain
        {
            last.is_outdated = true;
            self.txn.put_node(node);
            self.set_projected(id, self.must_be_projected(id));
        }
    }

    fn follow_liveness(&mut self, node: &Node) {
        let Some(host) = node.host.filter(|host| host.presence == Presence::Known) else { return };
        if host.liveness == HostLiveness::Off && node.status != NodeStatus::Down {
            // This fails only for a node that does not exist.
            let _ = lost_nodes::mark_disconnected_or_down(&mut self.txn, node.clone());
        }
        if host.liveness != HostLiveness::Up || node.status == NodeStatus::Ready {
            return;
        }
        let mut node = node.clone();
        if !node.status.is_connected() {
            if node.fenced || self.inventory.uses_heartbeats {
                return;
            }
            reconnect(&mut self.txn, &mut node, NodeEventKind::Reconnected);
        }
        // The host reports on the allocations itself, so there is no report of the node's to wait for.
        node.set_status(NodeStatus::Ready, self.txn.now);
        self.txn.put_node(node);
    }

    fn is_eligibility_pending(&self, node: &Node) -> bool {
        let Some(host) = node.host else { return false };
        if self.txn.intent_at(node.id, Target::Eligibility).is_some() {
            return true;
        }
        let is_up_to_date = host.presence == Presence::Known && !self.txn.awaits_sync();
        if is_up_to_date && host.is_schedulable == node.eligible {
            return false;
        }
        host.is_eligibility_pending || node.drain.is_some()
    }

    fn must_be_projected(&self, id: NodeId) -> bool {
        let Some(node) = self.txn.node(id) else { return false };
        node.drain.is_some()
            || node.is_drained()
            || node.status == NodeStatus::Down
            || node.host.is_some_and(|host| host.is_eligibility_pending)
            || node.host.is_some_and(|host| host.presence == Presence::Gone)
            || self.txn.intents_on(id).next().is_some()
    }

    pub fn set_projected(&mut self, id: NodeId, is_projected: bool) {
        if self.txn.node(id).and_then(|node| node.host).is_none_or(|host| host.is_projected == is_projected) {
            return;
        }
        let Ok(mut node) = self.txn.node_to_edit(id) else { return };
        node.host = node.host.map(|host| HostNode { is_projected, ..host });
        self.txn.put_node(node);
        self.project_contents(id);
    }

    fn refresh_allocs(&mut self, node: NodeId) {
        let allocs: Vec<AllocId> = self.txn.allocs_on(node).map(|alloc| alloc.id).collect();
        for id in allocs {
            self.txn.refresh_host_alloc(id);
        }
    }

    /// A host may place work on a node in spite of its cordon. The node then no longer counts as drained.
    fn has_taken_work_since_its_drain(&self, node: &Node) -> bool {
        if self.txn.awaits_sync() || !node.is_drained() {
            return false;
        }
        let covers_system = node.host.is_some_and(|host| host.drain_covers_system);
        let is_covered = |stage: Stage| covers_system || stage <= Stage::WorkClaims;
        self.txn.assigned_to(node.id).any(|alloc| is_covered(alloc.stage()))
            || self.txn.claims_on(node.id).any(|(.., claim)| is_covered(claim.stage))
    }
}
