//! Taking claims and freeing them, and what a node's fate means for its claims.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    admission::{Admission, admission, attaches_read_only, claimant},
    attach::{pick_controller, review},
    release::{ClaimRules, Release},
};
use crate::model::{
    AllocId, Applied, AttachedNode, Attachment, AttachmentKey, Capability, Checker, Claim, ClaimPhase, Modes,
    MountOptions, NodeEventKind, NodeId, NodeLoss, OperatorOverride, PublishState, Refusal, StopReason,
    Trigger, Txn, Volume, VolumeEvent, VolumeKey, limits,
};

pub(crate) fn new_attachment(
    txn: &Txn<'_>,
    volume: &Volume,
    site: AttachedNode,
    modes: Modes,
    publish_state: PublishState,
) -> Attachment {
    Attachment {
        volume: volume.key.clone(),
        site,
        plugin: volume.spec.plugin.clone(),
        modes,
        mount: MountOptions::default(),
        read_only: false,
        publish_state,
        claims: BTreeMap::new(),
        unmounts: BTreeSet::new(),
        calls: Vec::new(),
        failure: None,
        lost: None,
        overridden: false,
        epoch: txn.index,
        freed_at: txn.now,
        modified_at: txn.now,
    }
}

pub(crate) fn take(txn: &mut Txn<'_>, node: NodeId, id: AllocId, volume: &str) -> Applied {
    let (alloc, key, request) = claimant(txn, node, id, volume)?;
    match admission(txn, alloc, &key, request, txn.now) {
        Admission::Granted | Admission::Reserved => return Ok(Vec::new()),
        Admission::Denied(conflict) => return Err(Refusal::Conflict(format!("volume {key}: {conflict}"))),
        Admission::Open => {}
    }
    let volume = txn.volume(&key).ok_or_else(|| Refusal::NoSuchVolume(key.clone()))?;
    let profile = &txn.node(node).ok_or(Refusal::NoSuchNode(node))?.profile;
    let external_id =
        profile.node_plugin(&volume.spec.plugin).map(|it| it.external_node.clone()).unwrap_or_default();
    let twin = txn.attachment_under_other_identity(&key, node, &external_id).cloned();
    let mut attachment = match txn.attachment(&key, node).map(|old| Attachment::clone(old)) {
        Some(shared) if !shared.claims.is_empty() => shared,
        old => {
            let attaches =
                txn.plugin(&volume.spec.plugin).is_some_and(|plugin| plugin.can(Capability::Attach));
            // A detach that was owed to this machine is dropped, but the doubt that it left stays.
            let earlier = || old.iter().chain(twin.as_deref());
            let publish_state = match attaches {
                _ if earlier().any(|old| !old.publish_state.is_gone()) => PublishState::Detaching,
                true => PublishState::Detached,
                false => PublishState::NotNeeded,
            };
            let calls = earlier().flat_map(|old| old.calls.clone()).collect();
            let unmounts = old.map(|old| old.unmounts).unwrap_or_default();
            Attachment {
                mount: request.mount.or(&volume.spec.mount),
                read_only: attaches_read_only(txn, volume, request),
                calls,
                unmounts,
                ..new_attachment(
                    txn,
                    volume,
                    AttachedNode { node, name: profile.name.clone(), external_id },
                    request.modes,
                    publish_state,
                )
            }
        }
    };
    let claim = Claim {
        job: alloc.job.clone(),
        group: alloc.group.clone(),
        index: alloc.index,
        writes: !request.read_only,
        stage: alloc.stage().of_claims(),
        phase: if attachment.publish_state.is_usable() { ClaimPhase::Taken } else { ClaimPhase::Reserved },
        since: txn.now,
        self_fence: txn.group_of(alloc).and_then(|group| group.self_fence_time()),
        operator_override: None,
    };
    attachment.claims.insert(id, claim);
    twin.inspect(|twin| txn.set_attachment(&twin.key(), None));
    txn.set_attachment(&attachment.key(), Some(attachment));
    Ok(Vec::new())
}

