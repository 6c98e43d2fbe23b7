//! Start-first moves: the old allocation serves until its replacement is healthy.

use std::sync::Arc;

use super::budget::{excess_over_count, keeps_floor};
use crate::model::{Alloc, Group, Membership, Readiness, State, Wait, holder_of};

/// Whether an allocation that a drain moves keeps running beside its replacement.
pub(crate) fn serves_on(state: &State, group: &Group, alloc: &Alloc) -> bool {
    if !group.starts_first() {
        return false;
    }
    match state.readiness(alloc) {
        Readiness::Healthy => true,
        Readiness::Unproven => !has_outgoing_predecessor(state, alloc),
        Readiness::Unhealthy => false,
    }
}

/// Whether an earlier allocation with this one's index is still serving in its place.
pub(crate) fn has_outgoing_predecessor(state: &State, alloc: &Alloc) -> bool {
    // A system job's allocations share one index, and none of them moves.
    if alloc.kind.is_per_node() {
        return false;
    }
    if alloc.host.is_some() {
        return state.host_predecessor(alloc).is_some_and(|old| state.intent_for(old).is_some());
    }
    let same_index = state.tally(&alloc.job, &alloc.group).open_in(alloc.index);
    same_index.filter_map(|id| state.alloc(id)).any(|other| other.desired.membership == Membership::Outgoing)
}

fn replacement_of<'s>(state: &'s State, outgoing: &Alloc) -> Option<&'s Arc<Alloc>> {
    if outgoing.host.is_some() {
        return state.host_replacement(outgoing);
    }
    holder_of(state, &outgoing.job, &outgoing.group, outgoing.index)
}

/// Why an outgoing allocation keeps running, or `None` once it may stop.
pub(crate) fn handover_wait(state: &State, group: &Group, outgoing: &Alloc) -> Option<Wait> {
    if !outgoing.is_active() {
        return None;
    }
    if let Some(replacement) = replacement_of(state, outgoing)
        && state.readiness(replacement) != Readiness::Healthy
    {
        return Some(Wait::HandingOver { to: replacement.id });
    }
    // Other allocations may have turned unhealthy since the move began.
    let tally = state.tally(&outgoing.job, &outgoing.group);
    let healthy = tally.serving().saturating_sub(excess_over_count(state, &outgoing.job, group));
    keeps_floor(state.readiness(outgoing), healthy, group.floor()).err()
}
