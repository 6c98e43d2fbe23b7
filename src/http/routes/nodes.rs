//! `/v1/nodes` and `/v1/node/{id}`.

use std::time::Duration;

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{Command, Deadline, DrainSpec, NodeId, Refusal, Topic};

use crate::{
    Error,
    http::{
        call::Call,
        nomad::{self, Fields},
        reply::{Answer, json},
    },
    lookup,
};

fn find(call: &Call, typed: &str) -> Result<NodeId, Error> {
    lookup::node(&call.state(), typed, lookup::SHORT_PREFIX).map(|node| node.id)
}

/// The reply's index is this command's. What an actor does next has a later one, so a monitor that
/// starts from it misses nothing.
async fn write(call: &Call, command: Command) -> Answer {
    let outcome = call.write(command).await?;
    let index = outcome.index;
    json(
        json!({ "EvalIDs": outcome.evals, "EvalCreateIndex": index, "NodeModifyIndex": index, "Index": index }),
        index,
    )
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Nodes).await?;
    let nodes = call.id_range::<NodeId>()?.into_iter().flat_map(|ids| state.nodes(ids));
    call.page(index, nodes, |node| node.id.to_string(), |node| nomad::node_stub(node))
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let id = find(&call, &id)?;
    let (state, index) = call.read(Topic::Node(id)).await?;
    json(nomad::node(state.node(id).ok_or(Refusal::NoSuchNode(id)).map_err(Error::refused)?), index)
}

pub async fn allocations(Path(id): Path<String>, call: Call) -> Answer {
    let id = find(&call, &id)?;
    let (state, index) = call.read(Topic::NodeAllocs(id)).await?;
    json(
        state
            .allocs_on(id)
            .filter(|alloc| call.may(&alloc.job.namespace))
            .map(|alloc| nomad::alloc(&state, alloc))
            .collect::<Vec<Value>>(),
        index,
    )
}

pub async fn drain(Path(id): Path<String>, call: Call) -> Answer {
    let node = find(&call, &id)?;
    let command = Fields::read(call.body()?, |body| {
        body.ignore(&["NodeID", "Region", "Namespace", "SecretID"]);
        // The CLI sends `MarkEligible` with a new drain too, where it means nothing.
        let (meta, mark_eligible) = (body.labels("Meta"), body.flag("MarkEligible").unwrap_or(false));
        let Some(mut spec) = body.object("DrainSpec") else {
            return Command::CancelDrain { node, mark_eligible, meta, by: call.accessor() };
        };
        let deadline = match spec.integer("Deadline").unwrap_or(0) {
            0 => Deadline::Never,
            ..0 => Deadline::Now,
            nanos => Deadline::After(Duration::from_nanos(nanos.unsigned_abs())),
        };
        let ignore_system_jobs = spec.flag("IgnoreSystemJobs").unwrap_or(false);
        Command::Drain { node, spec: DrainSpec { deadline, ignore_system_jobs }, meta, by: call.accessor() }
    })?;
    write(&call, command).await
}

pub async fn eligibility(Path(id): Path<String>, call: Call) -> Answer {
    let node = find(&call, &id)?;
    let eligible = Fields::read(call.body()?, |body| {
        body.ignore(&["NodeID", "Region", "Namespace", "SecretID"]);
        body.choice("Eligibility", &[("eligible", true), ("ineligible", false)])
    })?;
    let eligible = eligible
        .ok_or_else(|| Error::invalid("Eligibility is missing; give \"eligible\" or \"ineligible\""))?;
    write(&call, Command::SetEligibility { node, eligible }).await
}

pub async fn evaluate(Path(id): Path<String>, call: Call) -> Answer {
    write(&call, Command::EvaluateNode { node: find(&call, &id)? }).await
}

pub async fn purge(Path(id): Path<String>, call: Call) -> Answer {
    let node = lookup::node(&call.state(), &id, lookup::CAREFUL_PREFIX)?.id;
    write(&call, Command::PurgeNode { node }).await
}
