//! Copies from the inventory into the state the allocations, groups and attachments that a rule may read.
//!
//! | A node is projected while | Then the state holds |
//! |---|---|
//! | it is draining, drained or down, or has an intent | its allocations and attachments, their groups, and every other allocation of a service group, since the budget counts those |
//!
//! A host's group becomes a job with one group of the same name.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::{Arc, LazyLock},
};

use super::{
    inventory::{AllocPlace, Dirty, Inventory},
    observation::{AttachmentView, GroupView},
};
use crate::model::{
    Access, Alloc, AllocId, AllocTemplate, AttachedNode, Attachment, AttachmentKey, AttachmentMode, Changes,
    Claim, ClaimPhase, DEFAULT_NAMESPACE, Desired, EvalId, Group, HostAlloc, HostCallKind, HostClaim, Intent,
    IntentKey, Job, JobKey, JobKind, JobSpec, Key, Modes, MountOptions, Name, Node, NodeId, NodeLoss,
    NodeStatus, Observed, OperatorOverride, Progress, PublishState, Resources, Stage, Stamp, Standing, State,
    Target, Txn, VolumeKey,
};

/// A service group that is larger stays in the state once it is there, since the next drain is likely to need it.
const LARGE_GROUP: usize = 64;

/// A host's group has no versions.
const REVISION: u64 = 1;

static NAMESPACE: LazyLock<Name> = LazyLock::new(|| DEFAULT_NAMESPACE.into());

pub fn group_key(group: &Name) -> JobKey {
    JobKey { namespace: NAMESPACE.clone(), id: group.clone() }
}

pub fn volume_key(volume: &Name) -> VolumeKey {
    VolumeKey { namespace: NAMESPACE.clone(), id: volume.clone() }
}

/// Brings the state in line with what has changed in the inventory.
pub fn project_observations(
    state: &mut State,
    inventory: &Inventory,
    dirty: &Dirty,
    mut stamp: Stamp,
    changes: &mut Changes,
) {
    let mut projector = Projector::new(Txn::new(state, changes, &mut stamp.ids, stamp.now), inventory);
    projector.project_feed(dirty);
    if dirty.everything {
        return projector.project_everything(dirty);
    }
    for node in &dirty.nodes {
        projector.project_node(node, dirty);
    }
    for group in &dirty.groups {
        projector.project_group_record(group);
    }
    let mut changed_nodes = dirty.attachments.clone();
    for AllocPlace { id, group, node } in &dirty.allocs {
        let is_projected = projector.txn.is_projected(node);
        if is_projected {
            changed_nodes.insert(node.clone());
        }
        if is_projected || projector.is_whole(group) {
            projector.project_alloc(id, node);
        }
    }
    for id in &dirty.updated_allocs {
        let Some(alloc) = projector.txn.alloc(*id).cloned() else { continue };
        if projector.txn.is_projected(&alloc.node_name) {
            changed_nodes.insert(alloc.node_name.clone());
        }
        projector.project_alloc(&alloc.name().into(), &alloc.node_name);
    }
    projector.review_groups();
    for node in &changed_nodes {
        if projector.txn.is_projected(node) {
            projector.project_node(node, dirty);
        }
    }
    projector.review_groups();
}

/// Follows up on the commands that have written `written`, such as by projecting a node whose drain has begun.
pub fn project_changes(
    state: &mut State,
    inventory: &Inventory,
    written: &BTreeSet<Key>,
    mut stamp: Stamp,
    changes: &mut Changes,
) {
    let nodes: BTreeSet<NodeId> = written
        .iter()
        .filter_map(|key| match key {
            Key::Node(node) => Some(*node),
            Key::Intent(key) => Some(key.node),
            _ => None,
        })
        .collect();
    let mut projector = Projector::new(Txn::new(state, changes, &mut stamp.ids, stamp.now), inventory);
    for node in nodes {
        projector.settle_node(node);
    }
    projector.review_groups();
}

/// Projects a node into a private copy of the state, to explain it or to forecast its drain.
pub fn project_on_demand(state: &mut State, inventory: &Inventory, node: NodeId, mut stamp: Stamp) {
    let changes = &mut Changes::default();
    let mut projector = Projector::new(Txn::new(state, changes, &mut stamp.ids, stamp.now), inventory);
    projector.set_projected(node, true);
    projector.review_groups();
}

