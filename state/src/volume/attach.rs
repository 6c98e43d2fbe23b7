//! The next step for one attachment. The watcher acts on this, `apply` checks against it, and `explain` prints it.

use std::{collections::BTreeMap, ops::Bound};

use super::release::{
    ClaimRules, ClaimState, Surroundings, may_free, position, self_fenced_at, silence, unmount_position,
};
use crate::model::{
    AllocId, Attachment, AttachmentKey, CallKind, Capability, ClaimBlocker, Failure, NodeId, Retry, State,
    Timestamp,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Review {
    /// Claims that are free now.
    pub free: Vec<AllocId>,
    /// Nothing is left of it.
    pub is_over: bool,
    /// The call to make now, and the node to carry it out.
    pub call: Option<(CallKind, Option<NodeId>)>,
    /// What each claim that stays waits for.
    pub claims: BTreeMap<AllocId, ClaimBlocker>,
    /// What the next call waits for.
    pub link: Option<ClaimBlocker>,
    pub revisit_at: Option<Timestamp>,
}

/// The controller to ask: the first in the order of node IDs, or the next after one that failed.
/// The inner `None` is a controller that the host reaches.
pub fn pick_controller(state: &State, plugin: &str, after: Option<NodeId>) -> Option<Option<NodeId>> {
    if state.plugin(plugin)?.hosted {
        return Some(None);
    }
    let healthy = state.plugin_tally(plugin).healthy_controllers;
    let next = after.and_then(|failed| healthy.range((Bound::Excluded(failed), Bound::Unbounded)).next());
    next.or(healthy.get_min()).copied().map(Some)
}

struct Case<'a> {
    state: &'a State,
    attachment: &'a Attachment,
    rules: &'a ClaimRules,
    now: Timestamp,
}

pub fn review(state: &State, attachment: &Attachment, rules: &ClaimRules, now: Timestamp) -> Review {
    let case = Case { state, attachment, rules, now };
    let mut positions: BTreeMap<AllocId, ClaimState> = attachment
        .claims
        .iter()
        .map(|(id, claim)| (*id, position(state, attachment, *id, claim, rules, now)))
        .collect();
    let around = Surroundings {
        is_kept: positions.values().any(ClaimState::keeps_link),
        has_controller: pick_controller(state, &attachment.plugin, None).is_some(),
    };
    if silence(state, attachment).is_none() && !attachment.link.is_gone() {
        positions.extend(attachment.unmounts.iter().map(|id| (*id, unmount_position(state, *id))));
    }

    let mut review = Review::default();
    match case.needed_call(&positions).and_then(|kind| kind.map(|kind| case.route(kind)).transpose()) {
        Ok(call) => {
            review.call = call;
            review.link = call.map(|(kind, _)| case.under_way(kind));
        }
        Err(blocker) => review.link = Some(blocker),
    }
    let mut times = Vec::new();
    for (id, claim) in &attachment.claims {
        let position = &positions[id];
        if may_free(attachment, claim, position, around, rules, now) {
            review.free.push(*id);
            continue;
        }
        times.extend(self_fenced_at(attachment, claim));
        let own = match position {
            ClaimState::Held(blocker) => Some(blocker.clone()),
            ClaimState::Wanted if attachment.link.is_usable() => Some(ClaimBlocker::InUse),
            ClaimState::Skipped if around.is_kept => None,
            _ => review.link.clone().or_else(|| case.unanswered(CallKind::Publish)),
        };
        review
            .claims
            .insert(*id, own.unwrap_or(ClaimBlocker::Unfenced { until: self_fenced_at(attachment, claim) }));
    }
    let doubts = [CallKind::Publish, CallKind::Unpublish].map(|kind| attachment.in_doubt(kind, now));
    review.is_over = attachment.claims.is_empty() && attachment.link.is_gone() && doubts == [None, None];
    let blockers = review.claims.values().chain(&review.link).filter_map(ClaimBlocker::until);
    review.revisit_at =
        blockers.chain(times).chain(doubts.into_iter().flatten()).filter(|at| now < *at).min();
    review
}

