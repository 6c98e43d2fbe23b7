//! What a drain, an update or a scale-in may stop.

use std::{collections::BTreeSet, time::Duration};

use super::{AllocView, Checker, JobView, Verdict, require};
use crate::sim::{
    event::{JobNo, NodeNo, SimAlloc},
    scenario::Kind,
};

/// An allocation that is no longer healthy, although the server may still take it to be.
pub(super) struct Loss {
    node: NodeNo,
    /// When the server surely knew.
    known_at: Duration,
    /// Nothing that the node has sent or will send can change the server's mind.
    is_final: bool,
}

/// A count that a job has had.
pub(super) struct Count {
    pub count: u32,
    /// When the next one was surely in force.
    pub until: Option<Duration>,
}

impl JobView {
    /// The latest count that was asked for.
    pub(super) fn count(&self) -> u32 {
        self.counts.last().map_or(self.spec.count, |latest| latest.count)
    }

    fn counts_since(&self, since: Duration) -> impl Iterator<Item = u32> {
        let recent =
            self.counts.iter().rev().take_while(move |entry| entry.until.is_none_or(|at| at >= since));
        recent.map(|entry| entry.count)
    }

    fn lowest_count_since(&self, since: Duration) -> u32 {
        self.counts_since(since).min().unwrap_or(0)
    }

    /// The healthy allocations, and those whose loss the server may not have known of at `since`.
    fn healthy_as_known(&self, since: Duration) -> u32 {
        self.healthy + self.losses.values().filter(|loss| loss.known_at >= since).count() as u32
    }
}

impl Checker {
    /// By when the server knows of what happens on a node now, from its report or from its silence.
    pub(super) fn noticed_by(&self, now: Duration) -> Duration {
        now.max(self.outage_until) + self.timing.longest_loss
    }

    fn open_losses(&mut self) -> impl Iterator<Item = &mut Loss> {
        self.jobs.iter_mut().flat_map(|job| job.losses.values_mut()).filter(|loss| !loss.is_final)
    }

    /// The server receives nothing until `until`, so reports that may still be in flight arrive late.
    pub(super) fn delay_reports(&mut self, now: Duration, until: Duration) {
        self.outage_until = self.outage_until.max(until);
        self.delay_clock_steps(now);
        let known_at = self.noticed_by(now);
        for loss in self.open_losses().filter(|loss| loss.known_at > now) {
            loss.known_at = loss.known_at.max(known_at);
        }
    }

    /// Any message makes the server trust the node's last report again, until the next report or timeout.
    pub(super) fn reached_server(&mut self, now: Duration, node: NodeNo) {
        let known_at = self.noticed_by(now);
        for loss in self.open_losses().filter(|loss| loss.node == node) {
            loss.known_at = loss.known_at.max(known_at);
        }
    }

    pub(super) fn turn_healthy(&mut self, alloc: SimAlloc) {
        let Some(view) = self.allocs.get_mut(&alloc.id) else { return };
        if view.is_healthy {
            return;
        }
        view.is_healthy = true;
        self.jobs[alloc.job].healthy += 1;
        self.jobs[alloc.job].losses.remove(&alloc.id);
    }

    /// Takes an allocation out of its job's healthy ones. Returns whether it was among them.
    pub(super) fn stop_counting(&mut self, now: Duration, alloc: SimAlloc) -> bool {
        let Some(view) = self.allocs.get_mut(&alloc.id).filter(|view| view.is_healthy) else { return false };
        view.is_healthy = false;
        view.known_healthy_at = None;
        let job = &mut self.jobs[alloc.job];
        if job.healthy >= job.count() {
            job.whole_at = Some(now);
        }
        job.healthy -= 1;
        true
    }

    /// An allocation stops being healthy in a way that the server has yet to learn of.
    pub(super) fn lose_unnoticed(&mut self, now: Duration, alloc: SimAlloc) {
        if self.stop_counting(now, alloc) {
            let loss = Loss { node: alloc.node, known_at: self.noticed_by(now), is_final: false };
            self.jobs[alloc.job].losses.insert(alloc.id, loss);
        }
    }

