//! The deployment watcher: keeps the record of each deployment up to date, and ends the deployment.
//!
//! - **Woken by:** `Change::Job` of a job with a running deployment; and the deadline notifier, at a progress deadline.
//! - **Sends:** `JobCommand::AdvanceDeployment` to the store.

use unmoor_state::{
    model::{DeploymentStatus, Refusal, State},
    scheduler::{Draft, JobCommand, review_deployment},
};

use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("deployment-watcher");

#[derive(Clone, Default)]
pub(crate) struct DeploymentWatcher;

impl Watcher for DeploymentWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Planning;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Job(job) if state.running_deployment(job).is_some() => {
                vec![ReconcileKey::Job(job.clone())]
            }
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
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
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        let ReconcileKey::Job(job) = key else { return Ok(Planned::nothing()) };
        let Some(old) = draft.state.running_deployment(job) else { return Ok(Planned::nothing()) };
        let (new, revisit_at) = review_deployment(&draft.state, old, draft.now);
        if new == **old {
            return Ok(Planned::wait_until(revisit_at));
        }
        if let DeploymentStatus::Failed { cause, .. } = new.status
            && !context.is_dry_run
        {
            tracing::warn!(version = new.version, ?cause, "a deployment has failed");
        }
        Ok(Planned::submit_and_recheck(JobCommand::AdvanceDeployment { job: job.clone() }, draft.now))
    }
}
