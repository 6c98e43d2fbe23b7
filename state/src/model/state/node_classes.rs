//! Free room, ordered so that placement looks at few nodes.

use std::hash::{DefaultHasher, Hash, Hasher};

use imbl::{OrdMap, OrdSet};

use super::multi::{edit, set};
use crate::model::{Node, NodeId, Resources};

/// Nodes that take work and differ only in their size and their `unique.` values. Any other
/// constraint gives one answer for all of them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeClassIndex {
    by_memory: OrdSet<(u64, NodeId)>,
    by_cpu: OrdSet<(u64, NodeId)>,
}

impl NodeClassIndex {
    pub fn size(&self) -> u32 {
        self.by_memory.len().try_into().unwrap_or(u32::MAX)
    }

    /// Each node with its free memory, most first.
    pub fn by_free_memory(&self) -> impl Iterator<Item = (u64, NodeId)> {
        self.by_memory.iter().rev().copied()
    }

    /// Each node with its free CPU, most first.
    pub fn by_free_cpu(&self) -> impl Iterator<Item = (u64, NodeId)> {
        self.by_cpu.iter().rev().copied()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeClasses {
    pools: OrdMap<u64, NodeClassIndex>,
    listed: OrdMap<NodeId, (u64, Resources)>,
}

/// A collision only makes the placer suggest a node that `apply` then refuses. It is never stored.
fn shape(node: &Node) -> u64 {
    let (profile, mut hasher) = (&node.profile, DefaultHasher::new());
    (&profile.datacenter, &profile.class, node.is_to_be_drained()).hash(&mut hasher);
    let mounters = profile.plugins.iter().filter(|plugin| plugin.kind.mounts() && plugin.healthy);
    mounters.for_each(|plugin| plugin.id.hash(&mut hasher));
    for (kind, labels) in [&profile.attributes, &profile.meta].into_iter().enumerate() {
        labels
            .iter()
            .filter(|(key, _)| !key.starts_with("unique."))
            .for_each(|label| (kind, label).hash(&mut hasher));
    }
    hasher.finish()
}

impl NodeClasses {
    pub fn pools(&self) -> impl Iterator<Item = &NodeClassIndex> {
        self.pools.values()
    }

    /// Lists or unlists a node whose record changed.
    pub fn update_node(&mut self, id: NodeId, node: Option<&Node>, used: Resources) {
        let node = node.filter(|node| node.takes_work());
        self.relist(id, node.map(|node| (shape(node), node.profile.capacity.minus(used))));
    }

    pub fn update_use(&mut self, node: &Node, used: Resources) {
        let listing = self.listed.get(&node.id).map(|(shape, _)| (*shape, node.profile.capacity.minus(used)));
        self.relist(node.id, listing);
    }

    fn relist(&mut self, id: NodeId, new: Option<(u64, Resources)>) {
        let old = self.listed.get(&id).copied();
        if old == new {
            return;
        }
        match new {
            Some(listing) => self.listed.insert(id, listing),
            None => self.listed.remove(&id),
        };
        for (listing, present) in [(old, false), (new, true)] {
            let Some((shape, free)) = listing else { continue };
            edit(
                &mut self.pools,
                &shape,
                |pool| pool.by_memory.is_empty(),
                |pool| {
                    set(&mut pool.by_memory, (free.memory_mb, id), present);
                    set(&mut pool.by_cpu, (free.cpu, id), present);
                },
            );
        }
    }
}