/// Frees what may be freed, by the planner's word on the present state.
pub(crate) fn advance(txn: &mut Txn<'_>, key: &AttachmentKey, rules: &ClaimRules) -> Applied {
    let Some(mut attachment) = txn.attachment(&key.volume, key.node).map(|old| Attachment::clone(old)) else {
        return Ok(Vec::new());
    };
    for id in review(txn, &attachment, rules, txn.now).free {
        let was_mounted = attachment.claims.remove(&id).is_some_and(|claim| claim.phase == ClaimPhase::Taken);
        attachment.unmounts.extend(was_mounted.then_some(id));
        attachment.freed_at = txn.now;
        attachment.overridden |= rules.release == Release::Always && attachment.lost.is_some();
    }
    let is_over = review(txn, &attachment, rules, txn.now).is_over;
    txn.set_attachment(key, (!is_over).then_some(attachment));
    Ok(Vec::new())
}

pub(crate) fn retry(txn: &mut Txn<'_>, keys: &[AttachmentKey]) {
    for key in keys {
        txn.edit_attachment(key, |attachment| {
            attachment.failure.iter_mut().for_each(|failure| failure.retry_now = true)
        });
    }
}

pub(crate) fn retry_all(txn: &mut Txn<'_>) -> Applied {
    let failing: Vec<AttachmentKey> = txn.failing_attachments().map(|attachment| attachment.key()).collect();
    retry(txn, &failing);
    Ok(Vec::new())
}

fn edit_on(txn: &mut Txn<'_>, node: NodeId, change: impl Fn(&mut Attachment)) {
    for key in txn.attachments_on(node).map(|attachment| attachment.key()).collect::<Vec<_>>() {
        txn.edit_attachment(&key, &change);
    }
}

pub(crate) fn node_lost(txn: &mut Txn<'_>, node: NodeId, was_connected: bool) {
    let loss = NodeLoss { since: txn.now, was_connected };
    edit_on(txn, node, |attachment| attachment.lost = attachment.lost.or(Some(loss)));
}

/// The word covers only the claims that are held at this moment.
pub(crate) fn node_off(txn: &mut Txn<'_>, node: NodeId) {
    node_lost(txn, node, false);
    edit_on(txn, node, |attachment| {
        attachment.claims.values_mut().for_each(|claim| claim.operator_override = Some(OperatorOverride::Off))
    });
}

/// The node's own step is owed again, and no countdown or word holds any more.
pub(crate) fn node_returned(txn: &mut Txn<'_>, node: NodeId) {
    edit_on(txn, node, |attachment| {
        attachment.lost = None;
        attachment.claims.values_mut().for_each(|claim| claim.operator_override = None);
    });
}

fn record_audit(
    txn: &mut Txn<'_>,
    volume: &VolumeKey,
    node: NodeId,
    what: String,
    AuditInfo { by, reason }: &AuditInfo,
) {
    if let Ok(mut node) = txn.node_to_edit(node) {
        txn.note(
            &mut node,
            NodeEventKind::ClaimOverridden { what: what.clone(), by: by.clone(), reason: reason.clone() },
        );
        txn.put_node(node);
    }
    let event = VolumeEvent { at: txn.now, index: txn.index, what, by: by.clone(), reason: reason.clone() };
    txn.edit_volume(volume, |volume| {
        volume.events.drain(..volume.events.len().saturating_sub(limits::VOLUME_EVENTS - 1));
        volume.events.push(event);
    });
}

fn check_override(audit: &AuditInfo) -> Result<(), Refusal> {
    Refusal::unless_empty(Checker::run(|check| {
        check.text("the reason", &audit.reason, limits::TEXT_BYTES);
        check.text("the operator's name", &audit.by, limits::TEXT_BYTES);
    }))
}

