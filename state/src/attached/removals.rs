//! The rules for an intent that takes an allocation off its node, and so spends its group's budget.
//!
//! The job watcher and the drain store most of these. This file decides whether one is still wanted, and whether the
//! drain's rules still allow it each time that it is to be sent.

use super::intents::{IntentDecision, IntentPlanner, IntentWait, last_call_shows_by};
use crate::{
    drain::{budget_breaches, check_order, handover_wait, is_cordoned, may_leave, repeat_budget, serves_on},
    model::{
        Alloc, AllocId, Drain, DrainStatus, HostAnswer, Intent, IntentKind, IntentStatus, JobKind,
        NodeStatus, Removal, RemovalCause, RemovalMethod, Standing, Target, Timestamp, Wait,
    },
    volume::needs_fence_first,
};

pub(super) fn decide_removal(planner: &IntentPlanner<'_>, id: AllocId) -> IntentDecision {
    let Some(alloc) = planner.state.alloc(id) else {
        // The allocation is gone, which is the result of every removal.
        return planner.finish();
    };
    RemovalPlanner { planner, alloc }.decide()
}

struct RemovalPlanner<'a> {
    planner: &'a IntentPlanner<'a>,
    alloc: &'a Alloc,
}

/// What the drain's rules say now of a removal that is stored.
enum Verdict {
    Allowed,
    Held(IntentWait),
    /// The allocation has turned healthy before its move began, and so must move start-first after all.
    MustStartFirst,
}

impl From<Result<(), Wait>> for Verdict {
    fn from(rule: Result<(), Wait>) -> Self {
        rule.map_or_else(|wait| Self::Held(IntentWait::Rule(wait)), |()| Self::Allowed)
    }
}

