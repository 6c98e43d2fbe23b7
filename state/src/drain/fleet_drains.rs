//! Starting, steering and advancing rolls.

use std::collections::BTreeSet;

use super::{
    drains,
    fleet_order::{FleetDecision, decide_fleet_drain},
};
use crate::{
    liveness::set_eligibility,
    model::{
        Applied, Checker, Deadline, Drain, DrainSpec, FleetDrain, FleetDrainId, FleetDrainStatus,
        FleetMember, FleetPhase, Labels, NodeId, Refusal, TokenId, Txn, limits,
    },
};

fn set_phase(txn: &mut Txn<'_>, id: NodeId, phase: FleetPhase) {
    if let Ok(mut node) = txn.node_to_edit(id) {
        node.turn = node.turn.map(|turn| FleetMember { phase, ..turn });
        txn.put_node(node);
    }
}

fn to_edit(txn: &Txn<'_>, id: FleetDrainId) -> Result<FleetDrain, Refusal> {
    txn.fleet_drain(id).map(|fleet_drain| FleetDrain::clone(fleet_drain)).ok_or(Refusal::NoSuchFleetDrain(id))
}

fn check_text(what: &str, text: &str) -> Result<(), Refusal> {
    Refusal::unless_empty(Checker::run(|check| check.text(what, text, limits::TEXT_BYTES)))
}

pub(super) fn start(txn: &mut Txn<'_>, new: &NewFleetDrain) -> Applied {
    let NewFleetDrain { id, spec, max_nodes, has_step, by, .. } = *new;
    check_text("the title", &new.title)?;
    if max_nodes == 0 || new.nodes.is_empty() {
        return Err(Refusal::Invalid(vec![
            "a fleet drain needs a node, and must take at least one at a time".into(),
        ]));
    }
    for id in &new.nodes {
        let node = txn.node(*id).ok_or(Refusal::NoSuchNode(*id))?;
        if let Some(other) = txn.fleet_drain_holding(node) {
            return Err(Refusal::NodeInFleetDrain { name: node.profile.name.clone(), fleet_drain: other.id });
        }
        if node.turn.is_some_and(|turn| {
            txn.fleet_drain(turn.fleet_drain).is_some_and(|fleet_drain| fleet_drain.steps.contains_key(id))
        }) && !node.eligible
        {
            return Err(Refusal::NodeInCancelledStep { node: *id, name: node.profile.name.clone() });
        }
    }
    txn.put_fleet_drain(FleetDrain {
        id,
        title: new.title.clone(),
        spec,
        max_nodes,
        has_step,
        overrides_budgets: new.overrides_budgets,
        overridden_budgets: Vec::new(),
        status: FleetDrainStatus::Running,
        steps: Default::default(),
        size: new.nodes.len().try_into().unwrap_or(u32::MAX),
        by,
        created_at: txn.now,
        modified_at: txn.now,
        modify_index: txn.index,
    });
    for node in &new.nodes {
        let mut node = txn.node_to_edit(*node)?;
        // What a cancelled roll has left out of service, this one brings back.
        let is_left_out = |turn: FleetMember| {
            turn.was_eligible && !matches!(turn.phase, FleetPhase::Done | FleetPhase::Skipped)
        };
        let was_eligible = node.turn.is_some_and(is_left_out) && !node.eligible;
        node.turn = Some(FleetMember { fleet_drain: id, phase: FleetPhase::Waiting, was_eligible });
        txn.put_node(node);
    }
    advance(txn, id)
}

/// A drain that is under way keeps its deadline if that is nearer.
fn take_out(txn: &mut Txn<'_>, fleet_drain: &FleetDrain, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    let (was_in_service, ongoing) = (node.eligible || node.has_drained_itself(), node.drain);
    node.turn = node.turn.map(|turn| FleetMember {
        phase: FleetPhase::Draining,
        was_eligible: turn.was_eligible || was_in_service,
        ..turn
    });
    node.disown_drain();
    txn.put_node(node);
    if ongoing.is_some_and(|drain| drain.outdoes(fleet_drain.spec, txn.now)) {
        return Ok(Vec::new());
    }
    start_drain(txn, fleet_drain, id)
}