pub(super) struct Projector<'a> {
    pub txn: Txn<'a>,
    pub inventory: &'a Inventory,
    /// Groups that may have to join the state, or may leave it.
    groups_to_review: BTreeSet<Name>,
}

impl<'a> Projector<'a> {
    fn new(txn: Txn<'a>, inventory: &'a Inventory) -> Self {
        Self { txn, inventory, groups_to_review: BTreeSet::new() }
    }

    fn project_everything(&mut self, dirty: &Dirty) {
        let before = State::clone(&self.txn);
        // First, so that no node is judged by work that the listing no longer has.
        for node in before.projected_nodes() {
            self.project_contents(node.id);
        }
        // In the order of the state's trees, so that each write finds its path in the processor's cache.
        let mut nodes: Vec<&Name> = self.inventory.node_ids().collect();
        nodes.sort_by_cached_key(|name| NodeId::named(name));
        for node in nodes {
            self.project_node(node, dirty);
        }
        for node in before.nodes(..) {
            if self.inventory.node(&node.profile.name).is_none() {
                self.project_node(&node.profile.name, dirty);
            }
        }
        for intent in before.intents() {
            if self.inventory.is_synced && self.txn.node(intent.node).is_none() {
                self.txn.delete_intent(&intent.key());
            }
        }

        for job in before.known_jobs() {
            self.put_group(&job.id);
            self.project_members(&job.id);
            self.groups_to_review.insert(job.id.clone());
        }
        self.review_groups();
    }

    /// Whether the state holds every allocation of the group.
    fn is_whole(&self, group: &Name) -> bool {
        self.txn.job(&group_key(group)).is_some_and(|job| job.spec.kind == JobKind::Service)
    }

    /// Puts the node's allocations and attachments into the state or takes them out, as its record says.
    pub fn project_contents(&mut self, id: NodeId) {
        let Some(node) = self.txn.node(id).cloned() else { return };
        let name = &node.profile.name;
        let held: Vec<Arc<Alloc>> = self.txn.allocs_on(id).cloned().collect();
        for alloc in held {
            self.project_alloc(&alloc.name().into(), name);
            self.groups_to_review.insert(alloc.group.clone());
        }
        if self.txn.is_projected(name) {
            for alloc in self.inventory.allocs_on(name) {
                self.project_alloc(alloc, name);
            }
        }
        self.project_attachments(&node);
    }

    /// Adds, updates or removes the allocation with that ID on that node.
    fn project_alloc(&mut self, id: &Name, node: &Name) {
        let alloc_id = AllocId::of_host(id, node);
        let is_on_projected_node = self.txn.is_projected(node);
        let arrival = self.inventory.arrival(id);
        let view = self.inventory.alloc(id).filter(|view| view.node == *node);
        let view = view.filter(|view| is_on_projected_node || self.is_whole(&view.group));
        let is_same = |old: &Alloc| {
            view.is_some_and(|view| view.group == old.group)
                && old.host.as_ref().map(|host| host.arrival) == arrival
        };
        let mut old = self.txn.alloc(alloc_id).cloned();
        if let Some(gone) = old.take_if(|old| !is_same(old)) {
            self.txn.delete(&Key::Alloc(alloc_id));
            // Its removal ends now. The ID may be back before the intent watcher looks, and then needs a new action.
            self.txn.end_intent(&IntentKey { node: gone.node, target: Target::Alloc(alloc_id) });
            self.groups_to_review.insert(gone.group.clone());
        }
        let Some(view) = view else { return };
        let job = group_key(&view.group);
        if self.txn.job(&job).is_none() {
            self.groups_to_review.insert(view.group.clone());
        }
        // Until its group is known, an allocation is taken for a service's, which a drain waits for.
        let group = self.inventory.group(&view.group);
        let host = HostAlloc {
            id: id.clone(),
            phase: view.phase,
            healthy: view.healthy,
            replaces: view.replaces.clone(),
            arrival: arrival.unwrap_or_default(),
        };
        let mut alloc = Alloc {
            id: alloc_id,
            template: Arc::new(AllocTemplate {
                job,
                revision: REVISION,
                kind: group.map_or(JobKind::Service, |group| group.kind),
                group: view.group.clone(),
                resources: Resources::default(),
                rollout: false,
                is_plugin: false,
                tier: group.map_or(0, |group| group.drain_order),
            }),
            index: 0,
            node: NodeId::named(node),
            node_name: node.clone(),
            eval: EvalId::MIN,
            score: 0,
            desired: Desired::RUNNING,
            observed: Observed::PENDING,
            host: Some(Arc::new(host)),
            previous: None,
            next: None,
            followup: None,
            attempts: Default::default(),
            created_at: old.as_ref().map_or(self.txn.now, |old| old.created_at),
            modified_at: old.as_ref().map_or(self.txn.now, |old| old.modified_at),
            create_index: old.as_ref().map_or(self.txn.index, |old| old.create_index),
            modify_index: old.as_ref().map_or(self.txn.index, |old| old.modify_index),
        };
        self.txn.derive_host_alloc(&mut alloc);
        self.txn.put_alloc(alloc);
    }

