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
    match txn.running_deployment(key) {
        Some(old) => settle(txn, review_deployment(txn, old, txn.now).0),
        None => Ok(Vec::new()),
    }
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
    let may_revert = deployment.groups.values().any(|group| group.auto_revert);
    let stable = txn.stable_version(&job.key).filter(|stable| may_revert && stable.spec != job.spec).cloned();
    let (rollout, stable) = match &mut deployment.status {
        DeploymentStatus::Successful => (Some(Rollout::Stable), None),
        DeploymentStatus::Failed { reverted_to, .. } => {
            *reverted_to = stable.as_ref().map(|stable| stable.version);
            (Some(Rollout::Failed), stable)
        }
        _ => (None, None),
    };
    txn.put_deployment(deployment);
    if rollout.is_some() {
        txn.amend_job(Job { rollout, ..Job::clone(&job) });
    }
    let revert = |stable: std::sync::Arc<Job>| Submission {
        job: job.key.clone(),
        spec: stable.spec.clone(),
        source: stable.source.clone(),
        stopped: false,
        expect_revision: None,
    };
    Ok(stable.map(|stable| jobs::put(txn, &revert(stable))).unwrap_or_default())
}
