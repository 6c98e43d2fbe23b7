//! Where one claim stands, and whether it may be freed. This is where two writers are prevented.

use std::time::Duration;

use serde::Deserialize;

use super::Snag;
use crate::{AllocId, Attachment, CallKind, Claim, Link, NodeStatus, Phase, State, Timestamp, Word};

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
pub(super) enum Position {
    /// Its allocation should run, on a node that is heard.
    Wanted,
    /// It may be mounted, and nothing can be done about that yet.
    Held(Snag),
    ToUnmount,
    /// The node has unmounted it, or was never given it.
    Unmounted,
    /// The node is lost, so its step is left out.
    Skipped,
}

impl Position {
    pub fn keeps_link(&self) -> bool {
        !matches!(self, Self::Unmounted | Self::Skipped)
    }
}

/// Why the node cannot be asked, if it cannot.
pub(super) fn silence(state: &State, attachment: &Attachment) -> Option<Snag> {
    match state.node(attachment.site.node) {
        Some(node) if node.status.is_heard() => None,
        Some(node) if node.braked_at.is_some() && node.status == NodeStatus::Disconnected => {
            Some(Snag::Brake)
        }
        _ => Some(Snag::Disconnected),
    }
}

/// For a mount on a node that is heard. `lost` is only the server's guess, so it does not count as an end.
pub(super) fn unmount_position(state: &State, alloc: AllocId) -> Position {
    match state.alloc(alloc).is_none_or(|alloc| alloc.end_confirmed) {
        true => Position::ToUnmount,
        false => Position::Held(Snag::Stopping),
    }
}

pub(super) fn position(
    state: &State,
    attachment: &Attachment,
    id: AllocId,
    claim: &Claim,
    rules: &ClaimRules,
    now: Timestamp,
) -> Position {
    let (alloc, silence) = (state.alloc(id), silence(state, attachment));
    if claim.phase != Phase::Taken && !alloc.is_some_and(|alloc| alloc.is_active()) {
        return Position::Unmounted;
    }
    let Some(silence) = silence else {
        return if alloc.is_some_and(|alloc| alloc.is_active()) {
            Position::Wanted
        } else {
            unmount_position(state, id)
        };
    };
    let Some(loss) = attachment.lost.filter(|_| alloc.is_none_or(|alloc| alloc.has_ended())) else {
        return Position::Held(silence);
    };
    let until = loss.since + if loss.was_heard { rules.purge_wait } else { Duration::ZERO } + rules.after;
    match claim.word {
        Some(_) => Position::Skipped,
        None if rules.release == Release::Manual => Position::Held(Snag::Manual),
        None if now < until => Position::Held(Snag::Patience { until }),
        None => Position::Skipped,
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
    position: &Position,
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
    let is_stopped =
        claim.word == Some(Word::Off) || self_fenced_at(attachment, claim).is_some_and(|at| at <= now);
    let is_detached = match (position, claim.word) {
        (Position::Unmounted, _) | (_, Some(Word::Detach)) => needs_no_detach,
        _ => attachment.link == Link::Detached && rules.detach_fences,
    };
    is_detached || is_stopped || (rules.release == Release::Always && attachment.lost.is_some() && was_tried)
}
