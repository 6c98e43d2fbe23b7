//! Starting, advancing and ending drains.

use std::{collections::BTreeSet, time::Duration};

use super::{
    budget::budget_breaches,
    stages::{DrainDecision, decide_drain},
};
use crate::{
    liveness::lost_nodes,
    model::{
        AllocId, Applied, BudgetBreach, Checker, Deadline, Drain, DrainSpec, DrainStatus, EvalId, FleetDrain,
        FleetDrainStatus, JobKind, Labels, LastDrain, Membership, Node, NodeEventKind, NodeId, NodeStatus,
        Refusal, ReplacementHold, Stage, StopReason, Timestamp, TokenId, Trigger, Txn,
    },
};

/// How many leftovers the event of a failed drain names.
const NAMED_LEFTOVERS: usize = 20;

fn record_status(node: &mut Node, status: DrainStatus, meta: &Labels, by: Option<TokenId>, now: Timestamp) {
    if let Some(last) = &mut node.last_drain {
        (last.status, last.updated_at, last.by) = (status, now, by.or(last.by));
        if !meta.is_empty() {
            last.meta = meta.clone();
        }
    }
}

pub(super) fn set(
    txn: &mut Txn<'_>,
    id: NodeId,
    spec: DrainSpec,
    meta: &Labels,
    by: Option<TokenId>,
) -> Applied {
    let (mut node, now) = (txn.node_to_edit(id)?, txn.now);
    Refusal::unless_empty(Checker::run(|check| check.labels("meta", meta)))?;
    let ongoing = node.drain;
    if ongoing.is_none() {
        let (status, meta) = (DrainStatus::Draining, Labels::new());
        node.last_drain = Some(LastDrain {
            status,
            started_at: now,
            updated_at: now,
            meta,
            by,
            is_spent: false,
            overridden_budgets: Vec::new(),
        });
    }
    node.disown_drain();
    record_status(&mut node, DrainStatus::Draining, meta, by, now);
    let force_at = spec.deadline.reached_from(now);
    // An update starts from the first stage again: a longer deadline brings back the full order.
    let started_at = ongoing.map_or(now, |drain| drain.started_at);
    node.drain = Some(Drain {
        spec,
        started_at,
        force_at,
        stage: Stage::Work,
        stage_since: now,
        keeps_budgets: false,
    });
    node.eligible = false;
    txn.note(
        &mut node,
        if ongoing.is_some() { NodeEventKind::DrainUpdated } else { NodeEventKind::DrainSet },
    );
    txn.put_node(node);
    Ok(Vec::new())
}

pub(super) fn set_all(
    txn: &mut Txn<'_>,
    nodes: &BTreeSet<NodeId>,
    spec: DrainSpec,
    by: Option<TokenId>,
) -> Applied {
    nodes.iter().try_for_each(|id| txn.node(*id).map(drop).ok_or(Refusal::NoSuchNode(*id)))?;
    nodes.iter().try_for_each(|id| set(txn, *id, spec, &Labels::new(), by).map(drop))?;
    Ok(Vec::new())
}

/// A drain that is under way keeps its deadline if that is nearer.
pub(super) fn set_own(txn: &mut Txn<'_>, id: NodeId, within: Duration) -> Applied {
    let (node, spec) =
        (txn.node_to_edit(id)?, DrainSpec { deadline: Deadline::After(within), ignore_system_jobs: false });
    if node.drain.is_some_and(|drain| drain.outdoes(spec, txn.now)) {
        return Ok(Vec::new());
    }
    let is_own = node.eligible || node.has_drained_itself();
    set(txn, id, spec, &is_own.then(|| (LastDrain::OWN.into(), "true".into())).into_iter().collect(), None)
}

/// A node may undo only what it did itself.
pub(super) fn undo_own(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    if txn.node_to_edit(id)?.has_drained_itself() {
        cancel(txn, id, true, &Labels::new(), None)
    } else {
        Ok(Vec::new())
    }
}

pub(super) fn cancel(
    txn: &mut Txn<'_>,
    id: NodeId,
    mark_eligible: bool,
    meta: &Labels,
    by: Option<TokenId>,
) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    Refusal::unless_empty(Checker::run(|check| check.labels("meta", meta)))?;
    if node.drain.take().is_some() {
        record_status(&mut node, DrainStatus::Canceled, meta, by, txn.now);
        txn.note(&mut node, NodeEventKind::DrainDisabled);
    }
    if mark_eligible && !node.eligible {
        node.eligible = true;
        return Ok(txn.put_node_and_evaluate(node));
    }
    node.disown_drain();
    txn.put_node(node);
    Ok(Vec::new())
}

