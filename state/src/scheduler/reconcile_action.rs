//! What should become of one allocation that fills a slot. The scheduler acts on this, `apply`
//! checks against it, and `explain` prints it.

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

pub(crate) fn has_expired(alloc: &Alloc, now: Timestamp) -> bool {
    alloc.observed.unknown.as_ref().and_then(|unknown| unknown.expires).is_some_and(|at| at <= now)
}

/// Why nothing is known of an unknown copy.
pub(crate) fn silence(state: &State, alloc: &Alloc) -> Wait {
    match state.node(alloc.node) {
        Some(node) if node.braked_at.is_some() => Wait::Brake { node: alloc.node },
        Some(node) if node.status.is_connected() => Wait::Unreported,
        _ => Wait::NodeSilent {
            node: alloc.node,
            lost_at: alloc.observed.unknown.as_ref().and_then(|unknown| unknown.expires),
        },
    }
}

/// Whether a copy of that older revision could become a current one with no restart.
pub(super) fn starts_alike(state: &State, job: &Job, group: &Group, revision: Index) -> bool {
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
    let is_outdated = alloc.revision != job.revision;
    let retry = |since: Timestamp, cause: fn(Duration) -> Cause| {
        let delay = reschedule::delay(&group.reschedule, &alloc.attempts, since)?;
        let until = since + delay;
        Some(if until <= now + DUE_WITHIN.min(delay / 2) {
            ReconcileAction::Replace(cause(delay))
        } else {
            ReconcileAction::Wait(Wait::RescheduleDelay { until })
        })
    };
    match (alloc.desired.membership, alloc.desired.hold.as_deref().copied()) {
        (Membership::Covered | Membership::Outgoing | Membership::Released, _) => {
            return ReconcileAction::Keep;
        }
        (Membership::Vacated, Some(ReplacementHold::UntilConfirmed)) => {
            return ReconcileAction::Wait(Wait::EndUnconfirmed { node: alloc.node });
        }
        (Membership::Vacated, Some(ReplacementHold::Until(until))) if now < until => {
            return ReconcileAction::Wait(Wait::SelfFencing { node: alloc.node, until });
        }
        (Membership::Vacated, _) => return ReconcileAction::Replace(Cause::Vacancy),
        (Membership::Holds, _) => {}
    }
    if let Some(unknown) = alloc.observed.unknown.as_ref().filter(|_| alloc.desired.stop.is_none()) {
        let wait = silence(state, alloc);
        let may_cover =
            matches!(wait, Wait::NodeSilent { .. }) && group.disconnect.replace && !alloc.kind.is_per_node();
        return retry(unknown.since, Cause::Cover)
            .filter(|_| may_cover)
            .unwrap_or(ReconcileAction::Wait(wait));
    }
    if !alloc.is_active() {
        return match (alloc.observed.status, alloc.kind) {
            // A new version is a new try, and of batch work a new run.
            _ if is_outdated => ReconcileAction::Replace(Cause::Update),
            _ if alloc.desired.stop.is_some() => ReconcileAction::Keep,
            (ClientStatus::Failed, _) if alloc.desired.force_reschedule => {
                ReconcileAction::Replace(Cause::Reschedule(Duration::ZERO))
            }
            (_, JobKind::System) | (ClientStatus::Complete, JobKind::Service) => {
                ReconcileAction::Replace(Cause::Vacancy)
            }
            (ClientStatus::Failed, _) => retry(alloc.observed.ended_at.unwrap_or(now), Cause::Reschedule)
                .unwrap_or(ReconcileAction::Wait(Wait::NoAttemptsLeft)),
            _ => ReconcileAction::Keep,
        };
    }
    if !is_outdated {
        return ReconcileAction::Keep;
    }

    let may_stay = state
        .node(alloc.node)
        .is_some_and(|node| replacement_request(job, group, alloc).check_rules(node, |_| true).is_ok());
    if may_stay && starts_alike(state, job, group, alloc.revision) {
        return ReconcileAction::UpdateInPlace;
    }
    update_budget(state, job, group, alloc)
        .map_or_else(ReconcileAction::Wait, |()| ReconcileAction::Replace(Cause::Update))
}
