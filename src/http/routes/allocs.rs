//! `/v1/allocations` and `/v1/allocation/{id}`.

use std::sync::Arc;

use axum::extract::Path;
use serde_json::json;
use unmoor_state::{Alloc, AllocId, Command, State, Topic, ids_starting_with};

use crate::{
    Error,
    http::{
        call::Call,
        nomad,
        reply::{Answer, json},
    },
    lookup,
};

pub fn find<'s>(state: &'s State, typed: &str) -> Result<&'s Arc<Alloc>, Error> {
    let matches = ids_starting_with::<AllocId>(typed).into_iter().flat_map(|ids| state.allocs(ids));
    lookup::only("alloc", typed, matches, |alloc| format!("{} ({})", alloc.id, alloc.name()))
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
    let (state, index) = call.read(Topic::Alloc(find(&call.state(), &id)?.id)).await?;
    json(nomad::alloc(&state, find(&state, &id)?), index)
}

pub async fn stop(Path(id): Path<String>, call: Call) -> Answer {
    let (alloc, skip_shutdown_delay) = (find(&call.state(), &id)?.id, call.flag("no_shutdown_delay")?);
    let outcome = call.write(Command::StopAlloc { alloc, skip_shutdown_delay }).await?;
    json(json!({ "EvalID": outcome.evals.first(), "Index": outcome.index }), outcome.index)
}
