//! `/v1/allocations` and `/v1/allocation/{id}`.

use std::{ops::RangeInclusive, sync::Arc};

use axum::extract::Path;
use serde_json::json;
use unmoor_state::{Alloc, AllocId, Command, State, Topic};

use crate::{
    Error,
    http::{
        call::Call,
        nomad,
        reply::{Answer, json},
    },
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
        .id_range::<AllocId>()?
        .into_iter()
        .flat_map(|ids| state.allocs(ids))
        .filter(|alloc| call.lists(&alloc.job.namespace));
    call.page(index, allocs, |alloc| alloc.id.to_string(), |alloc| nomad::alloc_stub(&state, alloc))
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    let (state, index) = call.read(Topic::Alloc(find(&call, &call.state(), &id)?.id)).await?;
    json(nomad::alloc(&state, find(&call, &state, &id)?), index)
}

pub async fn stop(Path(id): Path<String>, call: Call) -> Answer {
    let (alloc, skip_shutdown_delay) = (find(&call, &call.state(), &id)?.id, call.flag("no_shutdown_delay")?);
    let outcome = call.write(Command::StopAlloc { alloc, skip_shutdown_delay }).await?;
    json(json!({ "EvalID": outcome.evals.first(), "Index": outcome.index }), outcome.index)
}
