//! The handlers. `table` says which route each serves, and which permission it requires.

mod allocs;
mod changes;
mod claims;
mod deployments;
mod drains;
mod evals;
mod events;
mod explain;
mod explain_host;
mod fencing;
mod fleet;
mod force_release;
mod health;
mod history;
mod jobs;
mod maintenance_findings;
mod metrics;
mod namespaces;
mod node_protocol;
mod node_states;
mod node_storage;
mod nodes;
mod operator;
pub(super) mod page;
mod plugins;
mod policies;
mod servers;
mod snapshots;
mod status;
pub(super) mod table;
mod tokens;
mod truncated_names;
mod volume_provisioning;
mod volumes;
mod work;

use std::sync::Arc;

pub use maintenance_findings::maintenance_findings;
#[cfg(feature = "cli")]
pub use {
    changes::{Changes, ChangesQuery},
    drains::drain_from_query,
    fleet::resume_from_query,
    history::HistoryFilter,
    node_states::{GroupBy, NodeStates},
    work::WorkSubject,
};

use axum::{
    Router,
    handler::Handler,
    http::{Method, StatusCode, Uri},
    middleware::from_fn_with_state,
};

use super::{
    Api,
    access::{Permission, browsers::refuse_browsers},
    forwarding::ServedBy,
    middleware::{RouteRules, admit},
    unsupported,
};
use crate::{api::Error, text::clipped};

/// What becomes of a request whose path has no route.
#[derive(Clone, Copy)]
pub(super) enum UnknownPaths {
    Refuse,
    /// The router is merged into a host's own.
    LeaveToHost,
}

const FALLBACK_RULES: RouteRules =
    RouteRules { permission: Permission::Public, served_by: ServedBy::Leader, is_rate_limited: true };

pub(super) fn router(api: &Arc<Api>, unknown_paths: UnknownPaths) -> Router {
    let admission = |rules: RouteRules| from_fn_with_state((api.clone(), rules), admit);
    let mut router = Router::new();
    let has_page = api.endpoint.settings.load().config.http.ui;
    for route in table::routes().into_iter().filter(|route| has_page || !route.path.starts_with("/ui")) {
        router = router.route(route.path, route.handler.route_layer(admission(route.rules)));
    }
    router = router.method_not_allowed_fallback(wrong_method.layer(admission(FALLBACK_RULES)));
    let browser_check = from_fn_with_state(api.endpoint.clone(), refuse_browsers);
    router = match unknown_paths {
        UnknownPaths::Refuse => {
            router.fallback(no_route.layer(admission(FALLBACK_RULES))).layer(browser_check)
        }
        UnknownPaths::LeaveToHost => router.route_layer(browser_check),
    };
    router.with_state(api.clone())
}

async fn no_route(uri: Uri) -> Error {
    unsupported::path(uri.path())
}

async fn wrong_method(method: Method, uri: Uri) -> (StatusCode, String) {
    let message = match unsupported::feature_at(uri.path()) {
        Some(feature) => feature.to_string(),
        None => format!("{} does not take {method}; see the Allow header", clipped(uri.path(), 256)),
    };
    (StatusCode::METHOD_NOT_ALLOWED, message)
}
