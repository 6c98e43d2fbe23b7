//! Guards against a node's name that the `nomad` CLI has cut short.
//!
//! The CLI takes every node argument for the start of an ID, and drops its last byte if it has an odd
//! number of them, hyphens aside. So `web-12` arrives as `web-1`, and `db1` as the prefix `db`.

use unmoor_state::model::{NodeId, State};

use crate::{
    api::{
        Error,
        lookup::{self, Machine},
    },
    server::request::RequestContext,
};

fn has_odd_length(text: &str) -> bool {
    text.bytes().filter(|byte| *byte != b'-').count() % 2 == 1
}

/// What the CLI sends for this argument.
fn as_sent(argument: &str) -> &[u8] {
    let bytes = argument.as_bytes();
    if has_odd_length(argument) { &bytes[..bytes.len() - 1] } else { bytes }
}

/// The nodes, purged ones too, whose names would arrive as `received`.
fn machines_truncated_to(state: &State, received: &str) -> Vec<Machine> {
    let nodes = state.nodes(..).map(|node| Machine::of(node));
    let machines = nodes.chain(lookup::purged_machines(state));
    machines.filter(|machine| as_sent(&machine.name) == received.as_bytes()).collect()
}

/// Refuses a name that matched this node, if the user may have typed a longer one.
pub fn check_name(request: &RequestContext, state: &State, named: Machine) -> Result<(), Error> {
    // The CLI never leaves an odd length.
    if has_odd_length(&named.name) {
        return Ok(());
    }
    lookup::only("node", &named.name, machines_truncated_to(state, &named.name).into_iter(), |it| {
        it.label(state)
    })?;
    if !request.may_be_from_nomad_cli() {
        return Ok(());
    }
    // The longer name may be a typo, or that of a node that is long gone.
    Err(Error::not_found(format!(
        "node not found: no ID starts with {:?}. The nomad CLI may have dropped the last character of what you \
         typed, so this is not taken for a name. If you mean {}, give that ID",
        named.name,
        named.label(state)
    )))
}

/// Refuses the CLI's search for a node if it stems from one node's name and would find only another node.
/// The CLI would go on to act on that other node, by its full ID.
pub fn check_prefix(request: &RequestContext, state: &State) -> Result<(), Error> {
    let prefix = request.query.prefix();
    if !request.may_be_from_nomad_cli() {
        return Ok(());
    }
    let is_full_id = prefix.parse::<NodeId>().is_ok();
    if prefix.is_empty() || is_full_id {
        return Ok(());
    }
    let by_id = request.query.id_range::<NodeId>().into_iter().flat_map(|ids| state.nodes(ids));
    let [found] = by_id.take(2).collect::<Vec<_>>()[..] else { return Ok(()) };
    let others = machines_truncated_to(state, prefix).into_iter().filter(|machine| machine.id != found.id);
    let candidates = std::iter::once(Machine::of(found)).chain(others);
    lookup::only("node", prefix, candidates, |machine| machine.label(state)).map(drop)
}
