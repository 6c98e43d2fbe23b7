//! Opening, advancing and ending deployments.

use super::{
    deployment_progress::review_deployment,
    jobs::{self, Submission},
};
use crate::model::{
    Applied, Deployment, DeploymentId, DeploymentStatus, FailureCause, Group, GroupProgress, Job, JobKey,
    Refusal, Rollout, Txn,
};

/// Cancels the job's running deployment, and opens one for its present version if that is rolled out.
pub(super) fn supersede(txn: &mut Txn<'_>, key: &JobKey) {
    let job = txn.job(key).filter(|job| !job.stopped).cloned();
    if let Some(old) = txn.running_deployment(key) {
        let status = DeploymentStatus::Cancelled { job_stopped: job.is_none() };
        txn.put_deployment(Deployment { status, ..Deployment::clone(old) });
    }
    let Some(job) = job.filter(|job| !job.spec.kind.runs_to_completion()) else { return };
    let progress = |group: &Group| GroupProgress {
        desired: group.count,
        placed: 0,
        healthy: 0,
        unhealthy: 0,
        best: 0,
        progress_deadline: group.progress_deadline,
        progress_by: (!group.progress_deadline.is_zero()).then_some(txn.now + group.progress_deadline),
        auto_revert: group.auto_revert,
    };
    let rolling = job.spec.groups.iter().filter(|group| group.update.max_parallel > 0);
    let deployment = Deployment {
        groups: rolling.map(|group| (group.name.clone(), progress(group))).collect(),
        id: txn.ids.fresh(),
        job: key.clone(),
        revision: job.revision,
        version: job.version,
        status: DeploymentStatus::Running,
        created_at: txn.now,
        modified_at: txn.now,
        create_index: txn.index,
        modify_index: txn.index,
    };
    if !deployment.groups.is_empty() {
        txn.put_deployment(deployment);
    }
}

pub(super) fn advance(txn: &mut Txn<'_>, key: &JobKey) -> Applied {
    let Some(old) = txn.running_deployment(key) else { return Ok(Vec::new()) };
    let (reviewed, _next_deadline) = review_deployment(txn, old, txn.now);
    settle(txn, reviewed)
}

pub(super) fn fail(txn: &mut Txn<'_>, id: DeploymentId) -> Applied {
    let running = txn.deployment(id).filter(|deployment| deployment.status == DeploymentStatus::Running);
    let old = running.ok_or_else(|| Refusal::Conflict(format!("deployment {id} has ended")))?;
    let status = DeploymentStatus::Failed { cause: FailureCause::Operator, reverted_to: None };
    settle(txn, Deployment { status, ..Deployment::clone(old) })
}

/// The outcome is written on the job too, since the scheduler and a later revert must not depend on this record.
fn settle(txn: &mut Txn<'_>, mut deployment: Deployment) -> Applied {
    let job = txn.job(&deployment.job).cloned().ok_or_else(|| Refusal::NoSuchJob(deployment.job.clone()))?;
    let mut revert_to = None;
    let rollout = match &mut deployment.status {
        DeploymentStatus::Running | DeploymentStatus::Cancelled { .. } => None,
        DeploymentStatus::Successful => Some(Rollout::Stable),
        DeploymentStatus::Failed { reverted_to, .. } => {
            if deployment.groups.values().any(|group| group.auto_revert) {
                revert_to = txn.stable_version(&job.key).filter(|stable| stable.spec != job.spec).cloned();
            }
            *reverted_to = revert_to.as_ref().map(|stable| stable.version);
            Some(Rollout::Failed)
        }
    };
    txn.put_deployment(deployment);
    if rollout.is_some() {
        txn.amend_job(Job { rollout, ..Job::clone(&job) });
    }
    let Some(stable) = revert_to else { return Ok(Vec::new()) };
    let submission = Submission {
        job: job.key.clone(),
        spec: stable.spec.clone(),
        source: stable.source.clone(),
        stopped: false,
        expect_revision: None,
    };
    Ok(jobs::put(txn, &submission))
}
