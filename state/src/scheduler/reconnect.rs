//! Who keeps a slot when a copy comes back from a disconnect and finds a replacement.

use crate::model::{Alloc, ClientStatus, Group, Job, Reconcile, State, TimeOfDay, holder_of};

/// By the node's own account if it gave one, since a report can be long delayed.
fn started_at(state: &State, alloc: &Alloc) -> Option<TimeOfDay> {
    let of_tasks =
        alloc.observed.tasks.iter().flat_map(|tasks| tasks.values()).filter_map(|task| task.started_at).min();
    of_tasks.or(alloc.observed.started_at.map(|at| state.time_of_day(at)))
}

pub(super) fn original_stays(state: &State, job: &Job, group: &Group, original: &Alloc) -> bool {
    let has_finished =
        original.kind.runs_to_completion() && original.observed.status == ClientStatus::Complete;
    let must_leave = state.node(original.node).is_none_or(|node| node.drain.is_some());
    if original.revision != job.revision || original.desired.stop.is_some() {
        return false;
    }
    // Work that got done during the silence need not be done again.
    if has_finished || original.has_ended() {
        return has_finished;
    }
    let Some(rival) = holder_of(state, &job.key, &group.name, original.index) else { return !must_leave };
    if must_leave || (rival.kind.runs_to_completion() && rival.observed.status == ClientStatus::Complete) {
        return false;
    }
    if !rival.is_active() || rival.observed.unknown.is_some() {
        return true;
    }
    let rival_scores_better = rival.score > original.score
        && (rival.observed.status == ClientStatus::Running
            || original.observed.status != ClientStatus::Running);
    match (group.disconnect.reconcile, started_at(state, original), started_at(state, rival)) {
        (Reconcile::KeepOriginal, ..) => true,
        (Reconcile::KeepReplacement, ..) => false,
        (Reconcile::LongestRunning, Some(ours), Some(theirs)) => ours <= theirs,
        (Reconcile::LongestRunning, ours, theirs) if ours.is_some() != theirs.is_some() => ours.is_some(),
        (Reconcile::LongestRunning | Reconcile::BestScore, ..) => !rival_scores_better,
    }
}
