//! `/v1/metrics`.

use crate::{
    api::Metrics,
    server::{
        access::READ_JOB,
        prometheus::{self, HttpMetrics, ServerMetrics},
        reply::ApiResult,
        request::RequestContext,
    },
};

pub async fn show(request: RequestContext) -> ApiResult {
    let state = request.state();
    let usage = &request.api.endpoint.usage;
    let leader_state = &request.api.leader_state;
    let may_read = |namespace: &str| request.access.caller.has_capability(namespace, READ_JOB);
    let metrics = Metrics::gather(request.context(), &state, &may_read);
    let is_leader = leader_state.is_current(&request.role_context);
    let server = ServerMetrics {
        is_leader,
        knows_a_leader: leader_state.knows_a_leader(&request.role_context),
        // A follower's replica may be old, and only the leader has a feed.
        is_view_current: is_leader && !metrics.awaits_sync,
        is_feed_lost: is_leader && metrics.awaits_sync,
        http: Some(HttpMetrics {
            connections: usage.operator_connections.in_use(),
            blocking_queries: usage.blocking_queries.in_use(),
        }),
    };
    prometheus::reply(prometheus::render(&metrics, &server), state.index())
}
