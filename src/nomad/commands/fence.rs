//! `unmoor fence`.

use std::time::Duration;

use axum::extract::Path;
use serde::Deserialize;
use serde_json::json;
use unmoor_state::model::AuditInfo;

use super::{Call, lookup};
use crate::{
    api::{self, Error},
    engine::Engine,
    nomad::{cluster::View, fence, seen},
    server::{ApiResult, json},
};

/// How long the view may lag behind a node that was just read.
const TIME_TO_FOLLOW: Duration = Duration::from_secs(5);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct FenceRequest {
    reason: Option<String>,
}

pub async fn declare(Path(typed): Path<String>, call: Call) -> ApiResult {
    let reason = call.parse_body::<FenceRequest>()?.reason.unwrap_or_default();
    AuditInfo { by: call.who.clone(), reason: reason.clone() }.check().map_err(Error::refused)?;
    call.require(|rights| rights.require_node_write())?;
    let (id, name) =
        call.cluster().read(|view| lookup::machine(view, &typed, api::lookup::CAREFUL_PREFIX))?;
    let nomad = call.attachment.nomad();
    let silent = fence::wait_until_silent(nomad, &id).await?;
    let may_write_volumes = |namespace: &str| call.require(|rights| rights.require_volume_write(namespace));
    fence::record(nomad, &id, silent.as_ref(), &reason, may_write_volumes).await?;
    tracing::warn!(node = name, reason, "a node was declared powered off");
    // This comes first, since the node may be purged next. A failure must not keep a database down.
    let told = tell_engine(&call, &id, &reason).await;
    let warning = told.err().map(|error| format!("The fence is missing from `unmoor history`: {error}"));
    let freed = fence::carry_out(nomad, &id).await;
    freed.map_err(|error| Error::new(error.kind(), format!("the fence is recorded, but {error}")))?;
    json(json!({ "ID": id, "Name": name, "Warning": warning }), 1)
}

/// For the history and the webhook, and for a fleet drain that waits for the node to come back.
async fn tell_engine(call: &Call, id: &str, reason: &str) -> Result<(), Error> {
    let shows_silence = |view: &View| view.nodes.get(id).is_none_or(seen::Node::is_silent);
    if !call.cluster().wait_until(TIME_TO_FOLLOW, shows_silence).await {
        return Err(Error::unavailable("Nomad's events do not show the node as silent"));
    }
    // The caller needs only the right to fence. Whether this process may lead is checked for its own token.
    let fence = |engine: Engine| async move { engine.acting_as(&call.who, reason).fence(id, reason).await };
    call.attachment.change(fence).await.map_err(|error| call.with_names(&error))
}
