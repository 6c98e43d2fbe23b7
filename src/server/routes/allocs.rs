//! `/v1/allocations` and `/v1/allocation/{id}`.

use std::{ops::RangeInclusive, sync::Arc};

use axum::extract::Path;
use serde_json::{Value, json};
use unmoor_state::{
    command::Command,
    model::{Alloc, AllocId, State, Topic},
    scheduler::JobCommand,
};

use crate::{
    api::{Error, lookup},
    server::{
        reply::{ApiResult, json},
        request::{ByAge, RequestContext},
    },
    wire::nomad,
};

pub fn find<'s>(request: &RequestContext, state: &'s State, typed: &str) -> Result<&'s Arc<Alloc>, Error> {
    request.access.find(
        "alloc",
        typed,
        |ids: RangeInclusive<AllocId>| state.allocs(ids),
        |alloc| &alloc.job.namespace,
        |alloc| format!("{} ({})", alloc.id, alloc.name()),
    )
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Allocs).await?;
    let allocs = request
        .query
        .id_range::<AllocId>()
        .into_iter()
        .flat_map(|ids| state.allocs(ids))
        .filter(|alloc| request.lists_namespace(&alloc.job.namespace));
    let with_resources = request.query.flag("resources")?;
    let with_task_states = request.query.optional_flag("task_states")?.unwrap_or(true);
    let show = move |state: &State, alloc: &Alloc| {
        let mut stub = nomad::alloc_stub(state, alloc);
        if with_resources {
            stub["AllocatedResources"] = nomad::allocated_resources(state, alloc);
        }
        if !with_task_states {
            stub["TaskStates"] = Value::Null;
        }
        stub
    };
    request.query.page_by_age(
        &state,
        index,
        allocs,
        |alloc| ByAge { create_index: alloc.create_index, id: alloc.id.0 },
        show,
    )
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (state, index) =
        request.blocking().read(Topic::Alloc(find(&request, &request.state(), &id)?.id)).await?;
    json(nomad::alloc(&state, find(&request, &state, &id)?), index)
}

pub async fn stop(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    lookup::require_careful_prefix("alloc", &id)?;
    let alloc = find(&request, &request.state(), &id)?.id;
    let skip_shutdown_delay = request.query.flag("no_shutdown_delay")?;
    let outcome = request
        .writer()
        .try_submit(Command::Job(JobCommand::StopAlloc { alloc, skip_shutdown_delay }))
        .await?;
    json(json!({ "EvalID": outcome.evals.first(), "Index": outcome.index }), outcome.index)
}
