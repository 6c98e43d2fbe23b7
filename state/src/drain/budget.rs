//! The budget rule: how many allocations of a group a drain may take at once, over all nodes.

use std::collections::BTreeMap;

use crate::model::{Alloc, AllocId, BudgetBreach, Group, JobKey, JobKind, Name, Readiness, State, Wait};

/// Whether the group's budget lets a drain take this allocation now.
pub(crate) fn drain_budget(state: &State, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    budget_less(state, group, alloc, excess_over_count(state, &alloc.job, group))
}

/// The same for a move that the host has been sent already. `state` must be without that move's intent.
///
/// Each move that is out may have its replacement listed by now. That is no excess, and the host may need the repeat
/// to get it running.
pub(crate) fn repeat_budget(state: &State, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    let others =
        state.removals_of(&alloc.job).filter(|intent| intent.progress.was_sent && !intent.is_withdrawn());
    let excess = excess_over_count(state, &alloc.job, group).saturating_sub(1);
    let other_moves = others.take(excess as usize).count() as u32;
    budget_less(state, group, alloc, excess - other_moves)
}

fn budget_less(state: &State, group: &Group, alloc: &Alloc, excess: u32) -> Result<(), Wait> {
    let readiness = state.readiness(alloc);
    if group.migrate.max_parallel == 0 && readiness != Readiness::Unhealthy {
        return Err(Wait::MayNotMigrate);
    }
    let healthy = state.tally(&alloc.job, &alloc.group).healthy().saturating_sub(excess);
    keeps_floor(readiness, healthy, group.floor())
}

/// Whether a group with `healthy` allocations stays at its `floor` if one with this readiness stops.
pub(super) fn keeps_floor(readiness: Readiness, healthy: u32, floor: u32) -> Result<(), Wait> {
    let may_stop = match readiness {
        // An unhealthy allocation serves nobody.
        Readiness::Unhealthy => true,
        // An unproven one may be healthy by now, with the report on its way, so the others must suffice.
        Readiness::Unproven => healthy >= floor,
        Readiness::Healthy => healthy > floor,
    };
    if may_stop { Ok(()) } else { Err(Wait::TooFewHealthy { healthy, floor }) }
}

/// After the count is lowered, this many allocations are about to be stopped, and they may be healthy ones.
pub(super) fn excess_over_count(state: &State, job: &JobKey, group: &Group) -> u32 {
    let tally = state.tally(job, &group.name);
    if !state.is_attached() {
        return tally.filled().saturating_sub(group.count);
    }
    // The usual case needs no look at any allocation.
    if tally.open_count() <= group.count {
        return 0;
    }
    state.host_group_size(job, &group.name).saturating_sub(group.count)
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
    let mut breaches = Vec::new();
    for ((job, group), stops) in healthy_stops {
        let Some(wanted) = state.job(job).and_then(|job| job.wanted_group(group)) else { continue };
        let floor = wanted.floor();
        let healthy = state.serving(job, group).saturating_sub(stops);
        if healthy < floor {
            let group = if state.is_attached() { Name::default() } else { group.clone() };
            breaches.push(BudgetBreach { job: job.clone(), group, healthy, floor });
        }
    }
    breaches
}
