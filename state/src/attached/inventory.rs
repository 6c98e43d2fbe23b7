//! All that the host has observed, by its own IDs. Unlike the state it has no snapshots, which makes it small and quick.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    mem,
};

use indexmap::IndexMap;

use super::observation::{AllocView, AttachmentView, Fact, GroupView, NodeView, ObjectId, Observation};
use crate::model::{AllocId, HostLiveness, HostPhase, JobKind, Name, limits};

/// How many deleted objects are remembered, so that a late observation does not bring one back.
const MAX_TOMBSTONES: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InventoryError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0} is listed twice; give each its own ID")]
    Repeated(String),
    #[error("there are more than {} nodes, groups, allocations and attachments", limits::HOST_OBJECTS)]
    TooLarge,
}

#[derive(Clone, Debug)]
struct Versioned<T> {
    version: u64,
    view: T,
}

/// It exists as soon as anything names the node, even if no observation describes the node itself.
#[derive(Debug, Default)]
struct NodeEntry {
    own: Option<Versioned<NodeView>>,
    /// The host has said that the node no longer exists.
    is_gone: bool,
    allocs: Vec<Name>,
    /// By volume.
    attachments: BTreeMap<Name, Versioned<AttachmentView>>,
}

#[derive(Debug)]
struct AllocEntry {
    own: Versioned<AllocView>,
    /// See [`HostAlloc::arrival`](crate::model::HostAlloc::arrival).
    arrival: u64,
    /// Its positions in the lists of its node and its group, so that removing it needs no search.
    node_position: usize,
    group_position: usize,
}

#[derive(Debug, Default)]
struct GroupEntry {
    own: Option<Versioned<GroupView>>,
    allocs: Vec<Name>,
}

/// Where an allocation is, or was.
#[derive(Debug)]
pub(super) struct AllocPlace {
    pub id: Name,
    pub group: Name,
    pub node: Name,
}

/// What has changed in the inventory since it was last projected.
#[derive(Debug, Default)]
pub struct Dirty {
    pub(super) everything: bool,
    /// The feed has broken, even if a sync has already followed.
    pub(super) feed_broke: bool,
    pub(super) nodes: BTreeSet<Name>,
    pub(super) gone_nodes: BTreeSet<Name>,
    pub(super) groups: BTreeSet<Name>,
    /// The allocations that have come to a place, or left it.
    pub(super) allocs: Vec<AllocPlace>,
    /// The allocations that have changed in place. Only those that the state holds matter.
    pub(super) updated_allocs: Vec<AllocId>,
    /// The nodes whose attachments have changed.
    pub(super) attachments: BTreeSet<Name>,
}

#[derive(Debug, Default)]
pub struct Inventory {
    nodes: IndexMap<Name, NodeEntry>,
    groups: IndexMap<Name, GroupEntry>,
    allocs: IndexMap<Name, AllocEntry>,
    latest_arrival: u64,
    attachment_count: usize,
    tombstones: HashMap<ObjectId, u64>,
    /// Oldest first.
    tombstone_order: VecDeque<ObjectId>,
    /// The last sync covers every version up to this one.
    synced_version: u64,
    pub(super) is_synced: bool,
    /// There has been a sync, even if the feed has broken since.
    was_ever_synced: bool,
    pub(super) uses_heartbeats: bool,
    dirty: Dirty,
}

impl Inventory {
    /// An inventory that awaits its first sync.
    pub fn new(uses_heartbeats: bool) -> Self {
        Self { uses_heartbeats, ..Self::default() }
    }

    /// Takes in a full listing, for [`Self::replace_with`]. `version` is 0 unless the listing has one.
    pub fn from_listing(
        version: u64,
        listing: impl IntoIterator<Item = Observation>,
    ) -> Result<Self, InventoryError> {
        let mut inventory =
            Self { synced_version: version, is_synced: true, was_ever_synced: true, ..Self::default() };
        inventory.dirty.everything = true;
        let listing = listing.into_iter();
        // Most of a large listing is allocations.
        inventory.allocs.reserve(listing.size_hint().0.min(limits::HOST_OBJECTS));
        for observation in listing {
            observation.check().map_err(InventoryError::Invalid)?;
            if inventory.version_of(&observation.fact).is_some() {
                return Err(InventoryError::Repeated(observation.fact.object().to_string()));
            }
            inventory.put(observation)?;
        }
        // A deletion may be listed before what is still on its node.
        for id in &inventory.dirty.gone_nodes {
            if let Some(node) = inventory.nodes.get_mut(id) {
                node.is_gone = node.own.is_none();
            }
        }
        Ok(inventory)
    }

