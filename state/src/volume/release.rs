//! The one-writer rule: when a claim is freed, so that its volume may be given to another node.
//!
//! [`claim_state`] says whether the node's own unmount is done, due, or left out because the node is lost.
//! [`release_evidence`] then says what proves that the node can no longer write.

use std::time::Duration;

use serde::Deserialize;

use crate::model::{
    AllocId, Attachment, CallKind, Claim, ClaimBlocker, ClaimPhase, NodeStatus, OperatorOverride,
    PublishState, State, Timestamp,
};

/// When the claim of a lost node is freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Release {
    /// Once the node surely cannot write.
    Fenced,
    /// Once the detach has been tried.
    Always,
    /// Once an operator says so.
    Manual,
}

/// The settings for one plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimRules {
    pub release: Release,
    /// How long a node must have been down before its claims are released.
    pub after: Duration,
    /// Whether the driver's detach cuts off a node that is still running.
    pub detach_fences: bool,
    /// How long a node that was purged alive has to register again.
    pub purge_wait: Duration,
    pub call_timeout: Duration,
    pub min_retry: Duration,
    pub max_retry: Duration,
}

impl ClaimRules {
    /// The pause after that many failures in a row.
    pub(super) fn backoff(&self, failures: u32) -> Duration {
        self.min_retry.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(self.max_retry)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum ClaimState {
    /// Its allocation should run, on a node that is connected.
    Wanted,
    /// The volume may be mounted, and nothing can be done about that yet.
    Held(ClaimBlocker),
    ToUnmount,
    /// The node has unmounted the volume, or was never given it.
    Unmounted,
    /// The node is lost, so its unmount is left out.
    UnmountSkipped,
}

impl ClaimState {
    pub fn needs_attachment(&self) -> bool {
        !matches!(self, Self::Unmounted | Self::UnmountSkipped)
    }
}

/// Why a claim may be freed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReleaseEvidence {
    /// The node unmounted the volume itself, and any detach is done.
    Unmounted,
    /// An operator declared the machine powered off.
    DeclaredOff,
    /// The group's `stop_on_client_after` has surely run out.
    SelfFenced,
    /// The detach is confirmed, by a driver whose detach cuts a running node off.
    Detached,
    /// An operator has accepted a detach as enough, and none is left to do.
    ApprovedDetach,
    /// `release = "always"`, and the detach has been tried. This proves nothing.
    DetachTried,
}

/// What is known of an attachment beyond one claim.
#[derive(Clone, Copy)]
pub(super) struct AttachmentFacts {
    /// Another claim on the node still needs the volume attached.
    pub is_still_needed: bool,
    pub has_controller: bool,
}

/// Where the claim stands with the node's own unmount.
pub(super) fn claim_state(
    state: &State,
    attachment: &Attachment,
    id: AllocId,
    claim: &Claim,
    rules: &ClaimRules,
    now: Timestamp,
) -> ClaimState {
    let alloc = state.alloc(id);
    let should_run = alloc.is_some_and(|alloc| alloc.is_active());
    let may_be_mounted = claim.phase == ClaimPhase::Taken;
    if !may_be_mounted && !should_run {
        return ClaimState::Unmounted;
    }
    let Some(unreachable) = why_unreachable(state, attachment) else {
        return if should_run { ClaimState::Wanted } else { unmount_state(state, id) };
    };
    let Some(loss) = attachment.lost else { return ClaimState::Held(unreachable) };
    // An allocation with `disconnect.replace = false` outlives the loss of its node.
    if alloc.is_some_and(|alloc| !alloc.has_ended()) {
        return ClaimState::Held(unreachable);
    }
    if claim.operator_override.is_some() {
        return ClaimState::UnmountSkipped;
    }
    if rules.release == Release::Manual {
        return ClaimState::Held(ClaimBlocker::Manual);
    }
    let time_to_register = if loss.was_connected { rules.purge_wait } else { Duration::ZERO };
    let until = loss.since + time_to_register + rules.after;
    if now < until {
        return ClaimState::Held(ClaimBlocker::ReleaseDelay { until });
    }
    ClaimState::UnmountSkipped
}

/// Returns why the claim may be freed now, if it may.
pub(super) fn release_evidence(
    attachment: &Attachment,
    claim: &Claim,
    claim_state: &ClaimState,
    facts: AttachmentFacts,
    rules: &ClaimRules,
    now: Timestamp,
) -> Option<ReleaseEvidence> {
    if claim_state.needs_attachment() {
        return None;
    }
    // An attach that lands late would give the node its volume back.
    if attachment.in_doubt(CallKind::Publish, now).is_some() {
        return None;
    }
    let needs_no_detach = attachment.publish_state.needs_no_detach() || facts.is_still_needed;
    if *claim_state == ClaimState::Unmounted && needs_no_detach {
        return Some(ReleaseEvidence::Unmounted);
    }
    let has_failed = attachment.failure.as_ref().is_some_and(|failure| failure.kind == CallKind::Unpublish);
    let detach = if attachment.publish_state == PublishState::Detached {
        Detach::Confirmed
    } else if needs_no_detach {
        Detach::NotNeeded
    } else if has_failed || !facts.has_controller {
        Detach::Tried
    } else {
        Detach::Due
    };
    let cut_off = CutOff {
        is_lost: attachment.lost.is_some(),
        is_off: claim.operator_override == Some(OperatorOverride::Off),
        has_stopped_itself: self_fenced_at(attachment, claim).is_some_and(|at| at <= now),
        detach,
        detach_fences: rules.detach_fences,
        is_detach_approved: claim.operator_override == Some(OperatorOverride::Detach),
    };
    cut_off.evidence(rules.release)
}

/// How far the detach has got, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Detach {
    Due,
    /// It has failed, or there is no controller to ask.
    Tried,
    NotNeeded,
    Confirmed,
}

