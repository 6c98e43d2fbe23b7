//! What happens next in a roll.

use std::sync::Arc;

use crate::{Node, NodeId, NodeStatus, Roll, RollStatus, State, TurnPhase};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RollDecision {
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
pub fn decide_roll(state: &State, roll: &Roll) -> RollDecision {
    let (nodes, count) =
        (|phase| state.nodes_in_turn(roll.id, phase), |phase| state.count_in_turn(roll.id, phase));
    let is_back =
        |node: &&Arc<Node>| node.drain.is_none() && (node.status == NodeStatus::Ready || node.fenced);
    if let Some(node) = nodes(TurnPhase::Returning).find(is_back) {
        return RollDecision::Returned(node.id);
    }
    if !roll.status.is_open() {
        return RollDecision::Wait;
    }
    if let Some(node) = nodes(TurnPhase::Draining).find(|node| node.drain.is_none()) {
        return match node.is_drained() {
            true => RollDecision::Emptied(node.id),
            false => RollDecision::Fail(node.id, "its drain was cancelled, or ended with something left"),
        };
    }
    if let Some(node) = nodes(TurnPhase::Empty).find(|node| !node.is_drained()) {
        return RollDecision::Fail(node.id, "it was put back into service before its step");
    }
    let out =
        count(TurnPhase::Draining) + count(TurnPhase::Empty) + roll.steps.len() + count(TurnPhase::Returning);
    match nodes(TurnPhase::Failed).chain(nodes(TurnPhase::Waiting)).next() {
        _ if roll.status != RollStatus::Running => RollDecision::Wait,
        Some(next) if out < roll.max_nodes as usize => RollDecision::Drain(next.id),
        None if out == 0 => RollDecision::Finish,
        _ => RollDecision::Wait,
    }
}