fn start_drain(txn: &mut Txn<'_>, fleet_drain: &FleetDrain, id: NodeId) -> Applied {
    let meta = Labels::from([("fleet_drain".into(), fleet_drain.id.to_string())]);
    let evals = drains::set(txn, id, fleet_drain.spec, &meta, fleet_drain.by)?;
    // To force a drain is to ask that budgets be ignored.
    let keeps_budgets = !fleet_drain.overrides_budgets && fleet_drain.spec.deadline != Deadline::Now;
    let mut node = txn.node_to_edit(id)?;
    node.drain = node.drain.map(|drain| Drain { keeps_budgets, ..drain });
    txn.put_node(node);
    Ok(evals)
}

/// Gives each drain whose deadline was suspended a new one. If the roll now overrides budgets, that is at once.
fn resume_deadlines(txn: &mut Txn<'_>, fleet_drain: &FleetDrain) -> Result<(), Refusal> {
    for (id, _) in in_phase(txn, fleet_drain.id, FleetPhase::Draining) {
        let mut node = txn.node_to_edit(id)?;
        let Some(drain) = node.drain.as_mut() else { continue };
        // A server of 0.2 drops `keeps_budgets` when it rewrites the node.
        if !drain.keeps_budgets && !drain.is_deadline_suspended() {
            continue;
        }
        drain.keeps_budgets = !fleet_drain.overrides_budgets;
        if drain.is_deadline_suspended() {
            let deadline = if fleet_drain.overrides_budgets { Deadline::Now } else { drain.spec.deadline };
            drain.force_at = deadline.reached_from(txn.now);
        }
        txn.put_node(node);
    }
    Ok(())
}

/// Follows the planner until it waits.
pub(super) fn advance(txn: &mut Txn<'_>, id: FleetDrainId) -> Applied {
    let mut evals = Vec::new();
    while let Ok(fleet_drain) = to_edit(txn, id) {
        match decide_fleet_drain(txn, &fleet_drain) {
            FleetDecision::Wait => break,
            FleetDecision::Drain(node) => evals.extend(take_out(txn, &fleet_drain, node)?),
            FleetDecision::Returned(node) => {
                if txn.node_to_edit(node)?.turn.is_some_and(|turn| turn.was_eligible) {
                    evals.extend(set_eligibility(txn, node, true)?);
                }
                set_phase(txn, node, FleetPhase::Done);
            }
            FleetDecision::Emptied(node) => {
                set_phase(txn, node, if fleet_drain.has_step { FleetPhase::Empty } else { FleetPhase::Done })
            }
            FleetDecision::Fail(node, why) => fail(txn, fleet_drain, node, why),
            FleetDecision::Finish => {
                txn.put_fleet_drain(FleetDrain { status: FleetDrainStatus::Complete, ..fleet_drain })
            }
        }
    }
    Ok(evals)
}

fn fail(txn: &mut Txn<'_>, fleet_drain: FleetDrain, node: NodeId, why: &str) {
    if txn.node(node).and_then(|node| node.turn).is_some_and(|turn| turn.fleet_drain == fleet_drain.id) {
        set_phase(txn, node, FleetPhase::Failed);
    }
    let name = txn.node(node).map_or(node.short(), |node| node.profile.name.to_string());
    if fleet_drain.status == FleetDrainStatus::Running {
        txn.put_fleet_drain(FleetDrain {
            status: FleetDrainStatus::Paused(format!("node {name}: {why}")),
            ..fleet_drain
        });
    }
}

fn in_phase(txn: &Txn<'_>, fleet_drain: FleetDrainId, phase: FleetPhase) -> Vec<(NodeId, bool)> {
    txn.nodes_in_phase(fleet_drain, phase)
        .map(|node| (node.id, node.turn.is_some_and(|turn| turn.was_eligible)))
        .collect()
}