impl RemovalPlanner<'_> {
    fn decide(&self) -> IntentDecision {
        if self.planner.node.standing() == Standing::Suspect {
            return IntentDecision::Wait(IntentWait::Node);
        }
        let Some((intent, removal)) =
            self.planner.intent.and_then(|intent| Some((intent, intent.removal()?)))
        else {
            return self.forced_cause().map_or(IntentDecision::Nothing, |cause| self.start(cause));
        };
        if removal.stop_may_land_until.is_some_and(|until| until <= self.planner.now) {
            return IntentDecision::Amend(Removal { stop_may_land_until: None, ..removal.clone() });
        }
        let Some(cause) = self.wanted_cause(intent, removal) else { return self.abandon(intent, removal) };
        if cause == removal.cause {
            return self.pursue(intent, removal);
        }
        if cause == RemovalCause::Budget && self.has_replacement() {
            let handover = Removal { cause, ..removal.clone() };
            return self.restart_handover(&handover, self.planner.may_show_until(intent));
        }
        // The drain stores the gentler removal itself, when its rules allow one.
        if !cause.is_forced() && !intent.may_have_begun() {
            return IntentDecision::Drop;
        }
        self.start(cause)
    }

    /// A forced move, or the same action under a new ID, may have taken the place of a `StartReplacement` that is still
    /// on its way. It is kept for as long as that replacement may come, so that the handover is finished.
    fn abandon(&self, intent: &Intent, removal: &Removal) -> IntentDecision {
        let IntentPlanner { state, rules, now, .. } = *self.planner;
        let starts_first = state.group_of(self.alloc).is_some_and(|group| group.starts_first());
        let is_repeated_start = intent.is_renewed && removal.method == RemovalMethod::StartReplacement;
        if starts_first
            && (removal.cause.is_forced() || is_repeated_start)
            && let Some(until) = last_call_shows_by(state, intent, rules)
            && now < until
        {
            return IntentDecision::Wait(IntentWait::Unwanted { until });
        }
        self.planner.abandon(intent)
    }

    fn start(&self, cause: RemovalCause) -> IntentDecision {
        if cause == RemovalCause::LostNode
            && let Some(until) = self.awaits_fence_until()
        {
            return IntentDecision::Wait(IntentWait::Fence { until });
        }
        IntentDecision::Start(IntentKind::Remove(self.planner.state.direct_removal(self.alloc, cause)))
    }

    /// An attachment names one allocation, and any other on the node may share the volume. So all wait for the fence.
    /// Most use no volume, so they stop waiting if the host refuses the fence or takes too long.
    fn awaits_fence_until(&self) -> Option<Timestamp> {
        let IntentPlanner { state, node, rules, now, .. } = *self.planner;
        let until = node.status_since + rules.settle_time;
        if until <= now {
            return None;
        }
        let answer = state.intent_at(node.id, Target::Power).and_then(|fence| fence.progress.answer.as_ref());
        if matches!(answer, Some(HostAnswer::Refused { .. } | HostAnswer::Unsupported)) {
            return None;
        }
        let mut attachments = state.attachments_on(node.id);
        attachments.any(|attachment| needs_fence_first(state, attachment, &rules.claims)).then_some(until)
    }

    fn has_replacement(&self) -> bool {
        self.planner.state.host_replacement(self.alloc).is_some()
    }

    /// Whether there is a replacement, even if it is lost or on its way out.
    fn has_listed_replacement(&self) -> bool {
        self.planner.state.listed_replacements(self.alloc).next().is_some()
    }

    /// Why the allocation must go although neither the job watcher nor the drain asks for that.
    fn forced_cause(&self) -> Option<RemovalCause> {
        let IntentPlanner { node, now, .. } = *self.planner;
        if node.status == NodeStatus::Down {
            return self.is_ready_to_replace().then_some(RemovalCause::LostNode);
        }
        // The drain does not ask for what the host is stopping already, but its deadline holds for that too.
        let drain = node.drain?;
        let is_due = drain.is_overdue(now) && self.alloc.stage() <= drain.stage;
        (is_due && self.alloc.is_stopping_on_host()).then_some(RemovalCause::Deadline)
    }

    /// On a lost node the order is: fence, release the claims, replace the work.
    fn is_ready_to_replace(&self) -> bool {
        let IntentPlanner { state, node, .. } = *self.planner;
        if node.host.is_some_and(|host| host.replaces_lost_work) {
            return false;
        }
        if state.claims_on(node.id).any(|(_, claimant, _)| claimant == self.alloc.id) {
            return false;
        }
        // Nothing replaces a system allocation, so only a drain has a use for its removal.
        !self.alloc.kind.is_per_node()
            || node.drain.is_some_and(|drain| drain.stages().contains(&self.alloc.stage()))
    }

    /// What the stored removal is wanted for now, if it still is.
    fn wanted_cause(&self, intent: &Intent, removal: &Removal) -> Option<RemovalCause> {
        let node = self.planner.node;
        if node.status == NodeStatus::Down {
            return self.forced_cause();
        }
        match node.drain {
            Some(drain) if self.alloc.stage() <= drain.stage => self.cause_in_drain(&drain, intent, removal),
            _ => self.cause_without_drain(removal),
        }
    }

    /// A drain has reached the allocation's stage.
    fn cause_in_drain(&self, drain: &Drain, intent: &Intent, removal: &Removal) -> Option<RemovalCause> {
        if drain.is_overdue(self.planner.now) {
            // The drain itself stops what is still serving, tier by tier.
            let is_left_to_drain = self.alloc.desired.stop.is_none() || intent.is_withdrawn();
            return Some(if is_left_to_drain { removal.cause } else { RemovalCause::Deadline });
        }
        match self.alloc.kind {
            JobKind::Service => Some(RemovalCause::Budget),
            JobKind::System | JobKind::Sysbatch => Some(RemovalCause::Stage),
            JobKind::Batch => None,
        }
    }

    /// The drain has ended, or has started over and is at an earlier stage. Two kinds of removal outlast that.
    fn cause_without_drain(&self, removal: &Removal) -> Option<RemovalCause> {
        let node = self.planner.node;
        // A drain that ran out of time has asked for good, until the node is put back into service or drained anew.
        let has_given_up = node.last_drain.as_ref().is_some_and(|last| last.status == DrainStatus::Canceled);
        if removal.cause == RemovalCause::Deadline && has_given_up && !node.eligible {
            return Some(RemovalCause::Deadline);
        }
        // A handover is finished once its replacement exists, even if it was forced for a while.
        let is_handover = match removal.cause {
            RemovalCause::Budget if removal.has_replacement => true,
            RemovalCause::Budget => {
                removal.method == RemovalMethod::StartReplacement && self.has_listed_replacement()
            }
            RemovalCause::Deadline | RemovalCause::LostNode => self.has_replacement(),
            RemovalCause::Stage => false,
        };
        is_handover.then_some(RemovalCause::Budget)
    }

    fn pursue(&self, intent: &Intent, removal: &Removal) -> IntentDecision {
        if intent.is_withdrawn() || intent.progress.status == IntentStatus::Disputed {
            return self.planner.pursue(intent);
        }
        if self.awaits_cordon(removal) {
            return IntentDecision::Wait(IntentWait::Node);
        }
        if removal.method == RemovalMethod::StartReplacement {
            return self.hand_over(intent, removal);
        }
        let has_lost_replacement = removal.has_replacement && !self.has_replacement();
        if has_lost_replacement && removal.cause.is_forced() {
            // A plain stop would now leave the group short.
            return self.start(removal.cause);
        }
        if self.alloc.is_stopping_on_host() {
            // The host is at it. Only a demand for haste is news to the host.
            if removal.cause.is_forced() {
                return self.planner.pursue(intent);
            }
            return IntentDecision::Wait(IntentWait::Result);
        }
        let ends_handover = removal.cause == RemovalCause::Budget && removal.method == RemovalMethod::Stop;
        if ends_handover && !self.has_replacement() {
            return self.restart_handover(removal, self.planner.may_show_until(intent));
        }
        let next_step = self.planner.pursue(intent);
        let awaits_next_call = matches!(next_step, IntentDecision::Wait(IntentWait::NextCall { .. }));
        let may_still_show = self.planner.may_show_until(intent).is_some();
        // Asking the rules is costly, and all that they can do to such a removal is to hold its next call back.
        if may_still_show && awaits_next_call {
            return next_step;
        }
        match self.check_rules(intent, removal) {
            Verdict::Allowed => next_step,
            // This wait must end, or two such intents could each wait for the budget that the other spends.
            Verdict::Held(wait) if may_still_show => IntentDecision::Wait(wait),
            Verdict::Held(_) if ends_handover => self.restart_handover(removal, None),
            Verdict::Held(_) | Verdict::MustStartFirst => IntentDecision::Drop,
        }
    }

    /// Takes a handover back to its first half, in which the allocation waits for a healthy replacement.
    fn restart_handover(&self, removal: &Removal, stop_may_land_until: Option<Timestamp>) -> IntentDecision {
        IntentDecision::Start(IntentKind::Remove(Removal {
            method: RemovalMethod::StartReplacement,
            has_replacement: self.has_listed_replacement(),
            stop_may_land_until,
            ..removal.clone()
        }))
    }

    /// A drain that starts over takes up the moves of the one before, whose cordon may have been lifted.
    fn awaits_cordon(&self, removal: &Removal) -> bool {
        let IntentPlanner { state, node, .. } = *self.planner;
        let places_work = match removal.method {
            RemovalMethod::Move => true,
            RemovalMethod::StartReplacement => !removal.has_replacement && !self.has_replacement(),
            RemovalMethod::Stop => false,
        };
        places_work && !removal.cause.is_forced() && !is_cordoned(state, node)
    }

    /// The first half of a start-first move: wait for a replacement, and then for it to be healthy.
    fn hand_over(&self, intent: &Intent, removal: &Removal) -> IntentDecision {
        let state = self.planner.state;
        if !removal.has_replacement && self.has_listed_replacement() {
            return IntentDecision::Amend(Removal { has_replacement: true, ..removal.clone() });
        }
        if !self.has_replacement() {
            if !removal.has_replacement {
                return self.planner.pursue(intent);
            }
            // One that is lost may yet come back, and would then be one too many.
            if self.has_listed_replacement() {
                return IntentDecision::Wait(IntentWait::Result);
            }
            // The replacement has gone again. The job watcher asks for another, unless that would forget a stop.
            return match removal.stop_may_land_until {
                Some(until) => self.restart_handover(removal, Some(until)),
                None => IntentDecision::Drop,
            };
        }
        if self.alloc.is_stopping_on_host() {
            return IntentDecision::Wait(IntentWait::Result);
        }
        let Some(group) = state.group_of(self.alloc) else {
            return IntentDecision::Wait(IntentWait::UnknownGroup);
        };
        match handover_wait(state, group, self.alloc) {
            Some(wait) => IntentDecision::Wait(IntentWait::Rule(wait)),
            None => self.start(RemovalCause::Budget),
        }
    }

    /// Asks the drain's rules again, since other allocations may have failed after the intent was stored.
    fn check_rules(&self, intent: &Intent, removal: &Removal) -> Verdict {
        let IntentPlanner { state, node, now, .. } = *self.planner;
        let keeps_budgets = node.drain.map_or(removal.keeps_budget, |drain| drain.keeps_budgets);
        let is_bound = match removal.cause {
            RemovalCause::Budget => true,
            RemovalCause::Deadline => keeps_budgets,
            RemovalCause::Stage | RemovalCause::LostNode => false,
        };
        if !is_bound {
            return Verdict::Allowed;
        }
        let state = &state.without_intent(&intent.key(), now);
        let Some(alloc) = state.alloc(removal.alloc) else { return Verdict::Allowed };
        if removal.cause == RemovalCause::Deadline {
            let Some(breach) = budget_breaches(state, &[alloc.id]).pop() else { return Verdict::Allowed };
            let healthy = state.serving(&alloc.job, &alloc.group);
            return Verdict::Held(IntentWait::Rule(Wait::TooFewHealthy { healthy, floor: breach.floor }));
        }
        let Some(group) = state.group_of(alloc) else { return Verdict::Held(IntentWait::UnknownGroup) };
        if removal.method == RemovalMethod::Stop {
            return handover_wait(state, group, alloc).map_or(Ok(()), Err).into();
        }
        if serves_on(state, group, alloc) {
            if !intent.may_have_begun() {
                return Verdict::MustStartFirst;
            }
            // An earlier leader has stored the move, and may never have sent it. Only time will tell.
            if intent.progress.last_sent_at.is_none() {
                let until = self.planner.may_show_until(intent);
                return until
                    .map_or(Verdict::MustStartFirst, |until| Verdict::Held(IntentWait::Unwanted { until }));
            }
        }
        if intent.progress.was_sent {
            return check_order(state, alloc).and_then(|()| repeat_budget(state, group, alloc)).into();
        }
        may_leave(state, group, alloc).into()
    }
}
