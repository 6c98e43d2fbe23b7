//! The part of the node protocol that is about volumes: claims, and calls to plugins.

use std::time::Duration;

use axum::extract::Path;
use serde_json::json;
use tokio::time::Instant;
use unmoor_actors::OnConflict;
use unmoor_state::{
    explain::explain_claiming,
    model::{ClaimConflict, Wait},
    volume::{Admission, admission, claimant},
};

use crate::{
    api::{
        Error, ErrorKind, StorageAnswer, StorageCall,
        wording::{Audience, Wording},
    },
    server::{
        assignment::grant,
        reply::{ApiResult, json},
        request::RequestContext,
    },
    wire::protocol::{ClaimRequest, DispatchedCall, Nanos},
};

/// How long a claim waits for its attach, unless the request gives `wait`.
const ATTACH_WAIT: Duration = Duration::from_secs(30);

/// With `wait`, it also waits for another holder to let go.
pub async fn claim(request: RequestContext) -> ApiResult {
    let node = request.verify_node()?;
    let context = request.context();
    let wait = request.query.wait()?;
    let ClaimRequest { alloc_id, volume_id } = request.body.parse()?;
    let deadline = Instant::now() + wait.unwrap_or(ATTACH_WAIT);
    let on_conflict = if wait.is_some() { OnConflict::Wait } else { OnConflict::GiveUp };
    let outcome = request
        .blocking()
        .wait_until(deadline, context.nodes.claim(node, alloc_id, &volume_id, on_conflict))
        .await;
    let state = outcome.transpose().map_err(Error::unsubmitted)?.flatten().unwrap_or_else(|| request.state());
    let (alloc, key, volume_request) =
        claimant(&state, node, alloc_id, &volume_id).map_err(Error::refused)?;
    let start = match admission(&state, alloc, &key, volume_request, context.clock.now()) {
        Admission::Granted => return json(grant(&state, alloc, &key, volume_request), state.index()),
        Admission::Denied(ClaimConflict::Held { .. }) => "volume max claims reached: ",
        _ => "",
    };
    let why = explain_claiming(
        &state,
        alloc,
        &key,
        volume_request,
        &|plugin| context.claim_rules(plugin),
        context.clock.now(),
    );
    Err(Error::new(
        ErrorKind::Conflict,
        format!("{start}{}", Wording::new(&state, Audience::Operator).wait(&why.unwrap_or(Wait::Unblocked))),
    ))
}

pub async fn calls(request: RequestContext) -> ApiResult {
    let node = request.verify_node()?;
    let began = Instant::now();
    if request.query.flag("restarted")? {
        request.context().csi.forget_calls(node);
    }
    let fetched =
        request.blocking().wait_for(request.context().csi.fetch_calls(node)).await?.unwrap_or_default();
    request.verify_node()?;
    let held = Nanos::of(began.elapsed());
    let dispatched =
        fetched.iter().map(|it| DispatchedCall { id: it.id, term: it.term, held, call: StorageCall::of(it) });
    json(dispatched.collect::<Vec<_>>(), request.state().index())
}

pub async fn answer(Path((_, call_id)): Path<(String, String)>, request: RequestContext) -> ApiResult {
    let node = request.verify_node()?;
    let answer: StorageAnswer = request.body.parse()?;
    if let Ok(call_id) = call_id.parse() {
        request.context().csi.answer_call(node, call_id, answer.checked());
    }
    json(json!({}), request.state().index())
}
