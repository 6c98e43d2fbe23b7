//! `/v1/unmoor/snapshot`.

use std::{sync::Arc, time::Duration};

use axum::{body::Body, extract::State};
use serde_json::json;

use crate::{
    api::{Error, ErrorKind},
    server::{
        Api,
        reply::{ApiResult, json, raw},
        request::{RequestContext, read_body},
    },
    store::snapshot,
};

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(3600);

async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::new(ErrorKind::Internal, error.to_string()))?
}

pub async fn save(request: RequestContext) -> ApiResult {
    let state = request.state();
    run_blocking(move || Ok(raw("application/octet-stream", snapshot::encode(&state)?, state.index()))).await
}

pub async fn restore(State(api): State<Arc<Api>>, body: Body) -> ApiResult {
    let limit =
        (api.endpoint.settings.load().config.http.max_snapshot_mb.get() as usize).saturating_mul(1 << 20);
    let bytes = read_body(body, limit, UPLOAD_TIMEOUT).await?;
    let (saved_at, records) = run_blocking(move || snapshot::decode(&bytes)).await?;
    let count = records.len();
    let index =
        api.leader_state.context().store.restore(saved_at, records).await.map_err(Error::unsubmitted)?;
    tracing::warn!(records = count, saved_at, index, "a snapshot was restored");
    json(json!({ "Records": count, "Index": index }), index)
}
