//! Starts, cancels and follows drains.

use std::{collections::BTreeSet, time::Duration};

use serde_json::json;
use unmoor_state::model::DEFAULT_NAMESPACE;
use uuid::Uuid;

use super::{Call, attachment::Running, lookup};
use crate::{
    api::{self, Drain, DrainState, Error, ErrorKind, NodeDrain, Reason},
    engine::Engine,
    nomad::{cluster::View, seen},
    server::{ApiResult, drain_from_query, json},
    text::clipped,
};

/// How many nodes of one reply get a reason.
const EXPLAINED: usize = 50;
const TIME_TO_UNCORDON: Duration = Duration::from_secs(10);

/// The same drain, of nodes that are given by their IDs.
pub fn by_id(drain: &Drain, nodes: &BTreeSet<String>) -> Drain {
    Drain { nodes: nodes.iter().cloned().collect(), selector: None, ..drain.clone() }
}

pub async fn start(call: Call) -> ApiResult {
    let drain = drain_from_query(&call.query)?;
    let nodes = call.nodes_to_drain(&drain).await?;
    let is_drained_by_nomad = |view: &View| {
        let mut named = nodes.iter().filter_map(|id| view.nodes.get(id));
        named.find(|node| node.has_own_drain()).map(|node| (node.name.clone(), node.id.clone()))
    };
    if let Some((name, id)) = call.cluster().read(is_drained_by_nomad) {
        let text = format!(
            "Nomad's own drainer is at work on node {name}; wait for it, or end that with \
             `nomad node drain -disable -keep-ineligible -yes {}`",
            clipped(&id, 8)
        );
        return Err(Error::new(ErrorKind::Conflict, text));
    }
    let drain = &by_id(&drain, &nodes);
    let start_or_join = |engine: Engine| async move {
        // The nodes' details may have been observed only just now.
        engine.observed_state().await?;
        match engine.same_fleet_drain(drain)? {
            Some(started) => Ok(started),
            None => engine.drain(drain).await,
        }
    };
    json(call.change(start_or_join).await?, 1)
}

/// Puts the nodes that a drain took out of service back. A node that was only marked ineligible stays so.
pub async fn cancel(call: Call) -> ApiResult {
    let drain = Drain { whole_datacenter: true, ..drain_from_query(&call.query)? };
    let nodes = &lookup::nodes(call.cluster(), &drain).await?;
    let cancel_all = |engine: Engine| async move {
        let mut canceled = Vec::new();
        for node in nodes {
            if engine.drain_progress(node)?.state != DrainState::InService {
                engine.cancel_drain(node).await?;
                canceled.push(node);
            }
        }
        Ok(canceled)
    };
    let canceled = call.change(cancel_all).await?;
    let still_cordoned = |view: &View| {
        canceled
            .iter()
            .filter_map(|id| view.nodes.get(*id))
            .find(|node| node.is_cordoned())
            .map(|it| it.name.clone())
    };
    call.cluster().wait_until(TIME_TO_UNCORDON, |view| still_cordoned(view).is_none()).await;
    if let Some(name) = call.cluster().read(still_cordoned) {
        return Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "the drain is cancelled, but Nomad has not made {name} eligible; see `unmoor explain node`"
            ),
        ));
    }
    let names: Vec<String> = call.cluster().read(|view| {
        canceled.iter().filter_map(|id| view.nodes.get(*id)).map(|node| node.name.clone()).collect()
    });
    json(json!({ "Canceled": names }), 1)
}

/// Adds each node's meta and root cause, in Nomad's names.
pub async fn described(call: &Call, running: &Running, nodes: Vec<NodeDrain>) -> Vec<NodeDrain> {
    let ids: BTreeSet<&str> = nodes.iter().map(|node| &*node.id).collect();
    // While Nomad is away the nodes lack their meta, and the reason says why.
    if call.cluster().outage().is_none() {
        let _ = call.cluster().read_details(|node| ids.contains(&*node.id)).await;
    }
    let mut explained = 0;
    let mut described = Vec::new();
    for mut node in nodes {
        let may_wait = matches!(
            node.state,
            DrainState::Draining | DrainState::Failed | DrainState::Returning | DrainState::Soaking
        );
        explained += usize::from(may_wait);
        let mut reasons = Vec::new();
        if may_wait && explained <= EXPLAINED {
            reasons = running.waits_of_node(&node.id).unwrap_or_default();
        }
        if node.state == DrainState::Drained {
            node.unconfirmed = count_lost(call, &node.id).await;
        }
        described.push(call.worded(running, |wording| {
            let reasons = match node.state {
                DrainState::Draining => wording.reasons_of_drain(&node.id, reasons),
                _ => wording.reasons(reasons),
            };
            node.reason = Reason::root_of(&reasons).cloned();
            wording.node_drain(node)
        }));
    }
    described
}

/// The allocations that Nomad has given up along with a down node. They run on if it is merely cut off.
async fn count_lost(call: &Call, node: &str) -> usize {
    if !call.cluster().read(|view| view.nodes.get(node).is_some_and(seen::Node::is_down)) {
        return 0;
    }
    let path = ["node", node, "allocations"];
    let allocs = call.attachment.nomad().find::<Vec<seen::Alloc>>(DEFAULT_NAMESPACE, &path).await;
    match allocs {
        Ok(allocs) => allocs.into_iter().flatten().filter(|alloc| alloc.client_status == "lost").count(),
        // With no answer, nothing shows that there are none.
        Err(_) => 1,
    }
}

/// Nodes that have been purged are left out.
pub async fn progress(call: Call) -> ApiResult {
    let running = call.attachment.reader().await?;
    let mut nodes = Vec::new();
    for typed in call.query.texts("node") {
        let id = match Uuid::try_parse(&typed) {
            Ok(_) => typed,
            Err(_) => call.cluster().read(|view| lookup::machine(view, &typed, api::lookup::SHORT_PREFIX))?.0,
        };
        match running.engine.drain_progress(&id) {
            Ok(node) => nodes.push(node),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    json(described(&call, &running, nodes).await, 1)
}
