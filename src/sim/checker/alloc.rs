//! When an allocation may start, and when it may be told to stop.

use std::time::Duration;

use unmoor_state::model::StopReason;

use super::{AllocView, Checker, Verdict, drain::Grounds, require};
use crate::sim::{
    event::{End, SimAlloc},
    scenario::Kind,
};

/// What the server knew of an allocation's health when it decided to stop the allocation.
#[derive(Clone, Copy, PartialEq, Eq)]
enum KnownHealth {
    Healthy,
    /// The allocation has been unhealthy, and the server may not have seen it recover.
    PossiblyUnhealthy,
    Unknown,
}

impl Checker {
    pub(super) fn start(&mut self, now: Duration, alloc: SimAlloc) -> Verdict {
        self.check_first_start(alloc)?;
        self.check_capacity(alloc)?;
        self.check_self_fencing(now, alloc)?;
        let job = &mut self.jobs[alloc.job];
        let node = &mut self.nodes[alloc.node];
        node.used = node.used.plus(job.spec.resources());
        node.running.insert(alloc.id);
        job.running.insert((alloc.index, alloc.id));
        let view = AllocView {
            alloc,
            started_at: now,
            is_healthy: false,
            has_planned_stop: false,
            is_stopping: false,
            has_been_unhealthy: false,
            known_healthy_at: None,
        };
        self.allocs.insert(alloc.id, view);
        self.check_writers(alloc.disk())
    }

    fn check_first_start(&self, alloc: SimAlloc) -> Verdict {
        let has_started = self.ended.contains_key(&alloc.id) || self.allocs.contains_key(&alloc.id);
        require(!has_started, "durable", || "an allocation was started twice".into())?;
        let has_finished = self.jobs[alloc.job].finished.contains(&alloc.index);
        require(!has_finished, "durable", || "finished batch work was run again".into())
    }

    fn check_capacity(&self, alloc: SimAlloc) -> Verdict {
        let node = &self.nodes[alloc.node];
        let used = node.used.plus(self.jobs[alloc.job].spec.resources());
        let fits = used.cpu <= node.capacity.cpu && used.memory_mb <= node.capacity.memory_mb;
        require(fits, "capacity", || "a node was given more than it has room for".into())
    }

    /// A drain, an update or a scaling overlaps two allocations on purpose. The loss of a node must not.
    fn check_self_fencing(&self, now: Duration, alloc: SimAlloc) -> Verdict {
        let job = &self.jobs[alloc.job];
        if job.spec.stop_on_client_after.is_none() {
            return Ok(());
        }
        if job.has_changed {
            return Ok(());
        }
        if self.nodes[alloc.node].has_drained_since(now) {
            return Ok(());
        }
        for id in job.running_at(alloc.index) {
            let old = &self.allocs[id];
            let is_intended =
                old.has_planned_stop || self.nodes[old.alloc.node].has_drained_since(old.started_at);
            require(is_intended, "self-fencing", || {
                "a replacement started while the lost allocation still ran".into()
            })?;
        }
        Ok(())
    }

    pub(super) fn stop_received(
        &mut self,
        now: Duration,
        alloc: SimAlloc,
        reason: StopReason,
        lag: Duration,
    ) -> Verdict {
        let decided_since = now.saturating_sub(lag + self.timing.delivery);
        if reason == StopReason::Lost {
            let may_be_lost = self.nodes[alloc.node].may_have_been_lost(decided_since);
            require(may_be_lost, "liveness", || {
                "the work of a node that stayed in touch was given up".into()
            })?;
        }
        let known = self.known_health(alloc, decided_since);
        if let Some(view) = self.allocs.get_mut(&alloc.id) {
            view.is_stopping = true;
            // The server keeps the first stop reason, so `Lost` never excuses an overlap with a replacement.
            view.has_planned_stop |= reason != StopReason::Lost;
        }
        let was_healthy = self.stop_counting(now, alloc);
        let grounds = match reason {
            StopReason::Drained => Some(self.check_drain_stop(now, decided_since, alloc)?),
            _ => None,
        };
        if !was_healthy {
            return Ok(());
        }
        if grounds == Some(Grounds::Budget) && known != KnownHealth::PossiblyUnhealthy {
            self.jobs[alloc.job].moved_at.push(now);
            return self.check_drain_budget(decided_since, alloc.job);
        }
        if known == KnownHealth::Healthy {
            let is_service = self.jobs[alloc.job].spec.kind == Kind::Service;
            match reason {
                StopReason::Updated if is_service => self.check_update_budget(decided_since, alloc.job)?,
                StopReason::NotNeeded => self.check_scale_in(decided_since, alloc)?,
                _ => {}
            }
        }
        self.lose_by_stop(now, alloc);
        Ok(())
    }

    fn known_health(&self, alloc: SimAlloc, decided_since: Duration) -> KnownHealth {
        let Some(view) = self.allocs.get(&alloc.id) else { return KnownHealth::Unknown };
        if let Some(acknowledged_at) = view.known_healthy_at
            && acknowledged_at < decided_since
            && !self.nodes[alloc.node].may_have_been_lost(acknowledged_at)
        {
            return KnownHealth::Healthy;
        }
        if view.has_been_unhealthy {
            return KnownHealth::PossiblyUnhealthy;
        }
        KnownHealth::Unknown
    }

    pub(super) fn alloc_ended(&mut self, now: Duration, alloc: SimAlloc, how: End) {
        self.remove(now, alloc);
        match how {
            End::Finished => {
                self.jobs[alloc.job].settled.insert(alloc.index);
            }
            End::SelfFenced => self.nodes[alloc.node].ended_unreported.push(alloc),
            End::Stopped | End::Crashed => {}
        }
    }

    pub(super) fn finish_acknowledged(&mut self, alloc: SimAlloc) {
        let Some(started_at) = self.ended.get(&alloc.id) else { return };
        if !self.nodes[alloc.node].may_have_been_lost(*started_at) {
            self.jobs[alloc.job].finished.insert(alloc.index);
        }
    }

    pub(super) fn remove(&mut self, now: Duration, alloc: SimAlloc) {
        self.lose_unnoticed(now, alloc);
        let Some(view) = self.allocs.remove(&alloc.id) else { return };
        self.ended.insert(alloc.id, view.started_at);
        let job = &mut self.jobs[alloc.job];
        let node = &mut self.nodes[alloc.node];
        node.running.remove(&alloc.id);
        node.used = node.used.minus(job.spec.resources());
        job.running.remove(&(alloc.index, alloc.id));
    }
}
