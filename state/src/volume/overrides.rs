//! An operator's overrides of the release rules: approving a detach, and releasing by force. Each is audited.

use super::{
    attach::pick_controller,
    claims::{self, attachment_to_edit},
};
use crate::model::{
    AllocId, Applied, Attachment, AttachmentKey, AuditInfo, Claim, HistoryEvent, NodeEventKind,
    OperatorOverride, Refusal, StopReason, Trigger, Txn, VolumeEvent, limits,
};

/// Asks for the claims of ended allocations on a node to be released now. No step that can be taken is skipped.
pub(super) fn detach(txn: &mut Txn<'_>, key: &AttachmentKey, audit: &AuditInfo) -> Applied {
    audit.check()?;
    if txn.volume(&key.volume).is_none() {
        return Err(Refusal::NoSuchVolume(key.volume.clone()));
    }
    let Some(mut attachment) = attachment_to_edit(txn, key) else { return Ok(Vec::new()) };
    let needs_controller = !attachment.publish_state.needs_no_detach();
    if needs_controller && pick_controller(txn, &attachment.plugin, None).is_none() {
        return Err(Refusal::Conflict(format!(
            "could not detach volume {}: plugin {} has no healthy controller; start one and ask again",
            key.volume, attachment.plugin
        )));
    }
    let approved = approve_detach(txn, &mut attachment);
    let what =
        format!("Detach of volume {} from the lost node {} approved", key.volume, attachment.site.name);
    txn.set_attachment(key, Some(attachment));
    claims::retry(txn, std::slice::from_ref(key));
    if approved > 0 {
        record_audit(txn, key, what, audit);
    }
    Ok(Vec::new())
}

/// On a lost node, approves the detach for each claim of an ended allocation. Returns how many approvals are new.
fn approve_detach(txn: &Txn<'_>, attachment: &mut Attachment) -> usize {
    if attachment.lost.is_none() {
        return 0;
    }
    let mut approved = 0;
    for (&id, claim) in &mut attachment.claims {
        let has_ended = txn.alloc(id).is_none_or(|alloc| alloc.has_ended());
        if has_ended && claim.operator_override.is_none() {
            claim.operator_override = Some(OperatorOverride::Detach);
            approved += 1;
        }
    }
    approved
}

/// Takes back the approval of a detach that failed.
pub(super) fn withdraw_detach(txn: &mut Txn<'_>, key: &AttachmentKey) -> Applied {
    let Some(mut attachment) = attachment_to_edit(txn, key) else { return Ok(Vec::new()) };
    let mut was_approved = false;
    for claim in attachment.claims.values_mut() {
        if claim.operator_override == Some(OperatorOverride::Detach) {
            claim.operator_override = None;
            was_approved = true;
        }
    }
    if !was_approved {
        return Ok(Vec::new());
    }
    let what =
        format!("Detach of volume {} from the lost node {} withdrawn", key.volume, attachment.site.name);
    let audit = AuditInfo { by: "unmoor".into(), reason: "it failed".into() };
    txn.set_attachment(key, Some(attachment));
    record_audit(txn, key, what, &audit);
    Ok(Vec::new())
}

/// Frees one claim or all on the node, whatever the plugin says. An allocation that still runs is told to stop.
pub(super) fn force_release(
    txn: &mut Txn<'_>,
    key: &AttachmentKey,
    only: Option<AllocId>,
    audit: &AuditInfo,
) -> Applied {
    audit.check()?;
    if audit.reason.trim().is_empty() {
        return Err(Refusal::Invalid(vec!["a forced release needs a reason, for the record".into()]));
    }
    let no_such_claim = || Refusal::Conflict(format!("there is no such claim on {key} any more"));
    let mut attachment = attachment_to_edit(txn, key).ok_or_else(no_such_claim)?;
    let freed: Vec<(AllocId, Claim)> = match only {
        Some(id) => vec![attachment.claims.remove_entry(&id).ok_or_else(no_such_claim)?],
        None => std::mem::take(&mut attachment.claims).into_iter().collect(),
    };
    if attachment.claims.is_empty() {
        attachment.overridden = true;
        attachment.freed_at = txn.now;
        attachment.unmounts.clear();
    }
    let what = describe_forced_release(&attachment, &freed);
    txn.set_attachment(key, Some(attachment));
    claims::retry(txn, std::slice::from_ref(key));
    record_audit(txn, key, what, audit);
    let mut evals = Vec::new();
    for (id, claim) in freed {
        if txn.alloc(id).is_some_and(|alloc| alloc.is_active()) {
            txn.edit_alloc(id, |alloc| alloc.vacate(StopReason::Operator));
            evals.extend(txn.request_eval(&claim.job, Trigger::AllocStop, Some(key.node)));
        }
    }
    Ok(evals)
}

fn describe_forced_release(attachment: &Attachment, freed: &[(AllocId, Claim)]) -> String {
    let summary = format!("Volume {} released by force on {}", attachment.volume, attachment.site.name);
    if freed.is_empty() {
        return summary;
    }
    let names: Vec<String> =
        freed.iter().map(|(id, claim)| format!("{} ({})", claim.name(), id.short())).collect();
    format!("{summary}: {}", names.join(", "))
}

/// Adds an event to the history and to the volume, and to the node unless it was purged.
fn record_audit(txn: &mut Txn<'_>, key: &AttachmentKey, what: String, audit: &AuditInfo) {
    let event = HistoryEvent::ClaimOverridden { namespace: key.volume.namespace.clone(), what: what.clone() };
    txn.record_event_by(audit, event, &[key.node], None);
    let AuditInfo { by, reason } = audit.clone();
    if let Ok(mut node) = txn.node_to_edit(key.node) {
        let event =
            NodeEventKind::ClaimOverridden { what: what.clone(), by: by.clone(), reason: reason.clone() };
        txn.note(&mut node, event);
        txn.put_node(node);
    }
    let event = VolumeEvent { at: txn.now, index: txn.index, what, by, reason };
    txn.edit_volume(&key.volume, |volume| {
        volume.events.push(event);
        let excess = volume.events.len().saturating_sub(limits::VOLUME_EVENTS);
        volume.events.drain(..excess);
    });
}
