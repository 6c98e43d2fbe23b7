//! Plugins, volumes and attachments, with their indexes.

use std::{ops::RangeFrom, sync::Arc};

use super::{
    multi::{IndexOp, MultiMap, edit, recount, reindex, set},
    visit,
    write::replace,
};
use crate::model::{
    Alloc, AllocId, Attachment, AttachmentKey, Claim, Job, JobKey, Key, Modes, Name, Node, NodeId,
    NodeStatus, Plugin, PublishState, Record, SortedMap, SortedSet, State, Txn, Volume, VolumeKey,
    VolumeRequest,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct StorageIndexes {
    by_plugin: SortedMap<Name, PluginTally>,
    by_volume: SortedMap<VolumeKey, VolumeTally>,
    by_node: MultiMap<NodeId, VolumeKey>,
    failing: SortedSet<AttachmentKey>,
    /// Every node, down ones too.
    by_machine: MultiMap<MachineKey, NodeId>,
}

/// A machine, as one plugin's provider names it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct MachineKey {
    plugin: Name,
    external_id: String,
}

/// Sorts a volume's nodes by the provider's ID for each.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SiteKey {
    external_id: String,
    node: NodeId,
}

/// Where a plugin runs and what depends on it. Only nodes that are not down count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PluginTally {
    pub controllers: SortedSet<NodeId>,
    pub nodes: SortedSet<NodeId>,
    /// Healthy instances on ready nodes.
    pub healthy_controllers: SortedSet<NodeId>,
    pub healthy_nodes: SortedSet<NodeId>,
    /// By external ID.
    pub volumes: SortedSet<(String, VolumeKey)>,
    /// Jobs that run it and are not stopped.
    pub jobs: SortedSet<JobKey>,
}

