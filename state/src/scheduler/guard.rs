//! The guard on every change that a planner asks for: budget, capacity and one allocation for each index.

use std::{sync::Arc, time::Duration};

use thin_vec::ThinVec;

use super::{
    feasibility::PlacementRequest,
    plan::{Cause, Placement, Step},
    reconcile_action::{ReconcileAction, has_expired, reconcile_action},
    reconnect::has_reconnected,
    reschedule::DUE_WITHIN,
    scale_in::would_keep_a_worse_one,
    system_jobs::alloc_on,
};
use crate::{
    drain::{handover_wait, is_leaving, may_leave, serves_on},
    liveness::lost_nodes,
    model::{
        Alloc, AllocId, AllocTemplate, Attempt, Desired, EvalId, Group, Job, JobKey, Membership, Node,
        Observed, Refusal, State, StopReason, Timestamp, Trigger, Txn, holder_of,
    },
};

/// Replacements that fall due this close together share one delayed evaluation.
const SHARED_WAIT: Duration = Duration::from_secs(5);
/// Attempts kept besides those that the policy counts; the delay grows from the last two.
const SHOWN_ATTEMPTS: usize = 5;

fn require(holds: bool, otherwise: &str) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(Refusal::Stale(otherwise.into())) }
}

fn open_alloc(state: &State, job: &JobKey, id: AllocId) -> Result<Arc<Alloc>, Refusal> {
    let alloc = state.alloc(id).filter(|alloc| alloc.job == *job && !alloc.is_retired());
    alloc.cloned().ok_or_else(|| Refusal::Stale(format!("allocation {id} has left its group")))
}

fn wanted<'j>(job: Option<&'j Job>, group: &str) -> Result<(&'j Job, &'j Group), Refusal> {
    job.and_then(|job| Some((job, job.wanted_group(group)?)))
        .ok_or_else(|| Refusal::Stale(format!("group {group} should not run")))
}

fn check_drain(state: &State, group: &Group, alloc: &Alloc) -> Result<(), Refusal> {
    require(is_leaving(state, alloc), "the allocation is not leaving a draining node")?;
    may_leave(state, group, alloc).map_err(|wait| Refusal::Stale(wait.code().into()))
}

/// Health may have changed since the stop was planned.
fn check_stop(state: &State, job: Option<&Job>, alloc: &Alloc, reason: StopReason) -> Result<(), Refusal> {
    let job = job.filter(|job| job.spec.kind == alloc.kind);
    let Some(group) = job.and_then(|job| job.wanted_group(&alloc.group)) else { return Ok(()) };
    match reason {
        StopReason::Drained => {
            require(handover_wait(state, group, alloc).is_none(), "the allocation must go on serving")
        }
        // A drain has moved it since the scale-in was planned, so stopping it would leave the count too high.
        StopReason::NotNeeded if alloc.desired.membership == Membership::Outgoing => {
            Err(Refusal::Stale("the allocation has a replacement".into()))
        }
        StopReason::NotNeeded => {
            require(!would_keep_a_worse_one(state, group, alloc), "a less healthy allocation stops first")
        }
        _ => Ok(()),
    }
}

/// Takes one step, or changes nothing and says why the step does not hold.
pub(crate) fn take_step(txn: &mut Txn<'_>, key: &JobKey, eval: EvalId, step: &Step) -> Result<(), Refusal> {
    let job = txn.job(key).cloned();
    let job = job.as_deref();
    match *step {
        Step::Place(ref placement) => {
            let (job, group) = wanted(job, &placement.group)?;
            place(txn, job, group, eval, placement)?;
        }
        Step::Stop { alloc, reason } => {
            let alloc = open_alloc(txn, key, alloc)?;
            check_stop(txn, job, &alloc, reason)?;
            txn.edit_alloc(alloc.id, |alloc| alloc.release(reason));
        }
        Step::Vacate { alloc } => {
            let alloc = open_alloc(txn, key, alloc)?;
            check_drain(txn, wanted(job, &alloc.group)?.1, &alloc)?;
            txn.edit_alloc(alloc.id, |alloc| alloc.vacate(StopReason::Drained));
        }
        Step::Update { alloc } => {
            let alloc = open_alloc(txn, key, alloc)?;
            let (job, group) = wanted(job, &alloc.group)?;
            update_in_place(txn, job, group, &alloc)?;
        }
        Step::Defer { alloc, until } => defer(txn, key, alloc, until)?,
        Step::Lose { alloc } => lose(txn, alloc)?,
        Step::Restore { alloc } => restore(txn, key, alloc)?,
    }
    Ok(())
}

