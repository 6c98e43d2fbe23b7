//! Deployments, and the version of a job that a failed one goes back to.

use std::{ops::RangeBounds, sync::Arc};

use super::{
    multi::{IndexOp, edit_shared, set},
    tally::{DeploymentKey, JobTally},
    write::replace,
};
use crate::model::{Deployment, DeploymentId, DeploymentStatus, Job, JobKey, Rollout, State};

impl State {
    pub(super) fn set_deployment(&mut self, id: DeploymentId, new: Option<Arc<Deployment>>) {
        let old = replace(&mut self.deployments, &id, new.clone());
        let Some(deployment) = new.as_ref().or(old.as_ref()) else { return };
        let key = DeploymentKey { create_index: deployment.create_index, id };
        edit_shared(&mut self.derived.by_job, &deployment.job, JobTally::is_empty, |job| {
            set(&mut job.deployments, key, IndexOp::insert_if(new.is_some()))
        });
    }

    pub fn deployment(&self, id: DeploymentId) -> Option<&Arc<Deployment>> {
        self.deployments.get(&id)
    }

    pub fn deployments(
        &self,
        range: impl RangeBounds<DeploymentId>,
    ) -> impl Iterator<Item = &Arc<Deployment>> {
        self.deployments.range(range).map(|(_, deployment)| deployment)
    }

    /// Newest first.
    pub fn deployments_of(&self, job: &JobKey) -> impl Iterator<Item = &Arc<Deployment>> + use<'_> {
        let keys = self.derived.by_job.get(job).into_iter().flat_map(|tally| tally.deployments.iter().rev());
        keys.filter_map(|key| self.deployment(key.id))
    }

    pub fn running_deployment(&self, job: &JobKey) -> Option<&Arc<Deployment>> {
        self.deployments_of(job).next().filter(|deployment| deployment.status == DeploymentStatus::Running)
    }

    /// The newest version whose deployment succeeded.
    pub fn stable_version(&self, key: &JobKey) -> Option<&Arc<Job>> {
        let create_index = self.job(key)?.create_index;
        self.job_history(key)
            .take_while(|job| job.create_index == create_index)
            .find(|job| job.rollout == Some(Rollout::Stable))
    }
}
