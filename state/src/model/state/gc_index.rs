//! The index of records that have ended, and may one day be collected.

use std::sync::Arc;

use super::multi::{IndexOp, set, swap};
use crate::model::{
    Alloc, Deployment, DeploymentStatus, Eval, Index, Job, JobKey, JobKind, Key, NodeStatus, Record,
    SortedSet, State, Timestamp,
};

/// Superseded versions that are kept of a job, besides those that are still needed.
const KEPT_VERSIONS: usize = 5;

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

impl GcCategory {
    /// For a job's evaluations and allocations.
    fn of_work(kind: JobKind) -> Self {
        if kind.runs_to_completion() { Self::BatchEvals } else { Self::Evals }
    }
}

/// Which threshold applies to a record, and from when it counts.
#[derive(Clone, Copy)]
pub(crate) struct Age {
    pub category: GcCategory,
    pub since: Timestamp,
}

/// Sorts each category's records oldest first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    category: GcCategory,
    since: Timestamp,
    key: Key,
}

/// Candidates only: the `gc` module decides.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct GcIndex {
    candidates: SortedSet<Candidate>,
    /// Jobs that are purged or have more versions than are kept.
    jobs_with_spare_versions: SortedSet<JobKey>,
}

impl GcIndex {
    pub fn load_alloc(&mut self, alloc: &Alloc) {
        if let Some(Age { category, since }) = alloc_age(alloc) {
            self.candidates.insert(Candidate { category, since, key: Key::Alloc(alloc.id) });
        }
    }
}

fn alloc_age(alloc: &Alloc) -> Option<Age> {
    if !alloc.has_ended() {
        return None;
    }
    if !alloc.is_retired() && alloc.kind != JobKind::System {
        return None;
    }
    Some(Age { category: GcCategory::of_work(alloc.kind), since: alloc.modified_at })
}

impl State {
    /// `None` if the record is not waiting to be collected.
    pub(crate) fn age_of(&self, record: &Record) -> Option<Age> {
        let (category, since) = match record {
            Record::Alloc(alloc) => return alloc_age(alloc),
            Record::Job(job) if job.stopped || job.spec.kind.runs_to_completion() => {
                (GcCategory::Jobs, job.submitted_at)
            }
            Record::Eval(eval) if !eval.status.is_open() && !self.has_made_allocs(eval) => {
                (GcCategory::of_work(eval.kind), eval.modified_at)
            }
            Record::Deployment(deployment) if self.is_past(deployment) => {
                (GcCategory::Deployments, deployment.modified_at)
            }
            Record::Node(node) if node.status == NodeStatus::Down => (GcCategory::Nodes, node.status_since),
            Record::FleetDrain(fleet_drain) if !fleet_drain.status.is_open() && !fleet_drain.holds_rule => {
                (GcCategory::Nodes, fleet_drain.modified_at)
            }
            Record::Token(token) => (GcCategory::Tokens, token.expires_at?),
            _ => return None,
        };
        Some(Age { category, since })
    }

    fn is_past(&self, deployment: &Deployment) -> bool {
        match deployment.status {
            DeploymentStatus::Running => false,
            // Every service has one for its current version, and a collection must not go over all of those.
            DeploymentStatus::Successful => {
                self.job(&deployment.job).is_none_or(|job| job.revision != deployment.revision)
            }
            DeploymentStatus::Failed { .. } | DeploymentStatus::Cancelled { .. } => true,
        }
    }

    fn candidate(&self, record: &Record) -> Option<Candidate> {
        let Age { category, since } = self.age_of(record)?;
        Some(Candidate { category, since, key: record.key() })
    }

    /// For a record that is being loaded.
    pub(super) fn index_for_gc(&mut self, record: &Record) {
        let candidate = self.candidate(record);
        swap(&mut self.derived.gc.candidates, None, candidate);
    }

    /// Runs a change to the record at `key`, and updates the index for that record and for those that depend on it.
    pub(super) fn with_gc_index(&mut self, key: &Key, new: Option<&Record>, change: impl FnOnce(&mut Self)) {
        let old = self.record(key);
        let dependents: Vec<Record> = match (key, &old, new) {
            (_, None, Some(Record::Alloc(alloc))) | (_, Some(Record::Alloc(alloc)), None) => {
                self.record(&Key::Eval(alloc.eval)).into_iter().collect()
            }
            (Key::Job(job), ..) => self.deployments_of(job).cloned().map(Record::Deployment).collect(),
            _ => Vec::new(),
        };
        let own_before = old.and_then(|old| self.candidate(&old));
        let dependents_before: Vec<_> = dependents.iter().map(|record| self.candidate(record)).collect();

        change(self);

        for (record, before) in dependents.iter().zip(dependents_before) {
            let after = self.candidate(record);
            swap(&mut self.derived.gc.candidates, before, after);
        }
        let own_after = new.and_then(|new| self.candidate(new));
        swap(&mut self.derived.gc.candidates, own_before, own_after);
        if let Key::Job(job) | Key::JobVersion(job, _) = key {
            let op = IndexOp::insert_if(self.spare_versions(job).next().is_some());
            set(&mut self.derived.gc.jobs_with_spare_versions, job.clone(), op);
        }
    }

    /// The candidates of a category that have waited since `cutoff` or longer, oldest first.
    pub(crate) fn older_than(&self, category: GcCategory, cutoff: Timestamp) -> impl Iterator<Item = &Key> {
        let first = Candidate { category, since: Timestamp::MIN, key: Key::Namespace("".into()) };
        let candidates = self.derived.gc.candidates.range(first..);
        candidates
            .take_while(move |candidate| candidate.category == category && candidate.since <= cutoff)
            .map(|candidate| &candidate.key)
    }

    pub(crate) fn jobs_with_spare_versions(&self) -> impl Iterator<Item = &JobKey> {
        self.derived.gc.jobs_with_spare_versions.iter()
    }

    /// The versions that nobody could ask for any more: from before a purge, or beyond those that are kept.
    pub(crate) fn spare_versions(&self, key: &JobKey) -> impl Iterator<Item = &Arc<Job>> {
        let create_index = self.job(key).map(|job| job.create_index);
        let history = self.job_history(key).enumerate();
        history
            .filter(move |(position, job)| {
                Some(job.create_index) != create_index || *position > KEPT_VERSIONS
            })
            .map(|(_, job)| job)
    }

    pub(crate) fn has_allocs_at(&self, job: &JobKey, revision: Index) -> bool {
        self.derived.by_job.get(job).is_some_and(|tally| tally.revisions.contains_key(&revision))
    }

    fn has_made_allocs(&self, eval: &Eval) -> bool {
        self.derived.by_job.get(&eval.job).is_some_and(|tally| tally.made_by.contains_key(&eval.id))
    }
}
