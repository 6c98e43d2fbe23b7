//! A hook as a fleet drain's step. Its start is stored before it runs, so no crash can make it run twice.

use std::sync::Arc;

use super::policy::{Hook, MaintenancePolicy};
use crate::{
    drain::{StepStatus, fleet_drains, fleet_steps},
    model::{
        Applied, FleetDrain, FleetDrainId, FleetPhase, HookOutcome, HookPurpose, HookRun, Name, NodeId,
        Record, Refusal, RuleMark, State, Txn,
    },
};

/// `None` also if this server lacks the hook. It then leaves the steps to a server that has it.
pub fn step_hook(fleet_drain: &FleetDrain, policy: &MaintenancePolicy) -> Option<(Name, Arc<Hook>)> {
    let name = fleet_drain.options.hook.as_ref()?;
    Some((name.clone(), policy.hooks.get(name)?.clone()))
}

/// The nodes whose hook may begin, and those whose hook has begun and has no result yet.
pub fn nodes_due_a_step(state: &State, fleet_drain: &FleetDrain, policy: &MaintenancePolicy) -> Vec<NodeId> {
    if step_hook(fleet_drain, policy).is_none() {
        return Vec::new();
    }
    let empty = state.nodes_in_phase(fleet_drain.id, FleetPhase::Empty).map(|node| node.id);
    let ready = empty.filter(|node| fleet_steps::may_begin_step(state, fleet_drain, *node));
    ready.chain(fleet_drain.steps.keys().copied()).collect()
}

pub(super) fn begin(txn: &mut Txn<'_>, id: FleetDrainId, node: NodeId, run: u64) -> Applied {
    let evals = fleet_steps::report_step(txn, id, node, &StepStatus::Begun { runner: run })?;
    if let Some(rule) = fleet_drains::to_edit(txn, id)?.options.rule {
        txn.put(Record::RuleMark(
            RuleMark { node, rule, ran_at: txn.now, has_stopped_matching: false }.into(),
        ));
    }
    Ok(evals)
}

pub(super) fn end(
    txn: &mut Txn<'_>,
    id: FleetDrainId,
    node: NodeId,
    run: u64,
    outcome: &HookOutcome,
) -> Applied {
    let hook = running_hook(txn, id, node, run)?;
    let status = match &outcome.failure {
        None => StepStatus::Done,
        Some(why) => StepStatus::Failed(format!("hook {hook} failed: {why}")),
    };
    txn.put_hook_run(HookRun {
        node: txn.named_node(node),
        purpose: HookPurpose::Step,
        hook,
        fleet_drain: Some(id),
        ended_at: txn.now,
        outcome: outcome.clone(),
    });
    fleet_steps::report_step(txn, id, node, &status)
}

/// The server that ran the hook is gone, and nothing tells how far the hook got.
pub(super) fn lose(
    txn: &mut Txn<'_>,
    id: FleetDrainId,
    node: NodeId,
    run: u64,
    policy: &MaintenancePolicy,
) -> Applied {
    let hook = running_hook(txn, id, node, run)?;
    if policy.hooks.get(&hook).is_some_and(|hook| hook.is_safe_to_repeat) {
        return fleet_steps::repeat_step(txn, id, node);
    }
    let why = format!("the outcome of hook {hook} is unknown, since its server stopped or lost the lead");
    fleet_steps::report_step(txn, id, node, &StepStatus::Failed(why))
}

/// Refuses a result that is not of the node's present run.
fn running_hook(txn: &Txn<'_>, id: FleetDrainId, node: NodeId, run: u64) -> Result<Name, Refusal> {
    let fleet_drain = fleet_drains::to_edit(txn, id)?;
    match fleet_drain.options.hook {
        Some(hook) if fleet_drain.steps.get(&node) == Some(&run) => Ok(hook),
        _ => Err(Refusal::NodeNotAtStep { node, fleet_drain: id }),
    }
}
