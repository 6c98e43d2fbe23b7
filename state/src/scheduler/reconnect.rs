//! Who keeps an index when an allocation comes back from a disconnect and finds a replacement.

use crate::model::{Alloc, ClientStatus, Group, Job, Membership, Reconcile, State, TimeOfDay, holder_of};

/// Whether the allocation was replaced while its node was silent, and has been reported on since.
pub(super) fn has_reconnected(alloc: &Alloc) -> bool {
    alloc.desired.membership == Membership::ReplacedWhileUnknown && alloc.observed.unknown.is_none()
}

pub(super) fn original_stays(state: &State, job: &Job, group: &Group, original: &Alloc) -> bool {
    if original.revision != job.revision || original.desired.stop.is_some() {
        return false;
    }
    // Work that got done during the silence need not be done again.
    if original.has_finished() {
        return true;
    }
    if original.has_ended() {
        return false;
    }
    let must_leave_node = state.node(original.node).is_none_or(|node| node.drain.is_some());
    if must_leave_node {
        return false;
    }
    let Some(replacement) = holder_of(state, &job.key, &group.name, original.index) else { return true };
    if replacement.has_finished() {
        return false;
    }
    if !replacement.is_active() || replacement.observed.unknown.is_some() {
        return true;
    }
    match group.disconnect.reconcile {
        Reconcile::KeepOriginal => true,
        Reconcile::KeepReplacement => false,
        Reconcile::BestScore => wins_on_score(original, replacement),
        Reconcile::LongestRunning => match (started_at(state, original), started_at(state, replacement)) {
            (Some(original_start), Some(replacement_start)) => original_start <= replacement_start,
            (Some(_), None) => true,
            (None, Some(_)) => false,
            (None, None) => wins_on_score(original, replacement),
        },
    }
}

/// A running original beats a replacement that is not running yet, whatever their scores.
fn wins_on_score(original: &Alloc, replacement: &Alloc) -> bool {
    let is_running = |alloc: &Alloc| alloc.observed.status == ClientStatus::Running;
    if is_running(original) && !is_running(replacement) {
        return true;
    }
    original.score >= replacement.score
}

/// By the node's own account if it gave one, since a report can be long delayed.
fn started_at(state: &State, alloc: &Alloc) -> Option<TimeOfDay> {
    let tasks = alloc.observed.tasks.iter().flat_map(|tasks| tasks.values());
    let first_task_start = tasks.filter_map(|task| task.started_at).min();
    first_task_start.or(alloc.observed.started_at.map(|at| state.time_of_day(at)))
}