    /// Follows a change to the group's own description, if the state has any of the group.
    fn project_group_record(&mut self, group: &Name) {
        let key = group_key(group);
        if self.txn.groups_of(&key).next().is_none() {
            return;
        }
        let shape = |state: &State| {
            let job = state.job(&key)?;
            Some((job.spec.kind, job.spec.groups.first()?.drain_order()))
        };
        let old_shape = shape(&self.txn);
        self.put_group(group);
        if shape(&self.txn) != old_shape {
            self.project_members(group);
            self.groups_to_review.insert(group.clone());
        }
    }

    fn put_group(&mut self, group: &Name) {
        let key = group_key(group);
        let spec = self.inventory.group(group).map(|view| job_spec(group, view));
        if self.txn.job(&key).map(|job| &*job.spec) == spec.as_ref() {
            return;
        }
        let Some(spec) = spec else { return self.txn.delete(&Key::Job(key)) };
        self.txn.amend_job(Job {
            key,
            revision: REVISION,
            version: 0,
            stopped: false,
            spec: Arc::new(spec),
            source: None,
            submitted_at: self.txn.now,
            create_index: REVISION,
            rollout: None,
        });
    }

    fn project_members(&mut self, group: &Name) {
        let held: Vec<Arc<Alloc>> = self.txn.allocs_of(&group_key(group)).cloned().collect();
        for alloc in held {
            self.project_alloc(&alloc.name().into(), &alloc.node_name);
        }
        if !self.is_whole(group) {
            return;
        }
        for id in self.inventory.allocs_in(group) {
            if let Some(view) = self.inventory.alloc(id) {
                self.project_alloc(id, &view.node);
            }
        }
    }

    /// Adds each group that has an allocation on a projected node, and removes the others.
    fn review_groups(&mut self) {
        for group in mem::take(&mut self.groups_to_review) {
            let key = group_key(&group);
            if self.is_whole(&group) && self.inventory.group_size(&group) > LARGE_GROUP {
                continue;
            }
            let is_needed = self.txn.allocs_of(&key).any(|alloc| self.txn.is_projected(&alloc.node_name));
            let is_present = self.txn.job(&key).is_some();
            if is_needed && !is_present {
                self.put_group(&group);
                self.project_members(&group);
            }
            if is_present && !is_needed {
                self.txn.delete(&Key::Job(key));
                self.project_members(&group);
            }
        }
        // Those are the groups that were just reviewed.
        self.groups_to_review.clear();
    }

    pub fn project_attachments(&mut self, node: &Node) {
        let name = &node.profile.name;
        let mut wanted: BTreeMap<&Name, &AttachmentView> = BTreeMap::new();
        if self.txn.is_projected(name) {
            wanted.extend(self.inventory.attachments_on(name));
        }
        let held: Vec<AttachmentKey> = self.txn.attachments_on(node.id).map(|held| held.key()).collect();
        for key in held {
            if !wanted.contains_key(&key.volume.id) {
                self.txn.set_attachment(&key, None);
            }
        }
        for (volume, view) in wanted {
            let attachment = self.attachment(node, volume, view);
            if !self.is_still_unused(node, &attachment) {
                self.forget_inspection(&IntentKey { node: node.id, target: Target::Volume(volume.clone()) });
            }
            self.txn.set_attachment(&attachment.key(), Some(attachment));
        }
    }

