//! The job watcher: moves allocations off draining nodes as fast as their budgets allow.
//!
//! - **Woken by:** `Change::Job` of a job with allocations to move, such as when a replacement turns healthy;
//!   `NodeAllocs` of a draining node; `CapacityFreed`; `StorageFreed`.
//! - **Sends:** the command that `plan_moves` makes, to the store. One commit stops an allocation and places its
//!   replacement.

use std::collections::BTreeSet;

use unmoor_state::{
    model::{JobKey, Refusal, State, Wait},
    scheduler::{Draft, plan_moves, room_may_help, waiting_system_jobs},
};

use super::{node_drain::is_draining, scheduler};
use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, RECHECK, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("job-watcher");

#[derive(Clone, Default)]
pub(crate) struct JobWatcher {
    /// Jobs with an allocation that could move if there were capacity.
    waiting_for_capacity: BTreeSet<JobKey>,
}

impl Watcher for JobWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Planning;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Job(job) if state.has_allocs_to_move(job) => vec![ReconcileKey::Job(job.clone())],
            Change::NodeAllocs(node) if is_draining(state, node) => {
                state.jobs_in_later_tiers(node).cloned().map(ReconcileKey::Job).collect()
            }
            // Even if nothing waits for capacity yet: a pass that is under way may be about to.
            Change::CapacityFreed(node) => vec![ReconcileKey::Capacity(node)],
            Change::StorageFreed => vec![ReconcileKey::Storage],
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        state
            .known_jobs()
            .filter(|job| state.has_allocs_to_move(job))
            .cloned()
            .map(ReconcileKey::Job)
            .collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        let state = &draft.state;
        match key {
            ReconcileKey::Job(job) => self.plan_job(draft, job, context),
            ReconcileKey::Capacity(node) => {
                self.waiting_for_capacity.retain(|job| state.has_allocs_to_move(job));
                Ok(self.retry_waiting(|job| room_may_help(state, job, *node)))
            }
            ReconcileKey::Storage => {
                Ok(self.retry_waiting(|job| state.job(job).is_some_and(|job| job.spec.uses_volumes())))
            }
            _ => Ok(Planned::nothing()),
        }
    }
}

impl JobWatcher {
    fn retry_waiting(&self, may_fit_now: impl Fn(&JobKey) -> bool) -> Planned {
        let jobs = self.waiting_for_capacity.iter().filter(|job| may_fit_now(job));
        Planned::follow_up(jobs.cloned().map(ReconcileKey::Job))
    }

    fn plan_job(
        &mut self,
        draft: &mut Draft<'_>,
        job: &JobKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        let system_jobs = system_jobs_ahead(draft, context);
        for system_job in &system_jobs {
            if !draft.reserve_room_for(system_job) {
                return Ok(Planned::wait_until(Some(draft.now + RECHECK)));
            }
        }
        let moves = plan_moves(draft, job, context.settings.drain.when_no_room)?;
        let mut planned = Planned { command: moves.command.map(Into::into), ..Planned::nothing() };
        if moves.cut_short {
            planned.follow_ups.push(ReconcileKey::Job(job.clone()));
        }

        let Some((group, Wait::NoRoom(failure))) =
            moves.waits.iter().find(|(_, wait)| matches!(wait, Wait::NoRoom(_)))
        else {
            self.waiting_for_capacity.remove(job);
            return Ok(planned);
        };
        let is_new = self.waiting_for_capacity.insert(job.clone());
        if is_new && !context.is_dry_run {
            tracing::warn!(%group, "an allocation stays on its draining node: no node can take its replacement ({failure})");
        }
        if !system_jobs.is_empty() {
            // If a system job does not take its reserved capacity after all, no change says that it is free again.
            planned.revisit_at = Some(draft.now + RECHECK);
        }
        Ok(planned)
    }
}

/// The system jobs that the scheduler is about to place. No move may take their capacity first.
fn system_jobs_ahead(draft: &Draft<'_>, context: &PlanContext<'_>) -> Vec<JobKey> {
    let mut jobs = waiting_system_jobs(&draft.state, draft.now);
    jobs.retain(|job| !(context.is_set_aside)(scheduler::NAME, &ReconcileKey::Job(job.clone())));
    jobs
}
