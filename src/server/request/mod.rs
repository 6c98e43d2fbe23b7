//! What a handler gets: one request that has passed the middleware, in parts with one job each.

mod blocking;
mod body;
mod paging;
mod query;
mod writer;

use std::sync::Arc;

use axum::{
    extract::{FromRequest, Request},
    http::{HeaderMap, request::Parts},
};
use blocking::BlockingQuery;
use body::RequestBody;
pub use body::read_body;
pub use paging::{ByAge, ByName};
pub use query::QueryParams;
use unmoor_actors::EngineContext;
use unmoor_state::model::{AuditInfo, NodeId, State, limits};
use writer::CommandWriter;

use super::{
    Api,
    access::{Authorization, denied, secret_in},
    unsupported,
};
use crate::{api::Error, leader::state::RoleContext, text::flattened, wire::history::USER_HEADER};

/// What the middleware hands on to the handler.
#[derive(Clone)]
pub struct AdmittedRequest {
    pub access: Authorization,
    pub query: QueryParams,
    pub role_context: Arc<RoleContext>,
}

pub(super) struct RequestContext {
    pub api: Arc<Api>,
    pub role_context: Arc<RoleContext>,
    pub access: Authorization,
    pub query: QueryParams,
    pub body: RequestBody,
    headers: HeaderMap,
}

impl FromRequest<Arc<Api>> for RequestContext {
    type Rejection = Error;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Error> {
        let AnyRegion(request) = AnyRegion::from_request(request, api).await?;
        request.query.check_region()?;
        Ok(request)
    }
}

/// A request whose `region` its handler has yet to check.
pub(super) struct AnyRegion(pub RequestContext);

impl FromRequest<Arc<Api>> for AnyRegion {
    type Rejection = Error;

    async fn from_request(request: Request, api: &Arc<Api>) -> Result<Self, Error> {
        let (Parts { headers, mut extensions, .. }, body) = request.into_parts();
        let Some(AdmittedRequest { access, query, role_context }) = extensions.remove() else {
            return Err(denied("this route declares no permission"));
        };
        let body = RequestBody::read(api, &access, body).await?;
        if let Some(expression) = query.text("filter") {
            return Err(unsupported::filter(expression));
        }
        Ok(Self(RequestContext { api: api.clone(), role_context, access, query, body, headers }))
    }
}

impl RequestContext {
    pub fn context(&self) -> &EngineContext {
        &self.role_context.context
    }

    /// The latest state, without waiting.
    pub fn state(&self) -> Arc<State> {
        self.context().store.snapshot()
    }

    pub fn blocking(&self) -> BlockingQuery<'_> {
        BlockingQuery::new(self)
    }

    pub fn writer(&self) -> CommandWriter<'_> {
        CommandWriter::new(self.context())
    }

    /// Who sends the request, for the history.
    pub fn audit(&self, reason: Option<&str>) -> AuditInfo {
        let user = self.header(USER_HEADER).map(|name| flattened(name, limits::NAME_BYTES));
        AuditInfo {
            by: self.access.caller.audit_name(user.as_deref()),
            reason: reason.unwrap_or_default().into(),
        }
    }

    /// A header, unless it is missing or empty.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().filter(|text| !text.is_empty())
    }

    /// The secret of the token or node that sent the request.
    pub fn secret(&self) -> Option<&str> {
        secret_in(&self.headers)
    }

    /// Whether the `nomad` CLI may have sent this. That CLI has the default user agent of every Go program.
    pub fn may_be_from_nomad_cli(&self) -> bool {
        self.header("user-agent").is_some_and(|agent| agent.starts_with("Go-http-client/"))
    }

    /// The node that sent the request. Call this again after a wait: the node may have been purged, and its
    /// ID taken by another.
    pub fn verify_node(&self) -> Result<NodeId, Error> {
        let id = self.access.node.ok_or_else(|| denied("this is not a node's route"))?;
        self.api.authenticate_node(&id.to_string(), &self.headers, self.access.permission)
    }

    /// Whether a listing should show what is in the namespace.
    pub fn lists_namespace(&self, namespace: &str) -> bool {
        self.query.covers_namespace(namespace) && self.access.allows(namespace)
    }
}
