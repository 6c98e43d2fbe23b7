//! The meta and attributes of nodes. A listing lacks them and an event has them, so each node costs one request.
//!
//! Once a node is *described*, no engine is told of it without them. It would take their absence for a change.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_state::model::DEFAULT_NAMESPACE;

use super::{Cluster, observe_node};
use crate::{client::ClientError, nomad::seen};

#[derive(Clone)]
pub enum Described {
    All,
    /// By ID.
    Only(BTreeSet<String>),
}

impl Default for Described {
    fn default() -> Self {
        Self::Only(BTreeSet::new())
    }
}

impl Described {
    fn covers(&self, node: &seen::Node) -> bool {
        match self {
            Self::All => true,
            Self::Only(ids) => ids.contains(&node.id),
        }
    }

    fn add(&mut self, more: Self) {
        match (&mut *self, more) {
            (Self::Only(ids), Self::Only(more)) => ids.extend(more),
            _ => *self = Self::All,
        }
    }
}

impl Cluster {
    /// Tells the engine of the details of these nodes, and keeps them current from now on.
    pub async fn describe(&self, nodes: Described) -> Result<(), ClientError> {
        let mut described = self.described.lock().await;
        self.read_details(|node| nodes.covers(node)).await?;
        described.add(nodes);
        Ok(())
    }

    /// Adds the details to those of the nodes that lack them. The next listing may drop them again.
    pub async fn read_details(&self, is_wanted: impl Fn(&seen::Node) -> bool) -> Result<(), ClientError> {
        let lacking = self.read(|view| lacking_details(&view.nodes, is_wanted));
        let mut found = self.find_nodes(&lacking).await?;
        for id in lacking {
            match found.remove(&id) {
                Some(node) => self.put_details(node),
                None => self.remove_node(&id),
            }
        }
        Ok(())
    }

    fn put_details(&self, node: seen::Node) {
        let mut shared = self.lock();
        match shared.view.nodes.get(&node.id).map(|known| known.modify_index) {
            None => {}
            Some(index) if index == node.modify_index => {
                shared.tell([observe_node(&node)]);
                shared.view.nodes.insert(node.id.clone(), node);
            }
            Some(_) => {
                drop(shared);
                self.put_node(node);
            }
        }
    }

    /// Gives a listing's nodes the details that are known already, and reads those that the described nodes still lack.
    pub(super) async fn complete(
        &self,
        listed: &mut BTreeMap<String, seen::Node>,
        described: &Described,
    ) -> Result<(), ClientError> {
        self.read(|view| {
            for (id, node) in listed.iter_mut() {
                if let Some(known) =
                    view.nodes.get(id).filter(|known| known.modify_index == node.modify_index)
                {
                    node.clone_from(known);
                }
            }
        });
        // Only a disconnected node's details tell whether it is still in the same silence.
        let lacking = lacking_details(listed, |node| described.covers(node) || node.is_disconnected());
        let found = self.find_nodes(&lacking).await?;
        // One that was not found has been purged since the listing.
        listed.retain(|id, _| !lacking.contains(id));
        listed.extend(found);
        Ok(())
    }

    async fn find_nodes(&self, ids: &BTreeSet<String>) -> Result<BTreeMap<String, seen::Node>, ClientError> {
        let keys = ids.iter().map(|id| (DEFAULT_NAMESPACE.to_owned(), id.clone())).collect();
        let nodes = self.nomad.find_each::<seen::Node>(&["node"], keys).await?;
        Ok(nodes.into_iter().map(|node| (node.id.clone(), node)).collect())
    }
}

fn lacking_details(
    nodes: &BTreeMap<String, seen::Node>,
    is_wanted: impl Fn(&seen::Node) -> bool,
) -> BTreeSet<String> {
    let lacking = nodes.values().filter(|node| !node.has_details() && is_wanted(node));
    lacking.map(|node| node.id.clone()).collect()
}
