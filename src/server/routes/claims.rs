//! An operator's ways to end a claim.

use axum::extract::Path;
use serde_json::json;
use tokio::time::Instant;
use unmoor_state::{
    command::Command,
    explain::explain_attachment,
    model::{
        AllocId, Attachment, AttachmentKey, CallKind, Capability, ClaimBlocker, ClaimWait, NodeId, Retry,
        State, Topic, VolumeKey, ids_starting_with,
    },
    volume::{AuditInfo, VolumeCommand},
};

use super::{truncated_names, volumes::find};
use crate::{
    api::{
        Error, ErrorKind,
        lookup::{self, Machine},
    },
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    wire::nomad::{self, Fields},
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
            if *name == *typed && typed.parse() != Ok(id) {
                truncated_names::check_name(request, state, Machine { id, name })?;
            }
            Ok(Some(id))
        }
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        Err(_) if is_id => Ok(None),
        Err(error) => Err(Error::not_found(format!("{error}; give the node's ID, from `nomad node status`"))),
    }
}

/// Whether the engine is still at work on it, with nothing new for the operator to decide.
fn is_under_way(state: &State, attachment: &Attachment, wait: &ClaimWait) -> bool {
    let can_locate = state.plugin(&attachment.plugin).is_some_and(|plugin| plugin.can(Capability::Locate));
    match &wait.blocker {
        ClaimBlocker::Failed { retry: Retry::Out { .. }, .. } => true,
        ClaimBlocker::Failed { failure, .. } => {
            failure.retry_now || (failure.kind == CallKind::Unpublish && can_locate && !failure.located)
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

async fn follow(request: &RequestContext, at: &AttachmentKey, limit: Instant) -> Progress {
    loop {
        let state = request.state();
        let Some(attachment) = state.attachment(&at.volume, at.node) else { return Progress::Done };
        let waits = waits(request, &state, at);
        let Some(first) = waits.first() else { return Progress::Done };
        let Some(busy) = waits.iter().find(|wait| is_under_way(&state, attachment, wait)) else {
            return Progress::Stuck(first.clone());
        };
        if !request.blocking().any_change(&state, &[Topic::Volume(at.volume.clone())], limit).await {
            return Progress::UnderWay(busy.clone());
        }
    }
}

fn refusal(state: &State, wait: &ClaimWait) -> Error {
    let advice =
        if wait.blocker == ClaimBlocker::InUse { "; stop its allocation, or drain the node" } else { "" };
    Error::new(
        ErrorKind::Conflict,
        format!("could not detach volume {}: {}{advice}", wait.at.volume, wait.text(state.clock_offset())),
    )
}

fn still_approved(state: &State, wait: &ClaimWait) -> Error {
    let volume = &wait.at.volume;
    let wait = wait.text(state.clock_offset());
    Error::unavailable(format!(
        "the detach of volume {volume} was accepted and goes on, but has not finished: {wait}; \
         follow it with `unmoor explain volume {}`",
        volume.arguments("--")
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

    let word = AuditInfo { by: request.access.caller.audit_name(None), reason: "nomad volume detach".into() };
    request.writer().try_submit(Command::Volume(VolumeCommand::Detach { at: at.clone(), word })).await?;
    match follow(&request, &at, Instant::now() + timeout * 2).await {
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

/// The one claim or owed detach that the request can mean.
fn target(
    state: &State,
    volume: &VolumeKey,
    node: Option<&str>,
    alloc: Option<&str>,
) -> Result<(AttachmentKey, Option<AllocId>), Error> {
    let node = node.map(|typed| lookup::machine(state, typed, lookup::CAREFUL_PREFIX)).transpose()?;
    let open = state
        .attachments_of(volume)
        .filter(|it| !it.claims.is_empty() || (it.owes_detach() && !it.overridden));
    let attachments: Vec<_> =
        open.filter(|it| node.as_ref().is_none_or(|(id, _)| *id == it.site.node)).collect();
    if let Some(typed) = alloc {
        lookup::require_careful_prefix("alloc", typed)?;
        let ids = ids_starting_with::<AllocId>(typed);
        let claims = attachments.iter().flat_map(|it| it.claims.keys().map(|id| (it.key(), Some(*id))));
        let meant = claims.filter(|(_, id)| ids.as_ref().zip(*id).is_some_and(|(ids, id)| ids.contains(&id)));
        return lookup::only("alloc", typed, meant, |(_, id)| {
            id.map(|id| id.to_string()).unwrap_or_default()
        });
    }
    match attachments[..] {
        [] => Err(Error::not_found(format!("claim not found: nothing holds volume {volume} there"))),
        [only] => Ok((only.key(), None)),
        _ => {
            let names: Vec<&str> = attachments.iter().take(10).map(|it| &*it.site.name).collect();
            Err(Error::invalid(format!(
                "volume {volume} is claimed on several nodes ({}); name a node or an allocation",
                names.join(", ")
            )))
        }
    }
}

fn risk(state: &State, attachment: &Attachment) -> String {
    let name = &attachment.site.name;
    let node = match state.node(attachment.site.node) {
        Some(node) if node.status.is_connected() => {
            format!("{name} is alive, and the disk is pulled from under whatever has it mounted there")
        }
        _ => format!("{name} is silent, but nothing proves that it has stopped writing"),
    };
    format!(
        "{node}. The next allocation gets the volume even if the detach fails, so two writers could corrupt its data."
    )
}

/// Without `Force`, it only says what would be freed and at what risk.
pub async fn release(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    let (node, alloc, force, reason, by) = Fields::read(request.body.json()?, |body| {
        (
            body.text("Node"),
            body.text("AllocID"),
            body.flag("Force").unwrap_or(false),
            body.text("Reason"),
            body.text("By"),
        )
    })?;
    let (state, context, volume) = (request.state(), request.context(), request.query.volume_key(&id));
    find(&state, &volume)?;
    let (at, alloc) = target(&state, &volume, node.as_deref(), alloc.as_deref())?;
    let attachment = state.attachment(&volume, at.node).ok_or_else(|| Error::not_found("claim not found"))?;
    let mut claims = nomad::claims(
        &state,
        [attachment].into_iter(),
        &|plugin| context.claim_rules(plugin),
        context.clock.now(),
    );
    claims.retain(|claim| alloc.is_none_or(|id| claim["AllocID"] == id.to_string()));
    let mut index = state.index();
    if force {
        let word = AuditInfo {
            by: request.access.caller.audit_name(by.as_deref()),
            reason: reason.unwrap_or_default(),
        };
        index = request
            .writer()
            .try_submit(Command::Volume(VolumeCommand::ForceRelease {
                at: at.clone(),
                alloc,
                word: word.clone(),
            }))
            .await?
            .index;
        tracing::warn!(%volume, node = &*attachment.site.name, by = word.by, reason = word.reason, "a claim was released by force");
    }
    json(
        json!({ "Released": force, "NodeID": at.node, "Claims": claims, "Risk": risk(&state, attachment) }),
        index,
    )
}