impl PluginTally {
    pub fn is_empty(&self) -> bool {
        self.controllers.is_empty()
            && self.nodes.is_empty()
            && self.volumes.is_empty()
            && self.jobs.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct VolumeTally {
    pub readers: SortedSet<(NodeId, AllocId)>,
    pub writers: SortedSet<(NodeId, AllocId)>,
    /// Nodes with a claim that is not attached yet.
    pub attaching: SortedSet<NodeId>,
    /// Nodes with no claim, whose detach others must wait for.
    pub pending_detaches: SortedSet<NodeId>,
    modes: SortedMap<Modes, u32>,
    sites: SortedSet<SiteKey>,
}

impl VolumeTally {
    /// The modes that the first claim fixed, until the last is freed.
    pub fn modes(&self) -> Option<Modes> {
        self.modes.keys().next().copied()
    }

    fn is_empty(&self) -> bool {
        self.sites.is_empty()
    }

    fn index(&mut self, attachment: &Attachment, op: IndexOp) {
        let node = attachment.site.node;
        for (id, claim) in &attachment.claims {
            let claimants = if claim.writes { &mut self.writers } else { &mut self.readers };
            set(claimants, (node, *id), op);
        }
        let has_claims = !attachment.claims.is_empty();
        if has_claims {
            match op {
                IndexOp::Insert => recount(&mut self.modes, None, Some(attachment.modes)),
                IndexOp::Remove => recount(&mut self.modes, Some(attachment.modes), None),
            }
        }
        set(&mut self.sites, SiteKey { external_id: attachment.site.external_id.clone(), node }, op);
        set(&mut self.attaching, node, op.only_if(has_claims && !attachment.publish_state.is_usable()));
        set(
            &mut self.pending_detaches,
            node,
            op.only_if(attachment.has_pending_detach() && !attachment.overridden),
        );
    }
}

impl StorageIndexes {
    fn edit_plugin(&mut self, id: &Name, change: impl FnOnce(&mut PluginTally)) {
        edit(&mut self.by_plugin, id, PluginTally::is_empty, change);
    }

    pub fn index_node(&mut self, node: &Node, op: IndexOp) {
        for instance in &node.profile.plugins {
            if instance.kind.mounts() && !instance.external_node.is_empty() {
                let machine =
                    MachineKey { plugin: instance.id.clone(), external_id: instance.external_node.clone() };
                self.by_machine.set(&machine, node.id, op);
            }
            let if_up = op.only_if(node.status != NodeStatus::Down);
            let if_healthy = op.only_if(instance.healthy && node.status == NodeStatus::Ready);
            self.edit_plugin(&instance.id, |tally| {
                if instance.kind.controls() {
                    set(&mut tally.controllers, node.id, if_up);
                    set(&mut tally.healthy_controllers, node.id, if_healthy);
                }
                if instance.kind.mounts() {
                    set(&mut tally.nodes, node.id, if_up);
                    set(&mut tally.healthy_nodes, node.id, if_healthy);
                }
            });
        }
    }

    pub fn index_job(&mut self, job: &Job, op: IndexOp) {
        for plugin in job.spec.plugins() {
            self.edit_plugin(&plugin.id, |tally| {
                set(&mut tally.jobs, job.key.clone(), op.only_if(!job.stopped))
            });
        }
    }
}

impl State {
    pub(super) fn set_volume(&mut self, key: &VolumeKey, new: Option<Arc<Volume>>) {
        let old = replace(&mut self.volumes, key, new.clone());
        for (volume, op) in reindex(old, new) {
            let entry = (volume.spec.external_id.clone(), key.clone());
            self.derived.storage.edit_plugin(&volume.spec.plugin, |tally| set(&mut tally.volumes, entry, op));
        }
    }

    pub(super) fn set_attachment(&mut self, key: &AttachmentKey, new: Option<Arc<Attachment>>) {
        let old = replace(&mut self.attachments, key, new.clone());
        let indexes = &mut self.derived.storage;
        indexes.by_node.set(&key.node, key.volume.clone(), IndexOp::insert_if(new.is_some()));
        let is_failing = new.as_ref().is_some_and(|new| new.failure.is_some());
        set(&mut indexes.failing, key.clone(), IndexOp::insert_if(is_failing));
        edit(&mut indexes.by_volume, &key.volume, VolumeTally::is_empty, |tally| {
            for (attachment, op) in reindex(old, new) {
                tally.index(&attachment, op);
            }
        });
    }

    pub fn plugin(&self, id: &str) -> Option<&Arc<Plugin>> {
        self.plugins.get(id)
    }

    pub fn plugins(&self) -> impl Iterator<Item = &Arc<Plugin>> {
        self.plugins.values()
    }

    pub fn plugin_tally(&self, id: &str) -> PluginTally {
        self.derived.storage.by_plugin.get(id).cloned().unwrap_or_default()
    }

    /// Whether some controller of the plugin can take a call.
    pub fn has_controller(&self, plugin: &Plugin) -> bool {
        plugin.hosted || !self.plugin_tally(&plugin.id).healthy_controllers.is_empty()
    }

    pub fn volume(&self, key: &VolumeKey) -> Option<&Arc<Volume>> {
        self.volumes.get(key)
    }

    pub fn volumes(&self, range: RangeFrom<VolumeKey>) -> impl Iterator<Item = &Arc<Volume>> {
        self.volumes.range(range).map(|(_, volume)| volume)
    }

    pub fn volume_tally(&self, key: &VolumeKey) -> VolumeTally {
        self.derived.storage.by_volume.get(key).cloned().unwrap_or_default()
    }

    /// The volumes that an allocation asks for.
    pub fn volumes_of<'s>(
        &'s self,
        alloc: &'s Alloc,
    ) -> impl Iterator<Item = (VolumeKey, &'s VolumeRequest)> {
        let requests = self.group_of(alloc).into_iter().flat_map(|group| &group.volumes);
        requests.map(|request| (request.key(&alloc.job.namespace, alloc.index), request))
    }

    pub fn attachment(&self, volume: &VolumeKey, node: NodeId) -> Option<&Arc<Attachment>> {
        visit(self.attachments.get(&AttachmentKey { volume: volume.clone(), node }))
    }

    pub fn attachments(&self) -> impl Iterator<Item = &Arc<Attachment>> {
        self.attachments.values().map(visit)
    }

    pub fn attachments_of(&self, volume: &VolumeKey) -> impl Iterator<Item = &Arc<Attachment>> + use<'_> {
        let end = |node| AttachmentKey { volume: volume.clone(), node };
        self.attachments.range(end(NodeId::MIN)..=end(NodeId::MAX)).map(|(_, attachment)| attachment)
    }