    /// Makes the listing all that there is, but keeps what has been observed at a later version than the listing's.
    pub fn replace_with(&mut self, listing: Self) {
        let old = mem::replace(self, listing);
        self.uses_heartbeats = old.uses_heartbeats;
        self.dirty.feed_broke = old.dirty.feed_broke;
        for observation in old.versioned_observations() {
            if self.is_newer_than_listing(&observation) && self.put(observation).is_err() {
                self.break_feed();
                break;
            }
        }
        self.dirty.gone_nodes.extend(old.dirty.gone_nodes.iter().cloned());
        for (id, node) in self.nodes.iter_mut().filter(|(_, node)| node.own.is_none()) {
            node.is_gone |= old.is_gone(id);
        }
        self.inherit_arrivals(&old);
    }

    /// Whether an observation from before a sync outlasts the listing, which `self` is.
    ///
    /// | The listing's version | The object's in it | The observation is kept if |
    /// |---|---|---|
    /// | any | given | its version is above both |
    /// | given | none, or it is not listed | its version is above the listing's |
    /// | none | none | never |
    /// | none | it is not listed | it is a deletion, since anything else could bring the object back |
    fn is_newer_than_listing(&self, observation: &Observation) -> bool {
        let listed_version = self.version_of(&observation.fact);
        let latest_listed = self.synced_version.max(listed_version.unwrap_or(0));
        if latest_listed > 0 {
            return observation.version > latest_listed;
        }
        listed_version.is_none() && observation.fact.is_gone()
    }

    /// Each allocation that `earlier` has keeps its arrival. A listing has no order, so the others arrive together.
    ///
    /// What is observed before the first sync is only what has changed lately, and so is no older than the rest.
    pub(super) fn inherit_arrivals(&mut self, earlier: &Self) {
        self.latest_arrival = earlier.latest_arrival + 1;
        for (id, alloc) in &mut self.allocs {
            let known = if earlier.was_ever_synced { earlier.arrival(id) } else { None };
            alloc.arrival = known.unwrap_or(self.latest_arrival);
        }
    }

    /// Takes in one observation that has passed its check, unless it is older than what is known.
    pub fn observe(&mut self, observation: Observation) -> Result<(), InventoryError> {
        if self.is_outdated(&observation) {
            return Ok(());
        }
        let outcome = self.put(observation);
        if outcome.is_err() {
            self.break_feed();
        }
        outcome
    }

    /// Observations may have been lost. Versions are forgotten too, since the host's may start over.
    pub fn break_feed(&mut self) {
        self.is_synced = false;
        self.dirty.feed_broke = true;
        self.synced_version = 0;
        self.tombstones.clear();
        self.tombstone_order.clear();
        for node in self.nodes.values_mut() {
            if let Some(own) = &mut node.own {
                own.version = 0;
            }
            for attachment in node.attachments.values_mut() {
                attachment.version = 0;
            }
        }
        for own in self.groups.values_mut().filter_map(|group| group.own.as_mut()) {
            own.version = 0;
        }
        for alloc in self.allocs.values_mut() {
            alloc.own.version = 0;
        }
    }

    pub fn take_dirty(&mut self) -> Dirty {
        mem::take(&mut self.dirty)
    }

    /// For a state that has lost what was projected into it, or is about to. No list of changes grows after this.
    pub fn mark_everything_dirty(&mut self) {
        let Dirty { feed_broke, gone_nodes, .. } = self.take_dirty();
        self.dirty = Dirty { everything: true, feed_broke, gone_nodes, ..Dirty::default() };
    }

    fn is_outdated(&self, Observation { version, fact }: &Observation) -> bool {
        if *version == 0 {
            return false;
        }
        if *version <= self.synced_version {
            return true;
        }
        match self.version_of(fact) {
            Some(known) => *version < known,
            None => self.tombstones.get(&fact.object()).is_some_and(|deleted| version <= deleted),
        }
    }

    /// `None` if the object is not in the inventory.
    fn version_of(&self, fact: &Fact) -> Option<u64> {
        Some(match fact {
            Fact::Node { id, .. } => self.nodes.get(id)?.own.as_ref()?.version,
            Fact::Group { id, .. } => self.groups.get(id)?.own.as_ref()?.version,
            Fact::Alloc { id, .. } => self.allocs.get(id)?.own.version,
            Fact::Attachment { volume, node, .. } => self.nodes.get(node)?.attachments.get(volume)?.version,
        })
    }

