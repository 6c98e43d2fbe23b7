//! What is known of the cluster now.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use unmoor_state::model::{JobKey, VolumeKey};

use super::job::{Job, canary_group_id, group_id};
use crate::nomad::{seen, variables::Handover};

#[derive(Default)]
pub struct View {
    /// By ID. A listing lacks most of a node's fields, so those are read when they are needed.
    pub nodes: BTreeMap<String, seen::Node>,
    /// The services, and any other job that has an allocation.
    pub jobs: BTreeMap<JobKey, Arc<Job>>,
    /// By the ID that the engine knows. A group stays when its job has gone, so that a reason can still name it.
    pub groups: HashMap<String, (JobKey, String)>,
    /// By ID. Only those that have not ended.
    pub allocs: BTreeMap<String, seen::Alloc>,
    allocs_by_job: BTreeMap<JobKey, BTreeSet<String>>,
    /// Those with a claim are read in full.
    pub volumes: BTreeMap<VolumeKey, seen::Volume>,
    pub handovers: Vec<Handover>,
    /// The allocations that were stopped for a move and have no replacement yet.
    pub unplaced: BTreeSet<String>,
    /// Grows whenever room may have been taken by something other than a move.
    pub room_epoch: u64,
}

/// A volume's claim on a node.
pub struct Claim<'a> {
    pub volume: &'a VolumeKey,
    /// As it was when the volume was read.
    pub alloc: &'a seen::Alloc,
}

impl View {
    pub fn put_job(&mut self, job: Arc<Job>) {
        let key = job.key();
        for group in job.groups() {
            let names = (key.clone(), group.name.clone());
            if job.has_canaries(group) {
                self.groups.insert(canary_group_id(&key, &group.name), names.clone());
            }
            self.groups.insert(group_id(&key, &group.name), names);
        }
        self.jobs.insert(key, job);
    }

    pub fn put_alloc(&mut self, alloc: seen::Alloc) {
        if alloc.has_ended() {
            self.allocs.remove(&alloc.id);
            if let Some(ids) = self.allocs_by_job.get_mut(&alloc.job_key()) {
                ids.remove(&alloc.id);
            }
            return;
        }
        let is_new = !self.allocs.contains_key(&alloc.id);
        if is_new && !self.unplaced.remove(&alloc.previous_allocation) {
            self.room_epoch += 1;
        }
        self.allocs_by_job.entry(alloc.job_key()).or_default().insert(alloc.id.clone());
        self.allocs.insert(alloc.id.clone(), alloc);
    }

    pub fn allocs_of(&self, job: &JobKey) -> impl Iterator<Item = &seen::Alloc> + use<'_> {
        self.allocs_by_job.get(job).into_iter().flatten().filter_map(|id| self.allocs.get(id))
    }

    pub fn allocs_in<'a>(
        &'a self,
        job: &JobKey,
        group: &'a str,
    ) -> impl Iterator<Item = &'a seen::Alloc> + use<'a> {
        self.allocs_of(job).filter(move |alloc| alloc.task_group == group)
    }

    /// This looks at every allocation.
    pub fn allocs_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a seen::Alloc> {
        self.allocs.values().filter(move |alloc| alloc.node == node)
    }

    pub fn job_of(&self, alloc: &seen::Alloc) -> Option<&Arc<Job>> {
        self.jobs.get(&alloc.job_key())
    }

    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        self.volumes.iter().flat_map(|(key, volume)| claims_of(key, volume))
    }

    pub fn is_node_ready(&self, id: &str) -> bool {
        self.nodes.get(id).is_some_and(seen::Node::is_ready)
    }

    /// Nomad never withdraws its verdict, and a node that is not ready cannot report a change.
    pub fn health(&self, alloc: &seen::Alloc) -> Option<bool> {
        if self.is_node_ready(&alloc.node) { alloc.health() } else { None }
    }

    pub fn serves(&self, alloc: &seen::Alloc) -> bool {
        !alloc.is_stopping() && self.health(alloc) == Some(true)
    }

    pub fn healthy_count(&self, job: &JobKey, group: &str) -> u32 {
        self.allocs_in(job, group).filter(|alloc| self.serves(alloc)).count().try_into().unwrap_or(u32::MAX)
    }

    pub fn handover_in(&self, job: &JobKey, group: &str) -> Option<&Handover> {
        self.handovers.iter().find(|handover| handover.job == *job && handover.group == group)
    }

    /// The group's count as its owner set it.
    pub fn own_count(&self, job: &JobKey, group: &seen::Group) -> u32 {
        match self.handover_in(job, &group.name) {
            Some(handover) if handover.original_count.checked_add(1) == Some(group.count) => {
                handover.original_count
            }
            _ => group.count,
        }
    }
}

/// A claim whose allocation Nomad has forgotten names no node, so only `doctor` can report it.
pub fn claims_of<'a>(key: &'a VolumeKey, volume: &'a seen::Volume) -> impl Iterator<Item = Claim<'a>> {
    volume.holders().filter_map(move |(_, alloc)| Some(Claim { volume: key, alloc: alloc? }))
}
