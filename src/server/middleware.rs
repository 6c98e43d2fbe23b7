//! What every request passes before its body is read: limits, forwarding to the leader, and access control.

use std::sync::Arc;

use axum::{
    extract::{RawPathParams, Request, State, rejection::RawPathParamsRejection},
    http::{HeaderValue, Method, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;

use unmoor_state::model::NodeId;

use super::{
    Api, Endpoint,
    access::Permission,
    forwarding::{Destination, ServedBy},
    limits::{ClientKey, too_many},
    listener::Connection,
    request::{AdmittedRequest, QueryParams},
};
use crate::{
    api::{Error, ErrorKind},
    leader::state::Role,
};

/// How the middleware treats the requests of one route.
#[derive(Clone, Copy)]
pub struct RouteRules {
    pub permission: Permission,
    pub served_by: ServedBy,
    /// Heartbeats are exempt, since a node that misses them is taken for lost.
    pub is_rate_limited: bool,
}

/// Every long poll holds this future, so the parts that few requests need are boxed.
pub async fn admit(
    State((api, rules)): State<(Arc<Api>, RouteRules)>,
    params: Result<RawPathParams, RawPathParamsRejection>,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    let path_id = first_path_param(params.as_ref().ok());
    if let Some(refusal) = refuse_over_limit(&api, rules, path_id, &request) {
        return Ok(refusal);
    }
    let (role_context, destination) = api.find_destination(&request, rules.served_by).await?;
    if let Destination::Leader(address) = destination {
        return Box::pin(api.forward(role_context, &address, request)).await;
    }
    let handle = Box::pin(async {
        let query = QueryParams::parse(request.uri())?;
        let access = api.authorize(rules.permission, request.headers(), path_id, query.namespace())?;
        let is_from_node = access.node.is_some();
        request.extensions_mut().insert(AdmittedRequest {
            access,
            query,
            role_context: role_context.clone(),
        });
        if is_from_node {
            return Ok(next.run(request).await);
        }
        Box::pin(run_on_operator_runtime(&api, request, next)).await
    });
    if destination == Destination::LocalStale {
        return Ok(api.mark_stale(role_context.clone(), handle.await?));
    }
    if role_context.role == Role::Alone {
        return handle.await;
    }
    Box::pin(api.run_as_leader(role_context.clone(), handle)).await
}

fn first_path_param(params: Option<&RawPathParams>) -> &str {
    params.and_then(|params| params.iter().next()).map_or("", |(_name, value)| value)
}

/// The 429 for a request that is over the limit on connections or on its client's rate.
fn refuse_over_limit(api: &Api, rules: RouteRules, path_id: &str, request: &Request) -> Option<Response> {
    // A host's own server has no `Connection`, and sets its own limits.
    let connection = request.extensions().get::<Arc<Connection>>()?;
    // A follower's state may be stale, but is good enough to choose which limit applies.
    let node = if rules.permission.is_for_nodes() {
        api.authenticate_node(path_id, request.headers(), rules.permission).ok()
    } else {
        None
    };
    let client = match node {
        Some(_) if !rules.is_rate_limited => None,
        Some(node) => Some(ClientKey::Node(node)),
        None => Some(ClientKey::Address(connection.peer.ip())),
    };
    check_limits(&api.endpoint, connection, node, client)
}

/// With no `client`, the request is exempt from the limit on rates.
fn check_limits(
    endpoint: &Endpoint,
    connection: &Connection,
    node: Option<NodeId>,
    client: Option<ClientKey>,
) -> Option<Response> {
    if !connection.try_admit(endpoint, node) {
        let mut refusal = too_many("connections").into_response();
        refusal.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        return Some(refusal);
    }
    if endpoint.settings.load().rate_limiter.try_acquire(client?) {
        return None;
    }
    Some(too_many("requests").into_response())
}

/// The limits alone, for routes that no node calls.
#[cfg(feature = "cli")]
pub(super) async fn limit_operators(
    State(endpoint): State<Arc<Endpoint>>,
    request: Request,
    next: Next,
) -> Response {
    if let Some(connection) = request.extensions().get::<Arc<Connection>>()
        && let Some(refusal) =
            check_limits(&endpoint, connection, None, Some(ClientKey::Address(connection.peer.ip())))
    {
        return refusal;
    }
    // A write runs to its end even if its caller hangs up.
    if request.method() != Method::GET {
        return tokio::spawn(next.run(request)).await.map_err(task_failure).into_response();
    }
    next.run(request).await
}

async fn run_on_operator_runtime(api: &Api, request: Request, next: Next) -> Result<Response, Error> {
    let is_read = request.method() == Method::GET;
    let task = api.operator_runtime.spawn(next.run(request));
    // A write runs to its end even if its caller hangs up, since it may be halfway through a call to a plugin.
    let outcome = if is_read { AbortOnDropHandle::new(task).await } else { task.await };
    outcome.map_err(task_failure)
}

fn task_failure(error: JoinError) -> Error {
    if error.is_panic() {
        return Error::new(
            ErrorKind::Internal,
            "the request hit a bug in unmoor; please report this with the server's log",
        );
    }
    Error::unavailable("the server is shutting down")
}
