//! Whether a fleet drain's next node may begin. In this order, it needs:
//!
//! 1. a server whose configuration has all that the fleet drain names;
//! 2. for a rule's fleet drain, to still match the rule and be in service;
//! 3. an open window;
//! 4. for a rule's fleet drain, a place within the limit that all rules share;
//! 5. a success of the gate, which is run for this node.

use super::policy::MaintenancePolicy;
use crate::{
    drain::{FleetDecision, decide_fleet_drain, fleet_drains, nodes_out_of_service},
    model::{
        Applied, FleetDrain, FleetDrainId, FleetOptions, FleetPhase, HookOutcome, HookPurpose, HookRun, Key,
        MaintenanceWait, Name, Node, NodeId, State, Timestamp, Txn,
    },
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Admission {
    Wait(MaintenanceWait),
    /// The rule no longer wants the node, which leaves the fleet drain.
    Drop,
    RunGate(Name),
    Begin,
}

/// The node whose turn it is.
pub fn node_to_admit<'s>(state: &'s State, fleet_drain: &FleetDrain, now: Timestamp) -> Option<&'s Node> {
    let FleetDecision::Admit(node) = decide_fleet_drain(state, fleet_drain, now) else { return None };
    Some(state.node(node)?)
}

pub fn decide_admission(
    state: &State,
    fleet_drain: &FleetDrain,
    node: &Node,
    policy: &MaintenancePolicy,
    now: Timestamp,
) -> Admission {
    let options = &fleet_drain.options;
    if let Some(wait) = undefined_name(options, policy) {
        return Admission::Wait(wait);
    }
    if is_no_longer_wanted(fleet_drain, node, policy) {
        return Admission::Drop;
    }
    if let Some(wait) = window_wait(state, options, policy, now) {
        return Admission::Wait(wait);
    }
    if options.rule.is_some() && nodes_out_by_rules(state, fleet_drain) >= policy.max_rule_nodes as usize {
        return Admission::Wait(MaintenanceWait::RuleLimit { limit: policy.max_rule_nodes });
    }
    let Some(gate) = options.gate.clone() else { return Admission::Begin };
    match &fleet_drain.closed_gate {
        Some(failing) if now < failing.retry_at => {
            Admission::Wait(MaintenanceWait::GateClosed { gate, failing: failing.clone() })
        }
        _ => Admission::RunGate(gate),
    }
}

fn undefined_name(options: &FleetOptions, policy: &MaintenancePolicy) -> Option<MaintenanceWait> {
    let undefined = |section, name: &Name| Some(MaintenanceWait::Undefined { section, name: name.clone() });
    if let Some(rule) = options.rule.as_ref().filter(|rule| !policy.rules.contains_key(*rule)) {
        return undefined("rules", rule);
    }
    if let Some(hook) = options.hook.iter().chain(&options.gate).find(|it| !policy.hooks.contains_key(*it)) {
        return undefined("hooks", hook);
    }
    let window = options.window.as_ref().filter(|window| !policy.windows.contains_key(*window))?;
    undefined("windows", window)
}

fn is_no_longer_wanted(fleet_drain: &FleetDrain, node: &Node, policy: &MaintenancePolicy) -> bool {
    let Some(rule) = fleet_drain.options.rule.as_ref().and_then(|name| policy.rules.get(name)) else {
        return false;
    };
    // It has failed, and an operator has asked for another try.
    if has_been_taken_out(node) {
        return false;
    }
    !node.takes_work() || !rule.selector.matches(&node.profile)
}

/// For a node of a rule's fleet drain. One with no boot ID fails before it is ever taken out of service.
fn has_been_taken_out(node: &Node) -> bool {
    !node.is_to_be_drained() && node.fleet_member.is_some_and(|member| member.was_eligible)
}

pub(super) fn window_wait(
    state: &State,
    options: &FleetOptions,
    policy: &MaintenancePolicy,
    now: Timestamp,
) -> Option<MaintenanceWait> {
    let window = options.window.clone()?;
    let opening = policy.windows.get(&window)?.opening_from(state.time_of_day(now));
    let opens_at = opening.map_or(Timestamp::MAX, |opening| state.clock_offset().timestamp(opening.opens));
    (now < opens_at).then_some(MaintenanceWait::WindowClosed { window, opens_at })
}

/// A failed node counts, unless it never began. Those of `asking` do not, since they are its next nodes.
fn nodes_out_by_rules(state: &State, asking: &FleetDrain) -> usize {
    let mut out = 0;
    for fleet_drain in state.fleet_drains(..).filter(|it| it.options.rule.is_some()) {
        let nodes_in = |phase| state.nodes_in_phase(fleet_drain.id, phase);
        if fleet_drain.status.is_open() {
            out += nodes_out_of_service(state, fleet_drain);
            if fleet_drain.id != asking.id {
                out += nodes_in(FleetPhase::Failed).filter(|node| has_been_taken_out(node)).count();
            }
        } else {
            // A step that was running at the cancellation goes on, and so does the reboot after it.
            out += fleet_drain.steps.len();
            out += nodes_in(FleetPhase::Returning).filter(|node| !node.eligible).count();
        }
    }
    out
}

/// Takes the fleet drain's next node as far as it may go. `gate` is the outcome of a run of the gate for that node.
pub(super) fn admit(
    txn: &mut Txn<'_>,
    id: FleetDrainId,
    gate: Option<(NodeId, &HookOutcome)>,
    policy: &MaintenancePolicy,
) -> Applied {
    let mut evals = fleet_drains::advance(txn, id)?;
    let mut unused_gate = gate;
    loop {
        let fleet_drain = fleet_drains::to_edit(txn, id)?;
        let Some(node) = node_to_admit(txn, &fleet_drain, txn.now).cloned() else { return Ok(evals) };
        match decide_admission(txn, &fleet_drain, &node, policy, txn.now) {
            Admission::Wait(_) => return Ok(evals),
            Admission::Drop => {
                txn.put_node(Node { fleet_member: None, ..node });
                txn.put_fleet_drain(FleetDrain { size: fleet_drain.size.saturating_sub(1), ..fleet_drain });
            }
            Admission::Begin => evals.extend(fleet_drains::drain_member(txn, &fleet_drain, node.id)?),
            Admission::RunGate(gate) => {
                let run = unused_gate.take().filter(|(run_for, _)| *run_for == node.id);
                let Some((_, outcome)) = run else { return Ok(evals) };
                evals.extend(apply_gate(txn, fleet_drain, node.id, gate, outcome, policy)?);
            }
        }
        evals.extend(fleet_drains::advance(txn, id)?);
    }
}

fn apply_gate(
    txn: &mut Txn<'_>,
    fleet_drain: FleetDrain,
    node: NodeId,
    gate: Name,
    outcome: &HookOutcome,
    policy: &MaintenancePolicy,
) -> Applied {
    let Some(why) = &outcome.failure else {
        if txn.hook_run(node, HookPurpose::Gate).is_some() {
            txn.delete(&Key::HookRun(node, HookPurpose::Gate));
        }
        return fleet_drains::drain_member(txn, &fleet_drain, node);
    };
    txn.put_hook_run(HookRun {
        node: txn.named_node(node),
        purpose: HookPurpose::Gate,
        hook: gate,
        fleet_drain: Some(fleet_drain.id),
        ended_at: txn.now,
        outcome: outcome.clone(),
    });
    let failing = policy.gate_retry.after_failure(fleet_drain.closed_gate.as_ref(), why, txn.now);
    txn.put_fleet_drain(FleetDrain { closed_gate: Some(failing), ..fleet_drain });
    Ok(Vec::new())
}
