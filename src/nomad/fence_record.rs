//! An operator's or the fencing hook's word that a machine is off, kept in a variable until its claims are free.

use std::collections::BTreeMap;

use super::{api::Nomad, seen, variables};
use crate::{api::Error, text::flattened};

#[derive(Debug)]
pub struct FenceRecord {
    /// The one in which the node was fenced.
    pub silence: seen::Silence,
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
                silence: seen::Silence {
                    status_updated_at: items.get("silent_since")?.parse().ok()?,
                    began_at_index: items.get("silent_index").map_or(Ok(0), |index| index.parse()).ok()?,
                },
                allocs: items.get("allocs")?.split(',').map(String::from).collect(),
            })
        };
        Ok(variables::read(nomad, &path(node)).await?.and_then(|variable| parse(variable.items)))
    }

    pub async fn write(&self, nomad: &Nomad, node: &str, reason: &str) -> Result<(), Error> {
        let items = BTreeMap::from([
            ("silent_since".into(), self.silence.status_updated_at.to_string()),
            ("silent_index".into(), self.silence.began_at_index.to_string()),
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
        node.is_none_or(|node| node.is_still_in(self.silence))
    }
}
