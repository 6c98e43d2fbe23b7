//! The one-writer rule in attached mode, where the host's `ReleaseClaim` unmounts, detaches and frees in one action.
//!
//! The host may be asked only if [`release_evidence`] would hold once that detach is done.

use super::release::{AttachmentFacts, ClaimRules, ClaimState, claim_state, release_evidence};
use crate::model::{
    Attachment, Claim, ClaimBlocker, HostLiveness, OperatorOverride, PublishState, State, Timestamp,
};

#[derive(Clone, Debug, PartialEq)]
pub enum HostRelease {
    Wait(ClaimBlocker),
    /// The node is lost, and may write until it is powered off.
    Fence,
    Release,
}

/// A host's attachment has exactly one claim.
pub fn decide_host_release(
    state: &State,
    attachment: &Attachment,
    rules: &ClaimRules,
    now: Timestamp,
) -> HostRelease {
    let Some((id, claim)) = attachment.claims.first_key_value() else { return HostRelease::Release };
    let claim_state = match claim_state(state, attachment, *id, claim, rules, now) {
        ClaimState::Wanted => return HostRelease::Wait(ClaimBlocker::InUse),
        ClaimState::Held(blocker) => return HostRelease::Wait(blocker),
        ClaimState::ToUnmount => ClaimState::Unmounted,
        other @ (ClaimState::Unmounted | ClaimState::Skipped) => other,
    };
    let host = state.node(attachment.site.node).and_then(|node| node.host);
    // The host may have given the allocation up before the node counts as lost here. That is no unmount.
    let is_unreachable = host.is_some_and(|host| host.liveness == HostLiveness::Down);
    if is_unreachable && attachment.lost.is_none() {
        return HostRelease::Wait(ClaimBlocker::Disconnected);
    }
    let mut claim = Claim::clone(claim);
    if host.is_some_and(|host| host.liveness == HostLiveness::Off) {
        claim.operator_override = Some(OperatorOverride::Off);
    }
    let needs_fence = claim.host.as_ref().is_none_or(|host| host.needs_fence);
    let rules = ClaimRules { detach_fences: rules.detach_fences && !needs_fence, ..*rules };
    let detached = Attachment { publish_state: PublishState::Detached, ..attachment.clone() };
    let facts = AttachmentFacts { is_still_needed: false, has_controller: true };
    match release_evidence(&detached, &claim, &claim_state, facts, &rules, now) {
        Some(_) => HostRelease::Release,
        None => HostRelease::Fence,
    }
}
