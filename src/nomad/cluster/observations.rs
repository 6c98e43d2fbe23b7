//! Nomad's objects as the engine's observations.

use std::collections::BTreeMap;

use unmoor_state::model::{JobKey, VolumeKey};

use super::{
    job::{canary_group_id, group_id, volume_id},
    view::{View, claims_of},
};
use crate::{
    api::attach::{Allocation, Attachment, Group, Node, NodeState, Observation, Phase},
    nomad::{seen, variables::Handover},
};

/// For the allocations of a job or a group that has been deleted. Nomad stops those itself.
const NO_GROUP: &str = "a deleted group";

/// A disconnected node counts as up, with no healthy allocation: its jobs decide when its work is replaced.
pub fn node(node: &seen::Node) -> Observation {
    let state = if node.is_down() { NodeState::Down } else { NodeState::Up };
    Node::new(&node.id).state(state).schedulable(!node.is_cordoned()).into()
}

impl View {
    pub fn everything(&self) -> Vec<Observation> {
        let mut all: Vec<Observation> = vec![Group::batch(NO_GROUP).into()];
        all.extend(self.nodes.values().map(node));
        all.extend(self.jobs.keys().flat_map(|job| self.observe_groups(job)));
        all.extend(self.allocs.keys().map(|id| self.observe_alloc(id)));
        let ended = self.handovers.iter().filter(|handover| !self.allocs.contains_key(&handover.alloc));
        all.extend(ended.map(unfinished_move));
        all.extend(self.volumes.keys().flat_map(|volume| self.observe_attachments(volume).into_values()));
        all
    }

    pub fn observe_groups(&self, key: &JobKey) -> Vec<Observation> {
        let Some(job) = self.jobs.get(key) else { return Vec::new() };
        let mut groups = Vec::new();
        for group in job.groups() {
            groups.push(job.engine_group(group, self.own_count(key, group)).into());
            if job.has_canaries(group) {
                groups.push(job.engine_group_of_canaries(group).into());
            }
        }
        groups
    }

    pub fn observe_alloc(&self, id: &str) -> Observation {
        if let Some(alloc) = self.allocs.get(id) {
            return self.allocation(alloc).into();
        }
        match self.handovers.iter().find(|handover| handover.alloc == id) {
            Some(handover) => unfinished_move(handover),
            None => Observation::allocation_gone(id),
        }
    }

    pub fn allocation(&self, alloc: &seen::Alloc) -> Allocation {
        let job = alloc.job_key();
        let group = self.engine_group_id(alloc);
        let allocation =
            Allocation::new(&alloc.id, group, &alloc.node).phase(phase(alloc)).healthy(self.health(alloc));
        match self.handover_in(&job, &alloc.task_group) {
            Some(handover) if handover.extra_name == alloc.name && !alloc.is_stopping() => {
                allocation.replaces(&handover.alloc)
            }
            _ => allocation,
        }
    }

    fn engine_group_id(&self, alloc: &seen::Alloc) -> String {
        let Some(job) = self.job_of(alloc) else { return NO_GROUP.into() };
        let Some(group) = job.group(&alloc.task_group) else { return NO_GROUP.into() };
        if alloc.is_canary() && job.has_canaries(group) {
            return canary_group_id(&job.key(), &group.name);
        }
        group_id(&job.key(), &group.name)
    }

    /// By node.
    pub fn observe_attachments(&self, key: &VolumeKey) -> BTreeMap<String, Observation> {
        let mut claims: Vec<_> =
            self.volumes.get(key).into_iter().flat_map(|it| claims_of(key, it)).collect();
        // Of several on one node, the last is kept, and that must be one that still runs.
        claims.sort_by_key(|claim| self.allocs.contains_key(&claim.alloc.id));
        let attachment = |alloc: &seen::Alloc| Attachment::new(volume_id(key), &alloc.node, &alloc.id).into();
        claims.into_iter().map(|claim| (claim.alloc.node.clone(), attachment(claim.alloc))).collect()
    }
}

fn phase(alloc: &seen::Alloc) -> Phase {
    if alloc.is_stopping() {
        return Phase::Stopping;
    }
    if alloc.client_status == "pending" { Phase::Starting } else { Phase::Running }
}

/// An allocation that moved start-first keeps its drain open until its group's count is restored.
pub fn unfinished_move(handover: &Handover) -> Observation {
    let group = group_id(&handover.job, &handover.group);
    Allocation::new(&handover.alloc, group, &handover.node).phase(Phase::Stopping).into()
}
