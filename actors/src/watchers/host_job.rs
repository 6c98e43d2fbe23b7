//! The job watcher of attached mode: lets allocations leave draining nodes as fast as their budgets allow.
//!
//! - **Woken by:** `Change::Job` of a group with allocations to move; `Node` and `Intent` of a draining node,
//!   for its cordon; `NodeAllocs` of a draining node; and the deadline notifier, after the host has refused a move.
//! - **Sends:** `HostCommand::Move` to the store, which stores an intent for each move.

use unmoor_state::{
    attached::{HostCommand, plan_host_moves},
    model::{Refusal, State, Target},
    scheduler::Draft,
};

use super::{
    job::{self, JobWatcher},
    node_drain::is_draining,
};
use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

#[derive(Clone, Default)]
pub(crate) struct HostJobWatcher;

impl Watcher for HostJobWatcher {
    const NAME: ActorName = job::NAME;
    const GROUP: ActorGroup = ActorGroup::Planning;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        let node = match change {
            Change::Job(_) | Change::NodeAllocs(_) => return JobWatcher::keys_woken_by(state, change),
            Change::Node(node) => node,
            Change::Intent(key) if key.target == Target::Eligibility => key.node,
            _ => return Vec::new(),
        };
        if !is_draining(state, node) {
            return Vec::new();
        }
        state.assigned_to(node).map(|alloc| ReconcileKey::Job(alloc.job.clone())).collect()
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        JobWatcher::all_keys(state)
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        _: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        let ReconcileKey::Job(job) = key else { return Ok(Planned::nothing()) };
        let moves = plan_host_moves(&draft.state, job, draft.now);
        if moves.has_moves {
            return Ok(Planned::submit_and_recheck(HostCommand::Move { job: job.clone() }, draft.now));
        }
        Ok(Planned::wait_until(moves.revisit_at))
    }
}
