//! Why something waits, in the planners' own terms.

use std::sync::Arc;

use super::claims::{RulesFor, explain_claiming};
use crate::{
    drain::{drain_budget, earlier_tier, handover_wait, is_needed},
    model::{
        Alloc, Crash, Drain, JobKind, Membership, Node, Readiness, State, Timestamp, Wait, unverified_stop,
    },
    scheduler::{Placer, ReconcileAction, reconcile_action, replacement_request, silence},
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

/// What an allocation waits for, or `None` if it is as it should be.
pub fn explain_alloc(
    state: &State,
    placer: &dyn Placer,
    rules: RulesFor<'_>,
    alloc: &Alloc,
    now: Timestamp,
) -> Option<Wait> {
    let node = state.node(alloc.node).map(Arc::as_ref);
    let is_connected = node.is_some_and(|node| node.status.is_connected());
    let current = state.job(&alloc.job).and_then(|job| Some((job, job.wanted_group(&alloc.group)?)));
    let needs_room = || {
        let (job, group) = current?;
        placer
            .place(state, &replacement_request(job, group, alloc))
            .err()
            .filter(|_| !alloc.kind.is_per_node())
            .map(Wait::NoRoom)
    };
    if alloc.desired.stop.is_some() && !alloc.observed.end_confirmed && is_connected {
        return Some(unverified_stop(alloc).map_or(Wait::Stopping, |why| Wait::StopUnverified(why.into())));
    }
    if alloc.desired.membership == Membership::Outgoing && alloc.observed.unknown.is_none() {
        return Some(
            current.and_then(|(_, group)| handover_wait(state, group, alloc)).unwrap_or(Wait::InHand),
        );
    }
    let drain = node.and_then(|node| node.drain).filter(|drain| drain.stages().contains(&alloc.stage()));
    if let Some(drain) = drain.filter(|_| alloc.is_active() && alloc.observed.unknown.is_none()) {
        let budget = || current.and_then(|(_, group)| drain_budget(state, group, alloc).err());
        return held_by_order(state, &drain, alloc, now)
            .or_else(budget)
            .or_else(needs_room)
            .or(Some(Wait::InHand));
    }
    let mut volumes = state
        .volumes_of(alloc)
        .filter(|_| alloc.is_active() && alloc.observed.started_at.is_none() && is_connected);
    if let Some(wait) =
        volumes.find_map(|(key, request)| explain_claiming(state, alloc, &key, request, rules, now))
    {
        return Some(wait);
    }
    match current.map(|(job, group)| reconcile_action(state, job, group, alloc, now)) {
        Some(ReconcileAction::Wait(wait)) => Some(wait),
        Some(ReconcileAction::Replace(_)) if !alloc.kind.is_per_node() => needs_room().or(Some(Wait::InHand)),
        _ if alloc.observed.unknown.is_some() => Some(silence(state, alloc)),
        _ if !alloc.is_active()
            || alloc.desired.membership != Membership::Holds
            || alloc.kind.runs_to_completion() =>
        {
            None
        }
        _ => match state.readiness(alloc) {
            Readiness::Healthy => None,
            Readiness::Unproven => Some(Crash::of(alloc).map_or(Wait::NotYetHealthy, Wait::CrashLoop)),
            Readiness::Unhealthy => Some(Wait::Unhealthy),
        },
    }
}

/// What the drain's stages and deadline say of a running copy, or `None` if its budget decides.
fn held_by_order(state: &State, drain: &Drain, alloc: &Alloc, now: Timestamp) -> Option<Wait> {
    if alloc.stage() > drain.stage {
        Some(Wait::EarlierStage(drain.stage))
    } else if is_needed(state, alloc) {
        Some(Wait::NeededByClaim)
    } else if let Some(first) = earlier_tier(state, alloc) {
        Some(Wait::EarlierTier { first: first.id })
    } else if drain.is_overdue(now) || alloc.kind.is_per_node() {
        Some(Wait::InHand)
    } else {
        (alloc.kind == JobKind::Batch).then_some(Wait::BatchRunning)
    }
}
