//! Finding a record by what a person typed.

use std::{collections::BTreeMap, sync::Arc};

use unmoor_state::{Name, Node, NodeId, Site, State, ids_starting_with};

use crate::{Error, ErrorKind, text::clipped};

/// The fewest digits that stand for an ID.
#[cfg(feature = "server")]
pub const SHORT_PREFIX: usize = 2;
/// As many digits as the `nomad` CLI shows. A request that is hard to undo needs that many.
pub const CAREFUL_PREFIX: usize = 8;

/// The one match, or an error that says whether there were none or several.
pub fn only<T>(
    kind: &str,
    typed: &str,
    matches: impl Iterator<Item = T>,
    label: impl Fn(&T) -> String,
) -> Result<T, Error> {
    let (typed, mut found) = (clipped(typed, 128), matches.take(6).collect::<Vec<T>>());
    if found.len() > 1 {
        let more = if found.len() > 5 { ", and more" } else { "" };
        let labels = found.iter().take(5).map(label).collect::<Vec<_>>().join(", ");
        return Err(Error::invalid(format!(
            "{typed:?} is ambiguous: it matches {labels}{more}; give the {kind}'s full ID"
        )));
    }
    found.pop().ok_or_else(|| Error::not_found(format!("{kind} not found: {typed:?}")))
}

/// A node by its name, its ID, or at least `shortest` digits from the start of its ID.
pub fn node(state: &State, typed: &str, shortest: usize) -> Result<Arc<Node>, Error> {
    let label = |node: &&Arc<Node>| format!("{} ({})", node.id, node.profile.name);
    if let Some(node) = typed.parse().ok().and_then(|id| state.node(id)) {
        return Ok(node.clone());
    }
    if state.nodes_named(typed).next().is_some() {
        return only("node", typed, state.nodes_named(typed), label).cloned();
    }
    let node = only(
        "node",
        typed,
        ids_starting_with::<NodeId>(typed).into_iter().flat_map(|ids| state.nodes(ids)),
        label,
    )?;
    if typed.chars().filter(|c| *c != '-').count() < shortest {
        return Err(Error::invalid(format!(
            "no node is named {typed:?}; give a name, or at least {shortest} digits of an ID"
        )));
    }
    Ok(node.clone())
}

/// The one of these nodes that has that name, or else whose ID starts with at least `shortest` digits of that.
pub fn site<'s>(
    sites: impl Iterator<Item = &'s Site>,
    typed: &str,
    shortest: usize,
) -> Result<(NodeId, Name), Error> {
    let ids = ids_starting_with::<NodeId>(typed)
        .filter(|_| typed.chars().filter(|c| *c != '-').count() >= shortest);
    let is_meant =
        |site: &&Site| *site.name == *typed || ids.as_ref().is_some_and(|ids| ids.contains(&site.node));
    let (named, by_id): (BTreeMap<NodeId, Name>, _) = sites
        .filter(is_meant)
        .map(|site| (site.node, site.name.clone()))
        .partition(|(_, name)| **name == *typed);
    let found = if named.is_empty() { by_id } else { named };
    only("node", typed, found.into_iter(), |(id, name)| format!("{id} ({name})"))
}

/// A node, or a purged one that a volume still remembers. The name of either outranks the start of an ID.
pub fn machine(state: &State, typed: &str, shortest: usize) -> Result<(NodeId, Name), Error> {
    let sites = || state.attachments().map(|attachment| &attachment.site);
    let is_exact =
        typed.parse().is_ok_and(|id| state.node(id).is_some()) || state.nodes_named(typed).next().is_some();
    if !is_exact && sites().any(|site| *site.name == *typed) {
        return site(sites(), typed, shortest);
    }
    match node(state, typed, shortest) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let of_alloc = typed.parse().ok().and_then(|id| state.assigned_to(id).next());
            of_alloc.map_or_else(
                || site(sites(), typed, shortest),
                |alloc| Ok((alloc.node, alloc.node_name.clone())),
            )
        }
        found => found.map(|node| (node.id, node.profile.name.clone())),
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::{Capability, Command, testing::*};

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
            cluster.run(Command::PurgeNode { node: purged });
            let found = |typed: &str| machine(&cluster.state, typed, 2).unwrap().0;
            assert_eq!([name, &other.to_string(), &purged.to_string()].map(found), [purged, other, purged]);

            let sites = [(other, "other"), (purged, name)].map(|(node, name)| Site {
                node,
                name: name.into(),
                external_id: String::new(),
            });
            assert_eq!(site(sites.iter(), name, 2).unwrap().0, purged);
        }
    }
}
