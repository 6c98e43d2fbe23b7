//! Starting, advancing and ending drains.

use std::{collections::BTreeSet, time::Duration};

use super::{
    budget::budget_breaches,
    host,
    stages::{DrainDecision, decide_drain},
};
use crate::{
    liveness::lost_nodes,
    model::{
        Alloc, AllocId, Applied, AuditInfo, BudgetBreach, Checker, Deadline, Drain, DrainSpec, DrainStatus,
        EvalId, FleetDrain, FleetDrainStatus, FleetPhase, HistoryEvent, HostLiveness, IntentKey, JobKind,
        Labels, LastDrain, Membership, Node, NodeEventKind, NodeId, NodeStatus, Refusal, ReplacementHold,
        Stage, StopReason, Target, Timestamp, TokenId, Trigger, Txn,
    },
};

/// How many remaining allocations the event of a failed drain names.
const NAMED_LEFTOVERS: usize = 20;

/// What becomes of a node's eligibility when its drain is cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AfterCancel {
    MarkEligible,
    KeepEligibility,
}

/// Starts a drain, or updates the one that is under way.
pub(super) fn set(
    txn: &mut Txn<'_>,
    id: NodeId,
    spec: DrainSpec,
    meta: &Labels,
    by: Option<TokenId>,
) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    check_meta(meta)?;
    let now = txn.now;
    let ongoing = node.drain;
    if ongoing.is_none() {
        node.last_drain = Some(LastDrain {
            status: DrainStatus::Draining,
            started_at: now,
            updated_at: now,
            meta: Labels::new(),
            by,
            is_outdated: false,
            overridden_budgets: Vec::new(),
            ended_in_silence: false,
        });
    }
    node.clear_self_drain_mark();
    record_status(&mut node, DrainStatus::Draining, meta, by, now);
    node.drain = Some(Drain {
        spec,
        started_at: ongoing.map_or(now, |drain| drain.started_at),
        force_at: spec.deadline.reached_from(now),
        // An update starts from the first stage again: a longer deadline brings back the full order.
        stage: Stage::Work,
        stage_since: now,
        keeps_budgets: false,
    });
    node.decide_eligibility(false);
    // A host's node is returning until its uncordon is observed. The fleet drain must not undo this later drain.
    if node.host.is_some()
        && let Some(member) = &mut node.fleet_member
        && member.phase == FleetPhase::Returning
    {
        member.was_eligible = false;
    }
    let event = if ongoing.is_some() { NodeEventKind::DrainUpdated } else { NodeEventKind::DrainSet };
    txn.note(&mut node, event);
    txn.put_node(node);
    // A listing of the host's proves nothing for a drain that starts over.
    txn.delete_intent(&IntentKey { node: id, target: Target::Emptiness });
    Ok(Vec::new())
}

/// The same as an operator's own request, which goes into the history.
pub(super) fn set_one(
    txn: &mut Txn<'_>,
    id: NodeId,
    spec: DrainSpec,
    meta: &Labels,
    by: Option<TokenId>,
) -> Applied {
    let evals = set(txn, id, spec, meta, by)?;
    txn.record_event(HistoryEvent::DrainStarted { deadline: spec.deadline }, &[id], None);
    Ok(evals)
}

/// Drains all of these nodes, or none if one of them does not exist.
pub(super) fn set_all(
    txn: &mut Txn<'_>,
    nodes: &BTreeSet<NodeId>,
    spec: DrainSpec,
    by: Option<TokenId>,
) -> Applied {
    if let Some(&missing) = nodes.iter().find(|&&id| txn.node(id).is_none()) {
        return Err(Refusal::NoSuchNode(missing));
    }
    for &id in nodes {
        set(txn, id, spec, &Labels::new(), by)?;
    }
    let nodes = Vec::from_iter(nodes.iter().copied());
    txn.record_event(HistoryEvent::DrainStarted { deadline: spec.deadline }, &nodes, None);
    Ok(Vec::new())
}

/// Starts the drain that a node asks for itself. A drain that is under way keeps its deadline if that is nearer.
pub(super) fn set_own(txn: &mut Txn<'_>, id: NodeId, within: Duration) -> Applied {
    let node = txn.node_to_edit(id)?;
    let spec = DrainSpec { deadline: Deadline::After(within), ignore_system_jobs: false };
    if node.drain.is_some_and(|drain| drain.is_at_least_as_strict_as(spec, txn.now)) {
        return Ok(Vec::new());
    }
    let mut meta = Labels::new();
    // A node that an operator took out of service must not bring itself back later.
    if node.eligible || node.has_drained_itself() {
        meta.insert(LastDrain::OWN.into(), "true".into());
    }
    if node.drain.is_none() {
        let audit = AuditInfo { by: "the node itself".into(), reason: "it is shutting down".into() };
        txn.record_event_by(&audit, HistoryEvent::DrainStarted { deadline: spec.deadline }, &[id], None);
    }
    set(txn, id, spec, &meta, None)
}

/// A node may undo only a drain that it started itself.
pub(super) fn undo_own(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    if !txn.node_to_edit(id)?.has_drained_itself() {
        return Ok(Vec::new());
    }
    cancel(txn, id, AfterCancel::MarkEligible, &Labels::new(), None)
}

