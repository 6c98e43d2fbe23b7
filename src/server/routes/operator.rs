//! An operator's controls: the brake, fencing, and garbage collection.

use std::collections::BTreeMap;

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::model::{Node, Topic};

use crate::{
    api::Error,
    operator,
    server::{
        reply::{ApiResult, json, written_at},
        request::RequestContext,
    },
    wire::nomad::{Fields, time},
};

pub async fn brake(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Nodes).await?;
    let mut held: BTreeMap<&str, Vec<&Node>> = BTreeMap::new();
    for node in state.braked_nodes() {
        held.entry(&node.profile.datacenter).or_default().push(node);
    }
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
    if let Some(name) = &datacenter
        && request.state().members_of(name) == 0
    {
        return Err(Error::not_found(format!("datacenter not found: {name:?} has no node that is not down")));
    }
    let released = request
        .context()
        .nodes
        .release_brake(datacenter.as_deref(), &request.audit(None))
        .await
        .map_err(Error::unsubmitted)?;
    tracing::warn!(released, ?datacenter, "an operator released the brake");
    json(json!({ "Released": released }), request.state().index())
}

pub async fn fence(Path(node): Path<String>, request: RequestContext) -> ApiResult {
    let reason = Fields::read(request.body.json()?, |body| body.text("Reason"))?;
    let (id, name) = operator::fence(request.context(), &node, request.audit(reason.as_deref())).await?;
    json(json!({ "ID": id, "Name": name }), request.state().index())
}

pub async fn collect_garbage(request: RequestContext) -> ApiResult {
    unmoor_actors::watchers::gc::collect_now(request.context()).await.map_err(Error::unsubmitted)?;
    let index = request.state().index();
    written_at(index)
}
