//! Start-first moves: the old copy serves until the new one is healthy.

use std::sync::Arc;

use super::holder_of;
use crate::{Alloc, Group, Readiness, Standing, State};

/// Whether a copy in this one's slot waits to be relieved.
pub(crate) fn has_outgoing(state: &State, alloc: &Alloc) -> bool {
    let mut open = state.tally(&alloc.job, &alloc.group).open_in(alloc.slot).filter_map(|id| state.alloc(id));
    // A system job's copies share one slot, and none of them moves.
    !alloc.kind.is_per_node() && open.any(|other| other.standing == Standing::Outgoing)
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

/// The replacement that an outgoing copy waits for, or `None` once it may stop.
pub(super) fn awaited_by<'s>(state: &'s State, outgoing: &Alloc) -> Option<&'s Arc<Alloc>> {
    holder_of(state, &outgoing.job, &outgoing.group, outgoing.slot)
        .filter(|holder| outgoing.is_active() && state.readiness(holder) != Readiness::Healthy)
}
