//! Which allocations stop when a group's count is lowered.

use std::cmp::Reverse;

use super::group_allocs::open_allocs;
use crate::model::{Alloc, AllocId, ClientStatus, Group, Job, JobKind, Membership, Readiness, State};

/// What is lost by stopping an allocation, least first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum StopCost {
    /// It was stopped or lost, and has no replacement yet.
    Gone,
    Unhealthy,
    Unproven,
    Healthy,
}

/// The order in which allocations stop: by each field in turn.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct StopOrder {
    worth: StopCost,
    /// Its node is not draining.
    may_stay: bool,
    highest_index_first: Reverse<u32>,
}

fn worth(state: &State, alloc: &Alloc) -> StopCost {
    if alloc.desired.membership == Membership::Vacated {
        return StopCost::Gone;
    }
    // Nobody judges the health of batch work.
    if alloc.kind != JobKind::Service {
        return StopCost::Healthy;
    }
    if alloc.observed.status == ClientStatus::Failed {
        return StopCost::Unhealthy;
    }
    match state.readiness(alloc) {
        Readiness::Unhealthy => StopCost::Unhealthy,
        Readiness::Unproven => StopCost::Unproven,
        Readiness::Healthy => StopCost::Healthy,
    }
}

pub(super) fn excess_allocs(state: &State, job: &Job, group: &Group) -> Vec<AllocId> {
    let tally = state.tally(&job.key, &group.name);
    let excess = tally.filled().saturating_sub(group.count) as usize;
    if group.has_per_alloc_volume() {
        // The index names the disk, so a count of N means the disks below N, whatever their health.
        let above_count = tally.open_from(group.count).filter_map(|id| state.alloc(id));
        let holders = above_count.filter(|alloc| alloc.desired.membership.fills_index());
        // One that an earlier release left above the count stays until the job changes.
        let must_stop = holders.filter(|alloc| excess > 0 || alloc.revision != job.revision);
        return must_stop.map(|alloc| alloc.id).collect();
    }
    if excess == 0 {
        return Vec::new();
    }
    let mut allocs = open_allocs(state, &job.key, &group.name);
    allocs.retain(|alloc| alloc.desired.membership.fills_index());
    allocs.sort_by_cached_key(|alloc| StopOrder {
        worth: worth(state, alloc),
        may_stay: state.node(alloc.node).is_some_and(|node| node.drain.is_none()),
        highest_index_first: Reverse(alloc.index),
    });
    allocs.iter().take(excess).map(|alloc| alloc.id).collect()
}

/// Whether stopping this healthy allocation for a lower count would keep a worse one in its place.
pub(crate) fn would_keep_a_worse_one(state: &State, group: &Group, alloc: &Alloc) -> bool {
    // Only these groups choose by health.
    if alloc.kind != JobKind::Service || group.has_per_alloc_volume() {
        return false;
    }
    if alloc.desired.membership != Membership::Current || state.readiness(alloc) != Readiness::Healthy {
        return false;
    }
    let tally = state.tally(&alloc.job, &alloc.group);
    let is_above_count = tally.filled() > group.count;
    is_above_count && tally.healthy() < tally.filled()
}
