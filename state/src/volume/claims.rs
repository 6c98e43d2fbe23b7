//! Taking and freeing claims, and what the loss or return of a node means for its claims.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    admission::{Admission, admission, attaches_read_only, claimant, plugin_can},
    attach::review,
    release::{ClaimRules, Release},
};
use crate::model::{
    AllocId, Applied, AttachedNode, Attachment, AttachmentKey, Capability, Claim, ClaimPhase, Modes,
    MountOptions, NodeId, NodeLoss, OperatorOverride, PublishState, Refusal, Txn, Volume, VolumeRequest,
};

/// Whether a node was still sending heartbeats when it was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LostWhile {
    /// It was purged while alive, so it may be about to register again.
    Connected,
    Disconnected,
}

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

pub(super) fn attachment_to_edit(txn: &Txn<'_>, key: &AttachmentKey) -> Option<Attachment> {
    txn.attachment(&key.volume, key.node).map(|attachment| Attachment::clone(attachment))
}

/// Stores an allocation's claim on a volume. A retry is idempotent.
pub(super) fn take(txn: &mut Txn<'_>, node: NodeId, id: AllocId, volume: &str) -> Applied {
    let (alloc, key, request) = claimant(txn, node, id, volume)?;
    match admission(txn, alloc, &key, request, txn.now) {
        Admission::Granted | Admission::Reserved => return Ok(Vec::new()),
        Admission::Denied(conflict) => return Err(Refusal::Conflict(format!("volume {key}: {conflict}"))),
        Admission::Open => {}
    }
    let volume = txn.volume(&key).ok_or_else(|| Refusal::NoSuchVolume(key.clone()))?;
    let site = attached_node(txn, volume, node)?;
    let same_machine = txn.attachment_under_other_identity(&key, node, &site.external_id).cloned();
    let mut attachment = match txn.attachment(&key, node) {
        Some(shared) if !shared.claims.is_empty() => Attachment::clone(shared),
        _ => attachment_for_first_claim(txn, volume, site, request, same_machine.as_deref()),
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
        host: None,
    };
    attachment.claims.insert(id, claim);
    if let Some(superseded) = same_machine {
        txn.set_attachment(&superseded.key(), None);
    }
    txn.set_attachment(&attachment.key(), Some(attachment));
    Ok(Vec::new())
}

fn attached_node(txn: &Txn<'_>, volume: &Volume, node: NodeId) -> Result<AttachedNode, Refusal> {
    let profile = &txn.node(node).ok_or(Refusal::NoSuchNode(node))?.profile;
    let instance = profile.node_plugin(&volume.spec.plugin);
    let external_id = instance.map(|instance| instance.external_node.clone()).unwrap_or_default();
    Ok(AttachedNode { node, name: profile.name.clone(), external_id })
}

/// Replaces the machine's unclaimed attachments, under this node's identity or another.
///
/// A detach that was still pending is dropped, but the calls whose outcome is unknown carry over.
fn attachment_for_first_claim(
    txn: &Txn<'_>,
    volume: &Volume,
    site: AttachedNode,
    request: &VolumeRequest,
    same_machine: Option<&Attachment>,
) -> Attachment {
    let same_node = txn.attachment(&volume.key, site.node).map(|attachment| &**attachment);
    let earlier: Vec<&Attachment> = same_node.into_iter().chain(same_machine).collect();
    let publish_state = if earlier.iter().any(|old| !old.publish_state.needs_no_detach()) {
        PublishState::Detaching
    } else if plugin_can(txn, volume, Capability::Attach) {
        PublishState::Detached
    } else {
        PublishState::NotNeeded
    };
    Attachment {
        mount: request.mount.or(&volume.spec.mount),
        read_only: attaches_read_only(txn, volume, request),
        calls: earlier.iter().flat_map(|old| old.calls.clone()).collect(),
        unmounts: same_node.map(|old| old.unmounts.clone()).unwrap_or_default(),
        ..new_attachment(txn, volume, site, request.modes, publish_state)
    }
}

/// Frees the claims that may be freed now, and deletes the attachment once nothing is left to do.
pub(crate) fn advance(txn: &mut Txn<'_>, key: &AttachmentKey, rules: &ClaimRules) -> Applied {
    let Some(mut attachment) = attachment_to_edit(txn, key) else { return Ok(Vec::new()) };
    for id in review(txn, &attachment, rules, txn.now).free {
        let freed = attachment.claims.remove(&id);
        if freed.is_some_and(|claim| claim.phase == ClaimPhase::Taken) {
            // It is still mounted. If the node comes back, it must unmount the volume before the detach.
            attachment.unmounts.insert(id);
        }
        attachment.freed_at = txn.now;
        if rules.release == Release::Always && attachment.lost.is_some() {
            attachment.overridden = true;
        }
    }
    if review(txn, &attachment, rules, txn.now).can_be_deleted {
        txn.set_attachment(key, None);
    } else {
        txn.set_attachment(key, Some(attachment));
    }
    Ok(Vec::new())
}

/// Lets the failed call of each of these attachments skip its backoff.
pub(crate) fn retry(txn: &mut Txn<'_>, keys: &[AttachmentKey]) {
    for key in keys {
        txn.edit_attachment(key, |attachment| {
            if let Some(failure) = &mut attachment.failure {
                failure.retry_now = true;
            }
        });
    }
}

pub(super) fn retry_all(txn: &mut Txn<'_>) -> Applied {
    let failing: Vec<AttachmentKey> = txn.failing_attachments().map(|attachment| attachment.key()).collect();
    retry(txn, &failing);
    Ok(Vec::new())
}

/// Marks the node's attachments as lost. One that is lost already keeps its earlier time.
pub(crate) fn node_lost(txn: &mut Txn<'_>, node: NodeId, lost_while: LostWhile) {
    let loss = NodeLoss { since: txn.now, was_connected: lost_while == LostWhile::Connected };
    edit_attachments_on(txn, node, |attachment| {
        if attachment.lost.is_none() {
            attachment.lost = Some(loss);
        }
    });
}

/// An operator has declared the machine powered off. That covers only the claims that are held at this moment.
pub(crate) fn node_off(txn: &mut Txn<'_>, node: NodeId) {
    node_lost(txn, node, LostWhile::Disconnected);
    edit_attachments_on(txn, node, |attachment| {
        for claim in attachment.claims.values_mut() {
            claim.operator_override = Some(OperatorOverride::Off);
        }
    });
}

/// The node is back, so it must unmount a volume before the claim is freed. Countdowns and overrides end.
pub(crate) fn node_returned(txn: &mut Txn<'_>, node: NodeId) {
    edit_attachments_on(txn, node, |attachment| {
        attachment.lost = None;
        for claim in attachment.claims.values_mut() {
            claim.operator_override = None;
        }
    });
}

fn edit_attachments_on(txn: &mut Txn<'_>, node: NodeId, change: impl Fn(&mut Attachment)) {
    let keys: Vec<AttachmentKey> = txn.attachments_on(node).map(|attachment| attachment.key()).collect();
    for key in &keys {
        txn.edit_attachment(key, &change);
    }
}
