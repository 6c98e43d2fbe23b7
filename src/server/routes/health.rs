//! `/v1/agent/health`.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use serde_json::{Value, json};
use unmoor_state::model::{Area, Level};

use crate::{
    api::ActorStatus,
    leader::health::report,
    server::{
        reply::{ApiResult, Reply, json},
        request::RequestContext,
    },
    wire::nomad::rfc3339,
};

fn actor(status: &ActorStatus) -> Value {
    let set_aside = status.set_aside.iter().map(|entry| {
        let retry_at = entry.retry_at.map(|at| rfc3339(at.into()));
        json!({ "Key": entry.key, "Error": entry.error, "RetryAt": retry_at })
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
    let health = report(&request.api.leader_state, &request.role_context);
    let index = request.state().index();
    let status = if health.is_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    // The details name jobs and files.
    if !request.access.caller.has_level(Area::Agent, Level::Read) {
        return Ok(Reply { status, ..json(json!({ "server": { "ok": health.is_ok } }), index)? });
    }

    let message = if health.problems.is_empty() { "ok".into() } else { health.problems.join("; ") };
    let actors: BTreeMap<&str, Value> =
        health.actors.iter().map(|status| (&*status.name, actor(status))).collect();
    let body = json!({
        "server": { "ok": health.is_ok, "message": message },
        "Leader": health.is_leader,
        "Actors": actors,
        "StoreFault": health.store_fault,
        "AbandonedThreads": health.abandoned_threads,
        "BrakedNodes": health.braked_nodes,
    });
    Ok(Reply { status, ..json(body, index)? })
}
