//! What one node, allocation or claim waits for in attached mode, in the planners' own terms.

use std::time::Duration;

use super::allocs::{drain_rule_wait, drain_that_moves, health_wait};
use crate::{
    attached::{IntentDecision, IntentRules, IntentWait, decide_intent, next_call},
    drain::{DrainDecision, decide_drain, has_outgoing_predecessor, is_cordoned, looks_drained},
    model::{
        ActionState, ActionWait, Alloc, Attachment, ClaimWait, Drain, DrainStatus, FeedGap, Holder,
        HostAnswer, HostCallKind, HostWait, Intent, IntentKind, IntentStatus, Node, NodeEventKind,
        NodeStatus, Presence, Standing, State, Target, Timestamp, UpcomingEvent, Wait,
    },
    volume::{HostRelease, decide_host_release},
};

/// What explaining an attached engine takes beyond its state.
#[derive(Clone, Copy, Debug)]
pub struct HostRules {
    pub intents: IntentRules,
    pub stage_grace: Duration,
    /// The latest time without a sync, which may be over.
    pub feed_gap: FeedGap,
}

/// Asks the planners about a synced state.
#[derive(Clone, Copy)]
pub struct HostWaits<'a> {
    pub state: &'a State,
    pub rules: HostRules,
    pub now: Timestamp,
}

impl HostWaits<'_> {
    /// The node's own waits, apart from those of what is on it.
    pub(super) fn of_node(self, node: &Node) -> Vec<HostWait> {
        if let Some(wait) = why_suspect(node) {
            return vec![wait];
        }
        let mut waits = Vec::from_iter(self.eligibility_wait(node));
        if looks_drained(self.state, node) {
            waits.push(HostWait::Inspection);
        }
        waits
    }

    fn eligibility_wait(self, node: &Node) -> Option<HostWait> {
        let host = node.host?;
        if host.presence != Presence::Known {
            return Some(missing_node(node, host.presence));
        }
        if node.eligible {
            return (host.is_eligibility_pending && !host.is_schedulable).then_some(HostWait::Uncordon);
        }
        let is_wanted = host.is_eligibility_pending || node.drain.is_some();
        (is_wanted && !is_cordoned(self.state, node)).then_some(HostWait::Cordon)
    }

    /// How long a drain that is past its deadline goes on waiting, or what it has left behind.
    pub(super) fn of_deadline(self, node: &Node) -> Option<HostWait> {
        let Some(drain) = node.drain else { return gave_up(node) };
        if !drain.is_overdue(self.now) {
            return None;
        }
        match decide_drain(self.state, node, &drain, self.rules.stage_grace, self.now) {
            DrainDecision::Wait { until: Some(until) } => Some(HostWait::StageGrace { until }),
            _ => None,
        }
    }

    /// What an allocation waits for, or `None` if it is as it should be. The first rule that applies gives the reason.
    pub fn of_alloc(self, alloc: &Alloc) -> Option<HostWait> {
        let Some(node) = self.state.node(alloc.node) else {
            return Some(HostWait::UnknownNode(alloc.node_name.clone()));
        };
        if let Some(wait) = why_suspect(node) {
            return Some(wait);
        }
        if node.status == NodeStatus::Down
            && let IntentDecision::Wait(IntentWait::Fence { until }) =
                self.decide(node, &Target::Alloc(alloc.id))
        {
            return Some(HostWait::FenceFirst { until });
        }
        if let Some(wait) = self.removal_wait(node, alloc) {
            return Some(wait);
        }
        if node.status == NodeStatus::Down {
            return Some(self.lost_alloc_wait(alloc));
        }
        if alloc.is_stopping_on_host() {
            return Some(HostWait::Rule(Wait::Stopping));
        }
        if self.state.group_of(alloc).is_none() {
            return Some(HostWait::UnknownGroup(alloc.group.clone()));
        }
        if let Some(drain) = drain_that_moves(self.state, alloc) {
            return Some(self.drain_wait(node, &drain, alloc));
        }
        if let Some(intent) = self.state.intent_that_cuts_off(alloc) {
            return Some(self.action_wait(node, intent));
        }
        health_wait(self.state, alloc).map(HostWait::Rule)
    }

    /// What the allocation's intent waits for, if it has one.
    fn removal_wait(self, node: &Node, alloc: &Alloc) -> Option<HostWait> {
        let intent = self.state.intent_for(alloc)?;
        match self.decide(node, &Target::Alloc(alloc.id)) {
            IntentDecision::Wait(IntentWait::UnknownGroup) => {
                Some(HostWait::UnknownGroup(alloc.group.clone()))
            }
            IntentDecision::Wait(IntentWait::Rule(wait)) => Some(HostWait::Rule(wait)),
            IntentDecision::Wait(IntentWait::Result) if alloc.is_stopping_on_host() => {
                Some(HostWait::Rule(Wait::Stopping))
            }
            // The back-off after a refusal is over, and the move must pass the drain's rules again.
            IntentDecision::Wait(IntentWait::Result) if intent.is_withdrawn() => {
                let drain = drain_that_moves(self.state, alloc)?;
                match self.drain_wait(node, &drain, alloc) {
                    HostWait::Rule(Wait::Unblocked) => Some(self.action_wait(node, intent)),
                    wait => Some(wait),
                }
            }
            _ => Some(self.action_wait(node, intent)),
        }
    }

    fn lost_alloc_wait(self, alloc: &Alloc) -> HostWait {
        if self.state.claims_on(alloc.node).any(|(_, claimant, _)| claimant == alloc.id) {
            return HostWait::Release;
        }
        if alloc.kind.is_per_node() { HostWait::LostWithNode } else { HostWait::Rule(Wait::Unblocked) }
    }

    fn drain_wait(self, node: &Node, drain: &Drain, alloc: &Alloc) -> HostWait {
        if !is_cordoned(self.state, node) {
            return HostWait::Cordon;
        }
        if let Some(wait) = drain_rule_wait(self.state, drain, alloc, self.now) {
            return HostWait::Rule(wait);
        }
        let starts_first = self.state.group_of(alloc).is_some_and(|group| group.starts_first());
        if starts_first
            && has_outgoing_predecessor(self.state, alloc)
            && let Some(from) = alloc.host.as_ref().and_then(|host| host.replaces.clone())
        {
            return HostWait::TakingOver { from };
        }
        HostWait::Rule(Wait::Unblocked)
    }

    pub(super) fn of_claim(self, attachment: &Attachment) -> HostWait {
        let name = &attachment.site.name;
        let Some(node) = self.state.node(attachment.site.node) else {
            return HostWait::UnknownNode(name.clone());
        };
        match decide_host_release(self.state, attachment, &self.rules.intents.claims, self.now) {
            HostRelease::Wait(blocker) => HostWait::ClaimRule(ClaimWait {
                at: attachment.key(),
                node_name: name.clone(),
                blocker,
                yields_to_force: false,
                holder: if attachment.lost.is_some() { Holder::Lost } else { Holder::Live },
            }),
            HostRelease::Fence => HostWait::Fence(name.clone()),
            HostRelease::Release => {
                let target = Target::Volume(attachment.volume.id.clone());
                match self.state.intent_at(node.id, target.clone()) {
                    Some(intent) => self.action_wait(node, intent),
                    None if self.decide(node, &target) == IntentDecision::Nothing => HostWait::UnusedClaim,
                    None => HostWait::Rule(Wait::Unblocked),
                }
            }
        }
    }

    fn decide(self, node: &Node, target: &Target) -> IntentDecision {
        decide_intent(self.state, node, target, &self.rules.intents, self.now)
    }

    pub(super) fn action_wait(self, node: &Node, intent: &Intent) -> HostWait {
        let mut state = action_state(node, intent);
        let next = match self.decide(node, &intent.kind.target()) {
            IntentDecision::Wait(IntentWait::Unwanted { until }) => {
                state = ActionState::Unwanted;
                Some(UpcomingEvent::BudgetFreed.at(until))
            }
            IntentDecision::Wait(IntentWait::NextCall { at }) if intent.progress.in_flight.is_some() => {
                Some(UpcomingEvent::CallTimesOut.at(at))
            }
            IntentDecision::Wait(IntentWait::NextCall { at }) => Some(UpcomingEvent::CallRetried.at(at)),
            _ => None,
        };
        HostWait::Action(Box::new(ActionWait {
            node: node.id,
            node_name: node.profile.name.clone(),
            kind: intent.kind.clone(),
            state,
            next,
        }))
    }
}

