//! `/v1/unmoor/explain` on an attached engine, where everything goes by the host's own IDs.

use serde_json::json;
use unmoor_state::model::{DEFAULT_NAMESPACE, NodeId};

use super::explain::node_summary;
use crate::{
    api::{HostView, Reason, wording::Audience},
    server::{
        access::READ_JOB,
        reply::{ApiResult, json},
        request::RequestContext,
    },
};

/// `None` in standalone mode.
pub fn view(request: &RequestContext) -> Option<HostView<'_>> {
    let mut view = HostView::new(request.context(), &request.state())?;
    view.audience = Audience::Operator;
    Some(view)
}

fn reply(request: &RequestContext, kind: &str, id: &str, summary: &str, mut waits: Vec<Reason>) -> ApiResult {
    // All of a host's work is in the default namespace.
    if !request.access.caller.has_capability(DEFAULT_NAMESPACE, READ_JOB) {
        waits.retain(|wait| wait.kind == kind && wait.because.is_empty());
    }
    let body = json!({ "Kind": kind, "ID": id, "Name": id, "Summary": summary, "Waits": waits });
    json(body, request.state().index())
}

pub fn node(request: &RequestContext, view: HostView<'_>, id: &str) -> ApiResult {
    let summary = match view.state.node(NodeId::named(id)) {
        Some(node) => node_summary(&view.state, node),
        None => "no observation describes it".into(),
    };
    reply(request, "node", id, &summary, view.explain_node(id)?)
}

pub fn alloc(request: &RequestContext, view: HostView<'_>, id: &str) -> ApiResult {
    request.access.require(DEFAULT_NAMESPACE)?;
    reply(request, "alloc", id, "an allocation of the host's", view.explain_alloc(id)?)
}

pub fn job(request: &RequestContext, view: HostView<'_>, id: &str) -> ApiResult {
    request.access.require(DEFAULT_NAMESPACE)?;
    reply(request, "job", id, "a group of the host's", view.explain_group(id)?)
}

pub fn volume(request: &RequestContext, view: HostView<'_>, id: &str) -> ApiResult {
    request.access.require(DEFAULT_NAMESPACE)?;
    reply(request, "volume", id, "a volume of the host's", view.explain_volume(id)?)
}
