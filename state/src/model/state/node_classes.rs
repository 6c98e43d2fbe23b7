//! Free capacity, ordered so that placement looks at few nodes.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::{
    multi::{edit, reindex, set},
    node_variables::{NodeVariables, variables_of},
};
use crate::model::{
    Job, Name, Node, NodeId, Profile, Resources, SortedMap, SortedSet, State,
    collections::{Map, Table},
};

/// Nodes that take work, and that agree in all that jobs ask about, except for size and for variables with many values.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeClassIndex {
    by_memory: SortedSet<FreeKey>,
    by_cpu: SortedSet<FreeKey>,
}

/// Sorts nodes by how much of one resource they have free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FreeKey {
    free: u64,
    node: NodeId,
}

impl NodeClassIndex {
    fn of(members: &[(NodeId, Listing)]) -> Self {
        let sorted_by = |free: fn(Resources) -> u64| {
            members.iter().map(|(node, listing)| FreeKey { free: free(listing.free), node: *node }).collect()
        };
        Self { by_memory: sorted_by(|free| free.memory_mb), by_cpu: sorted_by(|free| free.cpu) }
    }

    pub fn size(&self) -> u32 {
        self.by_memory.len().try_into().unwrap_or(u32::MAX)
    }

    /// Each node with its free memory, most first.
    pub fn by_free_memory(&self) -> impl Iterator<Item = (u64, NodeId)> {
        self.by_memory.iter().rev().map(|key| (key.free, key.node))
    }

    /// Each node with its free CPU, most first.
    pub fn by_free_cpu(&self) -> impl Iterator<Item = (u64, NodeId)> {
        self.by_cpu.iter().rev().map(|key| (key.free, key.node))
    }

    /// Whether more than `count` nodes have the memory free, and more than `count` the CPU.
    pub fn has_many_with_room(&self, count: usize, need: Resources) -> bool {
        let has_memory = self.by_free_memory().nth(count).is_some_and(|(free, _)| free >= need.memory_mb);
        has_memory && self.by_free_cpu().nth(count).is_some_and(|(free, _)| free >= need.cpu)
    }

    fn is_empty(&self) -> bool {
        self.by_memory.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeClasses {
    classes: SortedMap<ClassHash, NodeClassIndex>,
    listings: Table<NodeId, Listing>,
    variables: NodeVariables,
}

/// Where one node is listed.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Listing {
    class: ClassHash,
    free: Resources,
}

/// A collision of its 64 bits would let one node answer for unlike ones. The hash is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ClassHash(u64);

impl NodeClasses {
    fn class_of(&self, node: &Node) -> ClassHash {
        let profile = &node.profile;
        let mut hasher = DefaultHasher::new();
        profile.datacenter.hash(&mut hasher);
        profile.attributes.get(Profile::ONLY_NAMESPACE).hash(&mut hasher);
        profile.runs_probes().hash(&mut hasher);
        node.is_to_be_drained().hash(&mut hasher);
        for plugin in &profile.plugins {
            if plugin.kind.mounts() && plugin.healthy {
                plugin.id.hash(&mut hasher);
            }
        }
        for name in self.variables.parting_classes() {
            if let Some(value) = profile.variable(node.id, name) {
                (name, value).hash(&mut hasher);
            }
        }
        ClassHash(hasher.finish())
    }

    fn listing_of(&self, node: &Node, used: Resources) -> Option<Listing> {
        if !node.takes_work() || node.host.is_some() {
            return None;
        }
        Some(Listing { class: self.class_of(node), free: node.profile.capacity.minus(used) })
    }

    pub fn update_use(&mut self, node: &Node, used: Resources) {
        if let Some(&Listing { class, .. }) = self.listings.get(&node.id) {
            self.relist(node.id, Some(Listing { class, free: node.profile.capacity.minus(used) }));
        }
    }

