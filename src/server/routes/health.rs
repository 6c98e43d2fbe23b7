//! `/v1/agent/health`.

use crate::{
    leader::state::Role,
    server::{
        reply::{ApiResult, Reply, json},
        request::RequestContext,
    },
    wire::nomad::time,
};
use axum::http::StatusCode;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use unmoor_actors::{ActorStatus, Health};
use unmoor_state::model::{Area, Level, State};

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

/// 503 while the engine as a whole cannot work. Lesser problems are named in a 200.
pub async fn show(request: RequestContext) -> ApiResult {
    let health = request.context().health();
    let state = request.state();
    let mut problems = outages(&request, &health);
    let is_ok = problems.is_empty();
    let status = if is_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    // The details name jobs and files.
    if !request.access.caller.has_level(Area::Agent, Level::Read) {
        return Ok(Reply { status, ..json(json!({ "server": { "ok": is_ok } }), state.index())? });
    }

    if is_ok {
        problems.extend(request.api.leader_state.election.borrow().error.clone());
    }
    let braked = state.braked_nodes().count();
    let counts = [
        (health.actors.values().map(|status| status.set_aside.len()).sum(), "keys set aside"),
        (health.abandoned_threads as usize, "threads stuck in a loop"),
        (braked, "nodes held by the brake"),
    ];
    for (count, what) in counts {
        if count > 0 {
            problems.push(format!("{what}: {count}"));
        }
    }
    let message = if problems.is_empty() { "ok".into() } else { problems.join("; ") };
    let actors: BTreeMap<String, Value> =
        health.actors.iter().map(|(kind, status)| (kind.to_string(), actor(&state, status))).collect();
    let body = json!({
        "server": { "ok": is_ok, "message": message },
        "Leader": request.api.leader_state.is_current(&request.role_context),
        "Actors": actors,
        "StoreFault": health.store_fault,
        "AbandonedThreads": health.abandoned_threads,
        "BrakedNodes": braked,
    });
    Ok(Reply { status, ..json(body, state.index())? })
}

fn outages(request: &RequestContext, health: &Health) -> Vec<String> {
    if !request.api.leader_state.knows_a_leader(&request.role_context) {
        return vec![request.api.leader_state.no_leader()];
    }
    match request.role_context.role {
        Role::Follower(_) => Vec::new(),
        Role::Alone | Role::Leader => health.outages(),
    }
}
