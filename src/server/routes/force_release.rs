//! `/v1/unmoor/volume/{id}/release`: frees a claim without proof that its node has stopped writing.

use super::volumes::find;
use crate::{
    api::{
        Error,
        lookup::{self},
    },
    server::{
        reply::{ApiResult, json},
        request::RequestContext,
    },
    wire::nomad::{self, Fields},
};
use axum::extract::Path;
use serde_json::json;
use unmoor_state::{
    command::Command,
    model::{AllocId, Attachment, AttachmentKey, AuditInfo, State, VolumeKey, ids_starting_with},
    volume::VolumeCommand,
};

struct ReleaseRequest {
    node: Option<String>,
    alloc: Option<String>,
    force: bool,
    reason: Option<String>,
    by: Option<String>,
}

impl ReleaseRequest {
    fn read(body: &mut Fields) -> Self {
        Self {
            node: body.text("Node"),
            alloc: body.text("AllocID"),
            force: body.flag("Force").unwrap_or(false),
            reason: body.text("Reason"),
            by: body.text("By"),
        }
    }
}

fn holds_volume(attachment: &Attachment) -> bool {
    if !attachment.claims.is_empty() {
        return true;
    }
    attachment.has_pending_detach() && !attachment.overridden
}

/// The one claim or pending detach that the request can mean.
fn target(
    state: &State,
    volume: &VolumeKey,
    node: Option<&str>,
    alloc: Option<&str>,
) -> Result<(AttachmentKey, Option<AllocId>), Error> {
    let node = node.map(|typed| lookup::machine(state, typed, lookup::CAREFUL_PREFIX)).transpose()?;
    let open = state.attachments_of(volume).filter(|attachment| holds_volume(attachment));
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
    let ReleaseRequest { node, alloc, force, reason, by } =
        Fields::read(request.body.json()?, ReleaseRequest::read)?;
    let state = request.state();
    let context = request.context();
    let volume = request.query.volume_key(&id);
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
        let audit = AuditInfo {
            by: request.access.caller.audit_name(by.as_deref()),
            reason: reason.unwrap_or_default(),
        };
        index = request
            .writer()
            .try_submit(Command::Volume(VolumeCommand::ForceRelease {
                at: at.clone(),
                alloc,
                audit: audit.clone(),
            }))
            .await?
            .index;
        tracing::warn!(%volume, node = &*attachment.site.name, by = audit.by, reason = audit.reason, "a claim was released by force");
    }
    json(
        json!({ "Released": force, "NodeID": at.node, "Claims": claims, "Risk": risk(&state, attachment) }),
        index,
    )
}
