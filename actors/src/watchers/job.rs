//! The job watcher: moves copies off draining nodes as fast as their budgets allow.

use std::collections::BTreeSet;

use unmoor_state::{
    JobKey, Refusal, State,
    plan::{Draft, Wait, plan_moves, room_may_help, waiting_system_jobs},
};

use super::{Planned, RECHECK, Watcher};
use crate::{Hub, Role, Subject};

#[derive(Clone, Default)]
pub(crate) struct JobWatcher {
    /// Jobs with a copy that could move if there were room.
    held: BTreeSet<JobKey>,
}

/// Takes the room in the draft that the scheduler is about to give to system jobs, so that no move takes it first.
/// Returns whether there are such jobs.
fn reserve_room_for_system_jobs(draft: &mut Draft<'_>, hub: &Hub) -> bool {
    let mut jobs = waiting_system_jobs(&draft.state, draft.now);
    hub.board.with(Role::Scheduler, |status| {
        jobs.retain(|job| !status.set_aside.contains_key(&Subject::Job(job.clone())));
    });
    for job in &jobs {
        draft.reserve_room_for(job);
    }
    !jobs.is_empty()
}

impl Watcher for JobWatcher {
    const ROLE: Role = Role::JobWatcher;

    fn share(state: &State) -> Vec<Subject> {
        state.known_jobs().filter(|job| state.has_copies_to_move(job)).cloned().map(Subject::Job).collect()
    }

    fn plan(&mut self, draft: &mut Draft<'_>, subject: &Subject, hub: &Hub) -> Result<Planned, Refusal> {
        match subject {
            Subject::Room(node) => {
                self.held.retain(|job| draft.state.has_copies_to_move(job));
                let helped = self.held.iter().filter(|job| room_may_help(&draft.state, job, *node));
                Ok(Planned { follow_ups: helped.cloned().map(Subject::Job).collect(), ..Planned::default() })
            }
            Subject::Storage => {
                let helped = self
                    .held
                    .iter()
                    .filter(|job| draft.state.job(job).is_some_and(|job| job.spec.uses_volumes()));
                Ok(Planned { follow_ups: helped.cloned().map(Subject::Job).collect(), ..Planned::default() })
            }
            Subject::Job(job) => {
                let has_reserved_room = reserve_room_for_system_jobs(draft, hub);
                let moves = plan_moves(draft, job, hub.settings().drain.when_no_room)?;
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
