//! The scheduler: settles evaluations, and tries blocked ones again when room appears.

use unmoor_state::{
    command::Command,
    model::{Refusal, State, Timestamp},
    scheduler::{Draft, JobCommand, Step, plan_job, room_may_help, waiting_system_jobs},
};

use super::{Planned, Watcher};
use crate::{ActorKind, EngineContext, ReconcileKey};

#[derive(Clone, Default)]
pub(crate) struct Scheduler;

/// Whether an update's placements may have spent the budget of the copies for which it found no room.
/// Those then wait for the budget instead, which only another look shows.
fn may_outdate_its_verdict(state: &State, command: &Command) -> bool {
    let Command::Job(JobCommand::Schedule { plan, verdict: Some(verdict) }) = command else { return false };
    !verdict.unplaced.is_empty()
        && plan.steps.iter().any(|step| matches!(step, Step::Place(_)))
        && state.job(&plan.job).is_some_and(|job| job.version > 0)
}

impl Watcher for Scheduler {
    const ROLE: ActorKind = ActorKind::Scheduler;

    fn share(state: &State) -> Vec<ReconcileKey> {
        let has_work =
            |job: &&_| state.pending_evals(job).next().is_some() || state.blocked_eval(job).is_some();
        state.known_jobs().filter(has_work).cloned().map(ReconcileKey::Job).collect()
    }

    /// The snapshot may hold a new node whose system jobs are not among the dirty keys yet.
    fn urgent_keys(state: &State, now: Timestamp) -> Vec<ReconcileKey> {
        waiting_system_jobs(state, now).into_iter().map(ReconcileKey::Job).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        subject: &ReconcileKey,
        _: &EngineContext,
    ) -> Result<Planned, Refusal> {
        match subject {
            ReconcileKey::Room(node) => {
                let helped =
                    draft.state.blocked_evals().filter(|eval| room_may_help(&draft.state, &eval.job, *node));
                Ok(Planned {
                    follow_ups: helped.map(|eval| ReconcileKey::Job(eval.job.clone())).collect(),
                    ..Planned::default()
                })
            }
            // A system job no longer waits for room on this node, and an update may have lost its budget with it.
            ReconcileKey::Node(node) => {
                let state = &draft.state;
                let per_node = state.blocked_evals().filter(|eval| eval.kind.is_per_node());
                let present = state.assigned_to(*node).filter_map(|alloc| state.blocked_eval(&alloc.job));
                let jobs = per_node.map(|eval| &eval.job).chain(present.map(|eval| &eval.job));
                Ok(Planned {
                    follow_ups: jobs.cloned().map(ReconcileKey::Job).collect(),
                    ..Planned::default()
                })
            }
            ReconcileKey::Storage => {
                let blocked = draft.state.blocked_evals().filter_map(|eval| draft.state.job(&eval.job));
                let helped = blocked.filter(|job| job.spec.uses_volumes());
                Ok(Planned {
                    follow_ups: helped.map(|job| ReconcileKey::Job(job.key.clone())).collect(),
                    ..Planned::default()
                })
            }
            ReconcileKey::Job(job) => {
                let scheduled = plan_job(draft, job)?;
                let is_unsettled = scheduled.cut_short
                    || scheduled.command.as_ref().is_some_and(|it| may_outdate_its_verdict(&draft.state, it));
                let follow_ups = is_unsettled.then(|| subject.clone()).into_iter().collect();
                Ok(Planned {
                    command: scheduled.command,
                    revisit_at: scheduled.revisit_at,
                    follow_ups,
                    courier: None,
                })
            }
            _ => Ok(Planned::default()),
        }
    }
}
