//! Starting, steering and advancing rolls.

use super::{Applied, drain, node::set_eligibility};
use crate::{
    BudgetBreach, Checker, Deadline, Drain, Labels, NewRoll, Node, NodeId, Refusal, Roll, RollId, RollStatus,
    Steer, StepNews, Turn, TurnPhase, Txn, limits,
    plan::{RollDecision, decide_roll},
};

fn set_phase(txn: &mut Txn<'_>, id: NodeId, phase: TurnPhase) {
    if let Ok(mut node) = txn.node_to_edit(id) {
        node.turn = node.turn.map(|turn| Turn { phase, ..turn });
        txn.put_node(node);
    }
}

fn to_edit(txn: &Txn<'_>, id: RollId) -> Result<Roll, Refusal> {
    txn.roll(id).map(|roll| Roll::clone(roll)).ok_or(Refusal::NoSuchRoll(id))
}

fn check_text(what: &str, text: &str) -> Result<(), Refusal> {
    Refusal::unless_empty(Checker::run(|check| check.text(what, text, limits::TEXT_BYTES)))
}

pub(super) fn start(txn: &mut Txn<'_>, new: &NewRoll) -> Applied {
    let NewRoll { id, spec, max_nodes, has_step, by, .. } = *new;
    check_text("the title", &new.title)?;
    if max_nodes == 0 || new.nodes.is_empty() {
        return Err(Refusal::Invalid(vec![
            "a fleet drain needs a node, and must take at least one at a time".into(),
        ]));
    }
    for id in &new.nodes {
        let node = txn.node(*id).ok_or(Refusal::NoSuchNode(*id))?;
        if let Some(other) = txn.roll_holding(node) {
            return Err(Refusal::Conflict(format!(
                "node {} is part of fleet drain {1}; let that finish, or run `unmoor fleet cancel {1}`",
                node.profile.name,
                other.id.short()
            )));
        }
        if node.turn.is_some_and(|turn| txn.roll(turn.roll).is_some_and(|roll| roll.steps.contains_key(id)))
            && !node.eligible
        {
            return Err(Refusal::Conflict(format!(
                "node {} is in the step of a cancelled fleet drain; once that is over, run `unmoor drain --cancel {}`",
                node.profile.name,
                id.short()
            )));
        }
    }
    txn.put_roll(Roll {
        id,
        title: new.title.clone(),
        spec,
        max_nodes,
        has_step,
        overrides_budgets: new.overrides_budgets,
        overridden_budgets: Vec::new(),
        status: RollStatus::Running,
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
        let is_left_out =
            |turn: Turn| turn.was_eligible && !matches!(turn.phase, TurnPhase::Done | TurnPhase::Skipped);
        let was_eligible = node.turn.is_some_and(is_left_out) && !node.eligible;
        node.turn = Some(Turn { roll: id, phase: TurnPhase::Waiting, was_eligible });
        txn.put_node(node);
    }
    advance(txn, id)
}

/// A drain that is under way keeps its deadline if that is nearer.
fn take_out(txn: &mut Txn<'_>, roll: &Roll, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    let (was_in_service, ongoing) = (node.eligible || node.has_drained_itself(), node.drain);
    node.turn = node.turn.map(|turn| Turn {
        phase: TurnPhase::Draining,
        was_eligible: turn.was_eligible || was_in_service,
        ..turn
    });
    node.disown_drain();
    txn.put_node(node);
    if ongoing.is_some_and(|drain| drain.outdoes(roll.spec, txn.now)) {
        return Ok(Vec::new());
    }
    start_drain(txn, roll, id)
}

fn start_drain(txn: &mut Txn<'_>, roll: &Roll, id: NodeId) -> Applied {
    let meta = Labels::from([("fleet_drain".into(), roll.id.to_string())]);
    let evals = drain::set(txn, id, roll.spec, &meta, roll.by)?;
    // To force a drain is to ask that budgets be ignored.
    let keeps_budgets = !roll.overrides_budgets && roll.spec.deadline != Deadline::Now;
    let mut node = txn.node_to_edit(id)?;
    node.drain = node.drain.map(|drain| Drain { keeps_budgets, ..drain });
    txn.put_node(node);
    Ok(evals)
}

/// Pauses the roll of a node whose deadline would break these budgets.
pub(super) fn pause_for_budget(txn: &mut Txn<'_>, node: &Node, breaches: &[BudgetBreach]) {
    let Some(roll) = txn.roll_holding(node).filter(|roll| roll.status == RollStatus::Running) else { return };
    let Some(first) = breaches.first() else { return };
    let why = format!("node {}: its deadline would take {first}", node.profile.name);
    txn.put_roll(Roll { status: RollStatus::Paused(why), ..Roll::clone(roll) });
}

/// Gives each drain whose deadline was suspended a new one. If the roll now overrides budgets, that is at once.
fn resume_deadlines(txn: &mut Txn<'_>, roll: &Roll) -> Result<(), Refusal> {
    for (id, _) in in_phase(txn, roll.id, TurnPhase::Draining) {
        let mut node = txn.node_to_edit(id)?;
        let Some(drain) = node.drain.as_mut() else { continue };
        // A server of 0.2 drops `keeps_budgets` when it rewrites the node.
        if !drain.keeps_budgets && !drain.is_deadline_suspended() {
            continue;
        }
        drain.keeps_budgets = !roll.overrides_budgets;
        if drain.is_deadline_suspended() {
            let deadline = if roll.overrides_budgets { Deadline::Now } else { drain.spec.deadline };
            drain.force_at = deadline.reached_from(txn.now);
        }
        txn.put_node(node);
    }
    Ok(())
}

/// Follows the planner until it waits.
pub(super) fn advance(txn: &mut Txn<'_>, id: RollId) -> Applied {
    let mut evals = Vec::new();
    while let Ok(roll) = to_edit(txn, id) {
        match decide_roll(txn, &roll) {
            RollDecision::Wait => break,
            RollDecision::Drain(node) => evals.extend(take_out(txn, &roll, node)?),
            RollDecision::Returned(node) => {
                if txn.node_to_edit(node)?.turn.is_some_and(|turn| turn.was_eligible) {
                    evals.extend(set_eligibility(txn, node, true)?);
                }
                set_phase(txn, node, TurnPhase::Done);
            }
            RollDecision::Emptied(node) => {
                set_phase(txn, node, if roll.has_step { TurnPhase::Empty } else { TurnPhase::Done })
            }
            RollDecision::Fail(node, why) => fail(txn, roll, node, why),
            RollDecision::Finish => txn.put_roll(Roll { status: RollStatus::Complete, ..roll }),
        }
    }
    Ok(evals)
}

fn fail(txn: &mut Txn<'_>, roll: Roll, node: NodeId, why: &str) {
    if txn.node(node).and_then(|node| node.turn).is_some_and(|turn| turn.roll == roll.id) {
        set_phase(txn, node, TurnPhase::Failed);
    }
    let name = txn.node(node).map_or(node.short(), |node| node.profile.name.to_string());
    if roll.status == RollStatus::Running {
        txn.put_roll(Roll { status: RollStatus::Paused(format!("node {name}: {why}")), ..roll });
    }
}

fn in_phase(txn: &Txn<'_>, roll: RollId, phase: TurnPhase) -> Vec<(NodeId, bool)> {
    txn.nodes_in_turn(roll, phase)
        .map(|node| (node.id, node.turn.is_some_and(|turn| turn.was_eligible)))
        .collect()
}

pub(super) fn steer(txn: &mut Txn<'_>, id: RollId, steer: Steer) -> Applied {
    let (mut roll, mut evals) = (to_edit(txn, id)?, Vec::new());
    if !roll.status.is_open() {
        return Err(Refusal::Conflict(format!("fleet drain {} has ended; start another", id.short())));
    }
    let status = match steer {
        Steer::Pause if roll.status == RollStatus::Running => {
            RollStatus::Paused("an operator paused it".into())
        }
        Steer::Pause => roll.status.clone(),
        Steer::Resume => RollStatus::Running,
        Steer::ResumeAndOverrideBudgets => {
            roll.overrides_budgets = true;
            RollStatus::Running
        }
        Steer::ResumeAndRepeatSteps => {
            roll.steps.clear();
            in_phase(txn, id, TurnPhase::InStep)
                .into_iter()
                .for_each(|(node, _)| set_phase(txn, node, TurnPhase::Empty));
            RollStatus::Running
        }
        Steer::Cancel => {
            for (node, was_eligible) in in_phase(txn, id, TurnPhase::Draining) {
                evals.extend(drain::cancel(txn, node, was_eligible, &Labels::new(), None)?);
            }
            for (node, _) in
                [TurnPhase::Draining, TurnPhase::Waiting].map(|phase| in_phase(txn, id, phase)).concat()
            {
                set_phase(txn, node, TurnPhase::Skipped);
            }
            RollStatus::Canceled
        }
    };
    if status == RollStatus::Running {
        resume_deadlines(txn, &roll)?;
    }
    txn.put_roll(Roll { status, ..roll });
    advance(txn, id).map(|_| evals)
}

pub(super) fn step(txn: &mut Txn<'_>, id: RollId, node: NodeId, news: &StepNews) -> Applied {
    let (mut roll, record) = (to_edit(txn, id)?, txn.node(node).cloned());
    // The step may have purged its node, which may then have joined again as a stranger to the roll.
    let phase =
        record.as_ref().and_then(|node| node.turn).filter(|turn| turn.roll == id).map(|turn| turn.phase);
    let is_due = phase == Some(TurnPhase::Empty) && record.is_some_and(|node| txn.is_emptied(&node));
    match (news, roll.steps.remove(&node)) {
        (StepNews::Begun { runner }, Some(holder)) if *runner == holder && holder != 0 => {}
        (StepNews::Begun { runner }, None) if is_due && roll.status == RollStatus::Running => {
            roll.steps.insert(node, *runner);
            txn.put_roll(roll);
            set_phase(txn, node, TurnPhase::InStep);
        }
        (StepNews::Done, Some(_)) => {
            txn.put_roll(roll);
            phase.inspect(|_| set_phase(txn, node, TurnPhase::Returning));
        }
        (StepNews::Failed(why), Some(_)) => {
            check_text("the reason", why)?;
            txn.put_roll(roll.clone());
            fail(txn, roll, node, why);
        }
        // It is said a second time.
        (StepNews::Done, None) if matches!(phase, None | Some(TurnPhase::Returning | TurnPhase::Done)) => {}
        (StepNews::Failed(_), None) if matches!(phase, None | Some(TurnPhase::Failed)) => {}
        _ => {
            return Err(Refusal::Conflict(format!(
                "node {} is not at that step; see `unmoor fleet status {}`",
                node.short(),
                id.short()
            )));
        }
    }
    advance(txn, id)
}