    fn relist(&mut self, node: NodeId, new: Option<Listing>) {
        let old = self.listings.get(&node).copied();
        if old == new {
            return;
        }
        match new {
            Some(listing) => self.listings.insert(node, listing),
            None => self.listings.remove(&node),
        };
        for (listing, op) in reindex(old, new) {
            edit(&mut self.classes, &listing.class, NodeClassIndex::is_empty, |class| {
                set(&mut class.by_memory, FreeKey { free: listing.free.memory_mb, node }, op);
                set(&mut class.by_cpu, FreeKey { free: listing.free.cpu, node }, op);
            });
        }
    }
}

impl State {
    /// The nodes that take work, in classes of nodes that are alike.
    pub(crate) fn node_classes(&self) -> impl Iterator<Item = (ClassHash, &NodeClassIndex)> {
        self.derived.node_classes.classes.iter().map(|(hash, class)| (*hash, class))
    }

    /// Each node that takes work, with its class and its free capacity: by ID from `first` on, and then those before.
    pub(crate) fn classed_nodes_from(
        &self,
        first: NodeId,
    ) -> impl Iterator<Item = (NodeId, ClassHash, Resources)> {
        let listings = &self.derived.node_classes.listings;
        listings
            .range(first..)
            .chain(listings.range(..first))
            .map(|(id, listing)| (*id, listing.class, listing.free))
    }

    /// Whether the nodes of each class all have one value of the variable, or all have none.
    pub(crate) fn is_uniform_in_classes(&self, variable: &str) -> bool {
        matches!(variable, "node.datacenter" | "node.pool" | "node.region")
            || self.derived.node_classes.variables.parts_classes(variable)
    }

    /// With their number. `None` if the variable is not indexed.
    pub(crate) fn nodes_with_value(
        &self,
        variable: &str,
        value: &str,
    ) -> Option<(usize, impl Iterator<Item = NodeId> + use<'_>)> {
        self.derived.node_classes.variables.nodes_with(variable, value)
    }

    /// Lists or unlists a node whose record changed.
    pub(super) fn classify_node(&mut self, id: NodeId, old: Option<&Node>, new: Option<&Node>) {
        let used = self.used_on(id);
        let classes = &mut self.derived.node_classes;
        let flipped = classes.variables.update_node(old, new);
        classes.relist(id, new.and_then(|node| classes.listing_of(node, used)));
        if !flipped.is_empty() {
            self.classify_all_nodes();
        }
    }

    /// Indexes the variables that a job has begun to read, and drops those that no job reads any more.
    pub(super) fn index_variables_of_job(&mut self, old: Option<&Job>, new: Option<&Job>) {
        let [old, new] = [old, new].map(|job| job.map(variables_of).unwrap_or_default());
        if old == new {
            return;
        }
        let variables = &mut self.derived.node_classes.variables;
        let parting_before: Vec<Name> = variables.parting_classes().cloned().collect();
        for name in new {
            variables.add_reader(name, self.nodes.values().map(|node| &**node));
        }
        for name in old {
            variables.remove_reader(name);
        }
        if !variables.parting_classes().eq(&parting_before) {
            self.classify_all_nodes();
        }
    }

    /// Builds the classes afresh, which is several times quicker than moving each node.
    pub(super) fn classify_all_nodes(&mut self) {
        let classes = &self.derived.node_classes;
        let listed = |node: &Arc<Node>| Some((node.id, classes.listing_of(node, self.used_on(node.id))?));
        let mut listings: Vec<(NodeId, Listing)> = self.nodes.values().filter_map(listed).collect();
        self.derived.node_classes.listings = listings.iter().copied().collect();
        listings.sort_unstable_by_key(|(_, listing)| listing.class);
        let by_class = listings.chunk_by(|(_, one), (_, other)| one.class == other.class);
        self.derived.node_classes.classes =
            by_class.map(|members| (members[0].1.class, NodeClassIndex::of(members))).collect();
    }
}
