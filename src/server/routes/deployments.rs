//! `/v1/deployments`, `/v1/deployment/{id}`, and a job's deployments.

use std::{ops::RangeInclusive, sync::Arc};

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    command::Command,
    model::{Deployment, DeploymentId, DeploymentStatus, Index, State, Topic},
    scheduler::JobCommand,
};

use super::jobs;
use crate::{
    api::{Error, lookup},
    server::{
        call::Call,
        listing::ByAge,
        reply::{Answer, json},
    },
    wire::nomad,
};

fn find<'s>(call: &Call, state: &'s State, typed: &str) -> Result<&'s Arc<Deployment>, Error> {
    call.find(
        "deployment",
        typed,
        |ids: RangeInclusive<DeploymentId>| state.deployments(ids),
        |it| (&it.job.namespace, it.id.to_string()),
    )
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Deployments).await?;
    let all = call.id_range::<DeploymentId>().into_iter().flat_map(|ids| state.deployments(ids));
    call.page_by_age(
        index,
        all.filter(|it| call.lists(&it.job.namespace)),
        |it| ByAge { create_index: it.create_index, id: it.id.0 },
        |it| nomad::deployment(&state, it),
    )
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Deployment(find(&call, &call.state(), &id)?.id)).await?;
    json(nomad::deployment(&state, find(&call, &state, &id)?), index)
}

pub async fn allocations(Path(id): Path<String>, call: Call) -> Answer {
    let deployment = find(&call, &call.state(), &id)?.clone();
    let (state, index) = call.read(Topic::Job(deployment.job.clone())).await?;
    let allocs = state.allocs_of(&deployment.job).filter(|alloc| alloc.revision == deployment.revision);
    json(allocs.map(|alloc| nomad::alloc_stub(&state, alloc)).collect::<Vec<Value>>(), index)
}

pub async fn fail(Path(id): Path<String>, call: Call) -> Answer {
    lookup::require_careful_prefix("deployment", &id)?;
    let deployment = find(&call, &call.state(), &id)?.id;
    let outcome = call.write(Command::Job(JobCommand::FailDeployment { deployment })).await?;
    let reverted_to = match call.state().deployment(deployment).map(|it| it.status) {
        Some(DeploymentStatus::Failed { reverted_to, .. }) => reverted_to,
        _ => None,
    };
    let index = outcome.index;
    json(
        json!({ "EvalID": outcome.evals.first(), "DeploymentModifyIndex": index, "RevertedJobVersion": reverted_to, "Index": index }),
        index,
    )
}

/// Newest first. Those from before the job was last purged come only with `all`.
async fn history(call: &Call, id: &str) -> Result<(Vec<Arc<Deployment>>, Index), Error> {
    let key = call.job_key(id);
    let (state, index) = call.read(Topic::Job(key.clone())).await?;
    let born = jobs::find(&state, &key)?.create_index;
    let since = if call.flag("all")? { 0 } else { born };
    Ok((state.deployments_of(&key).take_while(|it| it.revision >= since).cloned().collect(), index))
}

pub async fn latest(Path(id): Path<String>, call: Call) -> Answer {
    let (all, index) = history(&call, &id).await?;
    let state = call.state();
    json(all.first().map(|it| nomad::deployment(&state, it)), index)
}

pub async fn of_job(Path(id): Path<String>, call: Call) -> Answer {
    let (all, index) = history(&call, &id).await?;
    let state = call.state();
    json(all.iter().map(|it| nomad::deployment(&state, it)).collect::<Vec<Value>>(), index)
}
