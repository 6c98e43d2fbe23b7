//! Deployments, and the index of what is over and may one day be collected.

use std::{ops::RangeBounds, sync::Arc};

use imbl::OrdSet;

use super::{
    multi::{edit, set, swap},
    tally::{DeploymentKey, JobTally},
    write::replace,
};
use crate::model::{
    Alloc, Deployment, DeploymentId, DeploymentStatus, Eval, EvalId, Index, Job, JobKey, JobKind, Key,
    Membership, NodeStatus, Record, Rollout, State, Timestamp,
};

/// Superseded versions that are kept of a job, besides those that are still needed.
pub(crate) const KEPT_VERSIONS: usize = 5;

/// The records that share a threshold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GcCategory {
    Jobs,
    Evals,
    BatchEvals,
    Deployments,
    Nodes,
    Tokens,
}

/// Candidates only: the planner has the last word.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Aging {
    since: OrdSet<(GcCategory, Timestamp, Key)>,
    /// Jobs that are purged or have versions to spare.
    overgrown: OrdSet<JobKey>,
}

fn heap_of(kind: JobKind) -> GcCategory {
    if kind.runs_to_completion() { GcCategory::BatchEvals } else { GcCategory::Evals }
}

fn alloc_age(alloc: &Alloc) -> Option<(GcCategory, Timestamp)> {
    let is_over = alloc.has_ended()
        && (alloc.desired.membership == Membership::Released || alloc.kind == JobKind::System);
    is_over.then_some((heap_of(alloc.kind), alloc.modified_at))
}

impl Aging {
    pub fn enter(&mut self, alloc: &Alloc) {
        self.since.extend(alloc_age(alloc).map(|(heap, at)| (heap, at, Key::Alloc(alloc.id))));
    }
}

impl State {
    fn eval_age(&self, eval: &Eval) -> Option<(GcCategory, Timestamp)> {
        (!eval.status.is_open() && !self.has_made_allocs(eval))
            .then_some((heap_of(eval.kind), eval.modified_at))
    }

    /// From when a record has been waiting to be collected.
    pub(crate) fn age_of(&self, record: &Record) -> Option<(GcCategory, Timestamp)> {
        match record {
            Record::Job(job) => (job.stopped || job.spec.kind.runs_to_completion())
                .then_some((GcCategory::Jobs, job.submitted_at)),
            Record::Alloc(alloc) => alloc_age(alloc),
            Record::Eval(eval) => self.eval_age(eval),
            Record::Deployment(it) => {
                // Every service has one of its present version, and a collection must not go over all those.
                let is_current = it.status == DeploymentStatus::Successful
                    && self.job(&it.job).is_some_and(|job| job.revision == it.revision);
                (it.status != DeploymentStatus::Running && !is_current)
                    .then_some((GcCategory::Deployments, it.modified_at))
            }
            Record::Node(node) => {
                (node.status == NodeStatus::Down).then_some((GcCategory::Nodes, node.status_since))
            }
            Record::FleetDrain(fleet_drain) => {
                (!fleet_drain.status.is_open()).then_some((GcCategory::Nodes, fleet_drain.modified_at))
            }
            Record::Token(token) => token.expires_at.map(|at| (GcCategory::Tokens, at)),
            _ => None,
        }
    }

    /// Runs a change to the record at `key`, and keeps its place in the index right, and that of those that depend on it.
    pub(super) fn aging(&mut self, key: &Key, new: Option<&Record>, change: impl FnOnce(&mut Self)) {
        let old = self.record(key);
        let dependents: Vec<Record> = match (key, &old, new) {
            (_, None, Some(Record::Alloc(alloc))) | (_, Some(Record::Alloc(alloc)), None) => {
                self.record(&Key::Eval(alloc.eval)).into_iter().collect()
            }
            (Key::Job(job), ..) => self.deployments_of(job).cloned().map(Record::Deployment).collect(),
            _ => Vec::new(),
        };
        let entry =
            |state: &Self, record: &Record| state.age_of(record).map(|(heap, at)| (heap, at, record.key()));
        let own = old.and_then(|old| entry(self, &old));
        let theirs: Vec<_> = dependents.iter().map(|record| entry(self, record)).collect();
        change(self);
        for (old, record) in theirs.into_iter().zip(dependents.iter().map(Some)).chain([(own, new)]) {
            let new = record.and_then(|record| entry(self, record));
            swap(&mut self.derived.aging.since, old, new);
        }
        if let Key::Job(job) | Key::JobVersion(job, _) = key {
            let is_overgrown = self.spare_versions(job).next().is_some();
            set(&mut self.derived.aging.overgrown, job.clone(), is_overgrown);
        }
    }

    /// The candidates of a heap that have waited since `cutoff` or longer, oldest first.
    pub(crate) fn older_than(&self, heap: GcCategory, cutoff: Timestamp) -> impl Iterator<Item = &Key> {
        let all = self.derived.aging.since.range((heap, Timestamp(i64::MIN), Key::Namespace("".into()))..);
        all.take_while(move |(other, at, _)| *other == heap && *at <= cutoff).map(|(.., key)| key)
    }

    pub(crate) fn overgrown_jobs(&self) -> impl Iterator<Item = &JobKey> {
        self.derived.aging.overgrown.iter()
    }

    /// The versions that nobody could ask for any more: from before a purge, or beyond those that are kept.
    pub(crate) fn spare_versions(&self, key: &JobKey) -> impl Iterator<Item = &Arc<Job>> {
        let born = self.job(key).map(|job| job.create_index);
        let history = self.job_history(key).enumerate();
        history
            .filter(move |(at, job)| Some(job.create_index) != born || *at > KEPT_VERSIONS)
            .map(|(_, job)| job)
    }

    /// The newest version whose deployment succeeded.
    pub fn stable_version(&self, key: &JobKey) -> Option<&Arc<Job>> {
        let born = self.job(key)?.create_index;
        self.job_history(key)
            .take_while(|job| job.create_index == born)
            .find(|job| job.rollout == Some(Rollout::Stable))
    }

    pub(crate) fn has_allocs_at(&self, job: &JobKey, revision: Index) -> bool {
        self.derived.by_job.get(job).is_some_and(|tally| tally.revisions.contains_key(&revision))
    }

    fn has_made_allocs(&self, Eval { job, id, .. }: &Eval) -> bool {
        self.derived.by_job.get(job).is_some_and(|tally| tally.made_by.contains_key::<EvalId>(id))
    }

    pub(super) fn set_deployment(&mut self, id: DeploymentId, new: Option<Arc<Deployment>>) {
        let old = replace(&mut self.deployments, &id, new.clone());
        let Some(deployment) = new.as_ref().or(old.as_ref()) else { return };
        edit(&mut self.derived.by_job, &deployment.job, JobTally::is_empty, |job| {
            set(
                &mut job.deployments,
                DeploymentKey { create_index: deployment.create_index, id },
                new.is_some(),
            )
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
        let ids = self.derived.by_job.get(job).into_iter().flat_map(|tally| tally.deployments.iter().rev());
        ids.filter_map(|key| self.deployment(key.id))
    }

    pub fn running_deployment(&self, job: &JobKey) -> Option<&Arc<Deployment>> {
        self.deployments_of(job).next().filter(|deployment| deployment.status == DeploymentStatus::Running)
    }
}
