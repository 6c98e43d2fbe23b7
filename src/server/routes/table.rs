//! Every route, with the permission that it requires. There is no other way to add one.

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
use crate::server::access::{Capabilities, MOUNT_VOLUME, Permission::*, READ_JOB, READ_VOLUME};

const NODE_READ: Permission = Area(Node, Read);
const NODE_WRITE: Permission = Area(Node, Write);
pub(super) const PLUGIN_READ: Permission = Area(Plugin, Read);
const REGISTER: Capabilities = &["submit-job", "register-job"];
const LIST_VOLUMES: Capabilities = &["csi-list-volume", "csi-read-volume", "csi-mount-volume", "list-jobs"];
const WRITE_VOLUME: Capabilities = &["csi-write-volume"];

pub struct Route {
    #[cfg(test)]
    pub method: Method,
    pub path: &'static str,
    pub rules: RouteRules,
    pub(super) handler: MethodRouter<Arc<Api>>,
}

fn route<T: 'static>(
    method: Method,
    path: &'static str,
    permission: Permission,
    handler: impl Handler<T, Arc<Api>>,
) -> Route {
    let served_by = if method == Method::GET { ServedBy::LeaderUnlessStale } else { ServedBy::Leader };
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
        rules: RouteRules { permission, served_by, is_rate_limited: true },
        handler: on(filter, handler),
    }
}

impl Route {
    fn served_by(mut self, served_by: ServedBy) -> Self {
        self.rules.served_by = served_by;
        self
    }

    fn without_rate_limit(mut self) -> Self {
        self.rules.is_rate_limited = false;
        self
    }
}