fn action_state(node: &Node, intent: &Intent) -> ActionState {
    let progress = &intent.progress;
    // An inspection precedes each repeat of a release. Until it begins, the answer to the last call says more.
    let awaits_repeat = matches!(intent.kind, IntentKind::ReleaseClaim { .. })
        && progress.last_call == Some(HostCallKind::Perform);
    let is_inspecting = next_call(node, intent) == HostCallKind::Inspect && !awaits_repeat;
    match progress.answer.clone() {
        Some(HostAnswer::Contradicted(contradiction)) => ActionState::InspectionDisagrees(contradiction),
        Some(HostAnswer::Failed { error }) if is_inspecting => ActionState::InspectionFailed(Some(error)),
        Some(HostAnswer::TimedOut) if is_inspecting => ActionState::InspectionFailed(None),
        _ if progress.status == IntentStatus::Disputed => ActionState::Disputed,
        _ if is_inspecting => ActionState::InspectionUnanswered,
        Some(HostAnswer::Accepted) => ActionState::Accepted,
        Some(HostAnswer::NotYet { reason, .. }) => ActionState::NotYet(reason),
        Some(HostAnswer::Refused { reason }) => ActionState::Refused(reason),
        Some(HostAnswer::Unsupported) => ActionState::Unsupported,
        Some(HostAnswer::Failed { error }) => ActionState::Failed(error),
        Some(HostAnswer::TimedOut) => ActionState::TimedOut,
        None if progress.in_flight.is_some() => ActionState::Unanswered,
        None => ActionState::Due,
    }
}

/// Why the node is neither known to be up nor given up as lost, if that is so.
fn why_suspect(node: &Node) -> Option<HostWait> {
    let host = node.host?;
    if node.standing() != Standing::Suspect {
        return None;
    }
    if node.braked_at.is_some() {
        return Some(HostWait::Rule(Wait::Brake { node: node.id }));
    }
    if host.presence != Presence::Known {
        return Some(missing_node(node, host.presence));
    }
    Some(HostWait::Rule(Wait::NodeSilent { node: node.id, lost_at: None }))
}

fn missing_node(node: &Node, presence: Presence) -> HostWait {
    let name = node.profile.name.clone();
    if presence == Presence::Gone { HostWait::NodeGone(name) } else { HostWait::UnknownNode(name) }
}

fn gave_up(node: &Node) -> Option<HostWait> {
    let last = node.last_drain.as_ref()?;
    if last.is_outdated || last.status != DrainStatus::Canceled {
        return None;
    }
    let mut of_this_drain = node.events.iter().rev().take_while(|event| last.updated_at <= event.at);
    of_this_drain.find_map(|event| match &event.what {
        NodeEventKind::DrainGaveUp { left, count } => {
            Some(HostWait::GaveUp { left: left.clone(), count: *count })
        }
        _ => None,
    })
}
