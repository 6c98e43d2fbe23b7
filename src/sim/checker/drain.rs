//! When a drain may stop work, when it must, and how it may end.

use std::time::Duration;

use super::{AllocView, Breach, Checker, Verdict, require};
use crate::sim::{
    event::{ClockStep, NodeNo, SimAlloc},
    scenario::Kind,
};

#[derive(Clone, Copy)]
pub(super) struct DrainView {
    pub asked_at: Duration,
    /// The earliest time at which its deadline may be reached.
    deadline: Option<Duration>,
    /// The latest, once that is known.
    due_by: Option<Duration>,
    pub ended_at: Option<Duration>,
    /// It is part of a fleet drain, and the operator has not yet seen its turn come.
    pub is_queued_in_fleet_drain: bool,
    /// Not even its deadline may take a service below its floor.
    keeps_floors: bool,
}

impl DrainView {
    pub fn single(now: Duration, deadline: Option<Duration>) -> Self {
        Self {
            asked_at: now,
            deadline: deadline.map(|span| now + span),
            due_by: None,
            ended_at: None,
            is_queued_in_fleet_drain: false,
            keeps_floors: false,
        }
    }

    pub fn of_fleet(now: Duration, deadline: Option<Duration>) -> Self {
        Self { is_queued_in_fleet_drain: true, keeps_floors: true, ..Self::single(now, deadline) }
    }

    /// A restarted server may have taken this step for time that has passed.
    pub fn allow_for(&mut self, step: ClockStep) {
        match step {
            ClockStep::Forward(span) => self.deadline = self.deadline.map(|at| at.saturating_sub(span)),
            ClockStep::Back(span) => self.due_by = self.due_by.map(|at| at + span),
        }
    }

    fn may_be_overdue(&self, now: Duration) -> bool {
        self.deadline.is_some_and(|at| at <= now)
    }
}

/// What lets a drain stop an allocation.
#[derive(PartialEq, Eq)]
pub(super) enum Grounds {
    Budget,
    DeadlineOrStage,
}

impl Checker {
    pub(super) fn drain_asked(&mut self, node: NodeNo, drain: DrainView) {
        self.nodes[node].drains.push(drain);
        self.nodes[node].is_ineligible = !drain.is_queued_in_fleet_drain;
        self.draining_nodes.insert(node);
    }

    pub(super) fn drain_accepted(&mut self, node: NodeNo, due_by: Duration) {
        if let Some(drain) = self.nodes[node].drains.last_mut() {
            drain.due_by = Some(due_by);
        }
    }

    /// A fleet drain's deadline counts from the start of each node's own drain.
    pub(super) fn fleet_member_draining(&mut self, node: NodeNo, since: Duration) {
        self.nodes[node].is_ineligible = true;
        if let Some(drain) = self.nodes[node].drains.last_mut() {
            let waited = since.saturating_sub(drain.asked_at);
            drain.deadline = drain.deadline.map(|at| at + waited);
            drain.is_queued_in_fleet_drain = false;
        }
    }

    pub(super) fn override_budgets(&mut self, node: NodeNo) {
        if let Some(drain) = self.nodes[node].drains.last_mut() {
            drain.keeps_floors = false;
        }
    }

    /// Checks a drain's stop that was decided no earlier than `since`.
    pub(super) fn check_drain_stop(
        &mut self,
        now: Duration,
        since: Duration,
        alloc: SimAlloc,
    ) -> Result<Grounds, Breach> {
        let node = &self.nodes[alloc.node];
        let spec = self.jobs[alloc.job].spec.clone();
        // A start-first move that has begun is finished even if its drain is cancelled.
        let begun_since = if spec.start_first { Duration::ZERO } else { since };
        require(node.has_drained_since(begun_since), "budget", || {
            "an allocation was moved off a node that was not draining".into()
        })?;
        if spec.kind == Kind::Service {
            let overrides = |drain: &DrainView| drain.may_be_overdue(now) && !drain.keeps_floors;
            let is_forced = node.drains_since(since).any(overrides);
            return Ok(if is_forced { Grounds::DeadlineOrStage } else { Grounds::Budget });
        }
        let is_overdue = node.drains_since(since).any(|drain| drain.may_be_overdue(now));
        if spec.kind == Kind::Batch {
            require(is_overdue, "budget", || "batch work was stopped before the deadline".into())?;
            self.jobs[alloc.job].settled.insert(alloc.index);
            return Ok(Grounds::DeadlineOrStage);
        }
        let is_work = |other: &AllocView| self.jobs[other.alloc.job].spec.kind != Kind::System;
        require(is_overdue || !self.running_on(alloc.node).any(is_work), "order", || {
            "a system job was stopped while other work still ran".into()
        })?;
        Ok(Grounds::DeadlineOrStage)
    }