#[rustfmt::skip]
pub fn routes() -> Vec<Route> {
    vec![
        route(Method::GET, "/v1/jobs", InQueryNamespace(&["list-jobs"]), jobs::list),
        route(Method::PUT, "/v1/jobs", InRecordNamespace(REGISTER), jobs::register),
        route(Method::PUT, "/v1/validate/job", InRecordNamespace(READ_JOB), jobs::validate),
        route(Method::GET, "/v1/job/{id}", InQueryNamespace(READ_JOB), jobs::show),
        route(Method::PUT, "/v1/job/{id}", InRecordNamespace(REGISTER), jobs::update),
        route(Method::DELETE, "/v1/job/{id}", InQueryNamespace(&["submit-job", "deregister-job", "purge-job"]), jobs::stop),
        route(Method::GET, "/v1/job/{id}/allocations", InQueryNamespace(READ_JOB), jobs::allocations),
        route(Method::GET, "/v1/job/{id}/evaluations", InQueryNamespace(READ_JOB), jobs::evaluations),
        route(Method::GET, "/v1/job/{id}/summary", InQueryNamespace(READ_JOB), jobs::summary),
        route(Method::GET, "/v1/job/{id}/versions", InQueryNamespace(READ_JOB), jobs::versions),
        route(Method::GET, "/v1/job/{id}/submission", InQueryNamespace(READ_JOB), jobs::submission),
        route(Method::GET, "/v1/job/{id}/deployment", InQueryNamespace(READ_JOB), deployments::latest),
        route(Method::GET, "/v1/job/{id}/deployments", InQueryNamespace(READ_JOB), deployments::of_job),
        route(Method::PUT, "/v1/job/{id}/evaluate", InQueryNamespace(&["submit-job", "evaluate-job"]), jobs::evaluate),
        route(Method::GET, "/v1/nodes", NODE_READ, nodes::list),
        route(Method::GET, "/v1/node/{id}", NODE_READ, nodes::show),
        route(Method::GET, "/v1/node/{id}/allocations", NODE_READ, nodes::allocations),
        route(Method::PUT, "/v1/node/{id}/drain", NODE_WRITE, nodes::drain),
        route(Method::PUT, "/v1/node/{id}/eligibility", NODE_WRITE, nodes::eligibility),
        route(Method::PUT, "/v1/node/{id}/evaluate", NODE_WRITE, nodes::evaluate),
        route(Method::PUT, "/v1/node/{id}/purge", NODE_WRITE, nodes::purge),
        route(Method::GET, "/v1/allocations", InQueryNamespace(READ_JOB), allocs::list),
        route(Method::GET, "/v1/allocation/{id}", InRecordNamespace(READ_JOB), allocs::show),
        route(Method::PUT, "/v1/allocation/{id}/stop", InRecordNamespace(&["alloc-lifecycle"]), allocs::stop),
        route(Method::GET, "/v1/evaluations", InQueryNamespace(READ_JOB), evals::list),
        route(Method::GET, "/v1/evaluation/{id}", InRecordNamespace(READ_JOB), evals::show),
        route(Method::GET, "/v1/evaluation/{id}/allocations", InRecordNamespace(READ_JOB), evals::allocations),
        route(Method::GET, "/v1/deployments", InQueryNamespace(READ_JOB), deployments::list),
        route(Method::GET, "/v1/deployment/{id}", InRecordNamespace(READ_JOB), deployments::show),
        route(Method::GET, "/v1/deployment/allocations/{id}", InRecordNamespace(READ_JOB), deployments::allocations),
        route(Method::PUT, "/v1/deployment/fail/{id}", InRecordNamespace(&["submit-job", "fail-deployment"]), deployments::fail),
        route(Method::GET, "/v1/namespaces", TokenOrAnonymous, namespaces::list),
        route(Method::PUT, "/v1/namespace", Management, namespaces::create),
        route(Method::GET, "/v1/namespace/{name}", TokenOrAnonymous, namespaces::show),
        route(Method::PUT, "/v1/namespace/{name}", Management, namespaces::update),
        route(Method::DELETE, "/v1/namespace/{name}", Management, namespaces::delete),
        route(Method::GET, "/v1/volumes", InQueryNamespace(LIST_VOLUMES), volumes::list),
        route(Method::GET, "/v1/volume/csi/{id}", InQueryNamespace(READ_VOLUME), volumes::show),
        route(Method::PUT, "/v1/volume/csi/{id}", Both(&InRecordNamespace(WRITE_VOLUME), &PLUGIN_READ), volume_provisioning::register),
        route(Method::DELETE, "/v1/volume/csi/{id}", InQueryNamespace(WRITE_VOLUME), volume_provisioning::deregister),
        route(Method::PUT, "/v1/volume/csi/{id}/create", Both(&InRecordNamespace(WRITE_VOLUME), &PLUGIN_READ), volume_provisioning::create),
        route(Method::DELETE, "/v1/volume/csi/{id}/delete", Both(&InQueryNamespace(WRITE_VOLUME), &PLUGIN_READ), volume_provisioning::delete),
        route(Method::DELETE, "/v1/volume/csi/{id}/detach", Both(&InQueryNamespace(MOUNT_VOLUME), &PLUGIN_READ), claims::detach),
        route(Method::GET, "/v1/plugins", Area(Plugin, List), plugins::list),
        route(Method::GET, "/v1/plugin/csi/{id}", PLUGIN_READ, plugins::show),
        route(Method::DELETE, "/v1/plugin/csi/{id}", Management, plugins::delete),
        route(Method::PUT, "/v1/acl/bootstrap", Public, tokens::bootstrap),
        route(Method::GET, "/v1/acl/tokens", Management, tokens::list).served_by(ServedBy::Leader),
        route(Method::PUT, "/v1/acl/token", Management, tokens::create),
        route(Method::GET, "/v1/acl/token/self", AnyToken, tokens::own).served_by(ServedBy::Leader),
        route(Method::GET, "/v1/acl/token/{id}", AnyToken, tokens::show).served_by(ServedBy::Leader),
        route(Method::PUT, "/v1/acl/token/{id}", Management, tokens::update),
        route(Method::DELETE, "/v1/acl/token/{id}", Management, tokens::delete),
        route(Method::GET, "/v1/acl/policies", AnyToken, policies::list).served_by(ServedBy::Leader),
        route(Method::GET, "/v1/acl/policy/{name}", AnyToken, policies::show).served_by(ServedBy::Leader),
        route(Method::PUT, "/v1/acl/policy/{name}", Management, policies::put),
        route(Method::DELETE, "/v1/acl/policy/{name}", Management, policies::delete),
        route(Method::PUT, "/v1/system/gc", Management, operator::collect_garbage),
        route(Method::GET, "/v1/status/leader", Public, servers::leader).served_by(ServedBy::ThisServer),
        route(Method::GET, "/v1/agent/members", NODE_READ, servers::members).served_by(ServedBy::ThisServer),
        route(Method::GET, "/v1/agent/health", Public, health::show).served_by(ServedBy::ThisServer),
        route(Method::GET, "/v1/metrics", Area(Agent, Read), metrics::show).served_by(ServedBy::ThisServer),
        route(Method::GET, "/v1/event/stream", TokenOrAnonymous, events::stream),
        route(Method::GET, "/v1/unmoor/snapshot", Operator("snapshot-save"), snapshots::save).served_by(ServedBy::Leader),
        route(Method::PUT, "/v1/unmoor/snapshot", Management, snapshots::restore),
        route(Method::GET, "/v1/unmoor/brake", NODE_READ, operator::brake),
        route(Method::PUT, "/v1/unmoor/brake/release", NODE_WRITE, operator::release_brake),
        route(Method::PUT, "/v1/unmoor/fence/{node}", NODE_WRITE, operator::fence),
        route(Method::PUT, "/v1/unmoor/volume/{id}/release", Both(&InQueryNamespace(WRITE_VOLUME), &NODE_WRITE), force_release::release),
        route(Method::GET, "/v1/unmoor/status", NODE_READ, status::show),
        route(Method::GET, "/v1/unmoor/changes", TokenOrAnonymous, changes::wait),
        route(Method::GET, "/v1/unmoor/nodes", NODE_READ, node_states::list),
        route(Method::GET, "/v1/unmoor/work", TokenOrAnonymous, work::show),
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
        route(Method::GET, "/v1/unmoor/history", NODE_READ, history::list),
        route(Method::GET, "/v1/unmoor/explain/node/{id}", NODE_READ, explain::node),
        route(Method::GET, "/v1/unmoor/explain/alloc/{id}", InRecordNamespace(READ_JOB), explain::alloc),
        route(Method::GET, "/v1/unmoor/explain/job/{id}", InQueryNamespace(READ_JOB), explain::job),
        route(Method::GET, "/v1/unmoor/explain/volume/{id}", InQueryNamespace(READ_VOLUME), explain::volume),
        route(Method::PUT, "/v1/unmoor/node/{id}", NodeJoin, node_protocol::register),
        route(Method::PUT, "/v1/unmoor/node/{id}/heartbeat", NodeSecret, node_protocol::heartbeat).without_rate_limit(),
        route(Method::GET, "/v1/unmoor/node/{id}/allocations", NodeSecret, node_protocol::assignments).served_by(ServedBy::Leader),
        route(Method::PUT, "/v1/unmoor/node/{id}/allocations", NodeSecret, node_protocol::report),
        route(Method::PUT, "/v1/unmoor/node/{id}/drain", NodeSecret, drains::start_own),
        route(Method::GET, "/v1/unmoor/node/{id}/drain", NodeSecret, drains::own_progress).served_by(ServedBy::Leader),
        route(Method::DELETE, "/v1/unmoor/node/{id}/drain", NodeSecret, drains::undo_own),
        route(Method::PUT, "/v1/unmoor/node/{id}/claims", NodeSecret, node_storage::claim),
        route(Method::GET, "/v1/unmoor/node/{id}/calls", NodeSecret, node_storage::calls).served_by(ServedBy::Leader),
        route(Method::PUT, "/v1/unmoor/node/{id}/calls/{call}", NodeSecret, node_storage::answer),
        route(Method::GET, "/ui", Public, page::index).served_by(ServedBy::ThisServer),
        route(Method::GET, "/ui/", Public, page::redirect_to_index).served_by(ServedBy::ThisServer),
        route(Method::GET, "/ui/{file}", Public, page::file).served_by(ServedBy::ThisServer),
    ]
}
