//! Why an allocation waits, in the planners' own terms.

use std::sync::Arc;

use super::claims::{RulesFor, explain_claiming};
use crate::{
    drain::{check_order, drain_budget, handover_wait},
    model::{
        Alloc, Crash, Drain, Group, Job, JobKind, Membership, Node, Readiness, State, Timestamp, Wait,
        unverified_stop,
    },
    scheduler::{Placer, ReconcileAction, reconcile_action, replacement_request, why_unknown},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Waiting {
    pub alloc: Arc<Alloc>,
    pub wait: Wait,
}

/// What each allocation on a node waits for. For a draining node, that is all that keeps the drain open.
pub fn explain_node(
    state: &State,
    placer: &dyn Placer,
    rules: RulesFor<'_>,
    node: &Node,
    now: Timestamp,
) -> Vec<Waiting> {
    let waiting = |alloc: &Arc<Alloc>| {
        Some(Waiting { alloc: alloc.clone(), wait: explain_alloc(state, placer, rules, alloc, now)? })
    };
    let mut waits: Vec<Waiting> = state.assigned_to(node.id).filter_map(waiting).collect();
    waits.sort_by_cached_key(|Waiting { alloc, .. }| {
        (alloc.stage(), alloc.tier, alloc.job.clone(), alloc.group.clone(), alloc.index)
    });
    waits
}

/// What an allocation waits for, or `None` if it is as it should be. The first rule that applies gives the reason.
pub fn explain_alloc(
    state: &State,
    placer: &dyn Placer,
    rules: RulesFor<'_>,
    alloc: &Alloc,
    now: Timestamp,
) -> Option<Wait> {
    let is_connected = state.node(alloc.node).is_some_and(|node| node.status.is_connected());
    if is_connected && is_stopping(alloc) {
        return Some(stop_wait(alloc));
    }
    if is_handing_over(alloc) {
        let wait = current_group(state, alloc).and_then(|(_, group)| handover_wait(state, group, alloc));
        return Some(wait.unwrap_or(Wait::Unblocked));
    }
    if let Some(drain) = drain_that_moves(state, alloc) {
        return Some(drain_wait(state, placer, &drain, alloc, now));
    }
    if is_connected && let Some(wait) = volume_wait(state, rules, alloc, now) {
        return Some(wait);
    }
    if let Some(wait) = scheduler_wait(state, placer, alloc, now) {
        return Some(wait);
    }
    if alloc.observed.unknown.is_some() {
        return Some(why_unknown(state, alloc));
    }
    health_wait(state, alloc)
}

/// The allocation's job and group, if the job still wants that group.
fn current_group<'a>(state: &'a State, alloc: &Alloc) -> Option<(&'a Arc<Job>, &'a Group)> {
    let job = state.job(&alloc.job)?;
    Some((job, job.wanted_group(&alloc.group)?))
}

fn is_stopping(alloc: &Alloc) -> bool {
    alloc.desired.stop.is_some() && !alloc.observed.end_confirmed
}

fn stop_wait(alloc: &Alloc) -> Wait {
    match unverified_stop(alloc) {
        Some(why) => Wait::StopUnverified(why.into()),
        None => Wait::Stopping,
    }
}

fn is_handing_over(alloc: &Alloc) -> bool {
    alloc.desired.membership == Membership::Outgoing && alloc.observed.unknown.is_none()
}

/// The drain of the allocation's node, if that drain still has to move or stop the allocation.
pub(super) fn drain_that_moves(state: &State, alloc: &Alloc) -> Option<Drain> {
    if !alloc.is_active() || alloc.observed.unknown.is_some() {
        return None;
    }
    let drain = state.node(alloc.node)?.drain?;
    drain.stages().contains(&alloc.stage()).then_some(drain)
}

fn drain_wait(state: &State, placer: &dyn Placer, drain: &Drain, alloc: &Alloc, now: Timestamp) -> Wait {
    if let Some(wait) = drain_rule_wait(state, drain, alloc, now) {
        return wait;
    }
    let Some((job, group)) = current_group(state, alloc) else { return Wait::Unblocked };
    replacement_wait(state, placer, job, group, alloc)
}

/// What the drain's own rules say of the allocation. `None` if it may move as soon as there is room for it.
pub(super) fn drain_rule_wait(state: &State, drain: &Drain, alloc: &Alloc, now: Timestamp) -> Option<Wait> {
    if alloc.stage() > drain.stage {
        return Some(Wait::EarlierStage(drain.stage));
    }
    if let Err(wait) = check_order(state, alloc) {
        return Some(wait);
    }
    if drain.is_overdue(now) || alloc.kind.is_per_node() {
        return Some(Wait::Unblocked);
    }
    if alloc.kind == JobKind::Batch {
        return Some(Wait::BatchRunning);
    }
    let (_, group) = current_group(state, alloc)?;
    drain_budget(state, group, alloc).err()
}

/// An allocation that is due to be replaced waits only for a node with capacity.
fn replacement_wait(state: &State, placer: &dyn Placer, job: &Job, group: &Group, alloc: &Alloc) -> Wait {
    match placer.place(state, &replacement_request(job, group, alloc)) {
        Ok(_) => Wait::Unblocked,
        Err(failure) => Wait::NoRoom(failure),
    }
}

/// The first volume that keeps the allocation from starting.
fn volume_wait(state: &State, rules: RulesFor<'_>, alloc: &Alloc, now: Timestamp) -> Option<Wait> {
    if !alloc.is_active() || alloc.observed.started_at.is_some() {
        return None;
    }
    state
        .volumes_of(alloc)
        .find_map(|(key, request)| explain_claiming(state, alloc, &key, request, rules, now))
}

fn scheduler_wait(state: &State, placer: &dyn Placer, alloc: &Alloc, now: Timestamp) -> Option<Wait> {
    let (job, group) = current_group(state, alloc)?;
    match reconcile_action(state, job, group, alloc, now) {
        ReconcileAction::Wait(wait) => Some(wait),
        ReconcileAction::Replace(_) if !alloc.kind.is_per_node() => {
            Some(replacement_wait(state, placer, job, group, alloc))
        }
        _ => None,
    }
}

pub(super) fn health_wait(state: &State, alloc: &Alloc) -> Option<Wait> {
    if !alloc.is_active() || alloc.desired.membership != Membership::Current {
        return None;
    }
    if alloc.kind.runs_to_completion() {
        return None;
    }
    match state.readiness(alloc) {
        Readiness::Healthy => None,
        Readiness::Unproven => Some(Crash::of(alloc).map_or(Wait::NotYetHealthy, Wait::CrashLoop)),
        Readiness::Unhealthy => Some(Wait::Unhealthy),
    }
}