    /// Whether it is the budget, and not a deadline or a stage, that lets this allocation leave its draining node.
    pub fn is_within_budget(&self, now: Duration, alloc: SimAlloc) -> bool {
        self.jobs[alloc.job].spec.kind == Kind::Service
            && self.nodes[alloc.node].drains.last().is_some_and(|drain| !drain.may_be_overdue(now))
    }

    /// Soon after a deadline, a node connected has been told to stop all work of the first tier.
    pub(super) fn check_deadline_met(&self, now: Duration, number: NodeNo) -> Verdict {
        let node = &self.nodes[number];
        let Some(due_by) = node.drains.last().and_then(|drain| drain.due_by) else { return Ok(()) };
        if node.disconnected_since.is_some() {
            return Ok(());
        }
        let could_act_at =
            due_by.max(self.outage_until).max(self.deadline_actors_out_until).max(node.reconnected_at);
        let late_by = now.saturating_sub(could_act_at);
        if late_by <= self.timing.deadline_slack {
            return Ok(());
        }
        let is_due = |view: &AllocView| {
            let spec = &self.jobs[view.alloc.job].spec;
            let is_first_tier = spec.kind != Kind::System && spec.drain_order == 0;
            is_first_tier && !view.is_stopping
        };
        require(!self.running_on(number).any(is_due), "deadline", || {
            format!("work had not been told to stop {late_by:.1?} after its drain's deadline")
        })
    }

    /// Marks the node's drain as over, and returns it.
    pub(super) fn close_drain(&mut self, now: Duration, node: NodeNo) -> Option<DrainView> {
        let running = self.indexes_on(node);
        self.draining_nodes.remove(&node);
        let view = &mut self.nodes[node];
        let drain = view.drains.last_mut()?;
        drain.ended_at = Some(now);
        drain.is_queued_in_fleet_drain = false;
        let drain = *drain;
        // A deadline that came before the silence was noticed has ended the batch work there for good,
        // unless the node gets to say that the work had stopped for another reason.
        if drain.may_be_overdue(now) {
            let unreported = view.ended_unreported.iter().map(|alloc| (alloc.job, alloc.index));
            for (job, index) in unreported.chain(running) {
                self.jobs[job].settled.insert(index);
            }
        }
        Some(drain)
    }

    pub(super) fn drain_given_up(&mut self, now: Duration, node: NodeNo) -> Verdict {
        let Some(drain) = self.close_drain(now, node) else { return Ok(()) };
        require(drain.may_be_overdue(now), "progress", || "a drain was given up before its deadline".into())
    }

    pub(super) fn drain_completed(&mut self, now: Duration, node: NodeNo) -> Verdict {
        let Some(drain) = self.close_drain(now, node) else { return Ok(()) };
        let view = &self.nodes[node];
        require(
            view.running.is_empty() || view.may_have_been_lost(drain.asked_at),
            "complete-means-empty",
            || format!("a drain was complete while {} allocations ran on the node", view.running.len()),
        )?;
        self.check_no_disks(node)
    }

    /// The server collects only nodes that are down, and refuses to drain those that it has collected.
    pub(super) fn forgotten(&mut self, now: Duration, node: NodeNo) -> Verdict {
        let Some(drain) = self.close_drain(now, node) else { return Ok(()) };
        require(self.nodes[node].may_have_been_lost(drain.asked_at), "liveness", || {
            "the server forgot a node that stayed in touch".into()
        })
    }
}
