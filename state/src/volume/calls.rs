//! Storing a call before it goes out, and recording its answer.

use super::{
    attach::{is_same_step, review},
    claims::{self, attachment_to_edit},
    release::ClaimRules,
};
use crate::model::{
    Answer, Applied, AttachedNode, Attachment, AttachmentKey, CallId, CallKind, ClaimPhase, Code, Failure,
    PendingCall, PublishState, Refusal, Timestamp, Txn, VolumeKey,
};

/// How many nodes whose publish stayed in doubt are remembered for one volume.
const SUSPECTS: usize = 8;

/// Stores a call before it goes out, if it is still the one that is due.
pub(super) fn issue(
    txn: &mut Txn<'_>,
    key: &AttachmentKey,
    call: PendingCall,
    rules: &ClaimRules,
) -> Applied {
    let now = txn.now;
    let not_due = || Refusal::Stale(format!("no {} of {key} is due", call.kind));
    let mut attachment = attachment_to_edit(txn, key).ok_or_else(not_due)?;
    if review(txn, &attachment, rules, now).call != Some((call.kind, call.via)) {
        return Err(not_due());
    }
    let has_expired_publish =
        attachment.calls.iter().any(|old| old.kind == CallKind::Publish && old.expires <= now);
    if has_expired_publish {
        remember_suspect(txn, &key.volume, &attachment.site);
    }
    attachment.calls.retain(|old| now < old.expires && old.kind.is_harmful_when_late());
    attachment.calls.push(call);
    match call.kind {
        CallKind::Publish => attachment.publish_state = PublishState::Attaching,
        CallKind::Unpublish => attachment.publish_state = PublishState::Detaching,
        _ => {}
    }
    txn.set_attachment(key, Some(attachment));
    Ok(Vec::new())
}

/// Notes a node on which a publish may yet land, although its time is up.
fn remember_suspect(txn: &mut Txn<'_>, volume: &VolumeKey, site: &AttachedNode) {
    txn.edit_volume(volume, |volume| {
        volume.suspects.retain(|suspect| suspect.node != site.node);
        volume.suspects.push(site.clone());
        let excess = volume.suspects.len().saturating_sub(SUSPECTS);
        volume.suspects.drain(..excess);
    });
}

/// Records a plugin's answer. An answer to a call that is no longer stored is ignored.
pub(super) fn answered(txn: &mut Txn<'_>, key: &AttachmentKey, id: CallId, answer: &Answer) -> Applied {
    let Some(mut attachment) = attachment_to_edit(txn, key) else { return Ok(Vec::new()) };
    let Some(call) = attachment.calls.iter().find(|call| call.id == id).copied() else {
        return Ok(Vec::new());
    };
    settle_doubt(&mut attachment.calls, call, answer);
    let is_absent_here =
        answer.published_on.as_ref().is_some_and(|nodes| !nodes.contains(&attachment.site.external_id));
    let last_failure = attachment.failure.take();
    match (call.kind, answer.code, &attachment.publish_state) {
        (CallKind::Publish, Code::Ok, PublishState::Attaching) => {
            attachment.publish_state = PublishState::Attached { context: answer.context.clone() };
            grant_active_claims(txn, &mut attachment);
        }
        (CallKind::Unpublish, Code::Ok, PublishState::Detaching) => {
            attachment.publish_state = PublishState::Detached;
        }
        (CallKind::Locate, Code::Ok, PublishState::Detaching) if is_absent_here => {
            attachment.publish_state = PublishState::Detached;
        }
        (CallKind::Locate, ..) => {
            attachment.failure = last_failure.map(|failure| Failure { located: true, ..failure });
        }
        // What does not exist is not mounted. From the controller, the same code means "not known to be detached".
        (CallKind::Unmount(alloc), Code::Ok | Code::NotFound, _) => {
            attachment.unmounts.remove(&alloc);
            if let Some(claim) = attachment.claims.get_mut(&alloc) {
                claim.phase = ClaimPhase::NodeDetached;
            }
        }
        (_, Code::Ok, _) => {}
        _ => attachment.failure = Some(next_failure(last_failure, call, answer, txn.now)),
    }
    // Drivers do not agree on the code for "attached elsewhere".
    let may_be_attached_elsewhere =
        matches!(answer.code, Code::FailedPrecondition | Code::Internal | Code::Unknown);
    if call.kind == CallKind::Publish && may_be_attached_elsewhere {
        detach_suspects(txn, &attachment);
    }
    txn.set_attachment(key, Some(attachment));
    Ok(Vec::new())
}

/// The volume is attached, so each allocation that is still meant to run may mount it.
fn grant_active_claims(txn: &Txn<'_>, attachment: &mut Attachment) {
    for (&id, claim) in &mut attachment.claims {
        if txn.alloc(id).is_some_and(|alloc| alloc.is_active()) {
            claim.phase = ClaimPhase::Taken;
        }
    }
}

/// The count goes on only while the same step keeps failing.
fn next_failure(last: Option<Failure>, call: PendingCall, answer: &Answer, now: Timestamp) -> Failure {
    let earlier_failures = match last {
        Some(last) if is_same_step(last.kind, call.kind) => last.count,
        _ => 0,
    };
    Failure {
        kind: call.kind,
        via: call.via,
        code: answer.code,
        message: answer.message.clone(),
        count: earlier_failures.saturating_add(1),
        at: now,
        located: false,
        retry_now: false,
    }
}

/// Takes an answered call off the list, unless it may still land.
fn settle_doubt(calls: &mut Vec<PendingCall>, answered: PendingCall, answer: &Answer) {
    if answer.code.is_timeout() {
        return;
    }
    calls.retain(|call| call.id != answered.id);
    if answered.kind != CallKind::Publish {
        return;
    }
    // The provider never started on this call.
    if answer.was_not_sent || answer.code.is_refusal() {
        return;
    }
    // An OK ends the provider's work on the earlier tries. Another error takes their place, since it expires later.
    calls.retain(|call| !call.is_answered);
    if answer.code != Code::Ok {
        calls.push(PendingCall { is_answered: true, ..answered });
    }
}

/// The volume may be attached elsewhere. If that may be a publish of ours that landed late, it is undone.
fn detach_suspects(txn: &mut Txn<'_>, refused: &Attachment) {
    let Some(volume) = txn.volume(&refused.volume).cloned() else { return };
    for site in &volume.suspects {
        if txn.attachment(&volume.key, site.node).is_some() {
            continue;
        }
        if txn.attachment_under_other_identity(&volume.key, site.node, &site.external_id).is_some() {
            continue;
        }
        let detaching =
            claims::new_attachment(txn, &volume, site.clone(), refused.modes, PublishState::Detaching);
        txn.set_attachment(&detaching.key(), Some(detaching));
    }
}
