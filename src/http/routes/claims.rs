//! An operator's ways to end a claim.

use axum::extract::Path;
use serde_json::json;
use tokio::time::Instant;
use unmoor_state::{
    AllocId, Attachment, AttachmentKey, CallKind, Capability, Command, Override, State, Topic, VolumeKey,
    ids_starting_with,
    plan::{ClaimWait, Retry, Snag, explain_attachment},
};

use super::volumes::find;
use crate::{
    Error, ErrorKind,
    http::{
        call::Call,
        nomad::{self, Fields},
        reply::{Answer, json},
    },
    lookup,
};

fn attachment_on(state: &State, volume: &VolumeKey, typed: &str) -> Result<AttachmentKey, Error> {
    let (node, _) = lookup::site(
        state.attachments_of(volume).map(|attachment| &attachment.site),
        typed,
        lookup::SHORT_PREFIX,
    )?;
    Ok(AttachmentKey { volume: volume.clone(), node })
}

/// Whether the engine is still at work on it, with nothing new for the operator to decide.
fn is_under_way(state: &State, attachment: &Attachment, wait: &ClaimWait) -> bool {
    let can_locate = state.plugin(&attachment.plugin).is_some_and(|plugin| plugin.can(Capability::Locate));
    match &wait.snag {
        Snag::Failed { retry: Retry::Out { .. }, .. } => true,
        Snag::Failed { failure, .. } => {
            failure.retry_now || (failure.kind == CallKind::Unpublish && can_locate && !failure.located)
        }
        snag => matches!(snag, Snag::Due(_) | Snag::Unanswered { .. }),
    }
}

/// Answers once the volume is off the node, or says what keeps it there. A node that does not have it needs nothing.
pub async fn detach(Path(id): Path<String>, call: Call) -> Answer {
    let (hub, volume) = (call.hub(), call.volume_key(&id));
    let timeout = hub.claim_rules(&find(&call.state(), &volume)?.spec.plugin).call_timeout;
    let typed =
        call.text("node").ok_or_else(|| Error::invalid("`node` is missing; give a node's name or ID"))?;
    let at = match attachment_on(&call.state(), &volume, typed) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            return json(json!({ "Detached": false }), call.state().index());
        }
        at => at?,
    };
    let word = Override { by: call.caller.name(None), reason: "nomad volume detach".into() };
    call.write(Command::Detach { at: at.clone(), word }).await?;
    let limit = Instant::now() + timeout * 2;
    loop {
        let state = call.state();
        let Some(attachment) = state.attachment(&volume, at.node) else { break };
        let reports =
            explain_attachment(&state, attachment, &|plugin| hub.claim_rules(plugin), hub.clock.now());
        let Some(first) = reports.first() else { break };
        let is_busy = reports.iter().any(|report| is_under_way(&state, attachment, &report.wait));
        if !is_busy || !call.any_change(&state, &[Topic::Volume(volume.clone())], limit).await {
            let advice =
                if first.wait.snag == Snag::InUse { "; stop its allocation, or drain the node" } else { "" };
            return Err(Error::new(
                ErrorKind::Conflict,
                format!("could not detach volume {volume}: {}{advice}", first.wait),
            ));
        }
    }
    json(json!({ "Detached": true }), call.state().index())
}

/// The one claim or owed detach that the request can mean.
fn target(
    state: &State,
    volume: &VolumeKey,
    node: Option<&str>,
    alloc: Option<&str>,
) -> Result<(AttachmentKey, Option<AllocId>), Error> {
    let node = node.map(|typed| attachment_on(state, volume, typed)).transpose()?;
    let open = state
        .attachments_of(volume)
        .filter(|it| !it.claims.is_empty() || (it.owes_detach() && !it.overridden));
    let attachments: Vec<_> =
        open.filter(|it| node.as_ref().is_none_or(|at| at.node == it.site.node)).collect();
    if let Some(typed) = alloc {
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
        Some(node) if node.status.is_heard() => {
            format!("{name} is alive, and the disk is pulled from under whatever has it mounted there")
        }
        _ => format!("{name} is silent, but nothing proves that it has stopped writing"),
    };
    format!(
        "{node}. The next allocation gets the volume even if the detach fails, so two writers could corrupt its data."
    )
}

/// Without `Force`, it only says what would be freed and at what risk.
pub async fn release(Path(id): Path<String>, call: Call) -> Answer {
    let (node, alloc, force, reason, by) = Fields::read(call.body()?, |body| {
        (
            body.text("Node"),
            body.text("AllocID"),
            body.flag("Force").unwrap_or(false),
            body.text("Reason"),
            body.text("By"),
        )
    })?;
    let (state, hub, volume) = (call.state(), call.hub(), call.volume_key(&id));
    find(&state, &volume)?;
    let (at, alloc) = target(&state, &volume, node.as_deref(), alloc.as_deref())?;
    let attachment = state.attachment(&volume, at.node).ok_or_else(|| Error::not_found("claim not found"))?;
    let mut claims =
        nomad::claims(&state, [attachment].into_iter(), &|plugin| hub.claim_rules(plugin), hub.clock.now());
    claims.retain(|claim| alloc.is_none_or(|id| claim["AllocID"] == id.to_string()));
    let mut index = state.index();
    if force {
        let word = Override { by: call.caller.name(by.as_deref()), reason: reason.unwrap_or_default() };
        index = call.write(Command::ForceRelease { at: at.clone(), alloc, word: word.clone() }).await?.index;
        tracing::warn!(%volume, node = &*attachment.site.name, by = word.by, reason = word.reason, "a claim was released by force");
    }
    json(
        json!({ "Released": force, "NodeID": at.node, "Claims": claims, "Risk": risk(&state, attachment) }),
        index,
    )
}
