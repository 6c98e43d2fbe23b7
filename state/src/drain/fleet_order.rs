//! What happens next in a roll.

use std::sync::Arc;

use crate::model::{FleetDrain, FleetDrainStatus, FleetPhase, Node, NodeId, NodeStatus, State};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FleetDecision {
    Wait,
    Drain(NodeId),
    /// The node's drain is complete.
    Emptied(NodeId),
    /// The node is back after its step, or is declared off.
    Returned(NodeId),
    /// The node is not empty, although it should be. The roll pauses.
    Fail(NodeId, &'static str),
    Finish,
}

/// Looks only at the nodes that are out, and at the next one.
pub fn decide_fleet_drain(state: &State, fleet_drain: &FleetDrain) -> FleetDecision {
    let (nodes, count) = (
        |phase| state.nodes_in_phase(fleet_drain.id, phase),
        |phase| state.count_in_phase(fleet_drain.id, phase),
    );
    let is_back =
        |node: &&Arc<Node>| node.drain.is_none() && (node.status == NodeStatus::Ready || node.fenced);
    if let Some(node) = nodes(FleetPhase::Returning).find(is_back) {
        return FleetDecision::Returned(node.id);
    }
    if !fleet_drain.status.is_open() {
        return FleetDecision::Wait;
    }
    if let Some(node) = nodes(FleetPhase::Draining).find(|node| node.drain.is_none()) {
        return match node.is_drained() {
            true => FleetDecision::Emptied(node.id),
            false => FleetDecision::Fail(node.id, "its drain was cancelled, or ended with something left"),
        };
    }
    if let Some(node) = nodes(FleetPhase::Empty).find(|node| !node.is_drained()) {
        return FleetDecision::Fail(node.id, "it was put back into service before its step");
    }
    let out = count(FleetPhase::Draining)
        + count(FleetPhase::Empty)
        + fleet_drain.steps.len()
        + count(FleetPhase::Returning);
    match nodes(FleetPhase::Failed).chain(nodes(FleetPhase::Waiting)).next() {
        _ if fleet_drain.status != FleetDrainStatus::Running => FleetDecision::Wait,
        Some(next) if out < fleet_drain.max_nodes as usize => FleetDecision::Drain(next.id),
        None if out == 0 => FleetDecision::Finish,
        _ => FleetDecision::Wait,
    }
}
