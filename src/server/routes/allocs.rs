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
        call::Call,
        listing::ByAge,
        reply::{Answer, json},
    },
    wire::nomad,
};

pub fn find<'s>(call: &Call, state: &'s State, typed: &str) -> Result<&'s Arc<Alloc>, Error> {
    call.find(
        "alloc",
        typed,
        |ids: RangeInclusive<AllocId>| state.allocs(ids),
        |alloc| (&alloc.job.namespace, format!("{} ({})", alloc.id, alloc.name())),
    )
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Allocs).await?;
    let allocs = call
        .id_range::<AllocId>()
        .into_iter()
        .flat_map(|ids| state.allocs(ids))
        .filter(|alloc| call.lists(&alloc.job.namespace));
    let with_resources = call.flag("resources")?;
    let with_task_states = call.optional_flag("task_states")?.unwrap_or(true);
    let show = |alloc: &Arc<Alloc>| {
        let mut stub = nomad::alloc_stub(&state, alloc);
        if with_resources {
            stub["AllocatedResources"] = nomad::allocated_resources(&state, alloc);
        }
        if !with_task_states {
            stub["TaskStates"] = Value::Null;
        }
        stub
    };
    call.page_by_age(index, allocs, |alloc| ByAge { create_index: alloc.create_index, id: alloc.id.0 }, show)
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Alloc(find(&call, &call.state(), &id)?.id)).await?;
    json(nomad::alloc(&state, find(&call, &state, &id)?), index)
}

pub async fn stop(Path(id): Path<String>, call: Call) -> Answer {
    lookup::require_careful_prefix("alloc", &id)?;
    let (alloc, skip_shutdown_delay) = (find(&call, &call.state(), &id)?.id, call.flag("no_shutdown_delay")?);
    let outcome = call.write(Command::Job(JobCommand::StopAlloc { alloc, skip_shutdown_delay })).await?;
    json(json!({ "EvalID": outcome.evals.first(), "Index": outcome.index }), outcome.index)
}
