//! Every route, with what it needs of its caller. There is no other way to add one.

use std::sync::Arc;

use axum::{
    handler::Handler,
    http::Method,
    routing::{MethodFilter, MethodRouter, on},
};
use unmoor_state::model::{
    Area::{Agent, Node, Plugin},
    Level::{List, Read, Write},
};

use super::*;
use crate::server::access::{Capabilities, MOUNT_VOLUME, Need::*, READ_JOB, READ_VOLUME};

const NODE_READ: Need = Area(Node, Read);
const NODE_WRITE: Need = Area(Node, Write);
pub(super) const PLUGIN_READ: Need = Area(Plugin, Read);
const REGISTER: Capabilities = &["submit-job", "register-job"];
const LIST_VOLUMES: Capabilities = &["csi-list-volume", "csi-read-volume", "csi-mount-volume", "list-jobs"];
const WRITE_VOLUME: Capabilities = &["csi-write-volume"];

pub struct Route {
    #[cfg(test)]
    pub method: Method,
    pub path: &'static str,
    pub need: Need,
    pub service: Service,
    pub(super) handler: MethodRouter<Arc<Api>>,
}

fn route<T: 'static>(
    method: Method,
    path: &'static str,
    need: Need,
    handler: impl Handler<T, Arc<Api>>,
) -> Route {
    let service = if method == Method::GET { Service::StaleIfAsked } else { Service::Leader };
    let filter = match method {
        Method::GET => MethodFilter::GET,
        Method::DELETE => MethodFilter::DELETE,
        // Nomad takes a write as either PUT or POST.
        _ => MethodFilter::PUT.or(MethodFilter::POST),
    };
    Route {
        #[cfg(test)]
        method,
        path,
        need,
        service,
        handler: on(filter, handler),
    }
}

impl Route {
    fn served(self, service: Service) -> Self {
        Self { service, ..self }
    }
}

