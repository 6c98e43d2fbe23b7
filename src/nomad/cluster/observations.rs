//! Nomad's objects as the engine's observations.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_state::{
    attached::{self, Fact, NodeView},
    model::{HostLiveness, JobKey, Profile, TimeOfDay, VolumeKey, limits},
};

use super::{
    job::{canary_group_id, group_id, volume_id},
    view::{View, claims_of},
};
use crate::{
    api::attach::{Allocation, Attachment, Group, Observation, Phase},
    nomad::{import, seen, variables::Handover},
    text::clipped,
};

/// For the allocations of a job or a group that has been deleted. Nomad stops those itself.
const NO_GROUP: &str = "a deleted group";
const NANOS_PER_SECOND: i64 = 1_000_000_000;

/// A disconnected node is down too, so that it can be fenced. Its jobs alone decide when its work is replaced.
pub fn node(node: &seen::Node) -> Observation {
    let profile = Profile {
        name: node.id.as_str().into(),
        alias: Some(clipped(&node.name, limits::HOST_ID_BYTES).into()),
        datacenter: node.datacenter.as_str().into(),
        class: node.node_class.clone(),
        attributes: import::attributes(node),
        meta: node.meta.clone().unwrap_or_default(),
        ..Profile::default()
    };
    let status_since = TimeOfDay(node.status_updated_at.saturating_mul(NANOS_PER_SECOND));
    let view = NodeView {
        profile: profile.into(),
        liveness: if node.is_silent() { HostLiveness::Down } else { HostLiveness::Up },
        is_schedulable: !node.is_cordoned(),
        silent_since: node.is_silent().then_some(status_since),
        replaces_lost_work: true,
    };
    let fact = Fact::Node { id: node.id.as_str().into(), view: Some(view) };
    Observation(attached::Observation { version: 0, fact })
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
        let Some(volume) = self.volumes.get(key) else { return BTreeMap::new() };
        let mut claims: Vec<_> = claims_of(key, volume).collect();
        let sole_writers = claims.iter().filter(|claim| volume.needs_fence_of(claim.alloc));
        let writing_nodes: BTreeSet<&str> = sole_writers.map(|claim| &*claim.alloc.node).collect();
        // Of several on one node, the last is kept, and that must be one that still runs.
        claims.sort_by_key(|claim| self.allocs.contains_key(&claim.alloc.id));
        let attachment = |alloc: &seen::Alloc| {
            let is_shared = !writing_nodes.contains(&*alloc.node);
            Attachment::new(volume_id(key), &alloc.node, &alloc.id).shared(is_shared).into()
        };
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
