//! `/v1/unmoor/explain`: what something is waiting for.

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    Alloc, DrainStatus, Node, NodeStatus, Topic,
    plan::{Snag, Wait, explain_alloc, explain_node},
};

use super::{allocs, volumes};
use crate::{
    http::{
        access::READ_VOLUME,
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

pub async fn node(Path(typed): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Allocs).await?;
    let (hub, (id, name)) = (call.hub(), lookup::machine(&state, &typed, lookup::SHORT_PREFIX)?);
    let (node, rules, now) = (state.node(id), |plugin: &str| hub.claim_rules(plugin), hub.clock.now());
    let allocs = node.map(|node| explain_node(&state, &*hub.placer, &rules, node, now)).unwrap_or_default();
    let claims = nomad::claims(
        &state,
        state.attachments_on(id).filter(|it| call.caller.may(&it.volume.namespace, READ_VOLUME)),
        &rules,
        now,
    )
    .into_iter()
    .filter(|claim| claim["Code"] != Snag::InUse.code());
    let waits: Vec<Value> = allocs
        .iter()
        .filter(|entry| call.may(&entry.alloc.job.namespace))
        .map(|entry| waiting(&entry.alloc, &entry.wait))
        .chain(claims)
        .collect();
    let summary = node.map_or("purged".into(), |node| summary(node));
    json(json!({ "Kind": "node", "ID": id, "Name": name, "Summary": summary, "Waits": waits }), index)
}

pub async fn volume(Path(id): Path<String>, call: Call) -> Answer {
    let key = call.volume_key(&id);
    let (state, index) = call.read(Topic::Volume(key.clone())).await?;
    let (hub, volume, tally) = (call.hub(), volumes::find(&state, &key)?, state.volume_tally(&key));
    let waits =
        nomad::claims(&state, state.attachments_of(&key), &|plugin| hub.claim_rules(plugin), hub.clock.now());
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
    let (hub, alloc) = (call.hub(), allocs::find(&call, &state, &id)?);
    let (rules, now) = (|plugin: &str| hub.claim_rules(plugin), hub.clock.now());
    let wait = explain_alloc(&state, &*hub.placer, &rules, alloc, now);
    let claims =
        nomad::claims(&state, state.attachments_on(alloc.node).filter(|_| alloc.has_ended()), &rules, now);
    let claims = claims.into_iter().filter(|claim| claim["AllocID"] == alloc.id.to_string());
    let waits: Vec<Value> = wait.iter().map(|wait| waiting(alloc, wait)).chain(claims).collect();
    let stop = alloc.stop.map(|reason| format!("; {}", nomad::stop_description(reason))).unwrap_or_default();
    let next = alloc.next.map(|next| format!("; replaced by {}", next.short())).unwrap_or_default();
    let summary = format!("{} on {}{stop}{next}", nomad::client_status(alloc.status), alloc.node_name);
    json(
        json!({ "Kind": "alloc", "ID": alloc.id, "Name": alloc.name(), "Summary": summary, "Waits": waits }),
        index,
    )
}