/// Asks the planner again rather than trusting the watcher's snapshot, and follows it until it waits.
pub(super) fn advance(txn: &mut Txn<'_>, id: NodeId, stage_grace: Duration) -> Applied {
    let mut evals = Vec::new();
    while let Ok(mut node) = txn.node_to_edit(id) {
        let Some(drain) = node.drain else { break };
        match decide_drain(txn, &node, &drain, stage_grace, txn.now) {
            DrainDecision::Wait { .. } => break,
            DrainDecision::SuspendDeadline(breaches) => {
                node.drain = Some(Drain { force_at: None, ..drain });
                pause_for_budget(txn, &node, &breaches);
            }
            DrainDecision::Stop(allocs) => {
                record_overridden_budgets(txn, &mut node, &allocs);
                evals.extend(evict(txn, &node, &allocs));
                node.drain = Some(Drain { stage_since: txn.now, ..drain });
            }
            DrainDecision::Enter(stage) => node.drain = Some(Drain { stage, stage_since: txn.now, ..drain }),
            DrainDecision::Finish { mut left } => {
                let count = left.len();
                left.truncate(NAMED_LEFTOVERS);
                let (status, event) = match count {
                    0 => (
                        DrainStatus::Complete,
                        NodeEventKind::DrainComplete { deadline_reached: drain.is_overdue(txn.now) },
                    ),
                    _ => (DrainStatus::Canceled, NodeEventKind::DrainGaveUp { left, count }),
                };
                node.drain = None;
                record_status(&mut node, status, &Labels::new(), None, txn.now);
                txn.note(&mut node, event);
            }
        }
        txn.put_node(node);
    }
    Ok(evals)
}

fn record_overridden_budgets(txn: &mut Txn<'_>, node: &mut Node, stopping: &[AllocId]) {
    // A down node's work has stopped serving already.
    if node.status == NodeStatus::Down {
        return;
    }
    for breach in budget_breaches(txn, stopping) {
        if let Some(last) = &mut node.last_drain {
            breach.record_in(&mut last.overridden_budgets);
        }
        if let Some(mut fleet_drain) =
            txn.fleet_drain_holding(node).map(|fleet_drain| FleetDrain::clone(fleet_drain))
        {
            breach.record_in(&mut fleet_drain.overridden_budgets);
            txn.put_fleet_drain(fleet_drain);
        }
    }
}

fn evict(txn: &mut Txn<'_>, node: &Node, allocs: &[AllocId]) -> Vec<EvalId> {
    let mut jobs = BTreeSet::new();
    for &id in allocs {
        if node.status == NodeStatus::Down {
            // Only a copy that must never run twice outlives its node, so its replacement waits.
            lost_nodes::lose(txn, id);
            txn.edit_alloc(id, |alloc| {
                alloc.desired.hold.get_or_insert(Box::new(ReplacementHold::UntilConfirmed));
            });
        }
        txn.edit_alloc(id, |alloc| {
            if alloc.kind == JobKind::Batch
                && alloc.desired.membership == Membership::Holds
                && alloc.observed.started_at.is_some()
            {
                // Batch work that a deadline cut short keeps its slot, and does not run again. What never began is moved.
                alloc.desired.stop = Some(StopReason::Drained);
            }
            alloc.vacate(StopReason::Drained);
            jobs.insert(alloc.job.clone());
        });
    }
    jobs.iter().filter_map(|job| txn.request_eval(job, Trigger::NodeDrain, Some(node.id))).collect()
}

/// Pauses the roll of a node whose deadline would break these budgets.
pub(super) fn pause_for_budget(txn: &mut Txn<'_>, node: &Node, breaches: &[BudgetBreach]) {
    let Some(fleet_drain) =
        txn.fleet_drain_holding(node).filter(|fleet_drain| fleet_drain.status == FleetDrainStatus::Running)
    else {
        return;
    };
    let Some(first) = breaches.first() else { return };
    let why = format!("node {}: its deadline would take {first}", node.profile.name);
    txn.put_fleet_drain(FleetDrain {
        status: FleetDrainStatus::Paused(why),
        ..FleetDrain::clone(fleet_drain)
    });
}
