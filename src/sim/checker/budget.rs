//! What a drain may stop, and when.

use std::time::Duration;

use super::{Checker, Verdict, require};
use crate::sim::{
    event::{Copy, JobNo},
    scenario::Kind,
};

impl Checker {
    /// The server hears nothing until `until`, so news that has not surely reached it is late.
    pub(super) fn delay_news(&mut self, now: Duration, until: Duration) {
        self.trouble_until = self.trouble_until.max(until);
        for known_at in self.jobs.iter_mut().flat_map(|job| &mut job.losses).filter(|at| **at > now) {
            *known_at = (*known_at).max(until + self.timing.longest_loss);
        }
    }

    /// Checks a drain's stop that was decided no earlier than `since`. Returns whether a budget covers it.
    pub(super) fn check_drain_order(
        &mut self,
        now: Duration,
        since: Duration,
        copy: Copy,
    ) -> Result<bool, (&'static str, String)> {
        let node = &self.nodes[copy.node];
        require(node.drains_since(since).next().is_some(), "budget", || {
            "a copy was moved off a node that was not draining".into()
        })?;
        let kind = self.jobs[copy.job].spec.kind;
        if node.drains_since(since).any(|drain| drain.deadline.is_some_and(|at| at <= now)) {
            self.jobs[copy.job].settled.extend((kind == Kind::Batch).then_some(copy.slot));
            return Ok(false);
        }
        require(kind != Kind::Batch, "budget", || "batch work was stopped before the deadline".into())?;
        let has_work =
            || self.running_on(copy.node).any(|other| self.jobs[other.copy.job].spec.kind != Kind::System);
        require(kind != Kind::System || !has_work(), "order", || {
            "a system job was stopped while other work still ran".into()
        })?;
        Ok(kind == Kind::Service)
    }

    /// Whether it is the budget, and not a deadline or a stage, that lets this copy leave its draining node.
    pub fn is_within_budget(&self, now: Duration, copy: Copy) -> bool {
        let is_in_time = |drain: &super::DrainView| drain.deadline.is_none_or(|at| now < at);
        self.jobs[copy.job].spec.kind == Kind::Service
            && self.nodes[copy.node].drains.last().is_some_and(is_in_time)
    }

    /// Copies whose loss the server may not have known of when it decided still count for it.
    pub(super) fn check_budget(&self, decided_since: Duration, job: JobNo) -> Verdict {
        let job = &self.jobs[job];
        let unheard_of = job.losses.iter().filter(|known_at| **known_at >= decided_since).count() as u32;
        let floor = job.spec.count.saturating_sub(job.spec.max_parallel);
        require(job.healthy + unheard_of >= floor, "budget", || {
            format!("a drain left {} copies healthy, below the floor of {floor}", job.healthy)
        })
    }
}
