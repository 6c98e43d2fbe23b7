//! `/v1/unmoor/explain`: what something is waiting for.

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    Alloc, DrainStatus, Node, NodeStatus, Topic,
    plan::{Wait, explain_alloc, explain_node},
};

use super::allocs;
use crate::{
    http::{
        call::Call,
        nomad::{self, time},
        reply::{Answer, json},
    },
    lookup,
};

fn waiting(alloc: &Alloc, wait: &Wait) -> Value {
    json!({
        "Kind": "alloc",
        "ID": alloc.id,
        "Name": alloc.name(),
        "Code": wait.code(),
        "Reason": wait.to_string(),
        "Since": time(alloc.modified_at),
        "Until": wait.until().map(time),
    })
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
        _ if node.eligible => "eligible".into(),
        (None, Some(DrainStatus::Complete)) => "ineligible; its last drain is complete".into(),
        (None, Some(_)) => "ineligible; its last drain did not complete".into(),
        (None, None) => "ineligible".into(),
    };
    format!("{status}, {drain}")
}

pub async fn node(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Allocs).await?;
    let (hub, node) = (call.hub(), lookup::node(&state, &id, lookup::SHORT_PREFIX)?);
    let waits = explain_node(&state, &*hub.placer, &node, hub.clock.now());
    let waits: Vec<Value> = waits.iter().map(|entry| waiting(&entry.alloc, &entry.wait)).collect();
    json(
        json!({ "Kind": "node", "ID": node.id, "Name": node.profile.name, "Summary": summary(&node), "Waits": waits }),
        index,
    )
}

pub async fn alloc(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Allocs).await?;
    let (hub, alloc) = (call.hub(), allocs::find(&state, &id)?);
    let wait = explain_alloc(&state, &*hub.placer, alloc, hub.clock.now());
    let waits: Vec<Value> = wait.iter().map(|wait| waiting(alloc, wait)).collect();
    let stop = alloc.stop.map(|reason| format!("; {}", nomad::stop_description(reason))).unwrap_or_default();
    let next = alloc.next.map(|next| format!("; replaced by {}", next.short())).unwrap_or_default();
    let summary = format!("{} on {}{stop}{next}", nomad::client_status(alloc.status), alloc.node_name);
    json(
        json!({ "Kind": "alloc", "ID": alloc.id, "Name": alloc.name(), "Summary": summary, "Waits": waits }),
        index,
    )
}
