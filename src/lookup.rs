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

/// The one of these nodes that has that name, or whose ID starts with at least `shortest` digits of that.
pub fn site<'s>(
    sites: impl Iterator<Item = &'s Site>,
    typed: &str,
    shortest: usize,
) -> Result<(NodeId, Name), Error> {
    let ids = ids_starting_with::<NodeId>(typed)
        .filter(|_| typed.chars().filter(|c| *c != '-').count() >= shortest);
    let is_meant =
        |site: &&Site| *site.name == *typed || ids.as_ref().is_some_and(|ids| ids.contains(&site.node));
    let found: BTreeMap<NodeId, Name> =
        sites.filter(is_meant).map(|site| (site.node, site.name.clone())).collect();
    only("node", typed, found.into_iter(), |(id, name)| format!("{id} ({name})"))
}

/// A node, or a purged one that a volume still remembers.
pub fn machine(state: &State, typed: &str, shortest: usize) -> Result<(NodeId, Name), Error> {
    match node(state, typed, shortest) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let of_alloc = typed.parse().ok().and_then(|id| state.assigned_to(id).next());
            let purged = || site(state.attachments().map(|attachment| &attachment.site), typed, shortest);
            of_alloc.map_or_else(purged, |alloc| Ok((alloc.node, alloc.node_name.clone())))
        }
        found => found.map(|node| (node.id, node.profile.name.clone())),
    }
}
