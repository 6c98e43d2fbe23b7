//! `/v1/metrics`.

use crate::{
    api::Metrics,
    server::{
        prometheus::{self, ServerMetrics},
        reply::{ApiResult, raw},
        request::RequestContext,
    },
};

pub async fn show(request: RequestContext) -> ApiResult {
    let state = request.state();
    let usage = &request.api.endpoint.usage;
    let metrics = Metrics::gather(request.context(), &state);
    let server = ServerMetrics {
        is_leader: request.api.leader_state.is_current(&request.role_context),
        connections: usage.operator_connections.in_use(),
        blocking_queries: usage.blocking_queries.in_use(),
    };
    let text = prometheus::render(&metrics, &server);
    Ok(raw(prometheus::CONTENT_TYPE, text.into_bytes(), state.index()))
}
