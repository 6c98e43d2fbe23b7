//! The part of the node protocol that is about volumes: claims, and calls to plugins.

use std::time::Duration;

use axum::extract::Path;
use serde_json::json;
use tokio::time::Instant;
use unmoor_actors::SubmitError;
use unmoor_state::{
    Command, Refusal, Topic,
    plan::{Admission, admission, claimant, explain_claiming},
};

use crate::{
    Error, ErrorKind, StorageAnswer, StorageCall,
    http::{
        assignment::grant,
        call::Call,
        reply::{Answer, json},
    },
    protocol::{ClaimRequest, HandedCall, Nanos},
};

/// How long a claim waits for its attach, unless the request gives `wait`.
const ATTACH_WAIT: Duration = Duration::from_secs(30);

/// With `wait`, it also waits for another holder to let go.
pub async fn claim(call: Call) -> Answer {
    let (node, hub, wait) = (call.node()?, call.hub(), call.wait()?);
    let ClaimRequest { alloc_id, volume_id } = call.typed_body()?;
    let limit = Instant::now() + wait.unwrap_or(ATTACH_WAIT);
    loop {
        let (state, now) = (call.state(), hub.clock.now());
        let (alloc, key, request) = claimant(&state, node, alloc_id, &volume_id).map_err(Error::refused)?;
        let verdict = admission(&state, alloc, &key, request, now);
        let may_wait = match &verdict {
            Admission::Granted => return json(grant(&state, alloc, &key, request), state.index()),
            Admission::Open => {
                match hub.store.submit(Command::Claim { node, alloc: alloc_id, volume: key.id }).await {
                    Ok(_) | Err(SubmitError::Refused(Refusal::Conflict(_))) => continue,
                    Err(error) => return Err(Error::unsubmitted(error)),
                }
            }
            Admission::Reserved => true,
            Admission::Barred(_) => wait.is_some(),
        };
        let topics =
            [Topic::Volume(key.clone()), Topic::Assignments(node), Topic::Node(node), Topic::Plugins];
        if !may_wait || !call.any_change(&state, &topics, limit).await {
            let why = explain_claiming(&state, alloc, &key, request, &|plugin| hub.claim_rules(plugin), now);
            let why = why.map(|wait| wait.to_string()).unwrap_or_default();
            let start = if matches!(verdict, Admission::Barred(unmoor_state::plan::Bar::Held { .. })) {
                "volume max claims reached: "
            } else {
                ""
            };
            return Err(Error::new(ErrorKind::Conflict, format!("{start}{why}")));
        }
    }
}

pub async fn calls(call: Call) -> Answer {
    let (node, began) = (call.node()?, Instant::now());
    if call.flag("restarted")? {
        call.hub().forget_calls(node);
    }
    let fetched = call.at_most(call.hub().fetch_calls(node)).await?.unwrap_or_default();
    call.node()?;
    let held = Nanos::of(began.elapsed());
    let handed =
        fetched.iter().map(|it| HandedCall { id: it.id, term: it.term, held, call: StorageCall::of(it) });
    json(handed.collect::<Vec<_>>(), call.state().index())
}

pub async fn answer(Path((_, call_id)): Path<(String, String)>, call: Call) -> Answer {
    let (node, answer) = (call.node()?, call.typed_body::<StorageAnswer>()?);
    if let Ok(call_id) = call_id.parse() {
        call.hub().answer_call(node, call_id, answer.checked());
    }
    json(json!({}), call.state().index())
}
