//! Storing a call before it goes out, and taking in its answer.

use super::{
    attach::{is_same_step, review},
    claims,
    release::ClaimRules,
};
use crate::model::{
    Answer, Applied, Attachment, AttachmentKey, CallId, CallKind, ClaimPhase, Code, Failure, PendingCall,
    PublishState, Refusal, Txn,
};

/// How many nodes whose publish stayed in doubt are remembered for one volume.
const SUSPECTS: usize = 8;

pub(super) fn issue(
    txn: &mut Txn<'_>,
    key: &AttachmentKey,
    call: PendingCall,
    rules: &ClaimRules,
) -> Applied {
    let is_due = |old: &&std::sync::Arc<Attachment>| {
        review(txn, old, rules, txn.now).call == Some((call.kind, call.via))
    };
    let old = txn.attachment(&key.volume, key.node).filter(is_due);
    let mut attachment =
        Attachment::clone(old.ok_or_else(|| Refusal::Stale(format!("no {} of {key} is due", call.kind)))?);
    let now = txn.now;
    if attachment.calls.iter().any(|old| old.kind == CallKind::Publish && old.expires <= now) {
        txn.edit_volume(&key.volume, |volume| {
            volume.suspects.retain(|site| site.node != key.node);
            volume.suspects.drain(..volume.suspects.len().saturating_sub(SUSPECTS - 1));
            volume.suspects.push(attachment.site.clone());
        });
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

pub(super) fn answered(txn: &mut Txn<'_>, key: &AttachmentKey, id: CallId, answer: &Answer) -> Applied {
    let Some(mut attachment) = txn.attachment(&key.volume, key.node).map(|old| Attachment::clone(old)) else {
        return Ok(Vec::new());
    };
    let Some(call) = attachment.calls.iter().find(|call| call.id == id).copied() else {
        return Ok(Vec::new());
    };
    settle_doubt(&mut attachment.calls, call, answer);
    let is_absent =
        answer.published_on.as_ref().is_some_and(|nodes| !nodes.contains(&attachment.site.external_id));
    let failure = attachment.failure.take();
    match (call.kind, answer.code, &attachment.publish_state) {
        (CallKind::Publish, Code::Ok, PublishState::Attaching) => {
            attachment.publish_state = PublishState::Attached { context: answer.context.clone() };
            let waiting = attachment
                .claims
                .iter_mut()
                .filter(|(id, _)| txn.alloc(**id).is_some_and(|alloc| alloc.is_active()));
            waiting.for_each(|(_, claim)| claim.phase = ClaimPhase::Taken);
        }
        (CallKind::Unpublish, Code::Ok, PublishState::Detaching) => {
            attachment.publish_state = PublishState::Detached
        }
        (CallKind::Locate, Code::Ok, PublishState::Detaching) if is_absent => {
            attachment.publish_state = PublishState::Detached
        }
        (CallKind::Locate, ..) => {
            attachment.failure = failure.map(|failure| Failure { located: true, ..failure })
        }
        // What does not exist is not mounted. From the controller, the same code means "not known to be detached".
        (CallKind::Unmount(alloc), Code::Ok | Code::NotFound, _) => {
            attachment.unmounts.remove(&alloc);
            attachment.claims.entry(alloc).and_modify(|claim| claim.phase = ClaimPhase::NodeDetached);
        }
        (_, Code::Ok, _) => {}
        (kind, code, _) => {
            let before =
                failure.filter(|failure| is_same_step(failure.kind, kind)).map_or(0, |failure| failure.count);
            attachment.failure = Some(Failure {
                kind,
                via: call.via,
                code,
                message: answer.message.clone(),
                count: before.saturating_add(1),
                at: txn.now,
                located: false,
                retry_now: false,
            });
        }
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

/// Takes an answered call off the list, unless it may still land.
fn settle_doubt(calls: &mut Vec<PendingCall>, answered: PendingCall, answer: &Answer) {
    if answer.code.is_timeout() {
        return;
    }
    calls.retain(|call| call.id != answered.id);
    if answered.kind != CallKind::Publish || answer.was_not_sent || answer.code.is_refusal() {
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
        if txn
            .attachment(&volume.key, site.node)
            .or(txn.attachment_under_other_identity(&volume.key, site.node, &site.external_id))
            .is_none()
        {
            let owed =
                claims::new_attachment(txn, &volume, site.clone(), refused.modes, PublishState::Detaching);
            txn.set_attachment(&owed.key(), Some(owed));
        }
    }
}