    /// A healthy allocation is stopped by a request that no budget had to cover.
    pub(super) fn lose_by_stop(&mut self, now: Duration, alloc: SimAlloc) {
        self.jobs[alloc.job]
            .losses
            .insert(alloc.id, Loss { node: alloc.node, known_at: now, is_final: true });
    }

    pub(super) fn acknowledge_healthy(&mut self, now: Duration, alloc: SimAlloc) {
        if let Some(view) = self.allocs.get_mut(&alloc.id).filter(|view| view.is_healthy) {
            view.known_healthy_at.get_or_insert(now);
        }
    }

    /// From now on, no older report may make the server count the allocation again.
    pub(super) fn acknowledge_loss(&mut self, now: Duration, alloc: SimAlloc) {
        if let Some(loss) = self.jobs[alloc.job].losses.get_mut(&alloc.id).filter(|loss| !loss.is_final) {
            loss.known_at = now;
            loss.is_final = true;
        }
    }

    /// Checks a drain's stop of a healthy allocation, which was decided no earlier than `since`.
    pub(super) fn check_drain_budget(&self, since: Duration, job: JobNo) -> Verdict {
        let job = &self.jobs[job];
        let floor = job.lowest_count_since(since).saturating_sub(job.spec.max_parallel);
        require(job.healthy_as_known(since) >= floor, "budget", || {
            format!("a drain left {} allocations healthy, below the floor of {floor}", job.healthy)
        })
    }

    /// Checks an update's stop of a healthy allocation. Its floor leaves out indexes that found no capacity.
    pub(super) fn check_update_budget(&self, since: Duration, job: JobNo) -> Verdict {
        let job = &self.jobs[job];
        let floor = self.surely_placed(since, job).saturating_sub(job.spec.max_parallel);
        require(job.healthy_as_known(since) >= floor, "budget", || {
            format!("an update left {} allocations healthy, below the floor of {floor}", job.healthy)
        })
    }

    /// How many of a job's indexes surely had a node at every time from `since` on.
    fn surely_placed(&self, since: Duration, job: &JobView) -> u32 {
        if job.counts_since(since).count() > 1 {
            return 0;
        }
        // Only a drain, a scaling or the loss of a node can leave an index of a whole job empty.
        let is_calm = self.disconnected_nodes.is_empty() && self.draining_nodes.is_empty();
        if is_calm && job.whole_at.is_some_and(|at| self.calm_from <= at) {
            return job.count();
        }
        let mut indexes = BTreeSet::new();
        for (index, id) in &job.running {
            if self.has_kept_its_node(&self.allocs[id], since) {
                indexes.insert(index);
            }
        }
        job.count().min(indexes.len() as u32)
    }

    fn has_kept_its_node(&self, view: &AllocView, since: Duration) -> bool {
        if view.is_stopping || view.started_at >= since {
            return false;
        }
        let node = &self.nodes[view.alloc.node];
        !node.may_have_been_lost(view.started_at) && !node.has_drained_since(view.started_at)
    }

    /// Checks a scale-in's stop of an allocation that the server knew to be healthy.
    pub(super) fn check_scale_in(&self, since: Duration, alloc: SimAlloc) -> Verdict {
        let job = &self.jobs[alloc.job];
        let count = job.lowest_count_since(since);
        if job.spec.kind != Kind::Service {
            return Ok(());
        }
        // Each index has a volume of its own, so the highest indexes go, whatever their health.
        if job.spec.volume {
            return require(alloc.index >= count, "budget", || {
                format!("a scale-in to {count} stopped the allocation that has volume {}", alloc.index)
            });
        }
        // The order of a drain's move may arrive first although it was decided later.
        let moved = job.moved_at.iter().rev().take_while(|at| **at >= since).count() as u32;
        require(job.healthy_as_known(since) + moved >= count, "budget", || {
            format!("a scale-in to {count} stopped a healthy allocation, and left only {}", job.healthy)
        })
    }
}
