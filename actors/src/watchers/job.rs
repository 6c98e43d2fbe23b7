//! The job watcher: moves allocations off draining nodes as fast as their budgets allow.
//!
//! - **Woken by:** `Change::Job` of a job with allocations to move, such as when a replacement turns healthy;
//!   `NodeAllocs` of a draining node; `CapacityFreed`; `ValueFreed`; `StorageFreed`.
//! - **Sends:** the command that `plan_moves` makes, to the store. One commit stops an allocation and places its
//!   replacement.

use unmoor_state::{
    model::{JobKey, Refusal, State, Wait, WaitingJobs},
    scheduler::{Draft, plan_moves, waiting_system_jobs},
};

use super::{node_drain::is_draining, scheduler, waiting::wake_waiting};
use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, RECHECK, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("job-watcher");

#[derive(Clone, Default)]
pub(crate) struct JobWatcher {
    /// Jobs with an allocation that could move if there were capacity.
    waiting_for_capacity: WaitingJobs,
    /// How often freed capacity has been offered since those were last checked.
    offers_since_check: usize,
}

impl Watcher for JobWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Planning;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Job(job) | Change::ValueFreed(job) if state.has_allocs_to_move(job) => {
                vec![ReconcileKey::Job(job.clone())]
            }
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
        if let ReconcileKey::Job(job) = key {
            return self.plan_job(draft, job, context);
        }
        self.forget_idle_jobs(&draft.state);
        Ok(wake_waiting(draft, &self.waiting_for_capacity, State::has_allocs_to_move, key))
    }
}

impl JobWatcher {
    /// Nothing wakes a job whose drain was cancelled. With N jobs waiting, all are checked at every Nth offer.
    fn forget_idle_jobs(&mut self, state: &State) {
        self.offers_since_check += 1;
        if self.offers_since_check < self.waiting_for_capacity.count() {
            return;
        }
        self.offers_since_check = 0;
        for job in self.waiting_for_capacity.clone().all() {
            if !state.has_allocs_to_move(job) {
                self.waiting_for_capacity.remove(job);
            }
        }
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
        let is_new = !self.waiting_for_capacity.contains(job);
        if let Some(job) = draft.state.job(job) {
            self.waiting_for_capacity.insert(job);
        }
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
