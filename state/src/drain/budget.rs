//! How many copies of a group may be away at once.

use std::collections::BTreeMap;

use crate::model::{Alloc, AllocId, BudgetBreach, Group, JobKey, JobKind, Name, Readiness, State, Wait};

/// Whether a drain may take this copy now. The budget is the group's, over all nodes.
pub(crate) fn drain_budget(state: &State, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    let tally = state.tally(&alloc.job, &alloc.group);
    // After the count is lowered, the scheduler is about to stop this many, and they may be healthy ones.
    let excess = tally.filled().saturating_sub(group.count);
    let healthy = tally.healthy().saturating_sub(excess);
    let floor = group.floor();
    match state.readiness(alloc) {
        Readiness::Unhealthy => Ok(()),
        _ if group.migrate.max_parallel == 0 => Err(Wait::MayNotMigrate),
        // It may be healthy by now, with the report on its way, so the others must suffice.
        Readiness::Unproven if healthy >= floor => Ok(()),
        Readiness::Healthy if healthy > floor => Ok(()),
        Readiness::Unproven | Readiness::Healthy => Err(Wait::TooFewHealthy { healthy, floor }),
    }
}

/// The services that would be left below their floor if these allocations were stopped now.
pub fn budget_breaches(state: &State, stopping: &[AllocId]) -> Vec<BudgetBreach> {
    let mut healthy_stops: BTreeMap<(&JobKey, &Name), u32> = BTreeMap::new();
    for alloc in stopping.iter().filter_map(|id| state.alloc(*id)) {
        if alloc.kind != JobKind::Service || !alloc.is_active() {
            continue;
        }
        // One on a node that is back and has not reported yet is unproven: it may well be serving.
        let readiness = state.readiness(alloc);
        if readiness != Readiness::Unhealthy {
            *healthy_stops.entry((&alloc.job, &alloc.group)).or_default() +=
                u32::from(readiness == Readiness::Healthy);
        }
    }
    let breach = |((job, group), stops): ((&JobKey, &Name), u32)| {
        let floor = state.job(job)?.wanted_group(group)?.floor();
        let healthy = state.serving(job, group).saturating_sub(stops);
        (healthy < floor).then(|| BudgetBreach { job: job.clone(), group: group.clone(), healthy, floor })
    };
    healthy_stops.into_iter().filter_map(breach).collect()
}