    fn put(&mut self, Observation { version, fact }: Observation) -> Result<(), InventoryError> {
        let size = self.nodes.len() + self.groups.len() + self.allocs.len() + self.attachment_count;
        if size >= limits::HOST_OBJECTS && !fact.is_gone() && self.version_of(&fact).is_none() {
            return Err(InventoryError::TooLarge);
        }
        if fact.is_gone() && version > 0 {
            self.add_tombstone(fact.object(), version);
        }
        match fact {
            Fact::Node { id, view } => self.put_node(id, view.map(|view| Versioned { version, view })),
            Fact::Group { id, view } => self.put_group(id, view.map(|view| Versioned { version, view })),
            Fact::Alloc { id, view } => self.put_alloc(id, view.map(|view| Versioned { version, view })),
            Fact::Attachment { volume, node, view } => {
                self.put_attachment(volume, node, view.map(|view| Versioned { version, view }))
            }
        }
        Ok(())
    }

    fn add_tombstone(&mut self, object: ObjectId, version: u64) {
        if self.tombstones.insert(object.clone(), version).is_none() {
            self.tombstone_order.push_back(object);
        }
        if self.tombstone_order.len() > MAX_TOMBSTONES
            && let Some(oldest) = self.tombstone_order.pop_front()
        {
            self.tombstones.remove(&oldest);
        }
    }

    fn put_node(&mut self, id: Name, new: Option<Versioned<NodeView>>) {
        let has_changed = self.node(&id) != new.as_ref().map(|new| &new.view);
        // Past the limit, an empty node is only taken for one that a sync has left out.
        if new.is_none() && self.dirty.gone_nodes.len() < MAX_TOMBSTONES {
            self.dirty.gone_nodes.insert(id.clone());
        }
        if !self.dirty.everything && (has_changed || new.is_none()) {
            self.dirty.nodes.insert(id.clone());
        }
        let node = self.nodes.entry(id.clone()).or_default();
        node.is_gone = new.is_none();
        node.own = new;
        self.drop_node_if_unused(&id);
    }

    fn put_group(&mut self, id: Name, new: Option<Versioned<GroupView>>) {
        if !self.dirty.everything && self.group(&id) != new.as_ref().map(|new| new.view) {
            self.dirty.groups.insert(id.clone());
        }
        let is_gone = new.is_none();
        self.groups.entry(id.clone()).or_default().own = new;
        if is_gone {
            self.drop_group_if_unused(&id);
        }
    }

    fn put_alloc(&mut self, id: Name, new: Option<Versioned<AllocView>>) {
        if let Some(AllocEntry { own: known, .. }) = self.allocs.get_mut(&id)
            && let Some(new) = &new
            && known.view.group == new.view.group
            && known.view.node == new.view.node
        {
            if !self.dirty.everything && known.view != new.view {
                self.dirty.updated_allocs.push(AllocId::of_host(&id, &new.view.node));
            }
            known.version = new.version;
            known.view.phase = new.view.phase;
            known.view.healthy = new.view.healthy;
            known.view.replaces = new.view.replaces.clone();
            return;
        }
        let arrival = self.arrival(&id);
        self.remove_alloc(&id);
        if let Some(new) = new {
            self.latest_arrival += 1;
            self.add_alloc(id, new, arrival.unwrap_or(self.latest_arrival));
        }
    }

    fn add_alloc(&mut self, id: Name, mut alloc: Versioned<AllocView>, arrival: u64) {
        // The allocations of a node or a group share one copy of its ID.
        let node = self.nodes.entry(alloc.view.node);
        alloc.view.node = node.key().clone();
        let node_position = push(&mut node.or_default().allocs, &id);
        let group = self.groups.entry(alloc.view.group);
        alloc.view.group = group.key().clone();
        let group_position = push(&mut group.or_default().allocs, &id);
        self.dirty.mark_alloc(&id, &alloc.view);
        self.allocs.insert(id, AllocEntry { own: alloc, arrival, node_position, group_position });
    }

    fn remove_alloc(&mut self, id: &Name) {
        let Some(removed) = self.allocs.swap_remove(id) else { return };
        let view = removed.own.view;
        self.dirty.mark_alloc(id, &view);
        if let Some(node) = self.nodes.get_mut(&view.node)
            && let Some(swapped) = swap_out(&mut node.allocs, removed.node_position)
        {
            self.allocs[swapped].node_position = removed.node_position;
        }
        if let Some(group) = self.groups.get_mut(&view.group)
            && let Some(swapped) = swap_out(&mut group.allocs, removed.group_position)
        {
            self.allocs[swapped].group_position = removed.group_position;
        }
        self.drop_node_if_unused(&view.node);
        self.drop_group_if_unused(&view.group);
    }

