//! The deployment watcher: keeps the record of each rollout, and ends it.

use unmoor_state::{
    command::Command,
    model::{DeploymentStatus, Refusal, State},
    scheduler::{Draft, JobCommand, review_deployment},
};

use super::{Planned, RECHECK, Watcher};
use crate::{ActorKind, EngineContext, ReconcileKey};

#[derive(Clone, Default)]
pub(crate) struct DeploymentWatcher;

impl Watcher for DeploymentWatcher {
    const ROLE: ActorKind = ActorKind::DeploymentWatcher;

    fn share(state: &State) -> Vec<ReconcileKey> {
        state
            .known_jobs()
            .filter(|job| state.running_deployment(job).is_some())
            .cloned()
            .map(ReconcileKey::Job)
            .collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        subject: &ReconcileKey,
        _: &EngineContext,
    ) -> Result<Planned, Refusal> {
        let ReconcileKey::Job(job) = subject else { return Ok(Planned::default()) };
        let Some(old) = draft.state.running_deployment(job) else { return Ok(Planned::default()) };
        let (new, revisit_at) = review_deployment(&draft.state, old, draft.now);
        if new == **old {
            return Ok(Planned { revisit_at, ..Planned::default() });
        }
        if let DeploymentStatus::Failed { cause, .. } = new.status {
            tracing::warn!(version = new.version, ?cause, "a deployment has failed");
        }
        let command = Some(Command::Job(JobCommand::AdvanceDeployment { job: job.clone() }));
        Ok(Planned { command, revisit_at: Some(draft.now + RECHECK), ..Planned::default() })
    }
}
