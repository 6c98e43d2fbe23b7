//! The next step for one attachment. The watcher acts on this, `apply` checks against it, and `explain` prints it.

use std::{collections::BTreeMap, ops::Bound};

use super::release::{
    AttachmentFacts, ClaimRules, ClaimState, claim_state, release_evidence, self_fenced_at, unmount_state,
    why_unreachable,
};
use crate::model::{
    AllocId, Attachment, AttachmentKey, CallKind, Capability, Claim, ClaimBlocker, Failure, NodeId, Retry,
    State, Timestamp,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AttachmentReview {
    /// Claims that are free now.
    pub free: Vec<AllocId>,
    /// The volume is detached, and no claim or call in doubt is left.
    pub can_be_deleted: bool,
    /// The call to make now, and the node to carry it out.
    pub call: Option<(CallKind, Option<NodeId>)>,
    /// What each claim that stays waits for.
    pub claims: BTreeMap<AllocId, ClaimBlocker>,
    /// What the next call waits for.
    pub call_blocker: Option<ClaimBlocker>,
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
    next.or(healthy.iter().next()).copied().map(Some)
}

/// A fault such as bad credentials may be one controller's own, so this many get a try before an error is final.
const CONTROLLERS_TRIED: usize = 3;

type ClaimStates = BTreeMap<AllocId, ClaimState>;

pub fn review(
    state: &State,
    attachment: &Attachment,
    rules: &ClaimRules,
    now: Timestamp,
) -> AttachmentReview {
    let planner = AttachmentPlanner { state, attachment, rules, now };
    let mut claim_states = ClaimStates::new();
    for (id, claim) in &attachment.claims {
        claim_states.insert(*id, claim_state(state, attachment, *id, claim, rules, now));
    }
    let facts = AttachmentFacts {
        is_still_needed: claim_states.values().any(ClaimState::needs_attachment),
        has_controller: pick_controller(state, &attachment.plugin, None).is_some(),
    };
    // A lost node that is back before its detach must first unmount what was freed meanwhile.
    if why_unreachable(state, attachment).is_none() && !attachment.publish_state.needs_no_detach() {
        claim_states.extend(attachment.unmounts.iter().map(|id| (*id, unmount_state(state, *id))));
    }

    let mut review = AttachmentReview::default();
    match planner.next_call(&claim_states) {
        Ok(call) => {
            review.call = call;
            review.call_blocker = call.map(|(kind, _)| planner.wait_for_call(kind));
        }
        Err(blocker) => review.call_blocker = Some(blocker),
    }
    for (id, claim) in &attachment.claims {
        let claim_state = &claim_states[id];
        if release_evidence(attachment, claim, claim_state, facts, rules, now).is_some() {
            review.free.push(*id);
        } else {
            let blocker = planner.claim_blocker(claim, claim_state, facts, review.call_blocker.as_ref());
            review.claims.insert(*id, blocker);
        }
    }
    let is_detached = attachment.claims.is_empty() && attachment.publish_state.needs_no_detach();
    review.can_be_deleted = is_detached && planner.doubt_expiries().next().is_none();
    review.revisit_at = planner.next_change(&review);
    review
}

struct AttachmentPlanner<'a> {
    state: &'a State,
    attachment: &'a Attachment,
    rules: &'a ClaimRules,
    now: Timestamp,
}

