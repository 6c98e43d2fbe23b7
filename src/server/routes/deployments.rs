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
        listing::listing,
        reply::{ApiResult, json},
        request::{ByAge, RequestContext},
    },
    wire::nomad,
};

fn find<'s>(request: &RequestContext, state: &'s State, typed: &str) -> Result<&'s Arc<Deployment>, Error> {
    request.access.find(
        "deployment",
        typed,
        |ids: RangeInclusive<DeploymentId>| state.deployments(ids),
        |deployment| &deployment.job.namespace,
        |deployment| deployment.id.to_string(),
    )
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Deployments).await?;
    let all = request.query.id_range::<DeploymentId>().into_iter().flat_map(|ids| state.deployments(ids));
    request.query.page_by_age(
        &state,
        index,
        all.filter(|deployment| request.lists_namespace(&deployment.job.namespace)),
        |deployment| ByAge { create_index: deployment.create_index, id: deployment.id.0 },
        nomad::deployment,
    )
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index) =
        request.blocking().read(Topic::Deployment(find(&request, &request.state(), &id)?.id)).await?;
    json(nomad::deployment(&state, find(&request, &state, &id)?), index)
}

pub async fn allocations(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let deployment = find(&request, &request.state(), &id)?.clone();
    let (state, index) = request.blocking().read(Topic::Job(deployment.job.clone())).await?;
    let allocs = state.allocs_of(&deployment.job).filter(|alloc| alloc.revision == deployment.revision);
    listing(&state, index, allocs, nomad::alloc_stub)
}

pub async fn fail(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    lookup::require_careful_prefix("deployment", &id)?;
    let deployment = find(&request, &request.state(), &id)?.id;
    let outcome =
        request.writer().try_submit(Command::Job(JobCommand::FailDeployment { deployment })).await?;
    let reverted_to = match request.state().deployment(deployment).map(|deployment| deployment.status) {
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
async fn history(request: &RequestContext, id: &str) -> Result<(Vec<Arc<Deployment>>, Index), Error> {
    let key = request.query.job_key(id);
    let (state, index) = request.blocking().read(Topic::Job(key.clone())).await?;
    let born = jobs::find(&state, &key)?.create_index;
    let since = if request.query.flag("all")? { 0 } else { born };
    Ok((
        state.deployments_of(&key).take_while(|deployment| deployment.revision >= since).cloned().collect(),
        index,
    ))
}

pub async fn latest(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (all, index) = history(&request, &id).await?;
    let state = request.state();
    json(all.first().map(|deployment| nomad::deployment(&state, deployment)), index)
}

pub async fn of_job(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (all, index) = history(&request, &id).await?;
    let state = request.state();
    json(all.iter().map(|deployment| nomad::deployment(&state, deployment)).collect::<Vec<Value>>(), index)
}
