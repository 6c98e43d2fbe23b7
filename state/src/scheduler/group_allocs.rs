//! Which allocations of a group a plan has to look at.

use std::sync::Arc;

use super::{draft::Halt, reconcile_action::can_update_in_place};
use crate::model::{Alloc, Group, Job, JobKey, State};

/// The allocations of a group that are not released, in index order.
pub(super) fn open_allocs(state: &State, job: &JobKey, group: &str) -> Vec<Arc<Alloc>> {
    state.tally(job, group).open_from(0).filter_map(|id| state.alloc(id)).cloned().collect()
}

/// Those of [`open_allocs`] that may need something although the job has not changed.
pub(super) fn unsettled_allocs(state: &State, job: &JobKey, group: &str) -> Vec<Arc<Alloc>> {
    state.tally(job, group).unsettled().filter_map(|id| state.alloc(id)).cloned().collect()
}

/// What came of looking at one allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Visited {
    Handled,
    MustWait,
}

/// Visits the settled allocations that run an older version, the least healthy first.
///
/// If the update budget holds one back, it holds back all of the same revision and readiness. Those are skipped,
/// so a step of a rollout costs the same in a job of any size.
pub(super) fn visit_outdated(
    state: &State,
    job: &Job,
    group: &Group,
    mut visit: impl FnMut(&Alloc) -> Result<Visited, Halt>,
) -> Result<(), Halt> {
    let tally = state.tally(&job.key, &group.name);
    let mut classes: Vec<_> = tally.holder_classes().filter(|class| class.revision != job.revision).collect();
    classes.sort_by_key(|class| class.readiness);
    for class in classes {
        let all_need_budget =
            !job.spec.kind.runs_to_completion() && !can_update_in_place(state, job, group, class.revision);
        for alloc in tally.settled(class).filter_map(|id| state.alloc(id)) {
            let visited = visit(alloc)?;
            if visited == Visited::MustWait && all_need_budget {
                break;
            }
        }
    }
    Ok(())
}
