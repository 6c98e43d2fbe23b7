//! The server's own condition, the brake, and fencing.

use std::collections::BTreeMap;

use axum::{extract::Path, http::StatusCode};
use serde_json::{Value, json};
use unmoor_actors::ActorStatus;
use unmoor_state::model::{Area, Level, Node, State, Topic};

use crate::{
    api::Error,
    leader::state::Role,
    operator,
    server::{
        reply::{ApiResult, Reply, json, written_at},
        request::RequestContext,
    },
    wire::nomad::{Fields, time},
};

fn actor(state: &State, status: &ActorStatus) -> Value {
    let set_aside = status.set_aside.iter().map(|(subject, entry)| {
        json!({ "Key": subject.to_string(), "Error": entry.error, "RetryAt": entry.retry_at.map(|at| time(state, at)) })
    });
    json!({
        "Running": status.is_running,
        "Restarts": status.restarts,
        "LastFailure": status.last_failure,
        "Passes": status.passes,
        "ResyncFound": status.resync_found,
        "SetAside": set_aside.collect::<Vec<Value>>(),
    })
}

/// 503 while the engine as a whole cannot work. Lesser troubles are named in a 200.
pub async fn health(request: RequestContext) -> ApiResult {
    let (health, state) = (request.context().health(), request.state());
    let mut troubles = match request.seat.role {
        _ if !request.api.post.knows_a_leader(&request.seat) => vec![request.api.post.no_leader()],
        Role::Follower(_) => Vec::new(),
        Role::Alone | Role::Leader => health.outages(),
    };

    let is_ok = troubles.is_empty();
    troubles.extend(request.api.post.news.borrow().trouble.clone().filter(|_| is_ok));
    let braked = state.braked_nodes().count();
    let counts = [
        (health.actors.values().map(|status| status.set_aside.len()).sum(), "keys set aside"),
        (health.abandoned_threads as usize, "threads stuck in a loop"),
        (braked, "nodes held by the brake"),
    ];
    troubles.extend(
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{what}: {count}")),
    );
    let actors: BTreeMap<String, Value> =
        health.actors.iter().map(|(role, status)| (role.to_string(), actor(&state, status))).collect();
    let body = json!({
        "server": { "ok": is_ok, "message": if troubles.is_empty() { "ok".into() } else { troubles.join("; ") } },
                "Leader": request.api.post.is_current(&request.seat),
        "Actors": actors,
        "StoreFault": health.store_fault,
        "AbandonedThreads": health.abandoned_threads,
        "BrakedNodes": braked,
    });
    // The details name jobs and files.
    let body = if request.access.caller.has_level(Area::Agent, Level::Read) {
        body
    } else {
        json!({ "server": { "ok": is_ok } })
    };
    Ok(Reply {
        status: if is_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
        ..json(body, state.index())?
    })
}

pub async fn brake(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Nodes).await?;
    let mut held: BTreeMap<&str, Vec<&Node>> = BTreeMap::new();
    state.braked_nodes().for_each(|node| held.entry(&node.profile.datacenter).or_default().push(node));
    let settings = &request.context().settings().brake;
    let datacenters = held.iter().map(|(name, nodes)| {
        let since = nodes.first().and_then(|node| node.braked_at);
        json!({
            "Name": name,
            "Since": since.map(|at| time(&state, at)),
            "HoldUntil": since.map(|at| time(&state, at + settings.hold)),
            "Members": state.members_of(name),
            "Nodes": nodes.iter().map(|node| json!({ "ID": node.id, "Name": node.profile.name })).collect::<Vec<Value>>(),
        })
    });
    json(
        json!({ "Enabled": settings.enabled, "Holding": !held.is_empty(), "Datacenters": datacenters.collect::<Vec<Value>>() }),
        index,
    )
}

pub async fn release_brake(request: RequestContext) -> ApiResult {
    let datacenter = Fields::read(request.body.json()?, |body| body.text("Datacenter"))?;
    if let Some(name) = datacenter.as_deref().filter(|name| request.state().members_of(name) == 0) {
        return Err(Error::not_found(format!("datacenter not found: {name:?} has no node that is not down")));
    }
    let released =
        request.context().release_brake(datacenter.as_deref()).await.map_err(Error::unsubmitted)?;
    tracing::warn!(released, ?datacenter, "an operator released the brake");
    json(json!({ "Released": released }), request.state().index())
}

pub async fn fence(Path(node): Path<String>, request: RequestContext) -> ApiResult {
    let reason = Fields::read(request.body.json()?, |body| body.text("Reason"))?;
    let (id, name) = operator::fence(request.context(), &node, reason.as_deref().unwrap_or_default()).await?;
    json(json!({ "ID": id, "Name": name }), request.state().index())
}

pub async fn collect(request: RequestContext) -> ApiResult {
    request.context().collect_now().await.map_err(Error::unsubmitted)?;
    let index = request.state().index();
    written_at(index)
}
