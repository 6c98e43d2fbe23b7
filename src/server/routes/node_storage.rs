//! The part of the node protocol that is about volumes: claims, and calls to plugins.

use std::time::Duration;

use axum::extract::Path;
use serde_json::json;
use tokio::time::Instant;
use unmoor_state::{
    explain::explain_claiming,
    model::{ClaimConflict, Wait},
    volume::{Admission, admission, claimant},
};

use crate::{
    api::{Error, ErrorKind, StorageAnswer, StorageCall},
    server::{
        assignment::grant,
        call::Call,
        reply::{Answer, json},
    },
    wire::protocol::{ClaimRequest, HandedCall, Nanos},
};

/// How long a claim waits for its attach, unless the request gives `wait`.
const ATTACH_WAIT: Duration = Duration::from_secs(30);

/// With `wait`, it also waits for another holder to let go.
pub async fn claim(call: Call) -> Answer {
    let (node, context, wait) = (call.node()?, call.context(), call.wait()?);
    let ClaimRequest { alloc_id, volume_id } = call.typed_body()?;
    let limit = Instant::now() + wait.unwrap_or(ATTACH_WAIT);
    let outcome = call.before(limit, context.claim(node, alloc_id, &volume_id, wait.is_some())).await;
    let state = outcome.transpose().map_err(Error::unsubmitted)?.flatten().unwrap_or_else(|| call.state());
    let (alloc, key, request) = claimant(&state, node, alloc_id, &volume_id).map_err(Error::refused)?;
    let start = match admission(&state, alloc, &key, request, context.clock.now()) {
        Admission::Granted => return json(grant(&state, alloc, &key, request), state.index()),
        Admission::Barred(ClaimConflict::Held { .. }) => "volume max claims reached: ",
        _ => "",
    };
    let why = explain_claiming(
        &state,
        alloc,
        &key,
        request,
        &|plugin| context.claim_rules(plugin),
        context.clock.now(),
    );
    Err(Error::new(
        ErrorKind::Conflict,
        format!("{start}{}", why.unwrap_or(Wait::InHand).text(state.clock_offset())),
    ))
}

pub async fn calls(call: Call) -> Answer {
    let (node, began) = (call.node()?, Instant::now());
    if call.flag("restarted")? {
        call.context().forget_calls(node);
    }
    let fetched = call.at_most(call.context().fetch_calls(node)).await?.unwrap_or_default();
    call.node()?;
    let held = Nanos::of(began.elapsed());
    let handed =
        fetched.iter().map(|it| HandedCall { id: it.id, term: it.term, held, call: StorageCall::of(it) });
    json(handed.collect::<Vec<_>>(), call.state().index())
}

pub async fn answer(Path((_, call_id)): Path<(String, String)>, call: Call) -> Answer {
    let (node, answer) = (call.node()?, call.typed_body::<StorageAnswer>()?);
    if let Ok(call_id) = call_id.parse() {
        call.context().answer_call(node, call_id, answer.checked());
    }
    json(json!({}), call.state().index())
}
