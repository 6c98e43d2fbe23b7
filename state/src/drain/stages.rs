//! What happens next to a draining node as a whole.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::budget::budget_breaches;
use crate::model::{
    Alloc, AllocId, BudgetBreach, Claim, Drain, Name, Node, NodeStatus, Stage, State, Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainPolicy {
    pub when_no_room: WhenNoRoom,
    /// After the deadline, how long a stage waits beyond the time that its work may take to stop.
    pub stage_grace: Duration,
}

/// What a drain does, before its deadline, with a copy whose replacement has nowhere to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WhenNoRoom {
    Hold,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrainDecision {
    /// Nothing to do until something changes, or until that time.
    Wait {
        until: Option<Timestamp>,
    },
    /// Stop these, whatever their budgets.
    Stop(Vec<AllocId>),
    /// The deadline would take these services below their floor, so the roll pauses and the deadline is dropped.
    SuspendDeadline(Vec<BudgetBreach>),
    Enter(Stage),
    /// End the drain. It is complete only if nothing is left.
    Finish {
        left: Vec<String>,
    },
}

/// Whether a claim on some draining node would be left with no controller once the draining nodes' own have stopped.
fn strands_a_claim(state: &State, plugin: &Name) -> bool {
    let (controllers, drain_of) =
        (state.plugin_tally(plugin).healthy_controllers, |node| state.node(node).and_then(|node| node.drain));
    let is_leaving = |node| {
        let is_drained =
            |claim: &Claim| drain_of(node).is_some_and(|drain| drain.stages().contains(&claim.stage));
        state.claims_on(node).any(|(attachment, _, claim)| attachment.plugin == *plugin && is_drained(claim))
    };
    state.plugin(plugin).is_some_and(|plugin| !plugin.hosted)
        && controllers.iter().all(|node| drain_of(*node).is_some())
        && state.draining_nodes().any(|node| !controllers.contains(&node) && is_leaving(node))
}

/// Whether it runs a plugin that a claim still needs. A controller that is a service moves instead.
pub(crate) fn is_needed(state: &State, alloc: &Alloc) -> bool {
    let group = state.group_of(alloc).filter(|_| alloc.is_plugin && alloc.is_active());
    group.into_iter().flat_map(|group| &group.tasks).filter_map(|task| task.plugin.as_ref()).any(|plugin| {
        state.claims_on(alloc.node).any(|(attachment, ..)| attachment.plugin == plugin.id)
            || (plugin.kind.controls() && alloc.kind.is_per_node() && strands_a_claim(state, &plugin.id))
    })
}

/// A copy of a lower tier that must leave the node before this one does.
pub(crate) fn earlier_tier<'s>(state: &'s State, alloc: &Alloc) -> Option<&'s Alloc> {
    let first = (alloc.tier > 0).then(|| state.assigned_in(alloc.node, alloc.stage()).next())??;
    (first.tier < alloc.tier).then_some(first)
}

pub fn decide_drain(
    state: &State,
    node: &Node,
    drain: &Drain,
    stage_grace: Duration,
    now: Timestamp,
) -> DrainDecision {
    let decision = next_in_order(state, node, drain, stage_grace, now);
    if let DrainDecision::Stop(allocs) = &decision
        && drain.keeps_budgets
        && drain.is_overdue(now)
        && node.status != NodeStatus::Down
    {
        let breaches = budget_breaches(state, allocs);
        if !breaches.is_empty() {
            return DrainDecision::SuspendDeadline(breaches);
        }
    }
    decision
}

/// What the stages and the deadline call for.
fn next_in_order(
    state: &State,
    node: &Node,
    drain: &Drain,
    stage_grace: Duration,
    now: Timestamp,
) -> DrainDecision {
    // Nobody knows what runs there. The lost-node rules end this, one way or the other.
    if node.status == NodeStatus::Disconnected {
        return DrainDecision::Wait { until: None };
    }
    // A down node's work counts as stopped, but a returned node's only once it says so.
    let is_down = node.status == NodeStatus::Down;
    let remaining =
        |stage: Stage| state.assigned_in(node.id, stage).filter(move |alloc| !(is_down && alloc.has_ended()));

    let claims = |stage: Stage| state.claims_on(node.id).filter(move |(.., claim)| claim.stage == stage);
    // A node that comes back brings back work that counted as stopped.
    let has_any = |stage: Stage| remaining(stage).next().is_some() || claims(stage).next().is_some();
    let earlier = drain
        .stages()
        .iter()
        .find(|stage| **stage < drain.stage && !drain.is_overdue(now) && has_any(**stage));
    if let Some(stage) = earlier {
        return DrainDecision::Enter(*stage);
    }
    let leaving = || remaining(drain.stage).filter(|alloc| is_down || !is_needed(state, alloc));
    if has_any(drain.stage) {
        // Until the deadline, the job watcher moves service copies and batch work finishes.
        let is_due = |alloc: &Alloc| {
            alloc.desired.stop.is_none() && (drain.is_overdue(now) || alloc.kind.is_per_node())
        };
        let may_be_due = is_down || drain.is_overdue(now) || drain.stage != Stage::Work;
        let due: Vec<&Arc<Alloc>> =
            leaving().take_while(|_| may_be_due).filter(|alloc| is_down || is_due(alloc)).collect();
        let lowest_tier = due.iter().take_while(|alloc| is_down || alloc.tier == due[0].tier);
        let next = DrainDecision::Stop(lowest_tier.map(|alloc| alloc.id).collect());
        let is_first = |alloc: &Alloc| leaving().next().is_some_and(|first| first.tier == alloc.tier);
        if due.first().is_some_and(|alloc| is_down || is_first(alloc)) {
            return next;
        }
        let Some(force_at) = drain.force_at.filter(|_| drain.is_overdue(now)) else {
            return DrainDecision::Wait { until: drain.force_at };
        };
        let stopping = leaving().filter(|alloc| alloc.desired.stop.is_some());
        let slowest = stopping.filter_map(|alloc| state.group_of(alloc)).map(|group| group.stop_time()).max();
        let give_up_at = force_at.max(drain.stage_since) + slowest.unwrap_or_default() + stage_grace;
        if now < give_up_at {
            return DrainDecision::Wait { until: Some(give_up_at) };
        }
        if !due.is_empty() {
            return next;
        }
    }
    if drain.stage == Stage::WorkClaims && node.unlisted_work().is_some() {
        let give_up_at = drain.force_at.map(|at| at.max(drain.stage_since) + stage_grace);
        if give_up_at.is_none_or(|at| now < at) {
            return DrainDecision::Wait { until: give_up_at };
        }
    }
    match drain.stages().iter().find(|stage| **stage > drain.stage) {
        Some(next) => DrainDecision::Enter(*next),
        None => {
            let allocs = drain.stages().iter().flat_map(|stage| remaining(*stage));
            let claims = drain.stages().iter().flat_map(|stage| claims(*stage));
            let allocs = allocs.map(|alloc| format!("{} ({})", alloc.name(), alloc.id));
            let claims = claims.map(|(attachment, _, claim)| {
                format!("the claim of {} on volume {}", claim.name(), attachment.volume)
            });
            let unlisted =
                node.unlisted_work().map(|ids| format!("work that the server has forgotten ({ids})"));
            DrainDecision::Finish { left: claims.chain(allocs).chain(unlisted).collect() }
        }
    }
}
