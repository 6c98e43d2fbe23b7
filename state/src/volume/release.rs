//! Where one claim stands, and whether it may be freed. This is where two writers are prevented.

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
    pub after: Duration,
    pub detach_fences: bool,
    /// How long a node that was purged alive has to register again.
    pub purge_wait: Duration,
    pub call_timeout: Duration,
    pub min_retry: Duration,
    pub max_retry: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum ClaimState {
    /// Its allocation should run, on a node that is heard.
    Wanted,
    /// It may be mounted, and nothing can be done about that yet.
    Held(ClaimBlocker),
    ToUnmount,
    /// The node has unmounted it, or was never given it.
    Unmounted,
    /// The node is lost, so its step is left out.
    Skipped,
}

impl ClaimState {
    pub fn keeps_link(&self) -> bool {
        !matches!(self, Self::Unmounted | Self::Skipped)
    }
}

/// Why the node cannot be asked, if it cannot.
pub(super) fn silence(state: &State, attachment: &Attachment) -> Option<ClaimBlocker> {
    match state.node(attachment.site.node) {
        Some(node) if node.status.is_connected() => None,
        Some(node) if node.braked_at.is_some() && node.status == NodeStatus::Disconnected => {
            Some(ClaimBlocker::Brake)
        }
        _ => Some(ClaimBlocker::Disconnected),
    }
}

/// For a mount on a node that is heard. `lost` is only the server's guess, so it does not count as an end.
pub(super) fn unmount_position(state: &State, alloc: AllocId) -> ClaimState {
    match state.alloc(alloc).is_none_or(|alloc| alloc.observed.end_confirmed) {
        true => ClaimState::ToUnmount,
        false => ClaimState::Held(ClaimBlocker::Stopping),
    }
}

pub(super) fn position(
    state: &State,
    attachment: &Attachment,
    id: AllocId,
    claim: &Claim,
    rules: &ClaimRules,
    now: Timestamp,
) -> ClaimState {
    let (alloc, silence) = (state.alloc(id), silence(state, attachment));
    if claim.phase != ClaimPhase::Taken && !alloc.is_some_and(|alloc| alloc.is_active()) {
        return ClaimState::Unmounted;
    }
    let Some(silence) = silence else {
        return if alloc.is_some_and(|alloc| alloc.is_active()) {
            ClaimState::Wanted
        } else {
            unmount_position(state, id)
        };
    };
    let Some(loss) = attachment.lost.filter(|_| alloc.is_none_or(|alloc| alloc.has_ended())) else {
        return ClaimState::Held(silence);
    };
    let until = loss.since + if loss.was_heard { rules.purge_wait } else { Duration::ZERO } + rules.after;
    match claim.word {
        Some(_) => ClaimState::Skipped,
        None if rules.release == Release::Manual => ClaimState::Held(ClaimBlocker::Manual),
        None if now < until => ClaimState::Held(ClaimBlocker::Patience { until }),
        None => ClaimState::Skipped,
    }
}

/// When the copy has surely stopped itself, if its node stays lost.
pub(super) fn self_fenced_at(attachment: &Attachment, claim: &Claim) -> Option<Timestamp> {
    Some(attachment.lost?.since + claim.self_fence?)
}

/// What is known of the link as a whole.
#[derive(Clone, Copy)]
pub(super) struct Surroundings {
    /// Another claim on the node still needs it.
    pub is_kept: bool,
    pub has_controller: bool,
}

/// Whether a claim that is `Unmounted` or `Skipped` may go now.
pub(super) fn may_free(
    attachment: &Attachment,
    claim: &Claim,
    position: &ClaimState,
    around: Surroundings,
    rules: &ClaimRules,
    now: Timestamp,
) -> bool {
    if position.keeps_link() || attachment.in_doubt(CallKind::Publish, now).is_some() {
        return false;
    }
    let needs_no_detach = attachment.link.is_gone() || around.is_kept;
    let has_failed = attachment.failure.as_ref().is_some_and(|failure| failure.kind == CallKind::Unpublish);
    let was_tried = needs_no_detach || has_failed || !around.has_controller;
    let is_stopped = claim.word == Some(OperatorOverride::Off)
        || self_fenced_at(attachment, claim).is_some_and(|at| at <= now);
    let is_detached = match (position, claim.word) {
        (ClaimState::Unmounted, _) | (_, Some(OperatorOverride::Detach)) => needs_no_detach,
        _ => attachment.link == PublishState::Detached && rules.detach_fences,
    };
    is_detached || is_stopped || (rules.release == Release::Always && attachment.lost.is_some() && was_tried)
}
