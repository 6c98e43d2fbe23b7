//! The job watcher: moves copies off draining nodes as fast as their budgets allow.

use std::collections::BTreeSet;

use unmoor_state::{
    model::{JobKey, Refusal, State, Wait},
    scheduler::{Draft, plan_moves, room_may_help, waiting_system_jobs},
};

use super::{Planned, RECHECK, Watcher};
use crate::{ActorKind, EngineContext, ReconcileKey};

#[derive(Clone, Default)]
pub(crate) struct JobWatcher {
    /// Jobs with a copy that could move if there were room.
    held: BTreeSet<JobKey>,
}

/// The system jobs that the scheduler is about to give room to. No move may take that first.
fn system_jobs_ahead(draft: &Draft<'_>, context: &EngineContext) -> Vec<JobKey> {
    let mut jobs = waiting_system_jobs(&draft.state, draft.now);
    context.board.with(ActorKind::Scheduler, |status| {
        jobs.retain(|job| !status.set_aside.contains_key(&ReconcileKey::Job(job.clone())));
    });
    jobs
}

impl Watcher for JobWatcher {
    const ROLE: ActorKind = ActorKind::JobWatcher;

    fn share(state: &State) -> Vec<ReconcileKey> {
        state
            .known_jobs()
            .filter(|job| state.has_copies_to_move(job))
            .cloned()
            .map(ReconcileKey::Job)
            .collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        subject: &ReconcileKey,
        context: &EngineContext,
    ) -> Result<Planned, Refusal> {
        match subject {
            ReconcileKey::Room(node) => {
                self.held.retain(|job| draft.state.has_copies_to_move(job));
                let helped = self.held.iter().filter(|job| room_may_help(&draft.state, job, *node));
                Ok(Planned {
                    follow_ups: helped.cloned().map(ReconcileKey::Job).collect(),
                    ..Planned::default()
                })
            }
            ReconcileKey::Storage => {
                let helped = self
                    .held
                    .iter()
                    .filter(|job| draft.state.job(job).is_some_and(|job| job.spec.uses_volumes()));
                Ok(Planned {
                    follow_ups: helped.cloned().map(ReconcileKey::Job).collect(),
                    ..Planned::default()
                })
            }
            ReconcileKey::Job(job) => {
                let system_jobs = system_jobs_ahead(draft, context);
                if !system_jobs.iter().all(|system_job| draft.reserve_room_for(system_job)) {
                    return Ok(Planned { revisit_at: Some(draft.now + RECHECK), ..Planned::default() });
                }
                let has_reserved_room = !system_jobs.is_empty();
                let moves = plan_moves(draft, job, context.settings().drain.when_no_room)?;
                match moves.waits.iter().find(|(_, wait)| matches!(wait, Wait::NoRoom(_))) {
                    Some((group, wait)) if self.held.insert(job.clone()) => {
                        tracing::warn!(%group, "a copy stays on its draining node: {}", wait.text(draft.state.clock_offset()));
                    }
                    Some(_) => {}
                    None => drop(self.held.take(job)),
                }
                let follow_ups = moves.cut_short.then(|| subject.clone()).into_iter().collect();
                // If a system job does not take its room after all, nothing says that it is free again.
                let revisit_at =
                    (has_reserved_room && self.held.contains(job)).then_some(draft.now + RECHECK);
                Ok(Planned { command: moves.command, revisit_at, follow_ups, courier: None })
            }
            _ => Ok(Planned::default()),
        }
    }
}