    fn put_attachment(&mut self, volume: Name, node: Name, new: Option<Versioned<AttachmentView>>) {
        let attachments = &mut self.nodes.entry(node.clone()).or_default().attachments;
        self.attachment_count -= attachments.len();
        match new {
            Some(new) => attachments.insert(volume, new),
            None => attachments.remove(&volume),
        };
        self.attachment_count += attachments.len();
        self.drop_node_if_unused(&node);
        if !self.dirty.everything {
            self.dirty.attachments.insert(node);
        }
    }

    fn drop_node_if_unused(&mut self, id: &str) {
        if self.node(id).is_none() && !self.has_anything_on(id) {
            self.nodes.swap_remove(id);
        }
    }

    fn drop_group_if_unused(&mut self, id: &str) {
        if self.groups.get(id).is_some_and(|group| group.own.is_none() && group.allocs.is_empty()) {
            self.groups.swap_remove(id);
        }
    }

    /// The deletions, and then the objects, that have a version.
    fn versioned_observations(&self) -> impl Iterator<Item = Observation> {
        let deletions = self.tombstone_order.iter().filter_map(|object| {
            let fact = match object.clone() {
                ObjectId::Node(id) => Fact::Node { id, view: None },
                ObjectId::Group(id) => Fact::Group { id, view: None },
                ObjectId::Alloc(id) => Fact::Alloc { id, view: None },
                ObjectId::Attachment { volume, node } => Fact::Attachment { volume, node, view: None },
            };
            Some(Observation { version: *self.tombstones.get(object)?, fact })
        });
        let nodes = self.nodes.iter().filter_map(|(id, node)| {
            node.own.as_ref()?.observation(|view| Fact::Node { id: id.clone(), view })
        });
        let groups = self.groups.iter().filter_map(|(id, group)| {
            group.own.as_ref()?.observation(|view| Fact::Group { id: id.clone(), view })
        });
        let allocs = self
            .allocs
            .iter()
            .filter_map(|(id, alloc)| alloc.own.observation(|view| Fact::Alloc { id: id.clone(), view }));
        let attachments = self.nodes.iter().flat_map(|(node, entry)| {
            entry.attachments.iter().filter_map(|(volume, attachment)| {
                attachment.observation(|view| Fact::Attachment {
                    volume: volume.clone(),
                    node: node.clone(),
                    view,
                })
            })
        });
        deletions.chain(nodes).chain(groups).chain(allocs).chain(attachments)
    }
}

/// Adds the ID, and returns its position.
fn push(list: &mut Vec<Name>, id: &Name) -> usize {
    list.push(id.clone());
    list.len() - 1
}

/// Removes the ID at that position, and returns the one that has taken its place.
fn swap_out(list: &mut Vec<Name>, position: usize) -> Option<&Name> {
    list.swap_remove(position);
    list.get(position)
}

impl<T: Clone> Versioned<T> {
    fn observation(&self, fact: impl FnOnce(Option<T>) -> Fact) -> Option<Observation> {
        (self.version > 0).then(|| Observation { version: self.version, fact: fact(Some(self.view.clone())) })
    }
}

impl Dirty {
    fn mark_alloc(&mut self, id: &Name, view: &AllocView) {
        if !self.everything {
            self.allocs.push(AllocPlace {
                id: id.clone(),
                group: view.group.clone(),
                node: view.node.clone(),
            });
        }
    }
}

/// Reading.
impl Inventory {
    pub(super) fn node(&self, id: &str) -> Option<&NodeView> {
        Some(&self.nodes.get(id)?.own.as_ref()?.view)
    }

    pub(super) fn node_ids(&self) -> impl Iterator<Item = &Name> {
        self.nodes.keys()
    }

