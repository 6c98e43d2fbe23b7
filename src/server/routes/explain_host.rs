//! `/v1/unmoor/explain` on an attached engine, where everything goes by the host's own IDs.

use serde_json::json;
use unmoor_state::model::{DEFAULT_NAMESPACE, NodeId};

use super::explain::node_summary;
use crate::{
    api::{HostView, Reader},
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Node,
    Alloc,
    Job,
    Volume,
}

/// `None` in standalone mode.
pub fn answer(request: &RequestContext, subject: Subject, id: &str) -> Option<ApiResult> {
    let may_see = |waiter: &_| request.access.can_see(waiter);
    let mut view = HostView::new(request.context(), &request.state())?;
    view.reader = Reader::operator(&may_see);
    Some(reply(request, view, subject, id))
}

fn reply(request: &RequestContext, view: HostView<'_>, subject: Subject, id: &str) -> ApiResult {
    if subject != Subject::Node {
        // All of a host's work is in the default namespace.
        request.access.require(DEFAULT_NAMESPACE)?;
    }
    let (kind, summary, waits) = match subject {
        Subject::Node => ("node", summary_of_node(&view, id), view.explain_node(id)?),
        Subject::Alloc => ("alloc", "an allocation of the host's".into(), view.explain_alloc(id)?),
        Subject::Job => ("job", "a group of the host's".into(), view.explain_group(id)?),
        Subject::Volume => ("volume", "a volume of the host's".into(), view.explain_volume(id)?),
    };
    let body = json!({ "Kind": kind, "ID": id, "Name": id, "Summary": summary, "Waits": waits });
    json(body, request.state().index())
}

fn summary_of_node(view: &HostView<'_>, id: &str) -> String {
    match view.state.node(NodeId::named(id)) {
        Some(node) => node_summary(&view.state, node),
        None => "no observation describes it".into(),
    }
}
