//! Why a claim is not free, and why an allocation has not got its volume.

use crate::{
    model::{
        Alloc, AllocId, Attachment, Claim, ClaimBlocker, ClaimConflict, ClaimPhase, ClaimWait, Holder,
        PublishState, State, Timestamp, VolumeKey, VolumeRequest, Wait,
    },
    volume::{Admission, ClaimRules, admission, review},
};

/// Gives the settings for a plugin.
pub type RulesFor<'a> = &'a dyn Fn(&str) -> ClaimRules;

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimReport {
    /// `None` for a pending detach with no claim left.
    pub claim: Option<(AllocId, Claim)>,
    pub wait: ClaimWait,
}

impl ClaimReport {
    /// When the present wait began.
    pub fn since(&self, state: &State, attachment: &Attachment) -> Timestamp {
        let Some((id, claim)) = &self.claim else { return attachment.freed_at };
        let leaving = state.alloc(*id).filter(|alloc| !alloc.is_active() || alloc.observed.unknown.is_some());
        let left_at = leaving.map(|alloc| alloc.observed.ended_at.unwrap_or(alloc.modified_at));
        let lost_at = attachment.lost.map(|loss| loss.since);
        [lost_at, left_at].into_iter().flatten().min().unwrap_or(claim.since)
    }

    /// The allocation whose claim this is.
    pub fn alloc(&self) -> Option<AllocId> {
        self.claim.as_ref().map(|(id, _)| *id)
    }
}

fn holder(attachment: &Attachment, claim: &Claim) -> Holder {
    match claim.phase {
        ClaimPhase::NodeDetached => Holder::Finished,
        // The node was never given the volume, and the attach is being undone.
        ClaimPhase::Reserved if attachment.publish_state == PublishState::Detaching => Holder::Finished,
        _ if attachment.lost.is_some() => Holder::Lost,
        _ => Holder::Live,
    }
}

/// Each claim of an attachment with what it waits for, or else the pending detach.
pub fn explain_attachment(
    state: &State,
    attachment: &Attachment,
    rules: RulesFor<'_>,
    now: Timestamp,
) -> Vec<ClaimReport> {
    let review = review(state, attachment, &rules(&attachment.plugin), now);
    let mut reports = Vec::new();
    for (id, blocker) in review.claims {
        let claim = &attachment.claims[&id];
        let wait = ClaimWait {
            at: attachment.key(),
            node_name: attachment.site.name.clone(),
            blocker,
            yields_to_force: state.alloc(id).is_none_or(|alloc| !alloc.is_active()),
            holder: holder(attachment, claim),
        };
        reports.push(ClaimReport { claim: Some((id, claim.clone())), wait });
    }
    if attachment.has_pending_detach()
        && let Some(blocker) = review.call_blocker
    {
        let wait = ClaimWait {
            at: attachment.key(),
            node_name: attachment.site.name.clone(),
            blocker,
            yields_to_force: !attachment.overridden,
            holder: Holder::Finished,
        };
        reports.push(ClaimReport { claim: None, wait });
    }
    reports
}

/// Why an allocation has not got one of its volumes, down to the claim or the call that is the cause.
pub fn explain_claiming(
    state: &State,
    alloc: &Alloc,
    volume: &VolumeKey,
    request: &VolumeRequest,
    rules: RulesFor<'_>,
    now: Timestamp,
) -> Option<Wait> {
    let reports_on = |node| match state.attachment(volume, node) {
        Some(attachment) => explain_attachment(state, attachment, rules, now),
        None => Vec::new(),
    };
    let claim_of = |node, id| reports_on(node).into_iter().find(|report| report.alloc() == Some(id));
    let cause = match admission(state, alloc, volume, request, now) {
        Admission::Granted | Admission::Open => return None,
        Admission::Reserved => claim_of(alloc.node, alloc.id).map(|own| match &own.wait.blocker {
            ClaimBlocker::DetachPendingElsewhere(other) => {
                reports_on(other.node).into_iter().next().unwrap_or(own)
            }
            _ => own,
        }),
        Admission::Denied(ClaimConflict::Held { node, alloc: holder }) => claim_of(node, holder),
        Admission::Denied(conflict) => {
            return Some(Wait::VolumeConflict { volume: volume.clone(), conflict });
        }
    };
    let Some(cause) = cause else { return Some(Wait::Unblocked) };
    let holder = match &cause.claim {
        Some((id, claim)) if *id != alloc.id => Some(claim.name()),
        _ => None,
    };
    Some(Wait::Volume { holder, cause: Box::new(cause.wait) })
}
