//! Finding a record by what a person typed.

use std::{collections::BTreeSet, sync::Arc};

use unmoor_state::model::{
    AllocId, DEFAULT_NAMESPACE, Membership, Name, Node, NodeId, NodeStatus, State, VolumeKey,
    ids_starting_with, limits,
};

use crate::{api::Error, text::clipped};

/// The fewest digits that stand for an ID.
#[cfg(feature = "server")]
pub const SHORT_PREFIX: usize = 2;
/// As many digits as the `nomad` CLI shows. A request that changes something needs that many.
pub const CAREFUL_PREFIX: usize = 8;

/// The one match, or an error that says whether there were none or several.
pub fn only<T>(
    kind: &str,
    typed: &str,
    matches: impl Iterator<Item = T>,
    label: impl Fn(&T) -> String,
) -> Result<T, Error> {
    const LISTED: usize = 5;
    let typed = clipped(typed, 128);
    let mut found: Vec<T> = matches.take(LISTED + 1).collect();
    if found.len() > 1 {
        let more = if found.len() > LISTED { ", and more" } else { "" };
        let labels = found.iter().take(LISTED).map(label).collect::<Vec<_>>().join(", ");
        return Err(Error::invalid(format!(
            "{typed:?} is ambiguous: it matches {labels}{more}; give the {kind}'s full ID"
        )));
    }
    found.pop().ok_or_else(|| Error::not_found(format!("{kind} not found: {typed:?}")))
}

/// How many digits of an ID this is, if it is the start of one.
pub fn digits_in(typed: &str) -> usize {
    typed.chars().filter(|c| *c != '-').count()
}

/// Refuses to act on the start of an ID that is so short that it may match by chance.
#[cfg(feature = "server")]
pub fn require_careful_prefix(kind: &str, typed: &str) -> Result<(), Error> {
    if digits_in(typed) >= CAREFUL_PREFIX {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{:?} is too short to act on; give at least {CAREFUL_PREFIX} digits of the {kind}'s ID",
        clipped(typed, 128)
    )))
}

/// A node, or a purged one that a volume still remembers.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Machine {
    pub id: NodeId,
    pub name: Name,
}

impl Machine {
    pub fn of(node: &Node) -> Self {
        Self { id: node.id, name: node.profile.name.clone() }
    }

    /// All that tells it from another of the same name.
    pub fn label(&self, state: &State) -> String {
        let status = match state.node(self.id).map(|node| node.status) {
            Some(NodeStatus::Initializing) => "initializing",
            Some(NodeStatus::Ready) => "ready",
            Some(NodeStatus::Disconnected) => "disconnected",
            Some(NodeStatus::Down) => "down",
            None => "purged",
        };
        format!("{} ({}, {status})", self.id, self.name)
    }
}

/// The purged nodes that something still waits for: a volume, or the replacement of a lost allocation.
pub fn purged_machines(state: &State) -> BTreeSet<Machine> {
    let is_purged = |node: &NodeId| state.node(*node).is_none();
    let sites = state.attachments().map(|attachment| &attachment.site).filter(|site| is_purged(&site.node));
    let allocs = state.nodes_with_allocs().filter(is_purged).flat_map(|node| state.assigned_to(node));
    let waiting = allocs
        .filter(|alloc| alloc.desired.hold.is_some() && alloc.desired.membership != Membership::Retired);
    sites
        .map(|site| Machine { id: site.node, name: site.name.clone() })
        .chain(waiting.map(|alloc| Machine { id: alloc.node, name: alloc.node_name.clone() }))
        .collect()
}

/// The one of all nodes and these purged ones that is meant. A name outranks the start of an ID.
fn one_machine(
    state: &State,
    purged: &BTreeSet<Machine>,
    typed: &str,
    shortest: usize,
) -> Result<Machine, Error> {
    let label = |machine: &Machine| machine.label(state);
    let mut named = state
        .nodes_named(typed)
        .map(|node| Machine::of(node))
        .chain(purged.iter().filter(|machine| *machine.name == *typed).cloned())
        .peekable();
    if named.peek().is_some() {
        return only("node", typed, named, label);
    }
    let by_id = ids_starting_with::<NodeId>(typed).into_iter().flat_map(|ids| {
        let nodes = state.nodes(ids.clone()).map(|node| Machine::of(node));
        nodes.chain(purged.iter().filter(move |machine| ids.contains(&machine.id)).cloned())
    });
    let found = only("node", typed, by_id, label)?;
    if digits_in(typed) < shortest {
        return Err(Error::invalid(format!(
            "no node is named {:?}; give a name, or at least {shortest} digits of an ID",
            clipped(typed, 128)
        )));
    }
    Ok(found)
}

