//! What should become of one allocation that fills a slot. The scheduler acts on this, `apply`
//! checks against it, and `explain` prints it.

use std::{sync::Arc, time::Duration};

use super::{DUE_WITHIN, Wait, budget::update_budget, migrate::ask_for, reschedule};
use crate::{
    Alloc, Cause, ClientStatus, Group, Hold, Index, Job, JobKey, JobKind, Standing, State, Timestamp,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fate {
    Keep,
    UpdateInPlace,
    Replace(Cause),
    Wait(Wait),
}

/// The allocation that fills a slot of a service or batch group.
pub(crate) fn holder_of<'s>(
    state: &'s State,
    job: &JobKey,
    group: &str,
    slot: u32,
) -> Option<&'s Arc<Alloc>> {
    state
        .tally(job, group)
        .open_in(slot)
        .filter_map(|id| state.alloc(id))
        .find(|alloc| alloc.standing.fills_slot())
}

pub(crate) fn has_expired(alloc: &Alloc, now: Timestamp) -> bool {
    alloc.unknown.as_ref().and_then(|unknown| unknown.expires).is_some_and(|at| at <= now)
}

/// Why nothing is known of an unknown copy.
pub(super) fn silence(state: &State, alloc: &Alloc) -> Wait {
    match state.node(alloc.node) {
        Some(node) if node.braked_at.is_some() => Wait::Brake { node: alloc.node },
        Some(node) if node.status.is_heard() => Wait::Unreported,
        _ => Wait::NodeSilent {
            node: alloc.node,
            lost_at: alloc.unknown.as_ref().and_then(|unknown| unknown.expires),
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
pub(crate) fn fate(state: &State, job: &Job, group: &Group, alloc: &Alloc, now: Timestamp) -> Fate {
    let is_outdated = alloc.revision != job.revision;
    let retry = |since: Timestamp, cause: fn(Duration) -> Cause| {
        let delay = reschedule::delay(&group.reschedule, &alloc.attempts, since)?;
        let until = since + delay;
        Some(if until <= now + DUE_WITHIN.min(delay / 2) {
            Fate::Replace(cause(delay))
        } else {
            Fate::Wait(Wait::RescheduleDelay { until })
        })
    };
    match (alloc.standing, alloc.hold.as_deref().copied()) {
        (Standing::Covered | Standing::Outgoing | Standing::Released, _) => return Fate::Keep,
        (Standing::Vacated, Some(Hold::UntilConfirmed)) => {
            return Fate::Wait(Wait::EndUnconfirmed { node: alloc.node });
        }
        (Standing::Vacated, Some(Hold::Until(until))) if now < until => {
            return Fate::Wait(Wait::SelfFencing { node: alloc.node, until });
        }
        (Standing::Vacated, _) => return Fate::Replace(Cause::Vacancy),
        (Standing::Holds, _) => {}
    }
    if let Some(unknown) = alloc.unknown.as_ref().filter(|_| alloc.stop.is_none()) {
        let wait = silence(state, alloc);
        let may_cover =
            matches!(wait, Wait::NodeSilent { .. }) && group.disconnect.replace && !alloc.kind.is_per_node();
        return retry(unknown.since, Cause::Cover).filter(|_| may_cover).unwrap_or(Fate::Wait(wait));
    }
    if !alloc.is_active() {
        return match (alloc.status, alloc.kind) {
            // A new version is a new try, and of batch work a new run.
            _ if is_outdated => Fate::Replace(Cause::Update),
            _ if alloc.stop.is_some() => Fate::Keep,
            (ClientStatus::Failed, _) if alloc.force_reschedule => {
                Fate::Replace(Cause::Reschedule(Duration::ZERO))
            }
            (_, JobKind::System) | (ClientStatus::Complete, JobKind::Service) => {
                Fate::Replace(Cause::Vacancy)
            }
            (ClientStatus::Failed, _) => retry(alloc.ended_at.unwrap_or(now), Cause::Reschedule)
                .unwrap_or(Fate::Wait(Wait::NoAttemptsLeft)),
            _ => Fate::Keep,
        };
    }
    if !is_outdated {
        return Fate::Keep;
    }

    let may_stay = state
        .node(alloc.node)
        .is_some_and(|node| ask_for(job, group, alloc).check_rules(node, |_| true).is_ok());
    if may_stay && starts_alike(state, job, group, alloc.revision) {
        return Fate::UpdateInPlace;
    }
    update_budget(state, job, group, alloc).map_or_else(Fate::Wait, |()| Fate::Replace(Cause::Update))
}
