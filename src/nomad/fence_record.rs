//! An operator's or the fencing hook's word that a machine is off, kept in a variable until its claims are free.

use std::collections::BTreeMap;

use super::{api::Nomad, seen, variables};
use crate::{api::Error, text::flattened};

#[derive(Debug)]
pub struct FenceRecord {
    /// The node's `StatusUpdatedAt` when it was fenced.
    pub silent_since: i64,
    /// The allocations that held claims then.
    pub allocs: Vec<String>,
}

fn path(node: &str) -> String {
    format!("unmoor/fenced/{node}")
}

impl FenceRecord {
    pub async fn read(nomad: &Nomad, node: &str) -> Result<Option<Self>, Error> {
        let parse = |items: BTreeMap<String, String>| {
            Some(Self {
                silent_since: items.get("silent_since")?.parse().ok()?,
                allocs: items.get("allocs")?.split(',').map(String::from).collect(),
            })
        };
        Ok(variables::read(nomad, &path(node)).await?.and_then(|variable| parse(variable.items)))
    }

    pub async fn write(&self, nomad: &Nomad, node: &str, reason: &str) -> Result<(), Error> {
        let items = BTreeMap::from([
            ("silent_since".into(), self.silent_since.to_string()),
            ("allocs".into(), self.allocs.join(",")),
            ("reason".into(), flattened(reason, 1024)),
        ]);
        variables::put(nomad, &path(node), items).await
    }

    pub async fn delete(nomad: &Nomad, node: &str) -> Result<(), Error> {
        variables::delete(nomad, &path(node)).await
    }

    /// Whether the allocation surely writes no more. `node` is `None` if it has been purged.
    pub fn covers(&self, alloc: &str, node: Option<&seen::Node>) -> bool {
        if !self.allocs.iter().any(|fenced| fenced == alloc) {
            return false;
        }
        self.stands(node)
    }

    /// Whether the node has been silent ever since. `node` is `None` if it has been purged.
    pub fn stands(&self, node: Option<&seen::Node>) -> bool {
        // A node that has been back since has a later status.
        node.is_none_or(|node| !node.is_ready() && node.status_updated_at == self.silent_since)
    }
}
