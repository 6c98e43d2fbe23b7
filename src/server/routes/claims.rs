//! `/v1/volume/csi/{id}/detach`: an operator asks for a volume to be taken off a node.

use axum::extract::Path;
use serde_json::json;
use tokio::time::Instant;
use unmoor_state::{
    command::Command,
    explain::explain_attachment,
    model::{
        Attachment, AttachmentKey, AuditInfo, CallKind, Capability, ClaimBlocker, ClaimWait, NodeId, Retry,
        State, Topic, ids_starting_with,
    },
    volume::VolumeCommand,
};

use super::{truncated_names, volumes::find};
use crate::{
    api::{
        Error, ErrorKind,
        lookup::{self, Machine},
        wording::{Audience, Wording, shell::unmoor_volume},
    },
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
};

/// The node that a detach names, or `None` for an ID that nothing remembers.
fn node_to_detach(request: &RequestContext, state: &State) -> Result<Option<NodeId>, Error> {
    let typed = request
        .query
        .text("node")
        .ok_or_else(|| Error::invalid("`node` is missing; give a node's name or ID"))?;
    let is_id =
        ids_starting_with::<NodeId>(typed).is_some() && lookup::digits_in(typed) >= lookup::CAREFUL_PREFIX;
    match lookup::machine(state, typed, lookup::CAREFUL_PREFIX) {
        Ok((id, name)) => {
            let matched_by_name = *name == *typed && typed.parse() != Ok(id);
            if matched_by_name {
                truncated_names::check_name(request, state, Machine { id, name })?;
            }
            Ok(Some(id))
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        Err(_) if is_id => Ok(None),
        Err(error) => Err(Error::not_found(format!("{error}; give the node's ID, from `nomad node status`"))),
    }
}

/// Whether the engine is still working on the detach, with nothing new for the operator to decide.
fn is_under_way(state: &State, attachment: &Attachment, wait: &ClaimWait) -> bool {
    let can_locate = state.plugin(&attachment.plugin).is_some_and(|plugin| plugin.can(Capability::Locate));
    match &wait.blocker {
        ClaimBlocker::Failed { retry: Retry::Out { .. }, .. } => true,
        ClaimBlocker::Failed { failure, .. } if failure.retry_now => true,
        ClaimBlocker::Failed { failure, .. } => {
            let is_locate_due = can_locate && !failure.located;
            failure.kind == CallKind::Unpublish && is_locate_due
        }
        blocker => matches!(blocker, ClaimBlocker::Due(_) | ClaimBlocker::Unanswered { .. }),
    }
}

/// What keeps the volume on the node. Nothing, once it is off.
fn waits(request: &RequestContext, state: &State, at: &AttachmentKey) -> Vec<ClaimWait> {
    let Some(attachment) = state.attachment(&at.volume, at.node) else { return Vec::new() };
    let context = request.context();
    let reports =
        explain_attachment(state, attachment, &|plugin| context.claim_rules(plugin), context.clock.now());
    reports.into_iter().map(|report| report.wait).collect()
}

/// How a detach that was accepted has gone.
enum Progress {
    Done,
    Stuck(ClaimWait),
    /// The request's time is up, and the plugin may yet do it.
    UnderWay(ClaimWait),
}

async fn await_detach(request: &RequestContext, at: &AttachmentKey, deadline: Instant) -> Progress {
    loop {
        let state = request.state();
        let Some(attachment) = state.attachment(&at.volume, at.node) else { return Progress::Done };
        let waits = waits(request, &state, at);
        let Some(first) = waits.first() else { return Progress::Done };
        let Some(busy) = waits.iter().find(|wait| is_under_way(&state, attachment, wait)) else {
            return Progress::Stuck(first.clone());
        };
        if !request.blocking().any_change(&state, &[Topic::Volume(at.volume.clone())], deadline).await {
            return Progress::UnderWay(busy.clone());
        }
    }
}

fn refusal(state: &State, wait: &ClaimWait) -> Error {
    let advice =
        if wait.blocker == ClaimBlocker::InUse { "; stop its allocation, or drain the node" } else { "" };
    Error::new(
        ErrorKind::Conflict,
        format!(
            "could not detach volume {}: {}{advice}",
            wait.at.volume,
            Wording::new(state, Audience::Operator).claim_wait(wait)
        ),
    )
}

fn still_approved(state: &State, wait: &ClaimWait) -> Error {
    let volume = &wait.at.volume;
    let wait = Wording::new(state, Audience::Operator).claim_wait(wait);
    Error::unavailable(format!(
        "the detach of volume {volume} was accepted and goes on, but has not finished: {wait}; \
         follow it with `unmoor explain volume {}`",
        unmoor_volume(volume)
    ))
}

/// Answers once the volume is off the node. A node that does not have it needs nothing.
///
/// After a 409 no approval of the operator's is stored. After a 503 the detach may go on.
pub async fn detach(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let state = request.state();
    let volume = request.query.volume_key(&id);
    let timeout = request.context().claim_rules(&find(&state, &volume)?.spec.plugin).call_timeout;
    let holder = node_to_detach(&request, &state)?.filter(|node| state.attachment(&volume, *node).is_some());
    let Some(node) = holder else { return json(json!({ "Detached": false }), state.index()) };
    let at = AttachmentKey { volume, node };
    if let Some(in_use) = waits(&request, &state, &at).iter().find(|wait| wait.blocker == ClaimBlocker::InUse)
    {
        return Err(refusal(&state, in_use));
    }
    drop(state);

    let audit =
        AuditInfo { by: request.access.caller.audit_name(None), reason: "nomad volume detach".into() };
    request.writer().try_submit(Command::Volume(VolumeCommand::Detach { at: at.clone(), audit })).await?;
    match await_detach(&request, &at, Instant::now() + timeout * 2).await {
        Progress::Done => {}
        Progress::UnderWay(wait) => return Err(still_approved(&request.state(), &wait)),
        Progress::Stuck(wait) => {
            let withdrawal =
                request.context().store.submit(VolumeCommand::WithdrawDetach { at: at.clone() }).await;
            let state = request.state();
            // A retry may have freed the claim before the withdrawal was stored.
            let is_held = !waits(&request, &state, &at).is_empty();
            if is_held && withdrawal.is_ok() {
                return Err(refusal(&state, &wait));
            }
            if is_held {
                return Err(still_approved(&state, &wait));
            }
        }
    }
    json(json!({ "Detached": true }), request.state().index())
}
