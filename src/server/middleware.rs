//! What every request passes before its body is read: the limits, and its route's need.

use std::{collections::BTreeMap, sync::Arc};

use axum::{
    extract::{Query, RawPathParams, Request, State, rejection::RawPathParamsRejection},
    http::{HeaderMap, HeaderValue, Method, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use tokio_util::task::AbortOnDropHandle;
use unmoor_state::model::{DEFAULT_NAMESPACE, Node, NodeId, SecretHash, SessionId};

use super::{
    Api,
    access::{Caller, Need, denied, secret_in},
    listen::Connection,
    relay::{Service, Way},
    throttle::Asker,
};
use crate::{
    api::{Error, ErrorKind},
    leader::state::Role,
    text::clipped,
    wire::protocol::{JOIN_HEADER, SESSION_HEADER},
};

/// What the gate has found out, for the handler.
#[derive(Clone)]
pub struct Pass {
    pub caller: Caller,
    pub need: Need,
    /// The node whose own request this is.
    pub node: Option<NodeId>,
    pub query: BTreeMap<String, String>,
}

pub fn busy(what: &str) -> Error {
    Error::new(
        ErrorKind::Busy,
        format!("too many {what}; try again in a moment, or raise the limit in [http]"),
    )
}

impl Api {
    pub(super) fn caller(&self, secret: Option<&str>) -> Result<Caller, Error> {
        let context = self.post.context();
        Caller::of(
            &context.store.snapshot(),
            self.tuning.load().config.acl.enabled,
            secret,
            context.clock.now(),
        )
    }

    /// The node, if the request carries its secret or may register it.
    pub(super) fn node_calling(&self, typed: &str, headers: &HeaderMap, need: Need) -> Result<NodeId, Error> {
        let id: NodeId = typed.parse().map_err(|_| {
            Error::invalid(format!("a node's ID must be a UUID, not {:?}", clipped(typed, 64)))
        })?;
        let state = self.post.context().store.snapshot();
        let secret = secret_in(headers);
        match (state.node(id), need) {
            (Some(node), _) if secret.map(SecretHash::of) == Some(node.secret) => {
                if need != Need::Joining {
                    check_session(node, headers)?;
                }
                Ok(id)
            }
            (_, Need::Joining) => {
                let token = headers.get(JOIN_HEADER).and_then(|token| token.to_str().ok()).or(secret);
                let caller = self.caller(token).map_err(|error| {
                    Error::new(error.kind(), format!("{error}; joining takes a node token"))
                })?;
                caller.check(need, "").map(|()| id)
            }
            (Some(_), _) => Err(denied("send the node's own secret in X-Nomad-Token")),
            (None, _) => Err(Error::not_found(format!("node not found: {id}; register it first"))),
        }
    }

    fn pass(&self, need: Need, params: Option<&RawPathParams>, request: &Request) -> Result<Pass, Error> {
        let Query(query) = Query::<BTreeMap<String, String>>::try_from_uri(request.uri())
            .map_err(|error| Error::invalid(error.body_text()))?;
        if matches!(need, Need::OwnNode | Need::Joining) {
            return Ok(Pass {
                caller: Caller::nobody(),
                need,
                node: Some(self.node_calling(node_in_path(params), request.headers(), need)?),
                query,
            });
        }
        let caller = match self.caller(secret_in(request.headers())) {
            Err(_) if need == Need::Nothing => Caller::nobody(),
            caller => caller?,
        };
        caller.check(
            need,
            query.get("namespace").filter(|name| !name.is_empty()).map_or(DEFAULT_NAMESPACE, String::as_str),
        )?;
        Ok(Pass { caller, need, node: None, query })
    }
}

/// Sends any agent but the one that is the node now back to registration, which decides between them.
fn check_session(node: &Node, headers: &HeaderMap) -> Result<(), Error> {
    let given: Option<SessionId> =
        headers.get(SESSION_HEADER).and_then(|value| value.to_str().ok()?.parse().ok());
    if given != node.session.as_ref().map(|session| session.id) {
        return Err(Error::not_found(format!("session not found on node {}; register again", node.id)));
    }
    Ok(())
}

fn node_in_path(params: Option<&RawPathParams>) -> &str {
    params.and_then(|params| params.iter().next()).map_or("", |(_, id)| id)
}

/// The refusal of a request that is past a limit. A follower's copy is good enough to tell a node for that.
fn throttle(
    api: &Api,
    need: Need,
    service: Service,
    params: Option<&RawPathParams>,
    request: &Request,
) -> Option<Response> {
    let connection = request.extensions().get::<Arc<Connection>>()?;
    let node = matches!(need, Need::OwnNode | Need::Joining)
        .then(|| api.node_calling(node_in_path(params), request.headers(), need).ok())
        .flatten();
    if !connection.settle(api, node) {
        let mut refusal = busy("connections").into_response();
        refusal.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        return Some(refusal);
    }
    let is_heartbeat = node.is_some() && service == Service::Heartbeat;
    let asker = node.map_or(Asker::Address(connection.peer.ip()), Asker::Node);
    (!is_heartbeat && !api.tuning.load().rates.admits(asker)).then(|| busy("requests").into_response())
}

/// Every long poll holds this future, so what few requests need is boxed.
pub async fn admit(
    State((api, need, service)): State<(Arc<Api>, Need, Service)>,
    params: Result<RawPathParams, RawPathParamsRejection>,
    mut request: Request,
    next: Next,
) -> Result<Response, Error> {
    if let Some(refusal) = throttle(&api, need, service, params.as_ref().ok(), &request) {
        return Ok(refusal);
    }
    let (seat, way) = api.way(&request, service).await?;
    if let Way::To(leader) = way {
        return Box::pin(api.forward(seat, &leader, request)).await;
    }
    let work = Box::pin(async {
        let pass = api.pass(need, params.as_ref().ok(), &request)?;
        let is_node = pass.node.is_some();
        request.extensions_mut().insert(pass);
        request.extensions_mut().insert(seat.clone());
        if is_node {
            Ok(next.run(request).await)
        } else {
            Box::pin(on_operators_threads(&api, request, next)).await
        }
    });
    match way {
        Way::Stale => Ok(api.mark_stale(seat.clone(), work.await?)),
        _ if seat.role == Role::Alone => work.await,
        _ => Box::pin(api.as_leader(seat.clone(), work)).await,
    }
}

async fn on_operators_threads(api: &Api, request: Request, next: Next) -> Result<Response, Error> {
    // A write is seen through even if its caller hangs up, since it may be halfway through with a plugin.
    let (is_read, work) = (request.method() == Method::GET, api.operators.spawn(next.run(request)));
    let outcome = if is_read { AbortOnDropHandle::new(work).await } else { work.await };
    outcome.map_err(|error| match error.is_panic() {
        true => Error::new(
            ErrorKind::Internal,
            "the request hit a fault in unmoor; please report this with the server's log",
        ),
        false => Error::unavailable("the server is shutting down"),
    })
}
