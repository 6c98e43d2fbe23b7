//! How many copies of a group may be away at once.

use super::Wait;
use crate::{Alloc, Group, Job, Readiness, Rollout, State};

/// Whether a drain may take this copy now. The budget is the group's, over all nodes.
pub(crate) fn drain_budget(state: &State, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    let healthy = state.tally(&alloc.job, &alloc.group).healthy();
    let floor = group.count.saturating_sub(group.migrate.max_parallel);
    match state.readiness(alloc) {
        Readiness::Unhealthy => Ok(()),
        _ if group.migrate.max_parallel == 0 => Err(Wait::MayNotMigrate),
        // It may be healthy by now, with the report on its way, so the others must suffice.
        Readiness::Unproven if healthy >= floor => Ok(()),
        Readiness::Healthy if healthy > floor => Ok(()),
        Readiness::Unproven | Readiness::Healthy => Err(Wait::TooFewHealthy { healthy, floor }),
    }
}

/// Whether a rolling update may take this copy of an older version now.
pub(super) fn update_budget(state: &State, job: &Job, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    let (tally, max_parallel) = (state.tally(&alloc.job, &alloc.group), group.update.max_parallel);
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
    // Copies that never found room are left out: the update may be what makes them fit.
    let (healthy, floor) = (tally.healthy(), tally.holders(|_, _| true).saturating_sub(max_parallel));
    if state.readiness(alloc) == Readiness::Healthy && healthy <= floor {
        return Err(Wait::TooFewHealthy { healthy, floor });
    }
    Ok(())
}
