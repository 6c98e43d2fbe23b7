//! Free capacity, ordered so that placement looks at few nodes.

use std::hash::{DefaultHasher, Hash, Hasher};

use imbl::{OrdMap, OrdSet};

use super::multi::{edit, reindex, set};
use crate::model::{Node, NodeId, Resources};

/// Nodes that take work and differ only in their size and their `unique.` values. Any other
/// constraint gives one answer for all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeClassIndex {
    by_memory: OrdSet<FreeKey>,
    by_cpu: OrdSet<FreeKey>,
}

/// Sorts nodes by how much of one resource they have free.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct FreeKey {
    free: u64,
    node: NodeId,
}

impl NodeClassIndex {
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

    fn is_empty(&self) -> bool {
        self.by_memory.is_empty()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeClasses {
    classes: OrdMap<ClassHash, NodeClassIndex>,
    listings: OrdMap<NodeId, Listing>,
}

/// Where one node is listed.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Listing {
    class: ClassHash,
    free: Resources,
}

/// A collision only makes the placer suggest a node that the guard then refuses. The hash is never stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ClassHash(u64);

impl ClassHash {
    fn of(node: &Node) -> Self {
        let profile = &node.profile;
        let mut hasher = DefaultHasher::new();
        profile.datacenter.hash(&mut hasher);
        profile.class.hash(&mut hasher);
        node.is_to_be_drained().hash(&mut hasher);
        for plugin in &profile.plugins {
            if plugin.kind.mounts() && plugin.healthy {
                plugin.id.hash(&mut hasher);
            }
        }
        for (kind, labels) in [&profile.attributes, &profile.meta].into_iter().enumerate() {
            for (key, value) in labels {
                if !key.starts_with("unique.") {
                    (kind, key, value).hash(&mut hasher);
                }
            }
        }
        Self(hasher.finish())
    }
}

impl NodeClasses {
    pub fn iter(&self) -> impl Iterator<Item = &NodeClassIndex> {
        self.classes.values()
    }

    /// Lists or unlists a node whose record changed.
    pub fn update_node(&mut self, id: NodeId, node: Option<&Node>, used: Resources) {
        let listing = node
            .filter(|node| node.takes_work() && node.host.is_none())
            .map(|node| Listing { class: ClassHash::of(node), free: node.profile.capacity.minus(used) });
        self.relist(id, listing);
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
