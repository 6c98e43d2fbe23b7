//! Jobs that wait for capacity, in queues of jobs that fit on the same nodes.
//!
//! Freed capacity is then offered to the head of each queue that it suits, and not to every job that waits.

use std::{
    cmp::Reverse,
    hash::{DefaultHasher, Hash, Hasher},
};

use super::multi::{IndexOp, edit, set};
use crate::model::{Group, Index, Job, JobKey, SortedMap, SortedSet, collections::Map};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaitingJobs {
    queues: SortedMap<Demand, SortedSet<Turn>>,
    places: SortedMap<JobKey, Place>,
    with_volumes: SortedSet<JobKey>,
    per_node: SortedSet<JobKey>,
}

#[derive(Clone, Debug, PartialEq)]
struct Place {
    revision: Index,
    demand: Demand,
    turn: Turn,
}

/// What a job asks of a node for one allocation. With several groups, it is the least of each resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Demand {
    pub memory_mb: u64,
    pub cpu: u64,
    /// A hash of all else that decides whether a new allocation fits.
    rules: u64,
}

/// The highest priority first, as in a pass.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    priority: Reverse<u32>,
    job: JobKey,
}

/// The job's only group, if where it fits does not depend on the job's own allocations or volumes.
fn plain_group(job: &Job) -> Option<&Group> {
    let [group] = &job.spec.groups[..] else { return None };
    if job.spec.kind.is_per_node() || !group.volumes.is_empty() {
        return None;
    }
    if job.spec.constraints_on(group).any(|rule| rule.is_distinct()) {
        return None;
    }
    Some(group)
}

impl Demand {
    fn of(job: &Job) -> Self {
        let mut rules = DefaultHasher::new();
        match plain_group(job) {
            Some(group) => {
                (&job.key.namespace, &job.spec.datacenters, group.has_probe()).hash(&mut rules);
                for rule in job.spec.constraints_on(group) {
                    (&rule.left, rule.operator.spelling(), &rule.right).hash(&mut rules);
                }
            }
            // It gets a queue of its own.
            None => job.key.hash(&mut rules),
        }
        let needs = || job.spec.groups.iter().map(Group::resources);
        Self {
            memory_mb: needs().map(|need| need.memory_mb).min().unwrap_or(0),
            cpu: needs().map(|need| need.cpu).min().unwrap_or(0),
            rules: rules.finish(),
        }
    }
}

impl WaitingJobs {
    /// Adds the job, or moves it to where its present version belongs.
    pub fn insert(&mut self, job: &Job) {
        self.remove(&job.key);
        let demand = Demand::of(job);
        let turn = Turn { priority: Reverse(job.spec.priority), job: job.key.clone() };
        edit(&mut self.queues, &demand, SortedSet::is_empty, |queue| queue.insert(turn.clone()));
        self.places.insert(job.key.clone(), Place { revision: job.revision, demand, turn });
        set(&mut self.with_volumes, job.key.clone(), IndexOp::insert_if(job.spec.uses_volumes()));
        set(&mut self.per_node, job.key.clone(), IndexOp::insert_if(job.spec.kind.is_per_node()));
    }

    pub fn remove(&mut self, job: &JobKey) {
        let Some(Place { demand, turn, .. }) = self.places.remove(job) else { return };
        edit(&mut self.queues, &demand, SortedSet::is_empty, |queue| queue.remove(&turn));
        self.with_volumes.remove(job);
        self.per_node.remove(job);
    }

    pub fn contains(&self, job: &JobKey) -> bool {
        self.places.contains_key(job)
    }

    /// Whether the job waits in the queue of this very version.
    pub fn has_version(&self, job: &Job) -> bool {
        self.places.get(&job.key).is_some_and(|place| place.revision == job.revision)
    }

    pub fn count(&self) -> usize {
        self.places.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &JobKey> {
        self.places.keys()
    }

    pub fn with_volumes(&self) -> impl Iterator<Item = &JobKey> {
        self.with_volumes.iter()
    }

    /// The system and sysbatch jobs.
    pub fn per_node(&self) -> impl Iterator<Item = &JobKey> {
        self.per_node.iter()
    }

    /// Each queue whose jobs need no more memory than that.
    pub(crate) fn queues_within(
        &self,
        memory_mb: u64,
    ) -> impl Iterator<Item = (Demand, impl Iterator<Item = &JobKey>)> {
        let queues = self.queues.iter().take_while(move |(demand, _)| demand.memory_mb <= memory_mb);
        queues.map(|(demand, queue)| (*demand, queue.iter().map(|turn| &turn.job)))
    }
}