/// What is known of a node that has not unmounted a volume itself.
pub(super) struct CutOff {
    pub is_lost: bool,
    pub is_off: bool,
    pub has_stopped_itself: bool,
    pub detach: Detach,
    /// A detach cuts a running machine off from the volume.
    pub detach_fences: bool,
    pub is_detach_approved: bool,
}

impl CutOff {
    /// Why the claim may be freed all the same, if it may.
    pub fn evidence(&self, release: Release) -> Option<ReleaseEvidence> {
        if self.is_off {
            return Some(ReleaseEvidence::DeclaredOff);
        }
        if self.has_stopped_itself {
            return Some(ReleaseEvidence::SelfFenced);
        }
        if self.detach == Detach::Confirmed && self.detach_fences {
            return Some(ReleaseEvidence::Detached);
        }
        if self.detach >= Detach::NotNeeded && self.is_detach_approved {
            return Some(ReleaseEvidence::ApprovedDetach);
        }
        if self.detach >= Detach::Tried && self.is_lost && release == Release::Always {
            return Some(ReleaseEvidence::DetachTried);
        }
        None
    }
}

/// When the allocation has surely stopped itself, if its node stays lost.
pub(super) fn self_fenced_at(attachment: &Attachment, claim: &Claim) -> Option<Timestamp> {
    Some(attachment.lost?.since + claim.self_fence?)
}

/// Why the node cannot be asked to unmount, if it cannot.
pub(super) fn why_unreachable(state: &State, attachment: &Attachment) -> Option<ClaimBlocker> {
    let Some(node) = state.node(attachment.site.node) else { return Some(ClaimBlocker::Disconnected) };
    if node.status.is_connected() {
        return None;
    }
    if node.status == NodeStatus::Disconnected && node.braked_at.is_some() {
        return Some(ClaimBlocker::Brake);
    }
    Some(ClaimBlocker::Disconnected)
}

/// For a mount on a connected node. `lost` is only the server's guess, so it does not count as an end.
pub(super) fn unmount_state(state: &State, alloc: AllocId) -> ClaimState {
    if state.alloc(alloc).is_none_or(|alloc| alloc.observed.end_confirmed) {
        ClaimState::ToUnmount
    } else {
        ClaimState::Held(ClaimBlocker::Stopping)
    }
}