    pub fn has_anything_on(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| !node.allocs.is_empty() || !node.attachments.is_empty())
    }

    pub(super) fn allocs_on(&self, node: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.nodes.get(node).into_iter().flat_map(|node| &node.allocs)
    }

    pub fn attachments_on(&self, node: &str) -> impl Iterator<Item = (&Name, &AttachmentView)> + use<'_> {
        let attachments = self.nodes.get(node).into_iter().flat_map(|node| &node.attachments);
        attachments.map(|(volume, attachment)| (volume, &attachment.view))
    }

    /// The nodes that have the volume attached. This looks at every node.
    pub fn nodes_with_volume(&self, volume: &str) -> Vec<Name> {
        let nodes = self.nodes.iter().filter(|(_, node)| node.attachments.contains_key(volume));
        nodes.map(|(id, _)| id.clone()).collect()
    }

    pub fn group(&self, id: &str) -> Option<GroupView> {
        Some(self.groups.get(id)?.own.as_ref()?.view)
    }

    pub fn group_count(&self) -> usize {
        self.groups.values().filter(|group| group.own.is_some()).count()
    }

    pub fn allocs_in(&self, group: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.groups.get(group).into_iter().flat_map(|group| &group.allocs)
    }

    /// The groups that are described as services.
    pub fn service_ids(&self) -> Vec<Name> {
        let is_service =
            |group: &GroupEntry| group.own.as_ref().is_some_and(|own| own.view.kind == JobKind::Service);
        self.groups.iter().filter(|(_, group)| is_service(group)).map(|(id, _)| id.clone()).collect()
    }

    /// The group's allocations that run and are healthy, on nodes that the host says are up.
    pub fn serving_in(&self, group: &str) -> impl Iterator<Item = &AllocView> + use<'_> {
        self.allocs_in(group)
            .filter_map(|id| self.alloc(id))
            .filter(|alloc| alloc.phase == HostPhase::Running)
            .filter(|alloc| alloc.healthy == Some(true))
            .filter(|alloc| self.node(&alloc.node).is_some_and(|node| node.liveness == HostLiveness::Up))
    }

    pub(super) fn group_size(&self, group: &str) -> usize {
        self.groups.get(group).map_or(0, |group| group.allocs.len())
    }

    pub fn alloc(&self, id: &str) -> Option<&AllocView> {
        Some(&self.allocs.get(id)?.own.view)
    }

    pub(super) fn arrival(&self, alloc: &str) -> Option<u64> {
        Some(self.allocs.get(alloc)?.arrival)
    }

    /// Known only while something is still listed on the node.
    pub(super) fn is_gone(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| node.is_gone)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn observation(id: u8, place: Option<(u8, u8)>) -> Observation {
        let view = place.map(|(group, node)| AllocView {
            group: group.to_string().into(),
            node: node.to_string().into(),
            phase: HostPhase::Running,
            healthy: None,
            replaces: None,
        });
        Observation { version: 0, fact: Fact::Alloc { id: id.to_string().into(), view } }
    }

    fn sorted<'a>(ids: impl Iterator<Item = &'a Name>) -> Vec<u8> {
        let mut ids: Vec<u8> = ids.map(|id| id.parse().unwrap()).collect();
        ids.sort();
        ids
    }

    proptest! {
        #[test]
        fn nodes_and_groups_list_their_allocations_after_any_changes(
            changes in prop::collection::vec((0..10u8, prop::option::of((0..2u8, 0..2u8))), 0..60),
        ) {
            let mut inventory = Inventory::default();
            let mut places = BTreeMap::new();
            for (id, place) in changes {
                inventory.observe(observation(id, place)).unwrap();
                places.insert(id, place);
            }
            for owner in 0..2 {
                let mut in_group = Vec::new();
                let mut on_node = Vec::new();
                for (id, place) in &places {
                    let Some((group, node)) = *place else { continue };
                    if group == owner {
                        in_group.push(*id);
                    }
                    if node == owner {
                        on_node.push(*id);
                    }
                }
                prop_assert_eq!(sorted(inventory.allocs_in(&owner.to_string())), in_group);
                prop_assert_eq!(sorted(inventory.allocs_on(&owner.to_string())), on_node);
            }
        }
    }

    #[test]
    fn no_list_of_changes_is_kept_once_everything_is_dirty() {
        let start = |inventory: &mut Inventory, id: &str| {
            let view = AllocView {
                group: "db".into(),
                node: "a".into(),
                phase: HostPhase::Running,
                healthy: None,
                replaces: None,
            };
            inventory
                .observe(Observation { version: 0, fact: Fact::Alloc { id: id.into(), view: Some(view) } })
                .unwrap();
        };
        let mut inventory = Inventory::new(false);
        start(&mut inventory, "before");
        assert_eq!(inventory.dirty.allocs.len(), 1);
        inventory.mark_everything_dirty();
        start(&mut inventory, "after");
        assert_eq!((inventory.dirty.everything, inventory.dirty.allocs.len()), (true, 0));
    }
}