/// For an ID that an attached engine does not know.
pub fn not_observed(kind: &str, id: &str) -> Error {
    Error::not_found(format!(
        "{kind} not found: {:?}; no observation describes it",
        clipped(id, limits::HOST_ID_BYTES)
    ))
}

/// For a call that needs the host's observations.
pub fn not_synced() -> Error {
    Error::unavailable(
        "the engine lacks a full sync, and so does not know the cluster; call `Engine::sync` first",
    )
}

/// A node of an attached engine. The start of an ID never matches.
fn host_node(state: &State, typed: &str) -> Result<Arc<Node>, Error> {
    // Nomad's routes of the HTTP API can show a node only by a UUID, so that must lead back to it.
    let by_uuid = || state.node(typed.parse().ok()?);
    match state.node(NodeId::named(typed)).or_else(by_uuid) {
        Some(node) => Ok(node.clone()),
        None if state.awaits_sync() => Err(not_synced()),
        None => Err(not_observed("node", typed)),
    }
}

/// A node by its name, its ID, or at least `shortest` digits from the start of its ID. Attached, by the host's ID.
pub fn node(state: &State, typed: &str, shortest: usize) -> Result<Arc<Node>, Error> {
    if state.is_attached() {
        return host_node(state, typed);
    }
    if let Some(node) = typed.parse().ok().and_then(|id| state.node(id)) {
        return Ok(node.clone());
    }
    let id = one_machine(state, &BTreeSet::new(), typed, shortest)?.id;
    state.node(id).cloned().ok_or_else(|| Error::not_found(format!("node not found: {id}")))
}

/// The same, or a purged node that a volume or an allocation still remembers.
pub fn machine(state: &State, typed: &str, shortest: usize) -> Result<(NodeId, Name), Error> {
    if state.is_attached() {
        return host_node(state, typed).map(|node| (node.id, node.profile.name.clone()));
    }
    if let Ok(id) = typed.parse() {
        if let Some(node) = state.node(id) {
            return Ok((id, node.profile.name.clone()));
        }
        if let Some(alloc) = state.assigned_to(id).next() {
            return Ok((id, alloc.node_name.clone()));
        }
    }
    let found = one_machine(state, &purged_machines(state), typed, shortest)?;
    Ok((found.id, found.name))
}

/// Parses the full ID of an allocation.
pub fn alloc_id(text: &str) -> Result<AllocId, Error> {
    text.parse()
        .map_err(|_| Error::invalid(format!("{:?} is not the full ID of an allocation", clipped(text, 64))))
}

/// A host's volumes are all in the default namespace.
pub fn volume_key(id: &str) -> VolumeKey {
    VolumeKey::new(DEFAULT_NAMESPACE, id)
}

#[cfg(test)]
mod tests {
    use unmoor_state::{liveness::NodeCommand, model::Capability, testing::*};

    use super::*;

    #[test]
    fn the_name_of_a_purged_node_outranks_the_start_of_another_nodes_id() {
        for digits in [1, 2, CAREFUL_PREFIX] {
            let mut cluster = Cluster::default();
            let other = cluster.add_controller(&[Capability::Attach]);
            let name = &other.to_string()[..digits];
            let purged = cluster.add_node_with(1, |profile| {
                profile.name = name.into();
                profile.plugins.push(node_plugin(name));
            });
            cluster.run(register_volume("data", disk("data")));
            cluster.register("db", database(|_| {}));
            cluster.mount(&cluster.active("db")[0], "data");
            cluster.run(NodeCommand::Purge { node: purged });
            let found = |typed: &str| machine(&cluster.state, typed, 2).unwrap().0;
            assert_eq!([name, &other.to_string(), &purged.to_string()].map(found), [purged, other, purged]);
        }
    }

    #[test]
    fn a_name_that_nodes_share_gives_the_id_and_state_of_each() {
        let mut cluster = Cluster::default();
        cluster.add_controller(&[Capability::Attach]);
        let old = cluster.add_node_with(1, |profile| {
            profile.name = "web".into();
            profile.plugins.push(node_plugin("web"));
        });
        cluster.run(register_volume("data", disk("data")));
        cluster.register("db", database(|_| {}));
        cluster.mount(&cluster.active("db")[0], "data");
        cluster.run(NodeCommand::Purge { node: old });
        let new = cluster.add_node_with(1, |profile| profile.name = "web".into());

        let message = machine(&cluster.state, "web", CAREFUL_PREFIX).unwrap_err().to_string();
        assert!(message.contains(&format!("{new} (web, ready), {old} (web, purged)")), "{message}");
        // Only a node that exists can be drained, so there the name is clear.
        assert_eq!(node(&cluster.state, "web", CAREFUL_PREFIX).unwrap().id, new);
    }
}
