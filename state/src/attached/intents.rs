//! The life of an intent: when it is stored, sent, sent again and dropped.
//!
//! | The intent | Happens next |
//! |---|---|
//! | is wanted, and is not stored | it is stored |
//! | is wanted, and its result is not observed | it is sent, and sent again with back-off |
//! | was refused | it is stored again under a new ID, after the back-off |
//! | has its result observed | it is dropped |
//! | is no longer wanted, and cannot have begun | it is dropped |
//! | is no longer wanted, but may have begun | it is kept and not sent, until its result must have shown |
//!
//! `removals` has the further rules for intents that spend a budget.

use std::{collections::BTreeSet, time::Duration};

use super::{projection::volume_key, removals::decide_removal};
use crate::{
    drain::{is_fully_observed, looks_drained},
    model::{
        Applied, Attachment, HostAnswer, HostCallKind, HostLiveness, Intent, IntentKey, IntentKind,
        IntentStatus, Name, Node, NodeId, NodeStatus, Presence, Removal, RemovalMethod, Standing, State,
        Target, Timestamp, Txn, Wait,
    },
    volume::{ClaimRules, HostRelease, decide_host_release},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IntentRules {
    pub claims: ClaimRules,
    pub call_timeout: Duration,
    pub min_retry: Duration,
    pub max_retry: Duration,
    /// How long an action that may have begun can take to show in the observations.
    pub settle_time: Duration,
    /// `[fencing] hook` powers lost nodes off, within its limits, so the host is never asked to.
    pub is_fenced_by_hook: bool,
}

impl IntentRules {
    /// The pause after that many calls in a row.
    pub(super) fn backoff(&self, calls: u32) -> Duration {
        self.min_retry.saturating_mul(2u32.saturating_pow(calls.saturating_sub(1))).min(self.max_retry)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum IntentDecision {
    /// There is no intent, and none is wanted.
    Nothing,
    /// Store a new intent, in place of the present one if there is one.
    Start(IntentKind),
    /// Store this with the present intent's ID.
    Amend(Removal),
    Drop,
    Call(HostCallKind),
    Wait(IntentWait),
}

#[derive(Clone, Debug, PartialEq)]
pub enum IntentWait {
    /// The observations of the node are incomplete, or it is not known whether the node is lost.
    Node,
    UnknownGroup,
    /// A call is out, or the next one is not due until then.
    NextCall {
        at: Timestamp,
    },
    /// Nothing is left to send, and only an observation or another watcher ends the wait.
    Result,
    /// The lost node has yet to be fenced. Work with no claim of its own waits for that only until then.
    Fence {
        until: Timestamp,
    },
    /// A rule of the drain holds the action back.
    Rule(Wait),
    /// The action is no longer wanted but may have begun, so it spends its budget until then.
    Unwanted {
        until: Timestamp,
    },
}

impl IntentWait {
    fn until(&self) -> Option<Timestamp> {
        match *self {
            Self::NextCall { at: until } | Self::Unwanted { until } | Self::Fence { until } => Some(until),
            Self::Node | Self::UnknownGroup | Self::Result | Self::Rule(_) => None,
        }
    }
}

/// What the intents of one node need.
#[derive(Debug, Default)]
pub struct NodePlan {
    /// `HostCommand::Reconcile` has something to do.
    pub has_changes: bool,
    pub calls: Vec<IntentKey>,
    pub revisit_at: Option<Timestamp>,
}

pub fn plan_node(state: &State, id: NodeId, rules: &IntentRules, now: Timestamp) -> NodePlan {
    let mut plan = NodePlan::default();
    let Some(node) = state.node(id) else { return plan };
    let mut times: Vec<Timestamp> = node.drain.and_then(|drain| drain.force_at).into_iter().collect();
    times.extend(state.intents_on(id).filter_map(|intent| intent.removal()?.stop_may_land_until));
    for target in targets(state, node, now) {
        match decide_intent(state, node, &target, rules, now) {
            IntentDecision::Start(_) | IntentDecision::Amend(_) | IntentDecision::Drop => {
                plan.has_changes = true
            }
            IntentDecision::Call(_) => plan.calls.push(IntentKey { node: id, target }),
            IntentDecision::Wait(wait) => {
                times.extend(wait.until());
                // The rules may drop an intent as soon as its last call must have shown, even between two calls.
                let intent = state.intent_at(id, target);
                times.extend(intent.and_then(|intent| may_show_until(state, intent, rules)));
            }
            IntentDecision::Nothing => {}
        }
    }
    for attachment in state.attachments_on(id) {
        if let HostRelease::Wait(blocker) = decide_host_release(state, attachment, &rules.claims, now) {
            times.extend(blocker.until());
        }
    }
    plan.revisit_at = times.into_iter().filter(|at| now < *at).min();
    plan
}

/// `None` if the action cannot have begun.
fn may_show_until(state: &State, intent: &Intent, rules: &IntentRules) -> Option<Timestamp> {
    if !intent.may_have_begun() {
        return None;
    }
    last_call_shows_by(state, intent, rules)
}

/// By when every call for the intent's target has had its effect, including those of the intents before it.
pub(super) fn last_call_shows_by(state: &State, intent: &Intent, rules: &IntentRules) -> Option<Timestamp> {
    // An earlier leader has sent nothing since this one's sync.
    let sent_at = intent.progress.last_sent_at.or(state.host_feed()?.synced_at)?;
    Some(sent_at + rules.call_timeout + rules.settle_time)
}

/// Stores and drops intents. Each decision sees those before it, so no two count on the same healthy allocation.
pub(super) fn reconcile(txn: &mut Txn<'_>, id: NodeId, rules: &IntentRules) -> Applied {
    let Some(node) = txn.node(id).cloned() else { return Ok(Vec::new()) };
    for target in targets(txn, &node, txn.now) {
        let decision = decide_intent(txn, &node, &target, rules, txn.now);
        let key = IntentKey { node: id, target };
        match decision {
            IntentDecision::Start(kind) => txn.start_intent(&node, kind),
            IntentDecision::Amend(removal) => {
                if let Some(intent) = txn.intent(&key) {
                    txn.put_intent(Intent { kind: IntentKind::Remove(removal), ..Intent::clone(intent) });
                }
            }
            IntentDecision::Drop => txn.end_intent(&key),
            IntentDecision::Nothing | IntentDecision::Call(_) | IntentDecision::Wait(_) => {}
        }
    }
    Ok(Vec::new())
}

/// Every target of the node that has an intent, or may need one.
fn targets(state: &State, node: &Node, now: Timestamp) -> BTreeSet<Target> {
    let mut targets = BTreeSet::from([Target::Eligibility, Target::Power, Target::Emptiness]);
    targets.extend(state.intents_on(node.id).map(|intent| intent.kind.target()));
    targets
        .extend(state.attachments_on(node.id).map(|attachment| Target::Volume(attachment.volume.id.clone())));
    if node.status == NodeStatus::Down || node.drain.is_some_and(|drain| drain.is_overdue(now)) {
        targets.extend(state.assigned_to(node.id).map(|alloc| Target::Alloc(alloc.id)));
    }
    targets
}

pub fn decide_intent(
    state: &State,
    node: &Node,
    target: &Target,
    rules: &IntentRules,
    now: Timestamp,
) -> IntentDecision {
    let intent = state.intent_at(node.id, target.clone()).map(|intent| &**intent);
    let planner = IntentPlanner { state, node, intent, rules, now };
    if !is_fully_observed(state, node) {
        return IntentDecision::Wait(IntentWait::Node);
    }
    match target {
        Target::Eligibility => planner.decide_eligibility(),
        Target::Power => planner.decide_fence(),
        Target::Volume(volume) => planner.decide_release(volume),
        Target::Alloc(alloc) => decide_removal(&planner, *alloc),
        Target::Emptiness => planner.pursue_if(looks_drained(state, node), IntentKind::ConfirmEmpty),
    }
}

/// Decides for one target of one node.
pub(super) struct IntentPlanner<'a> {
    pub state: &'a State,
    pub node: &'a Node,
    pub intent: Option<&'a Intent>,
    pub rules: &'a IntentRules,
    pub now: Timestamp,
}

impl IntentPlanner<'_> {
    fn decide_eligibility(&self) -> IntentDecision {
        let Some(host) = self.node.host.filter(|host| host.presence == Presence::Known) else {
            return IntentDecision::Wait(IntentWait::Node);
        };
        let is_wanted = host.is_eligibility_pending && host.is_schedulable != self.node.eligible;
        let wanted = if self.node.eligible { IntentKind::Uncordon } else { IntentKind::Cordon };
        let Some(intent) = self.intent else { return self.pursue_if(is_wanted, wanted) };
        let is_observed = host.is_schedulable == (intent.kind == IntentKind::Uncordon);
        if is_observed {
            // The opposite action must not overtake a call that is still out.
            return self
                .wait_for_call(intent)
                .or(self.wait_for_other_id(intent))
                .unwrap_or(IntentDecision::Drop);
        }
        // If it were dropped, it could take effect later and undo the opposite action.
        if intent.may_have_begun() {
            return self.pursue(intent);
        }
        if !is_wanted && let Some(wait) = self.wait_for_other_id(intent) {
            return wait;
        }
        self.pursue_if(is_wanted, wanted)
    }

    /// A host knows a late copy of an action only by its ID. One with another ID would undo the opposite action.
    fn wait_for_other_id(&self, intent: &Intent) -> Option<IntentDecision> {
        if !intent.is_renewed {
            return None;
        }
        let until = last_call_shows_by(self.state, intent, self.rules).filter(|until| self.now < *until)?;
        Some(IntentDecision::Wait(IntentWait::Unwanted { until }))
    }

    fn release_step(&self, attachment: &Attachment) -> HostRelease {
        decide_host_release(self.state, attachment, &self.rules.claims, self.now)
    }

    fn decide_fence(&self) -> IntentDecision {
        if self.node.host.is_some_and(|host| host.liveness == HostLiveness::Off) {
            return self.finish();
        }
        if self.rules.is_fenced_by_hook {
            return self.decide_cut_off(None);
        }
        let mut attachments = self.state.attachments_on(self.node.id);
        let is_wanted = attachments.any(|attachment| self.release_step(attachment) == HostRelease::Fence);
        self.decide_cut_off(is_wanted.then_some(IntentKind::Fence))
    }

    fn decide_release(&self, volume: &Name) -> IntentDecision {
        let Some(attachment) = self.state.attachment(&volume_key(volume), self.node.id) else {
            return self.finish();
        };
        if self.release_step(attachment) != HostRelease::Release {
            return self.decide_cut_off(None);
        }
        if self.node.status == NodeStatus::Down || self.is_covered_by_drain(attachment) {
            return self.decide_cut_off(Some(IntentKind::ReleaseClaim { volume: volume.clone() }));
        }
        // Elsewhere, an attachment that outlasts its allocation is the host's own business.
        self.intent.map_or(IntentDecision::Nothing, |intent| self.finish_release(intent))
    }

    /// A release outlasts the drain or the loss that led to it, since a replacement may be waiting for the volume.
    fn finish_release(&self, intent: &Intent) -> IntentDecision {
        if intent.progress.status == IntentStatus::Refused {
            return self.abandon(intent);
        }
        // The node takes work again, so the host gets time to give the volume to a replacement on this very node.
        let due = intent.created_at + self.rules.call_timeout;
        if self.now < due && !intent.progress.is_inspected {
            return IntentDecision::Wait(IntentWait::NextCall { at: due });
        }
        self.pursue(intent)
    }

    /// For a fence or a release whose result is not observed. If either lands late, it breaks work that is running.
    fn decide_cut_off(&self, wanted: Option<IntentKind>) -> IntentDecision {
        match (self.intent, wanted) {
            (None, None) => IntentDecision::Nothing,
            _ if self.node.standing() == Standing::Suspect => IntentDecision::Wait(IntentWait::Node),
            (None, Some(kind)) => IntentDecision::Start(kind),
            (Some(intent), Some(_)) => self.pursue(intent),
            (Some(intent), None) => self.abandon(intent),
        }
    }

    fn is_covered_by_drain(&self, attachment: &Attachment) -> bool {
        let stages = self.node.drain.map_or(&[][..], |drain| drain.stages());
        attachment.claims.values().all(|claim| stages.contains(&claim.stage))
    }

    fn pursue_if(&self, is_wanted: bool, kind: IntentKind) -> IntentDecision {
        match self.intent {
            None if is_wanted => IntentDecision::Start(kind),
            None => IntentDecision::Nothing,
            Some(intent) if is_wanted => self.pursue(intent),
            Some(_) => IntentDecision::Drop,
        }
    }

    /// Until when an action that may have begun, and is not sent again, could still show in the observations.
    pub fn may_show_until(&self, intent: &Intent) -> Option<Timestamp> {
        may_show_until(self.state, intent, self.rules).filter(|until| self.now < *until)
    }

    /// The result is observed.
    pub fn finish(&self) -> IntentDecision {
        if self.intent.is_some() { IntentDecision::Drop } else { IntentDecision::Nothing }
    }

    /// An unwanted action is not sent again. If it may have begun, it spends the budget until it must have shown.
    pub fn abandon(&self, intent: &Intent) -> IntentDecision {
        let earlier_stop = intent.removal().and_then(|removal| removal.stop_may_land_until);
        match self.may_show_until(intent).max(earlier_stop) {
            Some(until) if self.now < until => IntentDecision::Wait(IntentWait::Unwanted { until }),
            _ => IntentDecision::Drop,
        }
    }

    pub fn wait_for_call(&self, intent: &Intent) -> Option<IntentDecision> {
        let call = intent.progress.in_flight.filter(|call| self.now < call.expires)?;
        Some(IntentDecision::Wait(IntentWait::NextCall { at: call.expires }))
    }

    /// The next step for an intent that is wanted as it stands.
    pub fn pursue(&self, intent: &Intent) -> IntentDecision {
        let progress = &intent.progress;
        if let Some(wait) = self.wait_for_call(intent) {
            return wait;
        }
        if progress.status == IntentStatus::Confirmed {
            return IntentDecision::Wait(IntentWait::Result);
        }
        if self.now < progress.next_call_at {
            return IntentDecision::Wait(IntentWait::NextCall { at: progress.next_call_at });
        }
        if intent.is_withdrawn() {
            // The job watcher asks again, once the budget allows.
            return IntentDecision::Wait(IntentWait::Result);
        }
        if progress.status == IntentStatus::Refused || self.may_have_been_undone(intent) {
            return IntentDecision::Start(intent.kind.clone());
        }
        IntentDecision::Call(next_call(self.node, intent))
    }

    /// The host may have carried the action out and undone it unseen, as by using an allocation's ID again, and would
    /// take the same action ID for a repeat.
    fn may_have_been_undone(&self, intent: &Intent) -> bool {
        let progress = &intent.progress;
        let Some(accepted_at) = progress.accepted_at else { return false };
        if progress.answer != Some(HostAnswer::Accepted) {
            return false;
        }
        let is_overdue = accepted_at + self.rules.settle_time <= self.now;
        let Some(removal) = intent.removal() else { return is_overdue };
        if removal.cause.is_forced() {
            // The host may have begun to stop the allocation on a node that can no longer finish that.
            let is_lost_since = self.node.status == NodeStatus::Down && accepted_at < self.node.status_since;
            return is_overdue || is_lost_since;
        }
        if !is_overdue {
            return false;
        }
        match removal.method {
            RemovalMethod::StartReplacement => true,
            RemovalMethod::Stop => {
                self.state.alloc(removal.alloc).is_some_and(|alloc| !alloc.is_stopping_on_host())
            }
            // One that is merely slow must not start two replacements. Only between two drains can its ID come back.
            RemovalMethod::Move => self.node.drain.is_some_and(|drain| intent.created_at < drain.started_at),
        }
    }
}

/// Whether the intent needs its action sent, or an inspection first.
pub(crate) fn next_call(node: &Node, intent: &Intent) -> HostCallKind {
    let must_inspect = match intent.kind {
        IntentKind::ConfirmEmpty => true,
        // The allocation may only seem gone, because its observation is later than the attachment's.
        IntentKind::ReleaseClaim { .. } => node.status != NodeStatus::Down && !intent.progress.is_inspected,
        _ => intent.progress.status == IntentStatus::Disputed,
    };
    if must_inspect { HostCallKind::Inspect } else { HostCallKind::Perform }
}