fn update_in_place(txn: &mut Txn<'_>, job: &Job, group: &Group, alloc: &Alloc) -> Result<(), Refusal> {
    require(alloc.is_active(), "the allocation has ended")?;
    let template =
        AllocTemplate { revision: job.revision, tier: group.drain_order(), ..AllocTemplate::clone(alloc) };
    let template = txn.shared_template(template);
    txn.edit_alloc(alloc.id, |alloc| alloc.template = template);
    Ok(())
}

fn defer(txn: &mut Txn<'_>, job: &JobKey, id: AllocId, until: Timestamp) -> Result<(), Refusal> {
    open_alloc(txn, job, id)?;
    // An evaluation that is due by now cannot be shared: this very plan may settle it.
    let from = (until - SHARED_WAIT).max(txn.now + DUE_WITHIN).min(until);
    let followup = txn.request_eval_at(job, Trigger::AllocFailure, from, until);
    txn.edit_alloc(id, |alloc| alloc.followup = followup.map(Box::new));
    Ok(())
}

fn lose(txn: &mut Txn<'_>, id: AllocId) -> Result<(), Refusal> {
    let alloc = txn.alloc(id).cloned().ok_or(Refusal::NoSuchAlloc(id))?;
    require(has_expired(&alloc, txn.now), "the allocation's disconnect window has not ended")?;
    lost_nodes::lose(txn, id);
    lost_nodes::mark_down_if_expired(txn, alloc.node)?;
    Ok(())
}

fn restore(txn: &mut Txn<'_>, job: &JobKey, id: AllocId) -> Result<(), Refusal> {
    let alloc = open_alloc(txn, job, id)?;
    require(has_reconnected(&alloc), "the allocation has not returned")?;
    let replacement = holder_of(txn, job, &alloc.group, alloc.index).map(|holder| holder.id);
    if let Some(replacement) = replacement {
        txn.edit_alloc(replacement, |replacement| replacement.release(StopReason::Reconnected));
    }
    txn.edit_alloc(id, |alloc| {
        alloc.desired.membership = Membership::Current;
        alloc.next = None;
    });
    Ok(())
}

/// An allocation that a placement takes over from.
struct Replaced {
    alloc: Arc<Alloc>,
    cause: Cause,
}

fn place(
    txn: &mut Txn<'_>,
    job: &Job,
    group: &Group,
    eval: EvalId,
    placement: &Placement,
) -> Result<(), Refusal> {
    let replaced = match placement.replaces {
        Some((old, cause)) => Some(Replaced { alloc: open_alloc(txn, &job.key, old)?, cause }),
        None => None,
    };
    match &replaced {
        Some(replaced) => check_replacement(txn, job, group, replaced, txn.now)?,
        None => check_addition(txn, job, group, placement)?,
    }
    require(txn.alloc(placement.id).is_none(), "the allocation exists")?;
    let replacing = replaced.as_ref().map(|replaced| &*replaced.alloc);
    let request = PlacementRequest { job, group, index: placement.index, replacing };
    let node = check_node(txn, &request, placement)?;

    let template = AllocTemplate {
        job: job.key.clone(),
        revision: job.revision,
        kind: job.spec.kind,
        group: group.name.clone(),
        resources: group.resources(),
        rollout: replaced.as_ref().is_none_or(|replaced| replaced.cause == Cause::Update),
        is_plugin: group.is_plugin(),
        tier: group.drain_order(),
    };
    let alloc = Alloc {
        id: placement.id,
        template: txn.shared_template(template),
        index: placement.index,
        node: node.id,
        node_name: node.profile.name.clone(),
        eval,
        score: placement.score,
        desired: Desired::RUNNING,
        observed: Observed::PENDING,
        host: None,
        previous: replacing.map(|old| Box::new(old.id)),
        next: None,
        followup: None,
        attempts: replaced.as_ref().map(|old| attempts_after(old, group, txn.now)).unwrap_or_default(),
        created_at: txn.now,
        modified_at: txn.now,
        create_index: txn.index,
        modify_index: txn.index,
    };
    if let Some(replaced) = &replaced {
        hand_over(txn, group, replaced, &alloc);
    }
    txn.put_alloc(alloc);
    Ok(())
}

