//! What happens next in a fleet drain.

use crate::model::{FleetDrain, FleetDrainStatus, FleetPhase, HostLiveness, Node, NodeId, NodeStatus, State};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FleetDecision {
    Wait,
    Drain(NodeId),
    /// The node's drain is complete.
    Emptied(NodeId),
    /// The node is back after its step, and the host must let it take work again.
    Uncordon(NodeId),
    /// The node is back after its step, or is declared off.
    Returned(NodeId),
    /// The node is not empty, although it should be. The fleet drain pauses.
    Fail(NodeId, &'static str),
    Finish,
}

/// Looks only at the nodes that are out, and at the next one.
pub fn decide_fleet_drain(state: &State, fleet_drain: &FleetDrain) -> FleetDecision {
    let nodes_in = |phase| state.nodes_in_phase(fleet_drain.id, phase);
    if state.awaits_sync() {
        return FleetDecision::Wait;
    }
    if let Some(decision) = nodes_in(FleetPhase::Returning).find_map(|node| decide_return(node)) {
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
    if fleet_drain.status != FleetDrainStatus::Running {
        return FleetDecision::Wait;
    }
    let out = nodes_out_of_service(state, fleet_drain);
    match nodes_in(FleetPhase::Failed).chain(nodes_in(FleetPhase::Waiting)).next() {
        Some(next) if out < fleet_drain.max_nodes as usize => FleetDecision::Drain(next.id),
        None if out == 0 => FleetDecision::Finish,
        _ => FleetDecision::Wait,
    }
}

fn decide_return(node: &Node) -> Option<FleetDecision> {
    if node.drain.is_some() {
        return None;
    }
    if node.fenced {
        return Some(FleetDecision::Returned(node.id));
    }
    if node.status != NodeStatus::Ready {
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

/// Steps are counted instead of the nodes that are in one, since a step may outlast its node.
fn nodes_out_of_service(state: &State, fleet_drain: &FleetDrain) -> usize {
    let count = |phase| state.count_in_phase(fleet_drain.id, phase);
    count(FleetPhase::Draining)
        + count(FleetPhase::Empty)
        + fleet_drain.steps.len()
        + count(FleetPhase::Returning)
}
