//! The one-writer rule in attached mode, where the host's `ReleaseClaim` unmounts, detaches and frees in one action.
//!
//! The host may be asked only if the node is up and can unmount, or [`CutOff::evidence`] holds once that detach is done.

use super::release::{ClaimRules, ClaimState, CutOff, Detach, claim_state};
use crate::model::{Attachment, ClaimBlocker, HostLiveness, OperatorOverride, Standing, State, Timestamp};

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
    let is_up = state.node(attachment.site.node).is_some_and(|node| node.standing() == Standing::Up);
    match claim_state(state, attachment, *id, claim, rules, now) {
        ClaimState::Wanted => HostRelease::Wait(ClaimBlocker::InUse),
        ClaimState::Held(blocker) => HostRelease::Wait(blocker),
        ClaimState::ToUnmount | ClaimState::Unmounted if is_up => HostRelease::Release,
        // The host may have given the allocation up before the node counts as lost here. That is no unmount.
        ClaimState::ToUnmount | ClaimState::Unmounted => HostRelease::Wait(ClaimBlocker::Disconnected),
        ClaimState::UnmountSkipped if needs_fence_first(state, attachment, rules) => HostRelease::Fence,
        ClaimState::UnmountSkipped => HostRelease::Release,
    }
}

/// Whether a lost node could go on writing to the volume after its release.
pub(crate) fn needs_fence_first(state: &State, attachment: &Attachment, rules: &ClaimRules) -> bool {
    let host = state.node(attachment.site.node).and_then(|node| node.host);
    let is_reported_off = host.is_some_and(|host| host.liveness == HostLiveness::Off);
    attachment.claims.values().any(|claim| {
        let needs_no_fence = claim.host.as_ref().is_some_and(|host| !host.needs_fence);
        let after_release = CutOff {
            is_lost: attachment.lost.is_some(),
            is_off: is_reported_off || claim.operator_override == Some(OperatorOverride::Off),
            has_stopped_itself: false,
            detach: Detach::Confirmed,
            detach_fences: rules.detach_fences && needs_no_fence,
            is_detach_approved: claim.operator_override == Some(OperatorOverride::Detach),
        };
        after_release.evidence(rules.release).is_none()
    })
}
