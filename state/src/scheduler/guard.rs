//! The guard on every change that a planner asks for: budget, capacity and one holder a slot.

use std::{sync::Arc, time::Duration};

use super::{
    feasibility::PlacementRequest,
    plan::{Cause, Placement, Step},
    reconcile_action::{ReconcileAction, has_expired, reconcile_action},
    reschedule::DUE_WITHIN,
    scale_in::would_keep_a_worse_one,
    system_jobs::copy_on,
};
use crate::{
    drain::{handover_wait, is_leaving, may_leave, serves_on},
    liveness::lost_nodes,
    model::{
        Alloc, AllocId, Attempt, Desired, EvalId, Group, Job, JobKey, Membership, Observed, Refusal, State,
        StopReason, Timestamp, Trigger, Txn, holder_of,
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
    let alloc =
        state.alloc(id).filter(|alloc| alloc.job == *job && alloc.desired.membership != Membership::Released);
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
            require(false, "the allocation has a replacement")
        }
        StopReason::NotNeeded => {
            require(!would_keep_a_worse_one(state, group, alloc), "a less healthy allocation stops first")
        }
        _ => Ok(()),
    }
}

/// Takes one step, or changes nothing and says why it does not hold.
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
            require(alloc.is_active(), "the copy has ended")?;
            txn.edit_alloc(alloc.id, |alloc| {
                alloc.revision = job.revision;
                alloc.tier = group.drain_order();
            });
        }
        Step::Defer { alloc, until } => {
            open_alloc(txn, key, alloc)?;
            // One that is due by now may be among those that this very plan settles.
            let from = (until - SHARED_WAIT).max(txn.now + DUE_WITHIN).min(until);
            let followup = txn.request_eval_at(key, Trigger::AllocFailure, from, until);
            txn.edit_alloc(alloc, |alloc| alloc.followup = followup.map(Box::new));
        }
        Step::Lose { alloc } => {
            let alloc = txn.alloc(alloc).cloned().ok_or(Refusal::NoSuchAlloc(alloc))?;
            require(has_expired(&alloc, txn.now), "the copy's window is open")?;
            lost_nodes::lose(txn, alloc.id);
            lost_nodes::close_if_spent(txn, alloc.node)?;
        }
        Step::Restore { alloc } => {
            let alloc = open_alloc(txn, key, alloc)?;
            require(
                alloc.desired.membership == Membership::Covered && alloc.observed.unknown.is_none(),
                "the copy has not returned",
            )?;
            if let Some(rival) = holder_of(txn, key, &alloc.group, alloc.index).map(|rival| rival.id) {
                txn.edit_alloc(rival, |rival| rival.release(StopReason::Reconnected));
            }
            txn.edit_alloc(alloc.id, |alloc| {
                (alloc.desired.membership, alloc.next) = (Membership::Holds, None)
            });
        }
    }
    Ok(())
}

fn check_fresh(state: &State, job: &Job, group: &Group, placement: &Placement) -> Result<(), Refusal> {
    if job.spec.kind.is_per_node() {
        let is_absent = copy_on(state, &job.key, &group.name, placement.node).is_none();
        return require(group.count > 0 && is_absent, "the node has its copy");
    }
    require(state.tally(&job.key, &group.name).filled() < group.count, "the group is full")?;
    require(holder_of(state, &job.key, &group.name, placement.index).is_none(), "the slot is taken")
}

fn check_cause(
    state: &State,
    job: &Job,
    group: &Group,
    old: &Alloc,
    cause: Cause,
    now: Timestamp,
) -> Result<(), Refusal> {
    if cause == Cause::Drain {
        return check_drain(state, group, old);
    }
    match reconcile_action(state, job, group, old, now) {
        ReconcileAction::Replace(due) if due == cause => Ok(()),
        ReconcileAction::Wait(wait) => Err(Refusal::Stale(wait.code().into())),
        _ => require(false, "the copy needs no such replacement"),
    }
}

fn attempts_after(old: &Alloc, cause: Cause, group: &Group, now: Timestamp) -> Box<[Attempt]> {
    let mut attempts = match cause {
        Cause::Drain | Cause::Update => return Box::default(),
        Cause::Vacancy | Cause::Reschedule(_) | Cause::Cover(_) => old.attempts.to_vec(),
    };
    if let Cause::Reschedule(delay) | Cause::Cover(delay) = cause {
        attempts.push(Attempt { at: now, delay, alloc: old.id, node: old.node });
    }
    let kept = SHOWN_ATTEMPTS.max(group.reschedule.attempts as usize);
    attempts[attempts.len().saturating_sub(kept)..].into()
}

fn place(
    txn: &mut Txn<'_>,
    job: &Job,
    group: &Group,
    eval: EvalId,
    placement: &Placement,
) -> Result<(), Refusal> {
    let &Placement { id, index, node, score, replaces, .. } = placement;
    let replaces =
        replaces.map(|(old, cause)| open_alloc(txn, &job.key, old).map(|old| (old, cause))).transpose()?;
    match &replaces {
        None => check_fresh(txn, job, group, placement)?,
        Some((old, cause)) => check_cause(txn, job, group, old, *cause, txn.now)?,
    }
    require(txn.alloc(id).is_none(), "the allocation exists")?;
    let node = txn.node(node).cloned().ok_or(Refusal::NoSuchNode(node))?;
    // A node that is still to be drained is a last resort, and a better one may have come back since.
    let is_as_planned = txn.returns_before(&node).is_none_or(|count| placement.returns_before == Some(count));
    require(is_as_planned, "the node's fleet drain has moved on")?;
    let ask = PlacementRequest { job, group, index, replacing: replaces.as_ref().map(|(old, _)| &**old) };
    ask.check(txn, &node)
        .map_err(|misfit| Refusal::Stale(format!("node {}: {misfit}", node.profile.name)))?;

    let alloc = Alloc {
        id,
        job: job.key.clone(),
        revision: job.revision,
        kind: job.spec.kind,
        group: group.name.clone(),
        index,
        node: node.id,
        node_name: node.profile.name.clone(),
        eval,
        resources: group.resources(),
        score,
        rollout: matches!(replaces, None | Some((_, Cause::Update))),
        is_plugin: group.is_plugin(),
        tier: group.drain_order(),
        desired: Desired::RUNNING,
        observed: Observed::PENDING,
        previous: replaces.as_ref().map(|(old, _)| old.id),
        next: None,
        followup: None,

        attempts: replaces
            .as_ref()
            .map_or_else(Box::default, |(old, cause)| attempts_after(old, *cause, group, txn.now)),

        created_at: txn.now,
        modified_at: txn.now,
        create_index: txn.index,
        modify_index: txn.index,
    };
    if let Some((old, cause)) = replaces {
        let serves_on = serves_on(txn, group, &old);
        txn.edit_alloc(old.id, |old| {
            old.next = Some(id);
            if old.node == node.id {
                old.resources = old.resources.minus(alloc.resources);
            }
            match cause {
                Cause::Cover(_) => old.desired.membership = Membership::Covered,
                Cause::Drain if serves_on => old.desired.membership = Membership::Outgoing,
                Cause::Drain => old.release(StopReason::Drained),
                Cause::Update => old.release(StopReason::Updated),
                Cause::Reschedule(_) => old.release(StopReason::Rescheduled),
                Cause::Vacancy => old.release(StopReason::NotNeeded),
            }
        });
    }
    txn.put_alloc(alloc);
    Ok(())
}
