//! What happens next in a fleet drain.

use crate::model::{
    FleetDrain, FleetDrainStatus, FleetPhase, HostLiveness, Node, NodeId, NodeStatus, State, Timestamp,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FleetDecision {
    Wait,
    Drain(NodeId),
    /// It is the node's turn, but its window, its gate and its rule must let it begin. `maintenance` decides that.
    Admit(NodeId),
    /// The node's drain is complete.
    Emptied(NodeId),
    /// The node is back after its step, and the host must let it take work again.
    Uncordon(NodeId),
    /// The node is back after its step, or is declared off.
    Returned(NodeId),
    /// The node has been back for long enough.
    Soaked(NodeId),
    /// The node is not as it should be. The fleet drain pauses.
    Fail(NodeId, &'static str),
    Finish,
}

pub(super) const NO_BOOT_ID: &str = "it reports no boot ID, so a reboot cannot be proved; upgrade its agent, or have it set the meta key boot_id";

/// Looks only at the nodes that are out, and at the next one.
pub fn decide_fleet_drain(state: &State, fleet_drain: &FleetDrain, now: Timestamp) -> FleetDecision {
    let nodes_in = |phase| state.nodes_in_phase(fleet_drain.id, phase);
    if state.awaits_sync() {
        return FleetDecision::Wait;
    }
    if let Some(decision) = nodes_in(FleetPhase::Returning).find_map(|node| decide_return(node)) {
        return decision;
    }
    if let Some(decision) = nodes_in(FleetPhase::Soaking).find_map(|node| decide_soak(fleet_drain, node, now))
    {
        return decision;
    }
    if !fleet_drain.status.is_open() {
        return FleetDecision::Wait;
    }
    if let Some(node) = nodes_in(FleetPhase::Draining).find(|node| node.drain.is_none()) {
        if node.is_drained() {
            return FleetDecision::Emptied(node.id);
        }
        return FleetDecision::Fail(node.id, "its drain was cancelled, or ended with something left");
    }
    if let Some(node) = nodes_in(FleetPhase::Empty).find(|node| !node.is_drained()) {
        return FleetDecision::Fail(node.id, "it was put back into service before its step");
    }
    decide_next_node(state, fleet_drain).unwrap_or(FleetDecision::Wait)
}

/// When the next of the fleet drain's nodes has been back for long enough.
pub fn next_soak_end(state: &State, fleet_drain: &FleetDrain, now: Timestamp) -> Option<Timestamp> {
    let soaking = state.nodes_in_phase(fleet_drain.id, FleetPhase::Soaking);
    soaking.filter_map(|node| soak_end(fleet_drain, node)).filter(|end| now < *end).min()
}

pub(crate) fn soak_end(fleet_drain: &FleetDrain, node: &Node) -> Option<Timestamp> {
    Some(node.fleet_member?.since + fleet_drain.options.soak)
}

fn decide_next_node(state: &State, fleet_drain: &FleetDrain) -> Option<FleetDecision> {
    if fleet_drain.status != FleetDrainStatus::Running {
        return None;
    }
    let nodes_in = |phase| state.nodes_in_phase(fleet_drain.id, phase);
    let out = nodes_out_of_service(state, fleet_drain);
    let Some(next) = nodes_in(FleetPhase::Failed).chain(nodes_in(FleetPhase::Waiting)).next() else {
        return (out == 0).then_some(FleetDecision::Finish);
    };
    let domain = next.fleet_member?.domain;
    let is_in_current_domain = domain == fleet_drain.current_domain.as_ref().map(|current| current.domain);
    if out > 0 && !is_in_current_domain {
        return None;
    }
    if out >= domain.map_or(fleet_drain.max_nodes, |domain| domain.max_nodes) as usize {
        return None;
    }
    if fleet_drain.options.expects_reboot && next.profile.boot().is_none() {
        return Some(FleetDecision::Fail(next.id, NO_BOOT_ID));
    }
    if fleet_drain.options.needs_admission() {
        return Some(FleetDecision::Admit(next.id));
    }
    Some(FleetDecision::Drain(next.id))
}

fn decide_return(node: &Node) -> Option<FleetDecision> {
    if node.drain.is_some() {
        return None;
    }
    if node.fenced {
        return Some(FleetDecision::Returned(node.id));
    }
    if node.status != NodeStatus::Ready || node.awaits_reboot() {
        return None;
    }
    let Some(host) = node.host else { return Some(FleetDecision::Returned(node.id)) };
    if host.liveness != HostLiveness::Up {
        return None;
    }
    // A host's node is out of service until the host is seen to take work on it again.
    let was_eligible = node.fleet_member.is_some_and(|member| member.was_eligible);
    if !was_eligible || host.is_schedulable {
        return Some(FleetDecision::Returned(node.id));
    }
    (!node.eligible).then_some(FleetDecision::Uncordon(node.id))
}

fn decide_soak(fleet_drain: &FleetDrain, node: &Node, now: Timestamp) -> Option<FleetDecision> {
    if !fleet_drain.status.is_open() {
        return Some(FleetDecision::Soaked(node.id));
    }
    if !node.status.is_connected() {
        return Some(FleetDecision::Fail(node.id, "it went silent soon after it had come back"));
    }
    let is_reported_up = node.host.is_none_or(|host| host.liveness == HostLiveness::Up);
    let is_over = soak_end(fleet_drain, node)? <= now;
    (is_over && is_reported_up).then_some(FleetDecision::Soaked(node.id))
}

/// Steps are counted instead of the nodes that are in one, since a step may outlast its node.
pub(crate) fn nodes_out_of_service(state: &State, fleet_drain: &FleetDrain) -> usize {
    let count = |phase| state.count_in_phase(fleet_drain.id, phase);
    count(FleetPhase::Draining)
        + count(FleetPhase::Empty)
        + fleet_drain.steps.len()
        + count(FleetPhase::Returning)
        + count(FleetPhase::Soaking)
}
