//! When an allocation may leave its draining node, before the deadline.
//!
//! It may leave when all of these hold:
//!
//! 1. The drain has reached its stage: services first, then system jobs, then storage plugins ([`is_leaving`]).
//! 2. It does not run a storage plugin that a volume claim still needs ([`check_order`]).
//! 3. Nothing with a lower `unmoor.drain_order`, called its tier, is left on the node ([`check_order`]).
//! 4. Its group keeps `count - max_parallel` healthy allocations without it, counted over all nodes. An unhealthy
//!    allocation always passes, and with `max_parallel = 0` no other does ([`drain_budget`]).
//! 5. Its replacement has somewhere to go, unless `when_no_room = "stop"` ([`move_group`]).
//!
//! [`move_group`] plans by these rules, and the writer checks each move again with [`may_leave`]. Whoever owns
//! placement carries the move out, through [`Mover`].

use serde::{Deserialize, Serialize};

use super::{
    budget::drain_budget,
    order::{earlier_tier, runs_needed_plugin},
};
use crate::model::{Alloc, Group, JobKey, Membership, PlacementFailure, State, Wait};

/// What a drain does, before its deadline, with an allocation whose replacement has nowhere to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenNoRoom {
    Hold,
    Stop,
}

/// Carries out the moves that a drain allows.
pub(crate) trait Mover {
    type Error;

    /// The state with every move so far, so that each one spends the budget before the next is decided.
    fn state(&self) -> &State;

    fn start_move(&mut self, group: &Group, alloc: &Alloc) -> Result<MoveAttempt, Self::Error>;

    /// Stops the allocation now. Its replacement follows when there is capacity.
    fn stop_unreplaced(&mut self, alloc: &Alloc) -> Result<(), Self::Error>;
}

pub(crate) enum MoveAttempt {
    Started,
    /// This allocation cannot be moved yet, which says nothing of the others.
    Deferred,
    NoCapacity {
        failure: PlacementFailure,
        /// Another allocation of the group might still find a node.
        others_may_fit: bool,
    },
}

/// Whether the node's drain has reached this allocation's stage, and has not moved the allocation yet.
pub(crate) fn is_leaving(state: &State, alloc: &Alloc) -> bool {
    let Some(drain) = state.node(alloc.node).and_then(|node| node.drain) else { return false };
    alloc.stage() <= drain.stage
        && alloc.desired.membership == Membership::Current
        && alloc.is_active()
        && alloc.observed.unknown.is_none()
}

/// Whether an allocation that [is leaving](is_leaving) may go now, or else what it waits for.
pub(crate) fn may_leave(state: &State, group: &Group, alloc: &Alloc) -> Result<(), Wait> {
    check_order(state, alloc)?;
    // The group keeps `count - max_parallel` healthy allocations, however many nodes drain.
    drain_budget(state, group, alloc)
}

/// What must leave the node before this allocation.
pub(crate) fn check_order(state: &State, alloc: &Alloc) -> Result<(), Wait> {
    if runs_needed_plugin(state, alloc) {
        return Err(Wait::NeededByClaim);
    }
    if let Some(first) = earlier_tier(state, alloc) {
        return Err(Wait::EarlierTier { first: first.id });
    }
    Ok(())
}

/// Moves every allocation of the group that may leave now. Returns why the others stay, if any do.
pub(crate) fn move_group<M: Mover>(
    mover: &mut M,
    job: &JobKey,
    group: &Group,
    when_no_room: WhenNoRoom,
) -> Result<Option<Wait>, M::Error> {
    let before = mover.state().clone();
    let leaving = before.tally(job, &group.name).leaving().filter_map(|id| before.alloc(id));
    let mut lacks_capacity = None;
    for alloc in leaving {
        if check_order(&before, alloc).is_err() {
            continue;
        }
        // The allocations that cost the budget least come first, so no later one would pass either.
        if let Err(wait) = drain_budget(mover.state(), group, alloc) {
            return Ok(lacks_capacity.or(Some(wait)));
        }
        let MoveAttempt::NoCapacity { failure, others_may_fit } = mover.start_move(group, alloc)? else {
            continue;
        };
        if when_no_room == WhenNoRoom::Stop && !group.starts_first() {
            mover.stop_unreplaced(alloc)?;
            continue;
        }
        lacks_capacity = Some(Wait::NoRoom(failure));
        if !others_may_fit {
            break;
        }
    }
    Ok(lacks_capacity)
}
