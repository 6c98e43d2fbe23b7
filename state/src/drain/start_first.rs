//! Start-first moves: the old copy serves until the new one is healthy.

use crate::model::{Alloc, Group, Membership, Readiness, State, Wait, holder_of};

/// Whether a copy in this one's slot waits to be relieved.
fn has_outgoing(state: &State, alloc: &Alloc) -> bool {
    let mut open =
        state.tally(&alloc.job, &alloc.group).open_in(alloc.index).filter_map(|id| state.alloc(id));
    // A system job's copies share one slot, and none of them moves.
    !alloc.kind.is_per_node() && open.any(|other| other.desired.membership == Membership::Outgoing)
}

/// Whether a copy that a drain moves keeps running for now. One that serves nobody need not.
pub(crate) fn serves_on(state: &State, group: &Group, alloc: &Alloc) -> bool {
    group.starts_first()
        && match state.readiness(alloc) {
            Readiness::Healthy => true,
            Readiness::Unproven => !has_outgoing(state, alloc),
            Readiness::Unhealthy => false,
        }
}

/// Why an outgoing allocation keeps running, or `None` once it may stop.
pub(crate) fn handover_wait(state: &State, group: &Group, outgoing: &Alloc) -> Option<Wait> {
    if !outgoing.is_active() {
        return None;
    }
    let replacement = holder_of(state, &outgoing.job, &outgoing.group, outgoing.index);
    if let Some(replacement) = replacement
        && state.readiness(replacement) != Readiness::Healthy
    {
        return Some(Wait::HandingOver { to: replacement.id });
    }
    // Other allocations may have turned unhealthy since the move began.
    let tally = state.tally(&outgoing.job, &outgoing.group);
    let excess = tally.filled().saturating_sub(group.count);
    let healthy = tally.serving().saturating_sub(excess);
    let floor = group.floor();
    match state.readiness(outgoing) {
        Readiness::Unhealthy => None,
        Readiness::Unproven if healthy >= floor => None,
        Readiness::Healthy if healthy > floor => None,
        Readiness::Unproven | Readiness::Healthy => Some(Wait::TooFewHealthy { healthy, floor }),
    }
}
