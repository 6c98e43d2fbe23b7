//! What waits for something that may never come. Once that has lasted `stuck_after`, it is reported, once.

use super::{
    admission::{Admission, decide_admission, node_to_admit},
    fencing::holds_exclusive_claim,
    policy::MaintenancePolicy,
    rules::{RuleStanding, rule_standing},
    steps::step_hook,
};
use crate::model::{
    Applied, FleetDrain, FleetDrainStatus, FleetPhase, HistoryEvent, MaintenanceWait, NodeId, NodeStatus,
    State, StuckKind, Timestamp, Txn,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stall {
    pub kind: StuckKind,
    pub node: NodeId,
    /// When the wait began.
    pub since: Timestamp,
    /// For a drain, how many allocations and claims are left. While that changes, the drain is not stuck.
    pub remaining: usize,
}

impl Stall {
    fn new(kind: StuckKind, node: NodeId, since: Timestamp) -> Self {
        Self { kind, node, since, remaining: 0 }
    }
}

/// Those that have not been reported.
pub fn stalls(state: &State, policy: &MaintenancePolicy, now: Timestamp) -> Vec<Stall> {
    let mut stalls = Vec::new();
    for node in state.draining_nodes().filter_map(|id| state.node(id)) {
        let Some(drain) = node.drain else { continue };
        let remaining = state.assigned_to(node.id).count() + state.claims_on(node.id).count();
        stalls.push(Stall { remaining, ..Stall::new(StuckKind::Drain, node.id, drain.started_at) });
    }
    for node in state.silent_nodes() {
        if let Some(braked_at) = node.braked_at {
            stalls.push(Stall::new(StuckKind::Brake, node.id, braked_at));
        }
        if node.status == NodeStatus::Down && holds_exclusive_claim(state, node.id) {
            stalls.push(Stall::new(StuckKind::Claims, node.id, node.status_since));
        }
    }
    // A pause has been reported by itself.
    for fleet_drain in state.fleet_drains(..).filter(|it| it.status == FleetDrainStatus::Running) {
        stalls.extend(of_fleet_drain(state, fleet_drain, policy, now));
    }
    stalls.extend(of_rules(state, policy));
    stalls.retain(|stall| !state.is_reported_stuck(stall.kind, stall.node, stall.since));
    stalls
}

fn of_fleet_drain(
    state: &State,
    fleet_drain: &FleetDrain,
    policy: &MaintenancePolicy,
    now: Timestamp,
) -> Vec<Stall> {
    let mut phases = vec![FleetPhase::Empty, FleetPhase::Returning];
    // A hook that runs here has its own time-out.
    if step_hook(fleet_drain, policy).is_none() {
        phases.push(FleetPhase::InStep);
    }
    let out = phases.into_iter().flat_map(|phase| state.nodes_in_phase(fleet_drain.id, phase));
    let mut waits: Vec<(NodeId, Timestamp)> =
        out.filter_map(|node| Some((node.id, node.fleet_member?.since))).collect();
    if let Some(next) = node_to_admit(state, fleet_drain, now) {
        let since = match decide_admission(state, fleet_drain, next, policy, now) {
            Admission::Wait(MaintenanceWait::Undefined { .. }) => Some(fleet_drain.modified_at),
            Admission::Wait(MaintenanceWait::GateClosed { .. }) | Admission::RunGate(_) => {
                fleet_drain.closed_gate.as_ref().map(|failing| failing.since)
            }
            _ => None,
        };
        waits.extend(since.map(|since| (next.id, since)));
    }
    waits.into_iter().map(|(node, since)| Stall::new(StuckKind::FleetDrain, node, since)).collect()
}

fn of_rules(state: &State, policy: &MaintenancePolicy) -> Vec<Stall> {
    let mut stalls = Vec::new();
    for mark in state.rule_marks().filter(|mark| !mark.has_stopped_matching) {
        let Some((rule, node)) = policy.rules.get(&mark.rule).zip(state.node(mark.node)) else { continue };
        if matches!(rule_standing(state, &mark.rule, rule, node), RuleStanding::Barred(_)) {
            stalls.push(Stall::new(StuckKind::Rule, mark.node, mark.ran_at));
        }
    }
    stalls
}

/// Makes one entry for all the nodes that are stuck in the same way.
pub(super) fn report(txn: &mut Txn<'_>, stalls: &[Stall]) -> Applied {
    let mut stalls = stalls.to_vec();
    stalls.retain(|stall| !txn.is_reported_stuck(stall.kind, stall.node, stall.since));
    stalls.sort();
    for alike in stalls.chunk_by(|one, other| one.kind == other.kind) {
        let nodes: Vec<NodeId> = alike.iter().map(|stall| stall.node).collect();
        txn.record_event(HistoryEvent::Stuck(alike[0].kind), &nodes, None);
    }
    Ok(Vec::new())
}
