//! The deployment watcher: keeps the record of each rollout, and ends it.

use unmoor_state::{
    Command, DeploymentStatus, Refusal, State,
    plan::{Draft, review_deployment},
};

use super::{Planned, RECHECK, Watcher};
use crate::{Hub, Role, Subject};

#[derive(Clone, Default)]
pub(crate) struct DeploymentWatcher;

impl Watcher for DeploymentWatcher {
    const ROLE: Role = Role::DeploymentWatcher;

    fn share(state: &State) -> Vec<Subject> {
        state
            .known_jobs()
            .filter(|job| state.running_deployment(job).is_some())
            .cloned()
            .map(Subject::Job)
            .collect()
    }

    fn plan(&mut self, draft: &mut Draft<'_>, subject: &Subject, _: &Hub) -> Result<Planned, Refusal> {
        let Subject::Job(job) = subject else { return Ok(Planned::default()) };
        let Some(old) = draft.state.running_deployment(job) else { return Ok(Planned::default()) };
        let (new, revisit_at) = review_deployment(&draft.state, old, draft.now);
        if new == **old {
            return Ok(Planned { revisit_at, ..Planned::default() });
        }
        if let DeploymentStatus::Failed { cause, .. } = new.status {
            tracing::warn!(version = new.version, ?cause, "a deployment has failed");
        }
        let command = Some(Command::AdvanceDeployment { job: job.clone() });
        Ok(Planned { command, revisit_at: Some(draft.now + RECHECK), ..Planned::default() })
    }
}
