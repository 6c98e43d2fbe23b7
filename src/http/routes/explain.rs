//! `/v1/unmoor/explain`: what something is waiting for.

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    DrainStatus, Node, NodeStatus, State, Topic,
    plan::{Causes, Chain, Waiter},
};

use super::{allocs, volumes};
use crate::{
    Reason,
    http::{
        call::Call,
        nomad::{self, merged, time},
        reply::{Answer, json},
    },
    lookup,
};

fn waits(call: &Call, state: &State, ask: impl FnOnce(&mut Causes<'_>) -> Vec<Chain>) -> Vec<Value> {
    let shown = |chain: &Chain| {
        let details = match &chain.waiter {
            Waiter::Claim(attachment, report) => nomad::claim(state, attachment, report),
            Waiter::Alloc(waiting) => json!({ "Until": waiting.wait.next().map(|(_, at)| time(at)) }),
            Waiter::Unplaced { .. } => json!({}),
        };
        merged(json!(Reason::of(state, chain, &|waiter| call.shows(waiter))), details)
    };
    Reason::chains(call.hub(), state, ask)
        .iter()
        .filter(|chain| call.shows(&chain.waiter))
        .map(shown)
        .collect()
}

fn summary(node: &Node) -> String {
    let status = match node.status {
        NodeStatus::Down if node.fenced => "down, declared powered off".into(),
        NodeStatus::Disconnected if node.braked_at.is_some() => "disconnected, held by the brake".into(),
        status => nomad::node_status(status).to_owned(),
    };
    let drain = match (node.drain, node.last_drain.as_ref().map(|last| last.status)) {
        (Some(drain), _) => {
            let deadline = drain.force_at.map_or("no deadline".into(), |at| format!("deadline {at}"));
            format!("draining {} since {}, {deadline}", drain.stage, drain.started_at)
        }
        _ if node.is_to_be_drained() => "waiting for its turn in a fleet drain".into(),
        _ if node.eligible => "eligible".into(),
        _ if node.last_drain.as_ref().is_some_and(|last| last.is_spent) => "ineligible".into(),
        (None, Some(DrainStatus::Complete)) => "ineligible; its last drain is complete".into(),
        (None, Some(_)) => "ineligible; its last drain did not complete".into(),
        (None, None) => "ineligible".into(),
    };
    format!("{status}, {drain}")
}

pub async fn node(Path(typed): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Allocs).await?;
    let (id, name) = lookup::machine(&state, &typed, lookup::SHORT_PREFIX)?;
    let waits = waits(&call, &state, |causes| causes.of_node(id));
    let summary = state.node(id).map_or("purged".into(), |node| summary(node));
    json(json!({ "Kind": "node", "ID": id, "Name": name, "Summary": summary, "Waits": waits }), index)
}

pub async fn volume(Path(id): Path<String>, call: Call) -> Answer {
    let key = call.volume_key(&id);
    let (state, index) = call.read(Topic::Volume(key.clone())).await?;
    let (volume, tally) = (volumes::find(&state, &key)?, state.volume_tally(&key));
    let waits = waits(&call, &state, |causes| causes.of_volume(&key));
    let use_ = tally.modes().map_or("free".into(), |modes| {
        format!("{modes}; writers: {}, readers: {}", tally.writers.len(), tally.readers.len())
    });
    let summary = format!("on plugin {}, {use_}", volume.spec.plugin);
    json(
        json!({ "Kind": "volume", "ID": id, "Name": id, "Summary": summary, "Waits": waits, "Events": nomad::volume_events(volume) }),
        index,
    )
}

pub async fn alloc(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Allocs).await?;
    let alloc = allocs::find(&call, &state, &id)?;
    let waits = waits(&call, &state, |causes| causes.of_alloc(alloc));
    let stop = alloc.stop.map(|reason| format!("; {}", nomad::stop_description(reason))).unwrap_or_default();
    let next = alloc.next.map(|next| format!("; replaced by {}", next.short())).unwrap_or_default();
    let summary = format!("{} on {}{stop}{next}", nomad::client_status(alloc.status), alloc.node_name);
    json(
        json!({ "Kind": "alloc", "ID": alloc.id, "Name": alloc.name(), "Summary": summary, "Waits": waits }),
        index,
    )
}
