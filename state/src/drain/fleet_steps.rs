//! The step that a fleet drain leaves each empty node out for: its start, its result, and its repeat.

use super::fleet_drains::{advance, check_text, fail, members_in, phase_of, set_phase, to_edit};
use crate::model::{
    Applied, FleetDrain, FleetDrainId, FleetDrainStatus, FleetPhase, HistoryEvent, NodeId, Refusal, State,
    Txn,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepStatus {
    /// Accepted from one runner only, so that two operators cannot both run the step. A retry from the
    /// same runner is idempotent, unless the runner is 0.
    Begun {
        runner: u64,
    },
    Done,
    Failed(String),
}

/// A report from outside, which cannot speak for a hook.
pub(super) fn report_operators_step(
    txn: &mut Txn<'_>,
    id: FleetDrainId,
    node: NodeId,
    status: &StepStatus,
) -> Applied {
    if let Some(hook) = &to_edit(txn, id)?.options.hook {
        return Err(Refusal::Conflict(format!(
            "the server runs the step of fleet drain {}, as hook {hook}, and takes no report on it",
            id.short()
        )));
    }
    report_step(txn, id, node, status)
}

/// Records that the step for an empty node has begun, succeeded or failed.
pub(crate) fn report_step(txn: &mut Txn<'_>, id: FleetDrainId, node: NodeId, status: &StepStatus) -> Applied {
    let mut fleet_drain = to_edit(txn, id)?;
    // There is no phase if the step purged its node, even if the node has registered again since.
    let phase = phase_of(txn, id, node);
    let current_runner = fleet_drain.steps.remove(&node);
    match (status, current_runner) {
        (StepStatus::Begun { runner }, None) if may_begin_step(txn, &fleet_drain, node) => {
            note_boot(txn, &fleet_drain, node)?;
            fleet_drain.steps.insert(node, *runner);
            txn.put_fleet_drain(fleet_drain);
            set_phase(txn, node, FleetPhase::InStep);
        }
        (StepStatus::Done, Some(_)) => {
            let hook = fleet_drain.options.hook.clone();
            txn.record_event(HistoryEvent::StepSucceeded { hook }, &[node], Some(id));
            txn.put_fleet_drain(fleet_drain);
            if phase.is_some() {
                set_phase(txn, node, FleetPhase::Returning);
            }
        }
        (StepStatus::Failed(why), Some(_)) => {
            check_text("the reason", why)?;
            txn.record_event(HistoryEvent::StepFailed { why: why.clone() }, &[node], Some(id));
            txn.put_fleet_drain(fleet_drain.clone());
            fail(txn, fleet_drain, node, why);
        }
        // A retry of an accepted report is idempotent.
        (StepStatus::Begun { runner }, Some(current)) if *runner == current && current != 0 => {}
        (StepStatus::Done, None)
            if matches!(
                phase,
                None | Some(FleetPhase::Returning | FleetPhase::Soaking | FleetPhase::Done)
            ) => {}
        (StepStatus::Failed(_), None) if matches!(phase, None | Some(FleetPhase::Failed)) => {}
        _ => return Err(Refusal::NodeNotAtStep { node, fleet_drain: id }),
    }
    advance(txn, id)
}

pub(crate) fn may_begin_step(state: &State, fleet_drain: &FleetDrain, node: NodeId) -> bool {
    if fleet_drain.status != FleetDrainStatus::Running {
        return false;
    }
    if phase_of(state, fleet_drain.id, node) != Some(FleetPhase::Empty) {
        return false;
    }
    state.node(node).is_some_and(|node| state.is_emptied(node))
}

/// Remembers the node's present boot, if the fleet drain is going to wait for another.
pub(super) fn note_boot(txn: &mut Txn<'_>, fleet_drain: &FleetDrain, id: NodeId) -> Result<(), Refusal> {
    if !fleet_drain.options.expects_reboot {
        return Ok(());
    }
    let mut node = txn.node_to_edit(id)?;
    if let Some(member) = &mut node.fleet_member {
        member.boot_before_step = node.profile.boot().or(member.boot_before_step);
    }
    txn.put_node(node);
    Ok(())
}

/// Forgets that the node's step has begun, so that it is run again.
pub(crate) fn repeat_step(txn: &mut Txn<'_>, id: FleetDrainId, node: NodeId) -> Applied {
    let mut fleet_drain = to_edit(txn, id)?;
    fleet_drain.steps.remove(&node);
    txn.put_fleet_drain(fleet_drain);
    if phase_of(txn, id, node) == Some(FleetPhase::InStep) {
        set_phase(txn, node, FleetPhase::Empty);
    }
    advance(txn, id)
}

/// Counts the failed nodes as done, and those that have not been seen to reboot.
pub(super) fn skip_failed_steps(txn: &mut Txn<'_>, id: FleetDrainId) -> Result<(), Refusal> {
    let mut skipped = members_in(txn, id, FleetPhase::Failed);
    let unproved = txn.nodes_in_phase(id, FleetPhase::Returning).filter(|node| node.awaits_reboot());
    skipped.extend(unproved.map(|node| node.id));
    for &node_id in &skipped {
        let mut node = txn.node_to_edit(node_id)?;
        if let Some(member) = &mut node.fleet_member {
            member.boot_before_step = None;
        }
        txn.put_node(node);
        set_phase(txn, node_id, FleetPhase::Returning);
    }
    if !skipped.is_empty() {
        txn.record_event(HistoryEvent::StepSkipped, &skipped, Some(id));
    }
    Ok(())
}
