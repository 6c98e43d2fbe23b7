//! Finds what an operator has named, by the same rules as on unmoor's own server.

use std::collections::BTreeSet;

use unmoor_state::model::{State, Timestamp};

use crate::{
    api::{Drain, Error, ErrorKind, lookup},
    nomad::{
        cluster::{Cluster, View},
        import, seen,
    },
    text::clipped,
};

fn nodes_as_state(view: &View) -> State {
    State::load(1, view.nodes.values().filter_map(|node| import::node(node, Timestamp::EPOCH)))
}

/// The IDs of the nodes that the drain names or selects.
pub async fn nodes(cluster: &Cluster, drain: &Drain) -> Result<BTreeSet<String>, Error> {
    if drain.selector.is_some() {
        cluster.read_details(|_| true).await?;
    }
    let ids = drain.node_ids(&cluster.read(nodes_as_state))?;
    Ok(ids.iter().map(ToString::to_string).collect())
}

/// The ID and the name of a node, or of a purged one that still holds a claim.
pub fn machine(view: &View, typed: &str, shortest_prefix: usize) -> Result<(String, String), Error> {
    let error = match lookup::node(&nodes_as_state(view), typed, shortest_prefix) {
        Ok(node) => return Ok((node.id.to_string(), node.profile.name.to_string())),
        Err(error) => error,
    };
    let is_named = |alloc: &seen::Alloc| {
        alloc.node_name == typed || (typed.len() >= shortest_prefix && alloc.node.starts_with(typed))
    };
    let holders = view.claims().map(|claim| claim.alloc).filter(|alloc| is_named(alloc));
    let mut purged: BTreeSet<(String, String)> =
        holders.map(|it| (it.node.clone(), it.node_name.clone())).collect();
    if error.kind() != ErrorKind::NotFound || purged.len() > 1 {
        return Err(error);
    }
    purged.pop_first().ok_or(error)
}

/// The allocations with that name in the namespace, or the one with that ID or start of one.
pub fn allocs<'a>(view: &'a View, namespace: &str, typed: &str) -> Result<Vec<&'a seen::Alloc>, Error> {
    let is_name = typed.ends_with(']');
    let prefix = typed.to_lowercase();
    let matches =
        |alloc: &&seen::Alloc| if is_name { alloc.name == typed } else { alloc.id.starts_with(&prefix) };
    let mut found: Vec<&seen::Alloc> = view.allocs.values().filter(matches).collect();
    if is_name && found.iter().any(|alloc| alloc.namespace == namespace) {
        found.retain(|alloc| alloc.namespace == namespace);
    }
    let typed = clipped(typed, 128);
    let Some(first) = found.first() else {
        return Err(Error::not_found(format!(
            "alloc not found: {typed:?} is not one that runs or should; `unmoor explain job` says why a job lacks one"
        )));
    };
    if !is_name && found.len() > 1 {
        return Err(Error::invalid(format!("{typed:?} is the start of several IDs; give more of it")));
    }
    if found.iter().any(|alloc| alloc.namespace != first.namespace) {
        return Err(Error::invalid(format!("{typed:?} is in several namespaces; name one with --namespace")));
    }
    Ok(found)
}