#[rustfmt::skip]
pub fn routes() -> Vec<Route> {
    vec![
        route(Method::GET, "/v1/jobs", InQuery(&["list-jobs"]), jobs::list),
        route(Method::PUT, "/v1/jobs", InRecord(REGISTER), jobs::register),
        route(Method::PUT, "/v1/validate/job", InRecord(READ_JOB), jobs::validate),
        route(Method::GET, "/v1/job/{id}", InQuery(READ_JOB), jobs::show),
        route(Method::PUT, "/v1/job/{id}", InRecord(REGISTER), jobs::update),
        route(Method::DELETE, "/v1/job/{id}", InQuery(&["submit-job", "deregister-job", "purge-job"]), jobs::stop),
        route(Method::GET, "/v1/job/{id}/allocations", InQuery(READ_JOB), jobs::allocations),
        route(Method::GET, "/v1/job/{id}/evaluations", InQuery(READ_JOB), jobs::evaluations),
        route(Method::GET, "/v1/job/{id}/summary", InQuery(READ_JOB), jobs::summary),
        route(Method::GET, "/v1/job/{id}/versions", InQuery(READ_JOB), jobs::versions),
        route(Method::GET, "/v1/job/{id}/submission", InQuery(READ_JOB), jobs::submission),
        route(Method::GET, "/v1/job/{id}/deployment", InQuery(READ_JOB), deployments::latest),
        route(Method::GET, "/v1/job/{id}/deployments", InQuery(READ_JOB), deployments::of_job),
        route(Method::PUT, "/v1/job/{id}/evaluate", InQuery(&["submit-job", "evaluate-job"]), jobs::evaluate),
        route(Method::GET, "/v1/nodes", NODE_READ, nodes::list),
        route(Method::GET, "/v1/node/{id}", NODE_READ, nodes::show),
        route(Method::GET, "/v1/node/{id}/allocations", NODE_READ, nodes::allocations),
        route(Method::PUT, "/v1/node/{id}/drain", NODE_WRITE, nodes::drain),
        route(Method::PUT, "/v1/node/{id}/eligibility", NODE_WRITE, nodes::eligibility),
        route(Method::PUT, "/v1/node/{id}/evaluate", NODE_WRITE, nodes::evaluate),
        route(Method::PUT, "/v1/node/{id}/purge", NODE_WRITE, nodes::purge),
        route(Method::GET, "/v1/allocations", InQuery(READ_JOB), allocs::list),
        route(Method::GET, "/v1/allocation/{id}", InRecord(READ_JOB), allocs::show),
        route(Method::PUT, "/v1/allocation/{id}/stop", InRecord(&["alloc-lifecycle"]), allocs::stop),
        route(Method::GET, "/v1/evaluations", InQuery(READ_JOB), evals::list),
        route(Method::GET, "/v1/evaluation/{id}", InRecord(READ_JOB), evals::show),
        route(Method::GET, "/v1/evaluation/{id}/allocations", InRecord(READ_JOB), evals::allocations),
        route(Method::GET, "/v1/deployments", InQuery(READ_JOB), deployments::list),
        route(Method::GET, "/v1/deployment/{id}", InRecord(READ_JOB), deployments::show),
        route(Method::GET, "/v1/deployment/allocations/{id}", InRecord(READ_JOB), deployments::allocations),
        route(Method::PUT, "/v1/deployment/fail/{id}", InRecord(&["submit-job", "fail-deployment"]), deployments::fail),
        route(Method::GET, "/v1/namespaces", Caller, namespaces::list),
        route(Method::PUT, "/v1/namespace", Management, namespaces::create),
        route(Method::GET, "/v1/namespace/{name}", Caller, namespaces::show),
        route(Method::PUT, "/v1/namespace/{name}", Management, namespaces::update),
        route(Method::DELETE, "/v1/namespace/{name}", Management, namespaces::delete),
        route(Method::GET, "/v1/volumes", InQuery(LIST_VOLUMES), volumes::list),
        route(Method::GET, "/v1/volume/csi/{id}", InQuery(READ_VOLUME), volumes::show),
        route(Method::PUT, "/v1/volume/csi/{id}", Both(&InRecord(WRITE_VOLUME), &PLUGIN_READ), volumes::register),
        route(Method::DELETE, "/v1/volume/csi/{id}", InQuery(WRITE_VOLUME), volumes::deregister),
        route(Method::PUT, "/v1/volume/csi/{id}/create", Both(&InRecord(WRITE_VOLUME), &PLUGIN_READ), volumes::create),
        route(Method::DELETE, "/v1/volume/csi/{id}/delete", Both(&InQuery(WRITE_VOLUME), &PLUGIN_READ), volumes::delete),
        route(Method::DELETE, "/v1/volume/csi/{id}/detach", Both(&InQuery(MOUNT_VOLUME), &PLUGIN_READ), claims::detach),
        route(Method::GET, "/v1/plugins", Area(Plugin, List), plugins::list),
        route(Method::GET, "/v1/plugin/csi/{id}", PLUGIN_READ, plugins::show),
        route(Method::DELETE, "/v1/plugin/csi/{id}", Management, plugins::delete),
        route(Method::PUT, "/v1/acl/bootstrap", Nothing, tokens::bootstrap),
        route(Method::GET, "/v1/acl/tokens", Management, tokens::list).served(Service::Leader),
        route(Method::PUT, "/v1/acl/token", Management, tokens::create),
        route(Method::GET, "/v1/acl/token/self", Token, tokens::own).served(Service::Leader),
        route(Method::GET, "/v1/acl/token/{id}", Token, tokens::show).served(Service::Leader),
        route(Method::PUT, "/v1/acl/token/{id}", Management, tokens::update),
        route(Method::DELETE, "/v1/acl/token/{id}", Management, tokens::delete),
        route(Method::GET, "/v1/acl/policies", Token, policies::list).served(Service::Leader),
        route(Method::GET, "/v1/acl/policy/{name}", Token, policies::show).served(Service::Leader),
        route(Method::PUT, "/v1/acl/policy/{name}", Management, policies::put),
        route(Method::DELETE, "/v1/acl/policy/{name}", Management, policies::delete),
        route(Method::PUT, "/v1/system/gc", Management, operator::collect),
        route(Method::GET, "/v1/status/leader", Nothing, servers::leader).served(Service::Here),
        route(Method::GET, "/v1/agent/members", NODE_READ, servers::members).served(Service::Here),
        route(Method::GET, "/v1/agent/health", Nothing, operator::health).served(Service::Here),
        route(Method::GET, "/v1/metrics", Area(Agent, Read), metrics::show).served(Service::Here),
        route(Method::GET, "/v1/event/stream", Caller, events::stream),
        route(Method::GET, "/v1/unmoor/snapshot", Operator("snapshot-save"), snapshots::save).served(Service::Leader),
        route(Method::PUT, "/v1/unmoor/snapshot", Management, snapshots::restore),
        route(Method::GET, "/v1/unmoor/brake", NODE_READ, operator::brake),
        route(Method::PUT, "/v1/unmoor/brake/release", NODE_WRITE, operator::release_brake),
        route(Method::PUT, "/v1/unmoor/fence/{node}", NODE_WRITE, operator::fence),
        route(Method::PUT, "/v1/unmoor/volume/{id}/release", Both(&InQuery(WRITE_VOLUME), &NODE_WRITE), claims::release),
        route(Method::GET, "/v1/unmoor/status", NODE_READ, status::show),
        route(Method::PUT, "/v1/unmoor/drain", NODE_WRITE, drains::start),
        route(Method::GET, "/v1/unmoor/drain", NODE_READ, drains::progress),
        route(Method::DELETE, "/v1/unmoor/drain", NODE_WRITE, drains::cancel),
        route(Method::GET, "/v1/unmoor/drain/forecast", NODE_READ, drains::forecast),
        route(Method::GET, "/v1/unmoor/fleet", NODE_READ, fleet::list),
        route(Method::GET, "/v1/unmoor/fleet/{id}", NODE_READ, fleet::show),
        route(Method::PUT, "/v1/unmoor/fleet/{id}/pause", NODE_WRITE, fleet::pause),
        route(Method::PUT, "/v1/unmoor/fleet/{id}/resume", NODE_WRITE, fleet::resume),
        route(Method::PUT, "/v1/unmoor/fleet/{id}/cancel", NODE_WRITE, fleet::cancel),
        route(Method::PUT, "/v1/unmoor/fleet/{id}/step/{node}", NODE_WRITE, fleet::step),
        route(Method::GET, "/v1/unmoor/explain/node/{id}", NODE_READ, explain::node),
        route(Method::GET, "/v1/unmoor/explain/alloc/{id}", InRecord(READ_JOB), explain::alloc),
        route(Method::GET, "/v1/unmoor/explain/job/{id}", InQuery(READ_JOB), explain::job),
        route(Method::GET, "/v1/unmoor/explain/volume/{id}", InQuery(READ_VOLUME), explain::volume),
        route(Method::PUT, "/v1/unmoor/node/{id}", Joining, node_protocol::register),
        route(Method::PUT, "/v1/unmoor/node/{id}/heartbeat", OwnNode, node_protocol::heartbeat).served(Service::Heartbeat),
        route(Method::GET, "/v1/unmoor/node/{id}/allocations", OwnNode, node_protocol::assignments).served(Service::Leader),
        route(Method::PUT, "/v1/unmoor/node/{id}/allocations", OwnNode, node_protocol::report),
        route(Method::PUT, "/v1/unmoor/node/{id}/drain", OwnNode, drains::start_own),
        route(Method::GET, "/v1/unmoor/node/{id}/drain", OwnNode, drains::own_progress).served(Service::Leader),
        route(Method::DELETE, "/v1/unmoor/node/{id}/drain", OwnNode, drains::undo_own),
        route(Method::PUT, "/v1/unmoor/node/{id}/claims", OwnNode, node_storage::claim),
        route(Method::GET, "/v1/unmoor/node/{id}/calls", OwnNode, node_storage::calls).served(Service::Leader),
        route(Method::PUT, "/v1/unmoor/node/{id}/calls/{call}", OwnNode, node_storage::answer),
    ]
}
