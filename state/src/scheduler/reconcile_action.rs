//! What should become of one allocation that fills an index. The scheduler acts on this, the guard
//! checks against it, and `explain` shows it.

use std::time::Duration;

use super::{
    feasibility::replacement_request,
    plan::Cause,
    reschedule::{self, DUE_WITHIN},
    update_budget::update_budget,
};
use crate::model::{
    Alloc, ClientStatus, Group, Index, Job, JobKind, Membership, ReplacementHold, State, Timestamp, Wait,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum ReconcileAction {
    Keep,
    UpdateInPlace,
    Replace(Cause),
    Wait(Wait),
}

/// Whether the `lost_after` window of an unknown allocation has closed.
pub(crate) fn has_expired(alloc: &Alloc, now: Timestamp) -> bool {
    alloc.lost_at().is_some_and(|at| at <= now)
}

/// Why nothing is known of an unknown allocation.
pub(crate) fn why_unknown(state: &State, alloc: &Alloc) -> Wait {
    match state.node(alloc.node) {
        Some(node) if node.braked_at.is_some() => Wait::Brake { node: alloc.node },
        Some(node) if node.status.is_connected() => Wait::Unreported,
        _ => Wait::NodeSilent { node: alloc.node, lost_at: alloc.lost_at() },
    }
}

/// Whether an allocation of that older revision could become a current one with no restart.
pub(super) fn can_update_in_place(state: &State, job: &Job, group: &Group, revision: Index) -> bool {
    state.job_at(&job.key, revision).is_some_and(|old| {
        old.spec.kind == job.spec.kind && old.spec.updates_in_place(&job.spec, &group.name)
    })
}

/// `job` and `group` are the current ones, which the allocation may not run yet.
pub(crate) fn reconcile_action(
    state: &State,
    job: &Job,
    group: &Group,
    alloc: &Alloc,
    now: Timestamp,
) -> ReconcileAction {
    match alloc.desired.membership {
        Membership::ReplacedWhileUnknown | Membership::Outgoing | Membership::Retired => {
            return ReconcileAction::Keep;
        }
        Membership::Vacated => return action_for_vacated(alloc, now),
        Membership::Current => {}
    }
    if alloc.desired.stop.is_none()
        && let Some(unknown) = &alloc.observed.unknown
    {
        return action_for_unknown(state, group, alloc, unknown.since, now);
    }
    if !alloc.is_active() {
        return action_for_inactive(job, group, alloc, now);
    }
    if alloc.revision != job.revision {
        return action_for_outdated(state, job, group, alloc);
    }
    ReconcileAction::Keep
}

/// A stopped or lost allocation is replaced, unless it may still be running.
fn action_for_vacated(alloc: &Alloc, now: Timestamp) -> ReconcileAction {
    let node = alloc.node;
    match alloc.desired.hold.as_deref().copied() {
        Some(ReplacementHold::UntilConfirmed) => ReconcileAction::Wait(Wait::EndUnconfirmed { node }),
        Some(ReplacementHold::Until(until)) if now < until => {
            ReconcileAction::Wait(Wait::SelfFencing { node, until })
        }
        Some(ReplacementHold::Until(_)) | None => ReconcileAction::Replace(Cause::Vacancy),
    }
}

/// An allocation on a silent node gets a replacement beside it, if its group's policies allow one.
fn action_for_unknown(
    state: &State,
    group: &Group,
    alloc: &Alloc,
    unknown_since: Timestamp,
    now: Timestamp,
) -> ReconcileAction {
    let wait = why_unknown(state, alloc);
    // The brake holds the node, or the node is back and about to report.
    if !matches!(wait, Wait::NodeSilent { .. }) {
        return ReconcileAction::Wait(wait);
    }
    if !group.disconnect.replace || alloc.kind.is_per_node() {
        return ReconcileAction::Wait(wait);
    }
    replace_after_delay(group, alloc, unknown_since, now, Cause::Cover).unwrap_or(ReconcileAction::Wait(wait))
}

/// For an allocation that has ended or was told to stop, and still holds its index.
fn action_for_inactive(job: &Job, group: &Group, alloc: &Alloc, now: Timestamp) -> ReconcileAction {
    // A new version is a new try, and for batch work a new run.
    if alloc.revision != job.revision {
        return ReconcileAction::Replace(Cause::Update);
    }
    if alloc.desired.stop.is_some() {
        return ReconcileAction::Keep;
    }
    let has_failed = alloc.observed.status == ClientStatus::Failed;
    if has_failed && alloc.desired.force_reschedule {
        return ReconcileAction::Replace(Cause::Reschedule(Duration::ZERO));
    }
    if alloc.kind == JobKind::System {
        return ReconcileAction::Replace(Cause::Vacancy);
    }
    if alloc.kind == JobKind::Service && alloc.observed.status == ClientStatus::Complete {
        return ReconcileAction::Replace(Cause::Vacancy);
    }
    if !has_failed {
        return ReconcileAction::Keep;
    }
    let failed_at = alloc.observed.ended_at.unwrap_or(now);
    replace_after_delay(group, alloc, failed_at, now, Cause::Reschedule)
        .unwrap_or(ReconcileAction::Wait(Wait::NoAttemptsLeft))
}

/// For an active allocation that runs an older version of its job.
fn action_for_outdated(state: &State, job: &Job, group: &Group, alloc: &Alloc) -> ReconcileAction {
    let request = replacement_request(job, group, alloc);
    let node_still_suits = state.node(alloc.node).is_some_and(|node| request.check_rules(node).is_ok());
    if node_still_suits && can_update_in_place(state, job, group, alloc.revision) {
        return ReconcileAction::UpdateInPlace;
    }
    match update_budget(state, job, group, alloc) {
        Ok(()) => ReconcileAction::Replace(Cause::Update),
        Err(wait) => ReconcileAction::Wait(wait),
    }
}

/// Follows the group's reschedule policy. Returns `None` if that allows no more attempts.
fn replace_after_delay(
    group: &Group,
    alloc: &Alloc,
    since: Timestamp,
    now: Timestamp,
    cause: fn(Duration) -> Cause,
) -> Option<ReconcileAction> {
    let delay = reschedule::delay(&group.reschedule, &alloc.attempts, since)?;
    let until = since + delay;
    if until <= now + DUE_WITHIN.min(delay / 2) {
        return Some(ReconcileAction::Replace(cause(delay)));
    }
    Some(ReconcileAction::Wait(Wait::RescheduleDelay { until }))
}
