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
    /// `None` for a detach that is owed with no claim left.
    pub claim: Option<(AllocId, Claim)>,
    pub wait: ClaimWait,
}

impl ClaimReport {
    /// When its present wait began.
    pub fn since(&self, state: &State, attachment: &Attachment) -> Timestamp {
        let Some((id, claim)) = &self.claim else { return attachment.freed_at };
        let leaving = state.alloc(*id).filter(|alloc| !alloc.is_active() || alloc.observed.unknown.is_some());
        let left_at = leaving.map(|alloc| alloc.observed.ended_at.unwrap_or(alloc.modified_at));
        attachment.lost.map(|loss| loss.since).into_iter().chain(left_at).min().unwrap_or(claim.since)
    }
}

fn holder(attachment: &Attachment, claim: Option<&Claim>) -> Holder {
    match claim.map(|claim| claim.phase) {
        None | Some(ClaimPhase::NodeDetached) => Holder::Finished,
        // The node was never given it, and the attach is being undone.
        Some(ClaimPhase::Reserved) if attachment.link == PublishState::Detaching => Holder::Finished,
        Some(_) if attachment.lost.is_some() => Holder::Lost,
        Some(_) => Holder::Live,
    }
}

/// Each claim of an attachment with what it waits for, or else the detach that is owed.
pub fn explain_attachment(
    state: &State,
    attachment: &Attachment,
    rules: RulesFor<'_>,
    now: Timestamp,
) -> Vec<ClaimReport> {
    let review = review(state, attachment, &rules(&attachment.plugin), now);
    let report = |claim: Option<(AllocId, Claim)>, blocker| {
        let is_leaving = |(id, _): &(AllocId, Claim)| state.alloc(*id).is_none_or(|alloc| !alloc.is_active());
        let yields_to_force = claim.as_ref().map_or(!attachment.overridden, is_leaving);
        let holder = holder(attachment, claim.as_ref().map(|(_, claim)| claim));
        ClaimReport {
            claim,
            wait: ClaimWait {
                at: attachment.key(),
                node_name: attachment.site.name.clone(),
                blocker,
                yields_to_force,
                holder,
            },
        }
    };
    let owed = review.link.filter(|_| attachment.owes_detach()).map(|blocker| report(None, blocker));
    let claims = review
        .claims
        .into_iter()
        .map(|(id, blocker)| report(Some((id, attachment.claims[&id].clone())), blocker));
    claims.chain(owed).collect()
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
    let report_on = |node, claim: Option<AllocId>| {
        let reports = explain_attachment(state, state.attachment(volume, node)?, rules, now);
        reports
            .into_iter()
            .find(|report| claim.is_none() || report.claim.as_ref().map(|(id, _)| *id) == claim)
    };
    let cause = match admission(state, alloc, volume, request, now) {
        Admission::Granted | Admission::Open => return None,
        Admission::Reserved => report_on(alloc.node, Some(alloc.id)).map(|own| match &own.wait.blocker {
            ClaimBlocker::OwedElsewhere(other) => report_on(other.node, None).unwrap_or(own),
            _ => own,
        }),
        Admission::Barred(ClaimConflict::Held { node, alloc }) => report_on(node, Some(alloc)),
        Admission::Barred(bar) => return Some(Wait::VolumeBarred { volume: volume.clone(), bar }),
    };
    let holder_name = |report: &ClaimReport| {
        report.claim.as_ref().filter(|(id, _)| *id != alloc.id).map(|(_, claim)| claim.name())
    };
    Some(cause.map_or(Wait::InHand, |report| Wait::Volume {
        holder: holder_name(&report),
        cause: Box::new(report.wait),
    }))
}
