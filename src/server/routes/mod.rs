//! The handlers. `table` says which route each serves, and what it needs.

mod allocs;
mod claims;
mod cut_names;
mod deployments;
mod drains;
mod evals;
mod events;
mod explain;
mod fencing;
mod fleet;
mod jobs;
mod metrics;
mod namespaces;
mod node_protocol;
mod node_storage;
mod nodes;
mod operator;
mod plugins;
mod policies;
mod servers;
mod snapshots;
mod status;
pub(super) mod table;
mod tokens;
mod volumes;

use std::sync::Arc;

use axum::{
    Router,
    handler::Handler,
    http::{Method, StatusCode, Uri},
    middleware::from_fn_with_state,
};

use super::{Api, access::Need, gate, guard, relay::Service, unsupported};
use crate::{api::Error, text::clipped};

/// Unless it `is_alone`, other paths are the host's.
pub(super) fn router(api: &Arc<Api>, is_alone: bool) -> Router {
    let gate = |need, service| from_fn_with_state((api.clone(), need, service), gate::admit);
    let add = |router: Router<Arc<Api>>, route: table::Route| {
        router.route(route.path, route.handler.route_layer(gate(route.need, route.service)))
    };
    let (guard, wrong_method) = (
        from_fn_with_state(api.clone(), guard::refuse_browsers),
        wrong_method.layer(gate(Need::Nothing, Service::Leader)),
    );
    let routes =
        table::routes().into_iter().fold(Router::new(), add).method_not_allowed_fallback(wrong_method);
    let routes = match is_alone {
        true => routes.fallback(no_route.layer(gate(Need::Nothing, Service::Leader))).layer(guard),
        false => routes.route_layer(guard),
    };
    routes.with_state(api.clone())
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