/// Checks a placement that replaces nothing.
fn check_addition(state: &State, job: &Job, group: &Group, placement: &Placement) -> Result<(), Refusal> {
    if job.spec.kind.is_per_node() {
        let is_absent = alloc_on(state, &job.key, &group.name, placement.node).is_none();
        return require(group.count > 0 && is_absent, "the node has its allocation");
    }
    require(state.tally(&job.key, &group.name).filled() < group.count, "the group is full")?;
    require(holder_of(state, &job.key, &group.name, placement.index).is_none(), "the index is taken")
}

fn check_replacement(
    state: &State,
    job: &Job,
    group: &Group,
    replaced: &Replaced,
    now: Timestamp,
) -> Result<(), Refusal> {
    let old = &replaced.alloc;
    if replaced.cause == Cause::Drain {
        return check_drain(state, group, old);
    }
    match reconcile_action(state, job, group, old, now) {
        ReconcileAction::Replace(cause) if cause == replaced.cause => Ok(()),
        ReconcileAction::Wait(wait) => Err(Refusal::Stale(wait.code().into())),
        _ => Err(Refusal::Stale("the allocation needs no such replacement".into())),
    }
}

/// Returns the chosen node, if the allocation may still go there.
fn check_node(
    state: &State,
    request: &PlacementRequest<'_>,
    placement: &Placement,
) -> Result<Arc<Node>, Refusal> {
    let node = state.node(placement.node).cloned().ok_or(Refusal::NoSuchNode(placement.node))?;
    // A node that is still to be drained is a last resort, and a better one may have come back since.
    if let Some(returns) = state.returns_before(&node) {
        require(placement.returns_before == Some(returns), "the node's fleet drain has moved on")?;
    }
    request
        .check(state, &node)
        .map_err(|infeasible| Refusal::Stale(format!("node {}: {infeasible}", node.profile.name)))?;
    Ok(node)
}

/// The reschedule history that a replacement inherits.
fn attempts_after(replaced: &Replaced, group: &Group, now: Timestamp) -> ThinVec<Attempt> {
    let old = &replaced.alloc;
    let mut attempts = match replaced.cause {
        Cause::Drain | Cause::Update => return ThinVec::new(),
        Cause::Vacancy | Cause::Reschedule(_) | Cause::Cover(_) => old.attempts.to_vec(),
    };
    if let Cause::Reschedule(delay) | Cause::Cover(delay) = replaced.cause {
        attempts.push(Attempt { at: now, delay, alloc: old.id, node: old.node });
    }
    let kept = SHOWN_ATTEMPTS.max(group.reschedule.attempts as usize);
    attempts[attempts.len().saturating_sub(kept)..].into()
}

/// Passes the old allocation's index to the new one, and its capacity too if both are on one node.
fn hand_over(txn: &mut Txn<'_>, group: &Group, replaced: &Replaced, new: &Alloc) {
    let keeps_serving = serves_on(txn, group, &replaced.alloc);
    txn.edit_alloc(replaced.alloc.id, |old| {
        old.next = Some(Box::new(new.id));
        if old.node == new.node {
            Arc::make_mut(&mut old.template).resources = old.resources.minus(new.resources);
        }
        match replaced.cause {
            Cause::Cover(_) => old.desired.membership = Membership::ReplacedWhileUnknown,
            Cause::Drain if keeps_serving => old.desired.membership = Membership::Outgoing,
            Cause::Drain => old.release(StopReason::Drained),
            Cause::Update => old.release(StopReason::Updated),
            Cause::Reschedule(_) => old.release(StopReason::Rescheduled),
            Cause::Vacancy => old.release(StopReason::NotNeeded),
        }
    });
}