impl AttachmentPlanner<'_> {
    /// Until when an attach or a detach may still land.
    fn doubt_expiries(&self) -> impl Iterator<Item = Timestamp> {
        [CallKind::Publish, CallKind::Unpublish]
            .into_iter()
            .filter_map(|kind| self.attachment.in_doubt(kind, self.now))
    }

    /// When time alone would change the review.
    fn next_change(&self, review: &AttachmentReview) -> Option<Timestamp> {
        let blockers = review.claims.values().chain(&review.call_blocker).filter_map(ClaimBlocker::until);
        let held = review.claims.keys().map(|id| &self.attachment.claims[id]);
        let countdowns = held.filter_map(|claim| self_fenced_at(self.attachment, claim));
        blockers.chain(countdowns).chain(self.doubt_expiries()).filter(|at| self.now < *at).min()
    }

    /// What a claim that cannot be freed waits for.
    fn claim_blocker(
        &self,
        claim: &Claim,
        claim_state: &ClaimState,
        facts: AttachmentFacts,
        call_blocker: Option<&ClaimBlocker>,
    ) -> ClaimBlocker {
        let unfenced = ClaimBlocker::Unfenced { until: self_fenced_at(self.attachment, claim) };
        match claim_state {
            ClaimState::Held(blocker) => blocker.clone(),
            ClaimState::Wanted if self.attachment.publish_state.is_usable() => ClaimBlocker::InUse,
            ClaimState::UnmountSkipped if facts.is_still_needed => unfenced,
            _ => call_blocker.cloned().or_else(|| self.unanswered(CallKind::Publish)).unwrap_or(unfenced),
        }
    }

    fn unanswered(&self, kind: CallKind) -> Option<ClaimBlocker> {
        self.attachment.in_doubt(kind, self.now).map(|until| ClaimBlocker::Unanswered { kind, until })
    }

    /// The wait for a call that is due or in flight. An earlier failure says more than that, so it stays in view.
    fn wait_for_call(&self, kind: CallKind) -> ClaimBlocker {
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

    fn next_call(
        &self,
        claim_states: &ClaimStates,
    ) -> Result<Option<(CallKind, Option<NodeId>)>, ClaimBlocker> {
        let Some(kind) = self.needed_call(claim_states)? else { return Ok(None) };
        let via = self.route(kind)?;
        self.check_backoff(kind)?;
        Ok(Some((kind, via)))
    }

    /// The call that brings the storage in line with the claims, or why that must wait.
    fn needed_call(&self, claim_states: &ClaimStates) -> Result<Option<CallKind>, ClaimBlocker> {
        if let Some(unmount) = self.next_unmount(claim_states) {
            return Ok(Some(unmount));
        }
        let is_wanted = claim_states.values().any(|claim| *claim == ClaimState::Wanted);
        if is_wanted && !self.attachment.publish_state.is_usable() {
            return self.attach().map(Some);
        }
        let is_needed = claim_states.values().any(ClaimState::needs_attachment);
        if !is_needed && !self.attachment.publish_state.needs_no_detach() {
            return self.detach().map(Some);
        }
        for claim in claim_states.values() {
            if let ClaimState::Held(blocker) = claim {
                return Err(blocker.clone());
            }
        }
        Ok(None)
    }

    /// Unmounts take turns, so that one busy mount does not hold up the others.
    fn next_unmount(&self, claim_states: &ClaimStates) -> Option<CallKind> {
        let due = claim_states.iter().filter(|(_, claim)| **claim == ClaimState::ToUnmount);
        let mut unmounts = due.map(|(id, _)| CallKind::Unmount(*id));
        let failed = self.attachment.failure.as_ref().map(|failure| failure.kind);
        let after_the_failed = unmounts.clone().skip_while(|kind| Some(*kind) != failed).nth(1);
        after_the_failed.or_else(|| unmounts.next())
    }

    fn attach(&self) -> Result<CallKind, ClaimBlocker> {
        if let Some(late_detach) = self.unanswered(CallKind::Unpublish) {
            return Err(late_detach);
        }
        if let Some(other) = self.pending_detach_elsewhere() {
            return Err(ClaimBlocker::DetachPendingElsewhere(other));
        }
        Ok(CallKind::Publish)
    }

    fn detach(&self) -> Result<CallKind, ClaimBlocker> {
        let is_braked = why_unreachable(self.state, self.attachment) == Some(ClaimBlocker::Brake);
        if is_braked && !self.attachment.overridden {
            return Err(ClaimBlocker::Brake);
        }
        if let Some(late_attach) = self.unanswered(CallKind::Publish) {
            return Err(late_attach);
        }
        // After a failed detach, the controller may be able to say that the volume is not attached anyway.
        let can_locate =
            self.state.plugin(&self.attachment.plugin).is_some_and(|plugin| plugin.can(Capability::Locate));
        if can_locate && self.failure_of(CallKind::Unpublish).is_some_and(|failure| !failure.located) {
            return Ok(CallKind::Locate);
        }
        Ok(CallKind::Unpublish)
    }

    /// A detach from another node that must be confirmed before this one is attached.
    fn pending_detach_elsewhere(&self) -> Option<AttachmentKey> {
        let ours = self.attachment;
        let writes = ours.claims.values().any(|claim| claim.writes);
        let is_exclusive = ours.modes.access.excludes(writes);
        let pending_detaches = self.state.volume_tally(&ours.volume).pending_detaches;
        let mut others =
            pending_detaches.iter().filter_map(|node| self.state.attachment(&ours.volume, *node));
        let conflicting =
            others.find(|other| other.modes.access.is_single_node() || (is_exclusive && !other.read_only));
        conflicting.map(|other| other.key())
    }

    /// The node that carries the call out, or `None` for a controller that the host reaches.
    fn route(&self, kind: CallKind) -> Result<Option<NodeId>, ClaimBlocker> {
        let plugin = &self.attachment.plugin;
        if let CallKind::Unmount(_) = kind {
            return Ok(Some(self.attachment.site.node));
        }
        let failed = self.attachment.failure.as_ref().and_then(|failure| failure.via);
        pick_controller(self.state, plugin, failed)
            .ok_or_else(|| ClaimBlocker::NoController { plugin: plugin.clone() })
    }

    /// Whether the last failure of this step lets it be tried again now.
    fn check_backoff(&self, kind: CallKind) -> Result<(), ClaimBlocker> {
        let Some(failure) = self.failure_of(kind).filter(|failure| !failure.retry_now) else { return Ok(()) };
        let routes = match kind {
            CallKind::Unmount(_) => 1,
            _ => self.state.plugin_tally(&self.attachment.plugin).healthy_controllers.len(),
        };
        if failure.code.is_final() && failure.count as usize >= routes.min(CONTROLLERS_TRIED) {
            return Err(ClaimBlocker::Failed { failure: failure.clone(), retry: Retry::OnRequest });
        }
        let retry_at = failure.at + self.rules.backoff(failure.count);
        if self.now < retry_at {
            return Err(ClaimBlocker::Failed { failure: failure.clone(), retry: Retry::At(retry_at) });
        }
        Ok(())
    }
}

pub(crate) fn is_same_step(one: CallKind, other: CallKind) -> bool {
    std::mem::discriminant(&one) == std::mem::discriminant(&other)
}
