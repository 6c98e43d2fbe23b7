//! Takes a draining node through its stages, and decides when its drain is complete.
//!
//! The stages are: service and batch work, its claims, system jobs, their claims, storage plugins. A stage ends when
//! the node has reported the end of its allocations, and its claims are free. Past the deadline a stage also ends
//! after a bounded wait. A drain is complete only if, after its last stage, nothing is left of any stage.
//! When another system schedules the cluster (attached mode), that system must also have cordoned the node, and must
//! then answer an inspection of the node with nothing.

use std::{sync::Arc, time::Duration};

use super::{budget::budget_breaches, host, moves::WhenNoRoom, order::runs_needed_plugin};
use crate::model::{
    Alloc, AllocId, Attachment, BudgetBreach, Claim, Drain, Node, NodeStatus, Stage, State, Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DrainPolicy {
    pub when_no_room: WhenNoRoom,
    /// After the deadline, how long a stage waits beyond the time that its work may take to stop.
    pub stage_grace: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DrainDecision {
    /// Nothing to do until something changes, or until that time.
    Wait {
        until: Option<Timestamp>,
    },
    /// Stop these allocations, whatever their budgets.
    Stop(Vec<AllocId>),
    /// The deadline would take these services below their floor, so the fleet drain pauses and the deadline is dropped.
    SuspendDeadline(Vec<BudgetBreach>),
    Enter(Stage),
    /// End the drain. It is complete only if nothing is left.
    Finish {
        left: Vec<String>,
    },
}

pub fn decide_drain(
    state: &State,
    node: &Node,
    drain: &Drain,
    stage_grace: Duration,
    now: Timestamp,
) -> DrainDecision {
    let draining = DrainingNode { state, node, drain, stage_grace, now };
    let decision = draining.next_step();
    let must_keep_budgets = drain.keeps_budgets && drain.is_overdue(now) && !draining.is_down();
    if must_keep_budgets && let DrainDecision::Stop(allocs) = &decision {
        let breaches = budget_breaches(state, allocs);
        if !breaches.is_empty() {
            return DrainDecision::SuspendDeadline(breaches);
        }
    }
    decision
}

struct DrainingNode<'a> {
    state: &'a State,
    node: &'a Node,
    drain: &'a Drain,
    stage_grace: Duration,
    now: Timestamp,
}

impl<'a> DrainingNode<'a> {
    fn next_step(&self) -> DrainDecision {
        // Nobody knows what runs there. The lost-node rules end this, one way or the other.
        if self.node.status == NodeStatus::Disconnected {
            return DrainDecision::Wait { until: None };
        }
        if let Some(decision) = self.wait_for_cordon() {
            return decision;
        }
        if let Some(stage) = self.stage_to_repeat() {
            return DrainDecision::Enter(stage);
        }
        if let Some(decision) = self.continue_stage() {
            return decision;
        }
        if let Some(decision) = self.wait_for_unlisted_work() {
            return decision;
        }
        match self.drain.stages().iter().find(|stage| **stage > self.drain.stage) {
            Some(next) => DrainDecision::Enter(*next),
            None => self.finish(),
        }
    }

    /// In attached mode, work that is moved before the cordon could land on this node again.
    fn wait_for_cordon(&self) -> Option<DrainDecision> {
        if !self.state.is_attached() {
            return None;
        }
        if !host::is_fully_observed(self.state, self.node) {
            return Some(DrainDecision::Wait { until: None });
        }
        if host::is_cordoned(self.state, self.node) {
            return None;
        }
        // The deadline holds even if the host never cordons the node.
        match self.overdue_since().map(|since| since + self.stage_grace) {
            Some(at) if at <= self.now => None,
            until => Some(DrainDecision::Wait { until }),
        }
    }

    fn finish(&self) -> DrainDecision {
        let left = self.leftovers();
        let needs_confirmation = self.node.host.is_some() && left.is_empty();
        if !needs_confirmation || host::is_confirmed_empty(self.state, self.node) {
            return DrainDecision::Finish { left };
        }
        match self.give_up_time(Duration::ZERO) {
            Some(at) if at <= self.now => DrainDecision::Finish {
                left: vec!["no listing has shown the node cordoned and empty".into()],
            },
            until => DrainDecision::Wait { until },
        }
    }

    /// From when the drain can act on its deadline. An attached engine cannot act before its sync.
    fn overdue_since(&self) -> Option<Timestamp> {
        let force_at = self.drain.force_at?;
        let synced_at = self.state.host_feed().and_then(|feed| feed.synced_at);
        Some(synced_at.map_or(force_at, |synced_at| synced_at.max(force_at)))
    }

    fn is_down(&self) -> bool {
        self.node.status == NodeStatus::Down
    }

    fn is_overdue(&self) -> bool {
        self.drain.is_overdue(self.now)
    }

    /// A down node's work counts as stopped. A connected node's counts as stopped only once the node says so.
    fn allocs_in(&self, stage: Stage) -> impl Iterator<Item = &'a Arc<Alloc>> + use<'a> {
        let is_down = self.is_down();
        self.state.assigned_in(self.node.id, stage).filter(move |alloc| !(is_down && alloc.has_ended()))
    }

    fn claims_in(
        &self,
        stage: Stage,
    ) -> impl Iterator<Item = (&'a Attachment, AllocId, &'a Claim)> + use<'a> {
        self.state.claims_on(self.node.id).filter(move |(.., claim)| claim.stage == stage)
    }

    fn is_empty_in(&self, stage: Stage) -> bool {
        self.allocs_in(stage).next().is_none() && self.claims_in(stage).next().is_none()
    }

    /// A node that comes back brings back work that counted as stopped.
    fn stage_to_repeat(&self) -> Option<Stage> {
        if self.is_overdue() {
            return None;
        }
        let mut earlier = self.drain.stages().iter().copied().filter(|stage| *stage < self.drain.stage);
        earlier.find(|stage| !self.is_empty_in(*stage))
    }

    /// What the current stage still calls for, or `None` once it is empty or out of time.
    fn continue_stage(&self) -> Option<DrainDecision> {
        if self.is_empty_in(self.drain.stage) {
            return None;
        }
        let due = self.next_to_stop();
        if let Some(first) = due.first()
            && self.is_in_lowest_tier(first)
        {
            return Some(stop(&due));
        }
        if !self.is_overdue() {
            return Some(DrainDecision::Wait { until: self.drain.force_at });
        }
        let give_up_at = self.give_up_time(self.longest_stop())?;
        if self.now < give_up_at {
            return Some(DrainDecision::Wait { until: Some(give_up_at) });
        }
        // An earlier tier has not stopped in time, and holds up the next one no longer.
        if !due.is_empty() {
            return Some(stop(&due));
        }
        None
    }

    /// The allocations of this stage, lowest tier first, less the plugins that a claim still needs.
    fn stoppable_in_stage(&self) -> impl Iterator<Item = &'a Arc<Alloc>> {
        self.allocs_in(self.drain.stage)
            .filter(|alloc| self.is_down() || !runs_needed_plugin(self.state, alloc))
    }

    /// The next tier of allocations that the drain itself stops. On a down node, order no longer matters.
    fn next_to_stop(&self) -> Vec<&'a Arc<Alloc>> {
        if self.is_down() {
            return self.stoppable_in_stage().collect();
        }
        // Until the deadline, the job watcher moves services, and batch work is left to finish.
        if !self.is_overdue() && self.drain.stage == Stage::Work {
            return Vec::new();
        }
        let mut due = self
            .stoppable_in_stage()
            .filter(|alloc| alloc.desired.stop.is_none())
            .filter(|alloc| self.is_overdue() || alloc.kind.is_per_node())
            .peekable();
        let lowest_tier = due.peek().map(|alloc| alloc.tier);
        due.take_while(|alloc| Some(alloc.tier) == lowest_tier).collect()
    }

    fn is_in_lowest_tier(&self, alloc: &Alloc) -> bool {
        self.is_down() || self.stoppable_in_stage().next().is_some_and(|first| first.tier == alloc.tier)
    }

    /// The longest that any allocation which was told to stop may take over it.
    fn longest_stop(&self) -> Duration {
        let stopping = self.stoppable_in_stage().filter(|alloc| alloc.desired.stop.is_some());
        let groups = stopping.filter_map(|alloc| self.state.group_of(alloc));
        groups.map(|group| group.stop_time()).max().unwrap_or_default()
    }

    /// When the current stage stops waiting. A drain with no deadline never does.
    fn give_up_time(&self, stop_time: Duration) -> Option<Timestamp> {
        let waiting_since = self.overdue_since()?.max(self.drain.stage_since);
        Some(waiting_since + stop_time + self.stage_grace)
    }

    /// Work that the server has forgotten may have volumes mounted, so the plugins stay until it has ended.
    fn wait_for_unlisted_work(&self) -> Option<DrainDecision> {
        if self.drain.stage != Stage::WorkClaims || self.node.unlisted_work().is_none() {
            return None;
        }
        match self.give_up_time(Duration::ZERO) {
            Some(at) if at <= self.now => None,
            until => Some(DrainDecision::Wait { until }),
        }
    }

    /// Names everything that is still on the node, for the node's event.
    fn leftovers(&self) -> Vec<String> {
        let stages = self.drain.stages();
        let mut left = Vec::new();
        for (attachment, _, claim) in stages.iter().flat_map(|stage| self.claims_in(*stage)) {
            left.push(format!("the claim of {} on volume {}", claim.name(), attachment.volume));
        }
        for alloc in stages.iter().flat_map(|stage| self.allocs_in(*stage)) {
            left.push(if alloc.host.is_some() {
                alloc.name()
            } else {
                format!("{} ({})", alloc.name(), alloc.id)
            });
        }
        if let Some(ids) = self.node.unlisted_work() {
            left.push(format!("work that the server has forgotten ({ids})"));
        }
        left
    }
}

fn stop(allocs: &[&Arc<Alloc>]) -> DrainDecision {
    DrainDecision::Stop(allocs.iter().map(|alloc| alloc.id).collect())
}