    pub fn attachments_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Attachment>> {
        self.derived.storage.by_node.get(&node).filter_map(move |volume| self.attachment(volume, node))
    }

    pub fn claims_on(&self, node: NodeId) -> impl Iterator<Item = (&Attachment, AllocId, &Claim)> {
        self.attachments_on(node).flat_map(|attachment| {
            attachment.claims.iter().map(move |(id, claim)| (&**attachment, *id, claim))
        })
    }

    /// The nodes that the plugin knows by that ID. A machine whose agent has lost its identity is several.
    pub fn nodes_known_as(&self, plugin: &Name, external_id: &str) -> Vec<&Arc<Node>> {
        let machine = MachineKey { plugin: plugin.clone(), external_id: external_id.into() };
        self.derived.storage.by_machine.get(&machine).filter_map(|id| self.node(*id)).collect()
    }

    /// The attachment that another node has to the same machine, if it needs the controller.
    pub fn attachment_under_other_identity(
        &self,
        volume: &VolumeKey,
        node: NodeId,
        external_id: &str,
    ) -> Option<&Arc<Attachment>> {
        let sites = self.volume_tally(volume).sites;
        let site = |node| SiteKey { external_id: external_id.to_owned(), node };
        sites
            .range(site(NodeId::MIN)..=site(NodeId::MAX))
            .filter(|other| other.node != node)
            .filter_map(|other| self.attachment(volume, other.node))
            .find(|other| other.publish_state != PublishState::NotNeeded)
    }

    /// Attachments whose last call failed.
    pub fn failing_attachments(&self) -> impl Iterator<Item = &Arc<Attachment>> {
        self.derived.storage.failing.iter().filter_map(|key| self.attachments.get(key))
    }
}

impl Txn<'_> {
    pub fn set_plugin(&mut self, id: &Name, plugin: Option<Plugin>) {
        if self.plugin(id).map(Arc::as_ref) != plugin.as_ref() {
            let plugin =
                plugin.map(|plugin| Plugin { modified_at: self.now, modify_index: self.index, ..plugin });
            self.write(Key::Plugin(id.clone()), plugin.map(|plugin| Record::Plugin(plugin.into())));
        }
    }

    pub fn set_volume(&mut self, key: &VolumeKey, volume: Option<Volume>) {
        if self.volume(key).map(Arc::as_ref) != volume.as_ref() {
            let volume =
                volume.map(|volume| Volume { modified_at: self.now, modify_index: self.index, ..volume });
            self.write(Key::Volume(key.clone()), volume.map(|volume| Record::Volume(volume.into())));
        }
    }

    pub fn edit_volume(&mut self, key: &VolumeKey, change: impl FnOnce(&mut Volume)) {
        if let Some(mut volume) = self.volume(key).map(|volume| Volume::clone(volume)) {
            change(&mut volume);
            self.set_volume(key, Some(volume));
        }
    }

    pub fn set_attachment(&mut self, key: &AttachmentKey, new: Option<Attachment>) {
        if self.attachment(&key.volume, key.node).map(Arc::as_ref) != new.as_ref() {
            let new = new.map(|new| Record::Attachment(Attachment { modified_at: self.now, ..new }.into()));
            self.write(Key::Attachment(key.clone()), new);
        }
    }

    pub fn edit_attachment(&mut self, key: &AttachmentKey, change: impl FnOnce(&mut Attachment)) {
        if let Some(mut attachment) = self.attachment(&key.volume, key.node).map(|old| Attachment::clone(old))
        {
            change(&mut attachment);
            self.set_attachment(key, Some(attachment));
        }
    }
}