/// An operator asks for the ended claims on a node to be released now. It skips no step that can be taken.
pub(crate) fn detach(txn: &mut Txn<'_>, key: &AttachmentKey, audit: &AuditInfo) -> Applied {
    check_override(audit)?;
    txn.volume(&key.volume).ok_or_else(|| Refusal::NoSuchVolume(key.volume.clone()))?;
    let Some(mut attachment) = txn.attachment(&key.volume, key.node).map(|old| Attachment::clone(old)) else {
        return Ok(Vec::new());
    };
    let needs_controller = !attachment.publish_state.is_gone();
    if needs_controller && pick_controller(txn, &attachment.plugin, None).is_none() {
        return Err(Refusal::Conflict(format!(
            "could not detach volume {}: plugin {} has no healthy controller; start one and ask again",
            key.volume, attachment.plugin
        )));
    }
    let is_new = |id: &AllocId, claim: &Claim| {
        claim.operator_override.is_none() && txn.alloc(*id).is_none_or(|alloc| alloc.has_ended())
    };
    let mut is_override = false;
    for (_, claim) in
        attachment.claims.iter_mut().filter(|(id, claim)| attachment.lost.is_some() && is_new(id, claim))
    {
        (claim.operator_override, is_override) = (Some(OperatorOverride::Detach), true);
    }
    let what =
        format!("Detach of volume {} from the lost node {} approved", key.volume, attachment.site.name);
    txn.set_attachment(key, Some(attachment));
    retry(txn, std::slice::from_ref(key));
    if is_override {
        record_audit(txn, &key.volume, key.node, what, audit);
    }
    Ok(Vec::new())
}

pub(crate) fn withdraw_detach(txn: &mut Txn<'_>, key: &AttachmentKey) -> Applied {
    let Some(old) = txn.attachment(&key.volume, key.node).cloned() else { return Ok(Vec::new()) };
    let mut attachment = Attachment::clone(&old);
    for claim in attachment.claims.values_mut() {
        if claim.operator_override == Some(OperatorOverride::Detach) {
            claim.operator_override = None;
        }
    }
    if attachment != *old {
        let what = format!("Detach of volume {} from the lost node {} withdrawn", key.volume, old.site.name);
        txn.set_attachment(key, Some(attachment));
        record_audit(
            txn,
            &key.volume,
            key.node,
            what,
            &AuditInfo { by: "unmoor".into(), reason: "it failed".into() },
        );
    }
    Ok(Vec::new())
}

/// Frees one claim or all on the node, whatever the plugin says. An allocation that still runs is told to stop.
pub(crate) fn force(
    txn: &mut Txn<'_>,
    key: &AttachmentKey,
    only: Option<AllocId>,
    audit: &AuditInfo,
) -> Applied {
    check_override(audit)?;
    if audit.reason.trim().is_empty() {
        return Err(Refusal::Invalid(vec!["a forced release needs a reason, for the record".into()]));
    }
    let old = txn
        .attachment(&key.volume, key.node)
        .filter(|old| only.is_none_or(|id| old.claims.contains_key(&id)));
    let mut attachment = Attachment::clone(
        old.ok_or_else(|| Refusal::Conflict(format!("there is no such claim on {key} any more")))?,
    );
    let freed: Vec<(AllocId, Claim)> =
        attachment.claims.extract_if(.., |id, _| only.is_none_or(|only| only == *id)).collect();
    if attachment.claims.is_empty() {
        (attachment.overridden, attachment.freed_at) = (true, txn.now);
        attachment.unmounts.clear();
    }
    let names: Vec<String> =
        freed.iter().map(|(id, claim)| format!(" {} ({})", claim.name(), id.short())).collect();
    let what = format!(
        "Volume {} released by force on {}{}{}",
        key.volume,
        attachment.site.name,
        if names.is_empty() { "" } else { ":" },
        names.join(",")
    );
    txn.set_attachment(key, Some(attachment));
    retry(txn, std::slice::from_ref(key));
    record_audit(txn, &key.volume, key.node, what, audit);
    let mut evals = Vec::new();
    for (id, claim) in freed {
        if txn.alloc(id).is_some_and(|alloc| alloc.is_active()) {
            txn.edit_alloc(id, |alloc| alloc.vacate(StopReason::Operator));
            evals.extend(txn.request_eval(&claim.job, Trigger::AllocStop, Some(key.node)));
        }
    }
    Ok(evals)
}

/// Who overrode the rules, and why.
#[derive(Clone, Debug, Default)]
pub struct AuditInfo {
    pub by: String,
    pub reason: String,
}