    /// Whether an inspection that has found the volume unused would still hold for the attachment as it is now.
    fn is_still_unused(&self, node: &Node, attachment: &Attachment) -> bool {
        if self.txn.awaits_sync() || node.standing() != Standing::Up {
            return false;
        }
        let Some(old) = self.txn.attachment(&attachment.volume, node.id) else { return false };
        attachment.claims.keys().all(|id| old.claims.contains_key(id) && self.txn.alloc(*id).is_none())
    }

    /// Also disowns an inspection that is still out.
    fn forget_inspection(&mut self, key: &IntentKey) {
        let Some(intent) = self.txn.intent(key) else { return };
        let in_flight = intent.progress.in_flight.filter(|call| call.kind == HostCallKind::Perform);
        let progress = Progress { is_inspected: false, in_flight, ..intent.progress.clone() };
        if progress != intent.progress {
            self.txn.put_intent(Intent { progress, ..Intent::clone(intent) });
        }
    }

    fn attachment(&self, node: &Node, volume: &Name, view: &AttachmentView) -> Attachment {
        let volume = volume_key(volume);
        let alloc_id = AllocId::of_host(&view.allocation, &node.profile.name);
        let old = self.txn.attachment(&volume, node.id);
        let old_claim = old.and_then(|old| old.claims.get(&alloc_id));
        let is_down = node.status == NodeStatus::Down;
        let operator_override = match old_claim.and_then(|claim| claim.operator_override) {
            _ if node.fenced => Some(OperatorOverride::Off),
            Some(OperatorOverride::Detach) if is_down => Some(OperatorOverride::Detach),
            _ => None,
        };
        // The claim keeps its stage and its group once its allocation is gone. The group may never have been seen.
        let alloc = self.txn.alloc(alloc_id);
        let stage = alloc.map(|alloc| alloc.stage().of_claims());
        let stage = stage.or(old_claim.map(|claim| claim.stage)).unwrap_or(Stage::WorkClaims);
        let group = alloc.map(|alloc| &alloc.group).or(old_claim.map(|claim| &claim.group));
        let group = group.cloned().unwrap_or_default();
        let claim = Claim {
            job: group_key(&group),
            group,
            index: 0,
            writes: true,
            stage,
            phase: ClaimPhase::Taken,
            since: old_claim.map_or(self.txn.now, |claim| claim.since),
            self_fence: None,
            operator_override,
            host: Some(HostClaim {
                allocation: view.allocation.clone(),
                needs_fence: view.needs_fence,
                is_shared: view.is_shared,
            }),
        };
        Attachment {
            volume,
            site: AttachedNode { node: node.id, name: node.profile.name.clone(), external_id: String::new() },
            plugin: Name::default(),
            modes: Modes { access: Access::SingleNodeWriter, medium: AttachmentMode::BlockDevice },
            mount: MountOptions::default(),
            read_only: false,
            publish_state: PublishState::Attached { context: BTreeMap::new() },
            claims: BTreeMap::from([(alloc_id, claim)]),
            unmounts: BTreeSet::new(),
            calls: Vec::new(),
            failure: None,
            lost: is_down.then_some(NodeLoss { since: node.status_since, was_connected: false }),
            overridden: false,
            epoch: REVISION,
            freed_at: old.map_or(self.txn.now, |old| old.freed_at),
            modified_at: old.map_or(self.txn.now, |old| old.modified_at),
        }
    }
}

fn job_spec(name: &str, view: GroupView) -> JobSpec {
    let mut group = Group::new(name, view.kind, Vec::new());
    group.count = view.count;
    group.migrate.max_parallel = view.max_parallel;
    if view.starts_first {
        group.meta.insert(Group::MIGRATE.into(), Group::START_FIRST.into());
    }
    if view.drain_order > 0 {
        group.meta.insert(Group::DRAIN_ORDER.into(), view.drain_order.to_string());
    }
    JobSpec::new(name, view.kind, vec![group])
}
