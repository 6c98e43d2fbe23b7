//! `/v1/evaluations` and `/v1/evaluation/{id}`.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use axum::extract::Path;
use unmoor_state::model::{Eval, EvalId, EvalStatus, State, Topic};

use crate::{
    api::Error,
    server::{
        listing::listing,
        reply::{ApiResult, json},
        request::{ByAge, RequestContext},
    },
    wire::nomad,
};

/// The CLI sleeps for a second if it finds an evaluation pending, and most end within milliseconds.
const PENDING_WAIT: Duration = Duration::from_millis(100);

fn find<'s>(request: &RequestContext, state: &'s State, typed: &str) -> Result<&'s Arc<Eval>, Error> {
    request.access.find(
        "eval",
        typed,
        |ids: RangeInclusive<EvalId>| state.evals(ids),
        |eval| &eval.job.namespace,
        |eval| eval.id.to_string(),
    )
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::Evals).await?;
    let matches = |eval: &&Arc<Eval>| {
        request.lists_namespace(&eval.job.namespace)
            && request.query.text("job").is_none_or(|job| *job == *eval.job.id)
            && request.query.text("status").is_none_or(|status| status == nomad::eval_status(eval.status))
    };
    let evals =
        request.query.id_range::<EvalId>().into_iter().flat_map(|ids| state.evals(ids)).filter(matches);
    request.query.page_by_age(
        &state,
        index,
        evals,
        |eval| ByAge { create_index: eval.create_index, id: eval.id.0 },
        nomad::eval,
    )
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let asked = find(&request, &request.state(), &id)?.clone();
    if asked.status == EvalStatus::Pending && asked.wait_until.is_none() {
        let _ = tokio::time::timeout(
            PENDING_WAIT,
            request.context().store.changed(&Topic::Eval(asked.id), asked.modify_index),
        )
        .await;
    }
    let (state, index) = request.blocking().read(Topic::Eval(asked.id)).await?;
    let eval = find(&request, &state, &id)?;
    let mut body = nomad::eval(&state, eval);
    if request.query.flag("related")? {
        let related = eval.previous.into_iter().chain(eval.blocked).filter_map(|id| state.eval(id));
        body["RelatedEvals"] = related.map(|eval| nomad::eval(&state, eval)).collect();
    }
    json(body, index)
}

pub async fn allocations(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let eval = find(&request, &request.state(), &id)?.clone();
    let (state, index) = request.blocking().read(Topic::Job(eval.job.clone())).await?;
    let allocs = state.allocs_of(&eval.job).filter(|alloc| alloc.eval == eval.id);
    listing(&state, index, allocs, nomad::alloc_stub)
}