pub(super) fn steer(txn: &mut Txn<'_>, id: FleetDrainId, steer: FleetControl) -> Applied {
    let (mut fleet_drain, mut evals) = (to_edit(txn, id)?, Vec::new());
    if !fleet_drain.status.is_open() {
        return Err(Refusal::Conflict(format!("fleet drain {} has ended; start another", id.short())));
    }
    let status = match steer {
        FleetControl::Pause if fleet_drain.status == FleetDrainStatus::Running => {
            FleetDrainStatus::Paused("an operator paused it".into())
        }
        FleetControl::Pause => fleet_drain.status.clone(),
        FleetControl::Resume => FleetDrainStatus::Running,
        FleetControl::ResumeAndOverrideBudgets => {
            fleet_drain.overrides_budgets = true;
            FleetDrainStatus::Running
        }
        FleetControl::ResumeAndRepeatSteps => {
            fleet_drain.steps.clear();
            in_phase(txn, id, FleetPhase::InStep)
                .into_iter()
                .for_each(|(node, _)| set_phase(txn, node, FleetPhase::Empty));
            FleetDrainStatus::Running
        }
        FleetControl::Cancel => {
            for (node, was_eligible) in in_phase(txn, id, FleetPhase::Draining) {
                evals.extend(drains::cancel(txn, node, was_eligible, &Labels::new(), None)?);
            }
            for (node, _) in
                [FleetPhase::Draining, FleetPhase::Waiting].map(|phase| in_phase(txn, id, phase)).concat()
            {
                set_phase(txn, node, FleetPhase::Skipped);
            }
            FleetDrainStatus::Canceled
        }
    };
    if status == FleetDrainStatus::Running {
        resume_deadlines(txn, &fleet_drain)?;
    }
    txn.put_fleet_drain(FleetDrain { status, ..fleet_drain });
    advance(txn, id).map(|_| evals)
}

pub(super) fn step(txn: &mut Txn<'_>, id: FleetDrainId, node: NodeId, news: &StepStatus) -> Applied {
    let (mut fleet_drain, record) = (to_edit(txn, id)?, txn.node(node).cloned());
    // The step may have purged its node, which may then have joined again as a stranger to the roll.
    let phase = record
        .as_ref()
        .and_then(|node| node.turn)
        .filter(|turn| turn.fleet_drain == id)
        .map(|turn| turn.phase);
    let is_due = phase == Some(FleetPhase::Empty) && record.is_some_and(|node| txn.is_emptied(&node));
    match (news, fleet_drain.steps.remove(&node)) {
        (StepStatus::Begun { runner }, Some(holder)) if *runner == holder && holder != 0 => {}
        (StepStatus::Begun { runner }, None) if is_due && fleet_drain.status == FleetDrainStatus::Running => {
            fleet_drain.steps.insert(node, *runner);
            txn.put_fleet_drain(fleet_drain);
            set_phase(txn, node, FleetPhase::InStep);
        }
        (StepStatus::Done, Some(_)) => {
            txn.put_fleet_drain(fleet_drain);
            phase.inspect(|_| set_phase(txn, node, FleetPhase::Returning));
        }
        (StepStatus::Failed(why), Some(_)) => {
            check_text("the reason", why)?;
            txn.put_fleet_drain(fleet_drain.clone());
            fail(txn, fleet_drain, node, why);
        }
        // It is said a second time.
        (StepStatus::Done, None)
            if matches!(phase, None | Some(FleetPhase::Returning | FleetPhase::Done)) => {}
        (StepStatus::Failed(_), None) if matches!(phase, None | Some(FleetPhase::Failed)) => {}
        _ => {
            return Err(Refusal::NodeNotAtStep { node, fleet_drain: id });
        }
    }
    advance(txn, id)
}

#[derive(Clone, Debug)]
pub struct NewFleetDrain {
    pub id: FleetDrainId,
    pub title: String,
    pub nodes: BTreeSet<NodeId>,
    pub spec: DrainSpec,
    pub max_nodes: u32,
    pub has_step: bool,
    pub overrides_budgets: bool,
    pub by: Option<TokenId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FleetControl {
    Pause,
    Resume,
    /// Whoever began the steps that are under way is gone.
    ResumeAndRepeatSteps,
    /// From now on, its deadlines stop work even if that takes a service below its floor.
    ResumeAndOverrideBudgets,
    /// Also cancels the drains that are under way. Nodes that are empty stay out of service.
    Cancel,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepStatus {
    /// It is accepted from one runner only, so that two operators cannot both run the step. A runner
    /// other than 0 may say it again, as after a lost reply.
    Begun {
        runner: u64,
    },
    Done,
    Failed(String),
}
