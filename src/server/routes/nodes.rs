//! `/v1/nodes` and `/v1/node/{id}`.

use std::time::Duration;

use axum::extract::Path;
use serde_json::json;
use unmoor_state::{
    command::Command,
    drain::DrainCommand,
    liveness::NodeCommand,
    model::{Deadline, DrainSpec, Node, NodeId, Refusal, State, Topic, limits},
};

use super::truncated_names;
use crate::{
    api::{Error, lookup},
    server::{
        listing::listing,
        reply::{ApiResult, json},
        request::RequestContext,
        unsupported,
    },
    text::flattened,
    wire::nomad::{self, Fields},
};

fn find(request: &RequestContext, typed: &str, shortest: usize) -> Result<NodeId, Error> {
    let found = lookup::node(&request.state(), typed, shortest);
    // Nomad's routes for node pools look like those of a node named "pool" or "pools".
    found.map(|node| node.id).map_err(|error| unsupported::feature_at(request.query.path()).unwrap_or(error))
}

/// The reply's index is this command's. What an actor does next has a later one, so a monitor that
/// starts from it misses nothing.
async fn write(request: &RequestContext, command: Command) -> ApiResult {
    let reason = match &command {
        // That is where `nomad node drain -m` puts it.
        Command::Drain(DrainCommand::Start { meta, .. } | DrainCommand::Cancel { meta, .. }) => {
            meta.get("message")
        }
        _ => None,
    };
    let audit = request.audit(reason.map(|text| flattened(text, limits::TEXT_BYTES)).as_deref());
    let outcome = request.writer().try_submit(command.audited(audit)).await?;
    let index = outcome.index;
    json(
        json!({ "EvalIDs": outcome.evals, "EvalCreateIndex": index, "NodeModifyIndex": index, "Index": index }),
        index,
    )
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Nodes).await?;
    truncated_names::check_prefix(&request, &state)?;
    let with_resources = request.query.flag("resources")?;
    let with_os = request.query.flag("os")?;
    let show = move |state: &State, node: &Node| {
        let mut stub = nomad::node_stub(state, node);
        if with_resources {
            stub = nomad::merged(stub, nomad::node_resources(node));
        }
        if with_os {
            stub = nomad::merged(stub, nomad::node_os(node));
        }
        stub
    };
    let nodes = request.query.id_range::<NodeId>().into_iter().flat_map(|ids| state.nodes(ids));
    request.query.page(&state, index, nodes, |node| node.id, show)
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let id = find(&request, &id, lookup::SHORT_PREFIX)?;
    let (state, index) = request.blocking().read(Topic::Node(id)).await?;
    json(nomad::node(&state, state.node(id).ok_or(Refusal::NoSuchNode(id)).map_err(Error::refused)?), index)
}

pub async fn allocations(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let id = find(&request, &id, lookup::SHORT_PREFIX)?;
    let (state, index) = request.blocking().read(Topic::NodeAllocs(id)).await?;
    let allocs = state.allocs_on(id).filter(|alloc| request.access.allows(&alloc.job.namespace));
    listing(&state, index, allocs, nomad::alloc)
}

pub async fn drain(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let node = find(&request, &id, lookup::CAREFUL_PREFIX)?;
    let command = Fields::read(request.body.json()?, |body| {
        body.ignore(&["NodeID", "Region", "Namespace", "SecretID"]);
        let meta = body.labels("Meta");
        // The CLI sends `MarkEligible` with a new drain too, where it means nothing.
        let mark_eligible = body.flag("MarkEligible").unwrap_or(false);
        let Some(mut spec) = body.object("DrainSpec") else {
            return Command::Drain(DrainCommand::Cancel {
                node,
                mark_eligible,
                meta,
                by: request.access.caller.accessor(),
            });
        };
        let deadline = match spec.integer("Deadline").unwrap_or(0) {
            0 => Deadline::Never,
            ..0 => Deadline::Now,
            nanos => Deadline::After(Duration::from_nanos(nanos.unsigned_abs())),
        };
        let ignore_system_jobs = spec.flag("IgnoreSystemJobs").unwrap_or(false);
        Command::Drain(DrainCommand::Start {
            node,
            spec: DrainSpec { deadline, ignore_system_jobs },
            meta,
            by: request.access.caller.accessor(),
        })
    })?;
    write(&request, command).await
}

pub async fn eligibility(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let node = find(&request, &id, lookup::CAREFUL_PREFIX)?;
    let eligible = Fields::read(request.body.json()?, |body| {
        body.ignore(&["NodeID", "Region", "Namespace", "SecretID"]);
        body.choice("Eligibility", &[("eligible", true), ("ineligible", false)])
    })?;
    let eligible = eligible
        .ok_or_else(|| Error::invalid("Eligibility is missing; give \"eligible\" or \"ineligible\""))?;
    write(&request, Command::Node(NodeCommand::SetEligibility { node, eligible })).await
}

pub async fn evaluate(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    write(
        &request,
        Command::Node(NodeCommand::Evaluate { node: find(&request, &id, lookup::CAREFUL_PREFIX)? }),
    )
    .await
}

pub async fn purge(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let node = find(&request, &id, lookup::CAREFUL_PREFIX)?;
    write(&request, Command::Node(NodeCommand::Purge { node })).await
}
