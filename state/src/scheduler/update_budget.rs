//! How many allocations of a group a rolling update may replace at once.

use crate::model::{Alloc, Group, Job, Readiness, Rollout, State, Wait};

/// Whether a rolling update may take this allocation of an older version now.
pub(super) fn update_budget(state: &State, job: &Job, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    let tally = state.tally(&alloc.job, &alloc.group);
    let max_parallel = group.update.max_parallel;
    if max_parallel == 0 {
        return Ok(());
    }
    if job.rollout == Some(Rollout::Failed) {
        return Err(Wait::RolloutFailed);
    }
    let unready =
        tally.holders(|revision, readiness| revision == job.revision && readiness != Readiness::Healthy);
    if unready >= max_parallel {
        return Err(Wait::RolloutInFlight { unready });
    }
    // Allocations that never found capacity are left out: the update may be what makes them fit.
    let floor = tally.holders(|_, _| true).saturating_sub(max_parallel);
    let healthy = tally.healthy();
    if state.readiness(alloc) == Readiness::Healthy && healthy <= floor {
        return Err(Wait::TooFewHealthy { healthy, floor });
    }
    Ok(())
}
