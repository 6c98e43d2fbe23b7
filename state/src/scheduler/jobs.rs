//! An operator's requests about jobs and allocations.

use std::sync::Arc;

use super::deployments;
use crate::model::{
    Alloc, AllocId, Applied, ClientStatus, EvalId, Index, Job, JobKey, JobSpec, Membership, Refusal, Source,
    StopReason, Trigger, Txn,
};

pub(super) fn register(txn: &mut Txn<'_>, submission: &Submission) -> Applied {
    let Submission { job: key, spec, expect_revision, .. } = submission;
    Refusal::unless_empty(spec.problems(key))?;
    txn.namespace(&key.namespace).ok_or_else(|| Refusal::NoSuchNamespace(key.namespace.clone()))?;
    let old = txn.job(key).cloned();
    let actual = old.as_ref().map_or(0, |old| old.revision);
    if let Some(expected) = expect_revision.filter(|expected| *expected != actual) {
        return Err(Refusal::WrongRevision { expected, actual });
    }
    if old.as_ref().is_some_and(|old| old.spec.kind != spec.kind) {
        return Err(Refusal::JobTypeChanged(key.clone()));
    }
    Ok(put(txn, submission))
}

/// Makes the submission the job's next version, unless nothing has changed.
pub(super) fn put(
    txn: &mut Txn<'_>,
    Submission { job: key, spec, source, stopped, .. }: &Submission,
) -> Vec<EvalId> {
    let old = txn.job(key).cloned();
    let is_unchanged = old.as_ref().is_some_and(|old| old.spec == *spec && old.stopped == *stopped);
    if !is_unchanged {
        let job = Job {
            key: key.clone(),
            revision: txn.index,
            version: old.as_ref().map_or(0, |old| old.version + 1),
            stopped: *stopped,
            spec: spec.clone(),
            source: source.clone(),
            submitted_at: txn.now,
            create_index: old.map_or(txn.index, |old| old.create_index),
            rollout: None,
        };
        txn.set_job(key, Some(job));
        deployments::supersede(txn, key);
    }
    txn.request_eval(key, Trigger::JobRegister, None).into_iter().collect()
}

fn edit_allocs(txn: &mut Txn<'_>, job: &JobKey, pick: impl Fn(&Alloc) -> bool, change: impl Fn(&mut Alloc)) {
    let picked: Vec<AllocId> = txn.allocs_of(job).filter(|alloc| pick(alloc)).map(|alloc| alloc.id).collect();
    for id in picked {
        txn.edit_alloc(id, &change);
    }
}

pub(super) struct StopOptions {
    pub purge: bool,
    pub skip_shutdown_delay: bool,
}

pub(super) fn stop(txn: &mut Txn<'_>, key: &JobKey, options: StopOptions) -> Applied {
    let old = txn.job(key).cloned().ok_or_else(|| Refusal::NoSuchJob(key.clone()))?;
    if options.purge {
        txn.set_job(key, None);
    } else if !old.stopped {
        let stopped = Job {
            revision: txn.index,
            version: old.version + 1,
            submitted_at: txn.now,
            stopped: true,
            rollout: None,
            ..Job::clone(&old)
        };
        txn.set_job(key, Some(stopped));
    }
    deployments::supersede(txn, key);
    if options.skip_shutdown_delay {
        edit_allocs(txn, key, |alloc| !alloc.has_ended(), |alloc| alloc.desired.skip_shutdown_delay = true);
    }
    Ok(txn.request_eval(key, Trigger::JobDeregister, None).into_iter().collect())
}

pub(super) fn evaluate(txn: &mut Txn<'_>, key: &JobKey) -> Applied {
    txn.job(key).ok_or_else(|| Refusal::NoSuchJob(key.clone()))?;
    Ok(txn.request_eval(key, Trigger::JobRegister, None).into_iter().collect())
}

/// Has the job's failed allocations replaced, whatever their reschedule policy says.
pub(super) fn force_reschedule(txn: &mut Txn<'_>, key: &JobKey) -> Applied {
    txn.job(key).ok_or_else(|| Refusal::NoSuchJob(key.clone()))?;
    let has_failed = |alloc: &Alloc| {
        alloc.observed.status == ClientStatus::Failed && alloc.desired.membership == Membership::Current
    };
    edit_allocs(txn, key, has_failed, |alloc| alloc.desired.force_reschedule = true);
    evaluate(txn, key)
}

pub(super) fn stop_alloc(txn: &mut Txn<'_>, id: AllocId, skip_shutdown_delay: bool) -> Applied {
    let alloc = txn.alloc(id).cloned().ok_or(Refusal::NoSuchAlloc(id))?;
    txn.edit_alloc(id, |alloc| {
        alloc.desired.skip_shutdown_delay |= skip_shutdown_delay;
        // Finished batch work has nothing to stop, and must not run twice.
        if !alloc.has_finished() {
            alloc.vacate(StopReason::Operator);
        }
    });
    Ok(txn.request_eval(&alloc.job, Trigger::AllocStop, Some(alloc.node)).into_iter().collect())
}

#[derive(Clone, Debug)]
pub struct Submission {
    pub job: JobKey,
    pub spec: Arc<JobSpec>,
    pub source: Option<Arc<Source>>,
    pub stopped: bool,
    /// Refuse unless the job is at this revision; 0 means that it must not exist.
    pub expect_revision: Option<Index>,
}

impl Submission {
    pub fn new(job: JobKey, spec: JobSpec) -> Self {
        Self { job, spec: Arc::new(spec), source: None, stopped: false, expect_revision: None }
    }
}