pub(super) fn cancel(
    txn: &mut Txn<'_>,
    id: NodeId,
    after: AfterCancel,
    meta: &Labels,
    by: Option<TokenId>,
) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    check_meta(meta)?;
    if node.drain.is_some() {
        node.drain = None;
        record_status(&mut node, DrainStatus::Canceled, meta, by, txn.now);
        txn.note(&mut node, NodeEventKind::DrainDisabled);
        txn.record_event(HistoryEvent::DrainCanceled, &[id], None);
    }
    if after == AfterCancel::MarkEligible && !node.eligible {
        node.decide_eligibility(true);
        return Ok(txn.put_node_and_evaluate(node));
    }
    node.clear_self_drain_mark();
    txn.put_node(node);
    Ok(Vec::new())
}

/// Carries out the planner's decisions until it waits. The watcher's snapshot may be stale, so this plans again.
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
            DrainDecision::Finish { left } => finish(txn, &mut node, &drain, left),
        }
        txn.put_node(node);
    }
    Ok(evals)
}

/// Ends a drain. It counts as complete only if nothing is left on the node.
fn finish(txn: &mut Txn<'_>, node: &mut Node, drain: &Drain, mut left: Vec<String>) {
    node.drain = None;
    let is_reported_down = node.host.is_some_and(|host| host.liveness == HostLiveness::Down);
    if let Some(last) = &mut node.last_drain {
        last.ended_in_silence = is_reported_down;
    }
    if left.is_empty() {
        record_status(node, DrainStatus::Complete, &Labels::new(), None, txn.now);
        let deadline_reached = drain.is_overdue(txn.now);
        txn.note(node, NodeEventKind::DrainComplete { deadline_reached });
        return;
    }
    let count = left.len();
    left.truncate(NAMED_LEFTOVERS);
    record_status(node, DrainStatus::Canceled, &Labels::new(), None, txn.now);
    txn.note(node, NodeEventKind::DrainGaveUp { left, count });
    txn.record_event(HistoryEvent::DrainGaveUp, &[node.id], None);
}

/// Stops these allocations regardless of their budgets, and requests an evaluation of each job.
fn evict(txn: &mut Txn<'_>, node: &Node, allocs: &[AllocId]) -> Vec<EvalId> {
    if node.host.is_some() {
        host::evict(txn, node, allocs);
        return Vec::new();
    }
    let mut jobs = BTreeSet::new();
    for &id in allocs {
        if node.status == NodeStatus::Down {
            // Only an allocation that must never run twice is still on a down node, so its replacement waits.
            lost_nodes::lose(txn, id);
            txn.edit_alloc(id, |alloc| {
                alloc.desired.hold.get_or_insert(Box::new(ReplacementHold::UntilConfirmed));
            });
        }
        txn.edit_alloc(id, |alloc| {
            if is_started_batch_work(alloc) {
                // It keeps its index, and so does not run again. Batch work that never started is replaced.
                alloc.desired.stop = Some(StopReason::Drained);
            }
            alloc.vacate(StopReason::Drained);
            jobs.insert(alloc.job.clone());
        });
    }
    let mut evals = Vec::new();
    for job in &jobs {
        evals.extend(txn.request_eval(job, Trigger::NodeDrain, Some(node.id)));
    }
    evals
}

fn is_started_batch_work(alloc: &Alloc) -> bool {
    alloc.kind == JobKind::Batch
        && alloc.desired.membership == Membership::Current
        && alloc.observed.started_at.is_some()
}

/// Notes, on the node and on its fleet drain, each budget that stopping these allocations breaks.
fn record_overridden_budgets(txn: &mut Txn<'_>, node: &mut Node, stopping: &[AllocId]) {
    // A down node's work has stopped serving already.
    if node.status == NodeStatus::Down {
        return;
    }
    for breach in budget_breaches(txn, stopping) {
        if let Some(last) = &mut node.last_drain {
            let known = last.overridden_budgets.len();
            breach.record_in(&mut last.overridden_budgets);
            if last.overridden_budgets.len() > known {
                let fleet_drain = txn.fleet_drain_holding(node).map(|fleet_drain| fleet_drain.id);
                txn.record_event(HistoryEvent::BudgetOverridden(breach.clone()), &[node.id], fleet_drain);
            }
        }
        if let Some(fleet_drain) = txn.fleet_drain_holding(node) {
            let mut fleet_drain = FleetDrain::clone(fleet_drain);
            breach.record_in(&mut fleet_drain.overridden_budgets);
            txn.put_fleet_drain(fleet_drain);
        }
    }
}

/// Pauses the fleet drain of a node whose deadline would break these budgets.
pub(super) fn pause_for_budget(txn: &mut Txn<'_>, node: &Node, breaches: &[BudgetBreach]) {
    let Some(fleet_drain) = txn.fleet_drain_holding(node) else { return };
    if fleet_drain.status != FleetDrainStatus::Running {
        return;
    }
    let Some(first) = breaches.first() else { return };
    let why = format!("node {}: its deadline would take {first}", node.profile.name);
    txn.put_fleet_drain(FleetDrain {
        status: FleetDrainStatus::Paused(why),
        ..FleetDrain::clone(fleet_drain)
    });
}

/// Updates the node's last drain. An empty `meta`, or no `by`, keeps the earlier value.
fn record_status(node: &mut Node, status: DrainStatus, meta: &Labels, by: Option<TokenId>, now: Timestamp) {
    let Some(last) = &mut node.last_drain else { return };
    last.status = status;
    last.updated_at = now;
    last.by = by.or(last.by);
    if !meta.is_empty() {
        last.meta = meta.clone();
    }
}

fn check_meta(meta: &Labels) -> Result<(), Refusal> {
    Refusal::unless_empty(Checker::run(|check| check.labels("meta", meta)))
}