impl Case<'_> {
    fn unanswered(&self, kind: CallKind) -> Option<ClaimBlocker> {
        self.attachment.in_doubt(kind, self.now).map(|until| ClaimBlocker::Unanswered { kind, until })
    }

    /// The wait for a call that is due or out. An earlier failure says more than that, so it stays in view.
    fn under_way(&self, kind: CallKind) -> ClaimBlocker {
        let step = if kind == CallKind::Locate { CallKind::Unpublish } else { kind };
        match (self.failure_of(step).cloned(), self.attachment.awaited_until(kind, self.now)) {
            (None, None) => ClaimBlocker::Due(kind),
            (None, Some(until)) => ClaimBlocker::Unanswered { kind, until },
            (Some(failure), None) => ClaimBlocker::Failed { failure, retry: Retry::At(self.now) },
            (Some(failure), Some(until)) => ClaimBlocker::Failed { failure, retry: Retry::Out { until } },
        }
    }

    fn failure_of(&self, kind: CallKind) -> Option<&Failure> {
        self.attachment.failure.as_ref().filter(|failure| is_same_step(failure.kind, kind))
    }

    /// The call that brings the storage in line with the claims, or why that must wait.
    fn needed_call(
        &self,
        positions: &BTreeMap<AllocId, ClaimState>,
    ) -> Result<Option<CallKind>, ClaimBlocker> {
        let (state, attachment) = (self.state, self.attachment);
        let unmounts = || {
            positions
                .iter()
                .filter(|(_, at)| **at == ClaimState::ToUnmount)
                .map(|(id, _)| CallKind::Unmount(*id))
        };
        // In turn, so that one busy mount does not keep the others.
        let failed = attachment.failure.as_ref().map(|failure| failure.kind);
        if let Some(kind) = unmounts().skip_while(|kind| Some(*kind) != failed).nth(1).or(unmounts().next()) {
            return Ok(Some(kind));
        }
        if !attachment.link.is_usable() && positions.values().any(|at| *at == ClaimState::Wanted) {
            let obstacle = self
                .unanswered(CallKind::Unpublish)
                .or_else(|| self.owed_elsewhere().map(ClaimBlocker::OwedElsewhere));
            return obstacle.map_or(Ok(Some(CallKind::Publish)), Err);
        }
        if attachment.link.is_gone() || positions.values().any(ClaimState::keeps_link) {
            let held = positions
                .values()
                .find_map(|at| if let ClaimState::Held(blocker) = at { Some(blocker.clone()) } else { None });
            return held.map_or(Ok(None), Err);
        }
        if silence(state, attachment) == Some(ClaimBlocker::Brake) && !attachment.overridden {
            return Err(ClaimBlocker::Brake);
        }
        let can_locate =
            state.plugin(&attachment.plugin).is_some_and(|plugin| plugin.can(Capability::Locate));
        let should_locate =
            can_locate && self.failure_of(CallKind::Unpublish).is_some_and(|failure| !failure.located);
        self.unanswered(CallKind::Publish)
            .map_or(Ok(Some(if should_locate { CallKind::Locate } else { CallKind::Unpublish })), Err)
    }

    /// A detach from another node that must be confirmed before this one is attached.
    fn owed_elsewhere(&self) -> Option<AttachmentKey> {
        let ours = self.attachment;
        let is_exclusive = ours.modes.access.excludes(ours.claims.values().any(|claim| claim.writes));
        let owing = self.state.volume_tally(&ours.volume).owing;
        let mut others = owing.iter().filter_map(|node| self.state.attachment(&ours.volume, *node));
        others
            .find(|other| other.modes.access.is_single_node() || (is_exclusive && !other.read_only))
            .map(|other| other.key())
    }

    /// Who takes the call, unless the last failure or the lack of a controller holds it back.
    fn route(&self, kind: CallKind) -> Result<(CallKind, Option<NodeId>), ClaimBlocker> {
        let (attachment, failure) = (self.attachment, self.failure_of(kind));
        let (via, choices) = match kind {
            CallKind::Unmount(_) => (Some(attachment.site.node), 1),
            _ => {
                let failed = attachment.failure.as_ref().and_then(|failure| failure.via);
                let via = pick_controller(self.state, &attachment.plugin, failed);
                let choices = self.state.plugin_tally(&attachment.plugin).healthy_controllers.len();
                (via.ok_or(ClaimBlocker::NoController { plugin: attachment.plugin.clone() })?, choices)
            }
        };
        let Some(failure) = failure.filter(|failure| !failure.retry_now) else { return Ok((kind, via)) };
        // A fault such as bad credentials may be one controller's own, so a few get a try.
        let is_final = failure.code.is_final() && failure.count as usize >= choices.min(3);
        let pause = self.rules.min_retry.saturating_mul(2u32.saturating_pow(failure.count.saturating_sub(1)));
        let retry = match failure.at + pause.min(self.rules.max_retry) {
            _ if is_final => Retry::OnRequest,
            at if self.now < at => Retry::At(at),
            _ => return Ok((kind, via)),
        };
        Err(ClaimBlocker::Failed { failure: failure.clone(), retry })
    }
}

pub(crate) fn is_same_step(one: CallKind, other: CallKind) -> bool {
    std::mem::discriminant(&one) == std::mem::discriminant(&other)
}
