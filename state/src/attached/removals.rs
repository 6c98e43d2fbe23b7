//! The rules for an intent that takes an allocation off its node, and so spends its group's budget.
//!
//! The job watcher and the drain store most of these. This file decides whether one is still wanted, and whether the
//! drain's rules still allow it each time that it is to be sent.

use super::intents::{IntentDecision, IntentPlanner, IntentWait};
use crate::{
    drain::{budget_breaches, handover_wait, is_cordoned, may_leave, serves_on},
    model::{
        Alloc, AllocId, HostLiveness, HostPhase, Intent, IntentKind, IntentStatus, JobKind, NodeStatus,
        Presence, Removal, RemovalCause, RemovalMethod, Wait,
    },
};

pub(super) fn decide_removal(planner: &IntentPlanner<'_>, id: AllocId) -> IntentDecision {
    let Some(alloc) = planner.state.alloc(id) else {
        // The allocation is gone, which is the result of every removal.
        return if planner.intent.is_some() { IntentDecision::Drop } else { IntentDecision::Nothing };
    };
    RemovalPlanner { planner, alloc }.decide()
}

struct RemovalPlanner<'a> {
    planner: &'a IntentPlanner<'a>,
    alloc: &'a Alloc,
}

impl RemovalPlanner<'_> {
    fn decide(&self) -> IntentDecision {
        if self.is_node_in_doubt() {
            return IntentDecision::Wait(IntentWait::Node);
        }
        let Some((intent, removal)) =
            self.planner.intent.and_then(|intent| Some((intent, intent.removal()?)))
        else {
            return self.forced_cause().map_or(IntentDecision::Nothing, |cause| self.start(cause));
        };
        let Some(cause) = self.wanted_cause(intent, removal) else { return self.abandon(intent) };
        if cause == removal.cause {
            return self.pursue(intent, removal);
        }
        // The drain stores the gentler removal itself, when its rules allow one.
        if !cause.is_forced() && !intent.may_have_begun() {
            return IntentDecision::Drop;
        }
        self.start(cause)
    }

    fn start(&self, cause: RemovalCause) -> IntentDecision {
        IntentDecision::Start(IntentKind::Remove(self.planner.state.direct_removal(self.alloc, cause)))
    }

    /// The node is neither known to be up nor given up as lost.
    fn is_node_in_doubt(&self) -> bool {
        let node = self.planner.node;
        let is_up = node
            .host
            .is_some_and(|host| host.presence == Presence::Known && host.liveness == HostLiveness::Up);
        match node.status {
            NodeStatus::Down => false,
            NodeStatus::Disconnected => true,
            NodeStatus::Initializing | NodeStatus::Ready => !is_up,
        }
    }

    fn is_stopping(&self) -> bool {
        self.alloc.host.as_ref().is_some_and(|host| host.phase == HostPhase::Stopping)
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
        (is_due && self.is_stopping()).then_some(RemovalCause::Deadline)
    }

    /// On a lost node the order is: fence, release the claims, replace the work.
    fn is_ready_to_replace(&self) -> bool {
        let IntentPlanner { state, node, .. } = *self.planner;
        if state.claims_on(node.id).any(|(_, claimant, _)| claimant == self.alloc.id) {
            return false;
        }
        // Nothing replaces a system allocation, so only a drain has a use for its removal.
        !self.alloc.kind.is_per_node()
            || node.drain.is_some_and(|drain| drain.stages().contains(&self.alloc.stage()))
    }

    /// What the stored removal is wanted for now, if it still is.
    fn wanted_cause(&self, intent: &Intent, removal: &Removal) -> Option<RemovalCause> {
        let IntentPlanner { state, node, now, .. } = *self.planner;
        if node.status == NodeStatus::Down {
            return self.forced_cause();
        }
        let Some(drain) = node.drain.filter(|drain| self.alloc.stage() <= drain.stage) else {
            // A drain that ran out of time has asked for good, until the node is put back into service.
            if removal.cause == RemovalCause::Deadline && node.drain.is_none() && !node.eligible {
                return Some(RemovalCause::Deadline);
            }
            let has_own_replacement = removal.has_replacement
                || (removal.method == RemovalMethod::StartReplacement
                    && state.host_replacement(self.alloc).is_some());
            let is_handover = removal.cause == RemovalCause::Budget && has_own_replacement;
            return is_handover.then_some(RemovalCause::Budget);
        };
        if drain.is_overdue(now) {
            // The drain itself stops what is still serving, tier by tier.
            let is_serving = self.alloc.desired.stop.is_none();
            return Some(if is_serving || intent.is_withdrawn() {
                removal.cause
            } else {
                RemovalCause::Deadline
            });
        }
        match self.alloc.kind {
            JobKind::Service => Some(RemovalCause::Budget),
            JobKind::System | JobKind::Sysbatch => Some(RemovalCause::Stage),
            JobKind::Batch => None,
        }
    }

    /// An unwanted removal is not sent again. If it may have begun, it spends the budget until it must have shown.
    fn abandon(&self, intent: &Intent) -> IntentDecision {
        match self.planner.may_show_until(intent) {
            Some(until) => IntentDecision::Wait(IntentWait::Unwanted { until }),
            None => IntentDecision::Drop,
        }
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
        if self.is_stopping() {
            // The host is at it. Only a demand for haste is news to the host.
            if removal.cause.is_forced() {
                return self.planner.pursue(intent);
            }
            return IntentDecision::Wait(IntentWait::Result);
        }
        let ends_handover = removal.cause == RemovalCause::Budget && removal.method == RemovalMethod::Stop;
        let first_half = |has_replacement| {
            let method = RemovalMethod::StartReplacement;
            IntentDecision::Start(IntentKind::Remove(Removal { method, has_replacement, ..removal.clone() }))
        };
        if ends_handover && self.planner.state.host_replacement(self.alloc).is_none() {
            return first_half(false);
        }
        match self.check_rules(intent, removal) {
            Ok(()) => self.planner.pursue(intent),
            // The doubt must end, or two such intents could each wait for the budget that the other spends.
            Err(wait) if self.planner.may_show_until(intent).is_some() => IntentDecision::Wait(wait),
            // The handover goes back to its first half, in which the allocation serves.
            Err(_) if ends_handover => first_half(true),
            Err(_) => IntentDecision::Drop,
        }
    }

    /// A drain that starts over takes up the moves of the one before, whose cordon may have been lifted.
    fn awaits_cordon(&self, removal: &Removal) -> bool {
        let IntentPlanner { state, node, .. } = *self.planner;
        let places_work = match removal.method {
            RemovalMethod::Move => true,
            RemovalMethod::StartReplacement => {
                !removal.has_replacement && state.host_replacement(self.alloc).is_none()
            }
            RemovalMethod::Stop => false,
        };
        places_work && !removal.cause.is_forced() && !is_cordoned(state, node)
    }

    /// The first half of a start-first move: wait for a replacement, and then for it to be healthy.
    fn hand_over(&self, intent: &Intent, removal: &Removal) -> IntentDecision {
        let state = self.planner.state;
        if state.host_replacement(self.alloc).is_none() {
            // If the replacement has gone again, the job watcher asks for another under a new ID.
            return if removal.has_replacement { IntentDecision::Drop } else { self.planner.pursue(intent) };
        }
        if !removal.has_replacement {
            return IntentDecision::Amend(Removal { has_replacement: true, ..removal.clone() });
        }
        if self.is_stopping() {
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
    fn check_rules(&self, intent: &Intent, removal: &Removal) -> Result<(), IntentWait> {
        let IntentPlanner { state, node, now, .. } = *self.planner;
        let keeps_budgets = node.drain.map_or(removal.keeps_budget, |drain| drain.keeps_budgets);
        let is_bound = match removal.cause {
            RemovalCause::Budget => true,
            RemovalCause::Deadline => keeps_budgets,
            RemovalCause::Stage | RemovalCause::LostNode => false,
        };
        if !is_bound {
            return Ok(());
        }
        let state = &state.without_intent(&intent.key(), now);
        let Some(alloc) = state.alloc(removal.alloc) else { return Ok(()) };
        if removal.cause == RemovalCause::Deadline {
            let Some(breach) = budget_breaches(state, &[alloc.id]).pop() else { return Ok(()) };
            let healthy = state.serving(&alloc.job, &alloc.group);
            return Err(IntentWait::Rule(Wait::TooFewHealthy { healthy, floor: breach.floor }));
        }
        let group = state.group_of(alloc).ok_or(IntentWait::UnknownGroup)?;
        if removal.method == RemovalMethod::Stop {
            return handover_wait(state, group, alloc).map_or(Ok(()), |wait| Err(IntentWait::Rule(wait)));
        }
        if serves_on(state, group, alloc) && !intent.may_have_begun() {
            // It has turned healthy, and so must move start-first after all.
            return Err(IntentWait::Result);
        }
        may_leave(state, group, alloc).map_err(IntentWait::Rule)
    }
}
