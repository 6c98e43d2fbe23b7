//! The scheduler: settles evaluations, and tries blocked ones again when room appears.

use unmoor_state::{
    Refusal, State, Timestamp,
    plan::{Draft, plan_job, room_may_help, waiting_system_jobs},
};

use super::{Planned, Watcher};
use crate::{Hub, Role, Subject};

#[derive(Clone, Default)]
pub(crate) struct Scheduler;

impl Watcher for Scheduler {
    const ROLE: Role = Role::Scheduler;

    fn share(state: &State) -> Vec<Subject> {
        let has_work =
            |job: &&_| state.pending_evals(job).next().is_some() || state.blocked_eval(job).is_some();
        state.known_jobs().filter(has_work).cloned().map(Subject::Job).collect()
    }

    /// The snapshot may hold a new node whose system jobs are not among the dirty keys yet.
    fn urgent_keys(state: &State, now: Timestamp) -> Vec<Subject> {
        waiting_system_jobs(state, now).into_iter().map(Subject::Job).collect()
    }

    fn plan(&mut self, draft: &mut Draft<'_>, subject: &Subject, _: &Hub) -> Result<Planned, Refusal> {
        match subject {
            Subject::Room(node) => {
                let helped =
                    draft.state.blocked_evals().filter(|eval| room_may_help(&draft.state, &eval.job, *node));
                Ok(Planned {
                    follow_ups: helped.map(|eval| Subject::Job(eval.job.clone())).collect(),
                    ..Planned::default()
                })
            }
            // The node takes no more work, and may have been the only one that a system job waited for.
            Subject::Node(_) => {
                let per_node = draft.state.blocked_evals().filter(|eval| eval.kind.is_per_node());
                Ok(Planned {
                    follow_ups: per_node.map(|eval| Subject::Job(eval.job.clone())).collect(),
                    ..Planned::default()
                })
            }
            Subject::Storage => {
                let blocked = draft.state.blocked_evals().filter_map(|eval| draft.state.job(&eval.job));
                let helped = blocked.filter(|job| job.spec.uses_volumes());
                Ok(Planned {
                    follow_ups: helped.map(|job| Subject::Job(job.key.clone())).collect(),
                    ..Planned::default()
                })
            }
            Subject::Job(job) => {
                let scheduled = plan_job(draft, job)?;
                let follow_ups = scheduled.cut_short.then(|| subject.clone()).into_iter().collect();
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
