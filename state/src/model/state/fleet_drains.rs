//! Fleet drains, and where their nodes stand.

use std::{ops::RangeBounds, sync::Arc};

use crate::model::{
    Alloc, FleetDrain, FleetDrainId, FleetDrainStatus, FleetPhase, HistoryEvent, Node, NodeId, NodeStatus,
    Record, Refusal, Stage, State, Txn,
};

impl State {
    pub fn fleet_drain(&self, id: FleetDrainId) -> Option<&Arc<FleetDrain>> {
        self.fleet_drains.get(&id)
    }

    pub fn fleet_drains(
        &self,
        range: impl RangeBounds<FleetDrainId>,
    ) -> impl Iterator<Item = &Arc<FleetDrain>> {
        self.fleet_drains.range(range).map(|(_, fleet_drain)| fleet_drain)
    }

    /// In the order of their failure domains, and then of their names.
    pub fn nodes_in_phase(
        &self,
        fleet_drain: FleetDrainId,
        phase: FleetPhase,
    ) -> impl Iterator<Item = &Arc<Node>> {
        self.derived.fleet_members.get(&(fleet_drain, phase)).filter_map(|(.., id)| self.node(*id))
    }

    pub fn count_in_phase(&self, fleet_drain: FleetDrainId, phase: FleetPhase) -> usize {
        self.derived.fleet_members.count(&(fleet_drain, phase))
    }

    /// Whether the deadline of one of the fleet drain's drains is suspended, to keep a budget.
    pub fn is_held_by_budget(&self, fleet_drain: FleetDrainId) -> bool {
        let mut drains = self.nodes_in_phase(fleet_drain, FleetPhase::Draining).filter_map(|node| node.drain);
        drains.any(|drain| drain.is_deadline_suspended())
    }

    /// If a fleet drain is going to drain the node, how many nodes that fleet drain has brought back.
    pub fn returns_before(&self, node: &Node) -> Option<usize> {
        if !node.is_to_be_drained() {
            return None;
        }
        let member = node.fleet_member?;
        // With no step, a node that is done stays out.
        if !self.fleet_drain(member.fleet_drain)?.has_step {
            return Some(0);
        }
        Some(self.count_in_phase(member.fleet_drain, FleetPhase::Done))
    }

    /// Whether the node is drained, and no work has turned up on it since, as lost allocations do when their
    /// node returns.
    pub fn is_emptied(&self, node: &Node) -> bool {
        let is_gone = |alloc: &Arc<Alloc>| node.status == NodeStatus::Down && alloc.has_ended();
        node.is_drained()
            && !self.awaits_sync()
            && !node.is_missing()
            && node.unlisted_work().is_none()
            && self.assigned_in(node.id, Stage::Work).all(is_gone)
    }

    /// Refuses to give work to a machine that a hook is working on, or has told to reboot.
    pub(crate) fn check_no_hook_is_under_way(&self, id: NodeId) -> Result<(), Refusal> {
        let Some(node) = self.node(id).filter(|node| !node.eligible) else { return Ok(()) };
        let Some(fleet_drain) = self.fleet_drain_holding(node) else { return Ok(()) };
        let is_under_way = match node.fleet_member.map(|member| member.phase) {
            Some(FleetPhase::InStep) => true,
            Some(FleetPhase::Returning) => node.awaits_reboot(),
            _ => false,
        };
        if fleet_drain.options.hook.is_none() || !is_under_way {
            return Ok(());
        }
        Err(Refusal::Conflict(format!(
            "the hook of fleet drain {} may be about to take node {} down; the node is put back once that is over, so \
             wait, or cancel the fleet drain first",
            fleet_drain.id.short(),
            node.profile.shown_name()
        )))
    }

    /// The open fleet drain that is not yet done with the node.
    pub fn fleet_drain_holding(&self, node: &Node) -> Option<&Arc<FleetDrain>> {
        let member = node.fleet_member.filter(|member| member.phase != FleetPhase::Done)?;
        self.fleet_drain(member.fleet_drain).filter(|fleet_drain| fleet_drain.status.is_open())
    }
}

impl Txn<'_> {
    pub fn put_fleet_drain(&mut self, fleet_drain: FleetDrain) {
        let old = self.fleet_drain(fleet_drain.id).map(Arc::as_ref);
        if old == Some(&fleet_drain) {
            return;
        }
        if let Some(event) = old.and_then(|old| change_of_status(old, &fleet_drain)) {
            self.record_event(event, &[], Some(fleet_drain.id));
        }
        self.put(Record::FleetDrain(
            FleetDrain { modified_at: self.now, modify_index: self.index, ..fleet_drain }.into(),
        ));
    }
}

fn change_of_status(old: &FleetDrain, new: &FleetDrain) -> Option<HistoryEvent> {
    let resumed = HistoryEvent::FleetResumed { overrides_budgets: new.overrides_budgets };
    let has_released_its_rule = old.holds_rule && !new.holds_rule;
    if has_released_its_rule || old.overrides_budgets != new.overrides_budgets {
        return Some(resumed);
    }
    if old.status == new.status {
        return None;
    }
    Some(match &new.status {
        FleetDrainStatus::Running => resumed,
        FleetDrainStatus::Paused(why) => HistoryEvent::FleetPaused { why: why.clone() },
        FleetDrainStatus::Complete => HistoryEvent::FleetComplete { size: new.size },
        FleetDrainStatus::Canceled => HistoryEvent::FleetCanceled,
    })
}
