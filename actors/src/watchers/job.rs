//! The job watcher: moves copies off draining nodes as fast as their budgets allow.

use std::collections::BTreeSet;

use unmoor_state::{
    JobKey, Refusal, State,
    plan::{Draft, Wait, plan_moves, room_may_help},
};

use super::{Planned, Watcher};
use crate::{Hub, Role, Subject};

#[derive(Default)]
pub(crate) struct JobWatcher {
    /// Jobs with a copy that could move if there were room.
    held: BTreeSet<JobKey>,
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
                let moves = plan_moves(draft, job, hub.settings().drain.when_no_room)?;
                match moves.waits.iter().find(|(_, wait)| matches!(wait, Wait::NoRoom(_))) {
                    Some((group, wait)) if self.held.insert(job.clone()) => {
                        tracing::warn!(%group, "a copy stays on its draining node: {wait}");
                    }
                    Some(_) => {}
                    None => drop(self.held.take(job)),
                }
                let follow_ups = moves.cut_short.then(|| subject.clone()).into_iter().collect();
                Ok(Planned { command: moves.command, revisit_at: None, follow_ups, courier: None })
            }
            _ => Ok(Planned::default()),
        }
    }
}
