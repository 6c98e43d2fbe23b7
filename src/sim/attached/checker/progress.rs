//! Whether what the engine says of each drain is true, and whether the cluster has come to rest.

use std::time::Duration;

use super::{Checker, Verdict, Violation};
use crate::{
    api::DrainState,
    sim::{
        attached::{cluster::Id, event::DrainOrder, scenario::GroupSpec},
        scenario::Kind,
    },
};

/// How long a drain may wait with no reason, while the operator looks every few seconds.
const UNEXPLAINED_TIME: Duration = Duration::from_secs(20);

pub struct SeenDrain {
    pub state: DrainState,
    pub reason: Option<String>,
    pub since: Duration,
}

fn unfinished(subject: &str, what: impl ToString) -> Verdict {
    Err(Violation::new("progress", subject, what))
}

impl Checker {
    pub(super) fn check_drains(&self) -> Verdict {
        for (node, drain) in &self.drains {
            if drain.state == DrainState::Drained && drain.since == self.now {
                self.check_empty(node)?;
            }
            let is_unexplained = drain.state == DrainState::Draining && drain.reason.is_none();
            if is_unexplained
                && self.told.is_synced
                && self.synced_at.max(drain.since) + UNEXPLAINED_TIME < self.now
            {
                return unfinished(node, "its drain waits, and gives no reason");
            }
        }
        Ok(())
    }

    fn check_empty(&self, node: &Id) -> Verdict {
        let violation = |what: String| Err(Violation::new("complete-means-empty", node, what));
        let ignores_system = self.told.orders.get(node).is_some_and(|order| order.ignores_system);
        if let Some(alloc) = self.truth.allocs_on(node).find(|alloc| !(ignores_system && alloc.is_system())) {
            return violation(format!("it counts as drained with {} on it", alloc.id));
        }
        if let Some((mount, _)) = self.truth.attachments_on(node).next() {
            return violation(format!("it counts as drained with {} attached", mount.volume));
        }
        if !self.truth.is_cordoned(node) {
            return violation("it counts as drained, and still takes work".into());
        }
        Ok(())
    }

    /// Names something that is left to do. The engine must also have made no call for `quiet_time`.
    pub fn check_rest(&self, now: Duration, quiet_time: Duration) -> Verdict {
        if !self.told.is_synced {
            return unfinished("the feed", "it has not been synced");
        }
        for node in self.truth.nodes.keys() {
            match self.told.orders.get(node) {
                Some(order) => self.check_drain_has_ended(node, order)?,
                None if self.truth.is_cordoned(node) => {
                    return unfinished(node, "it is still cordoned, and nobody drains it");
                }
                None => {}
            }
            self.check_nothing_is_stranded(node)?;
        }
        for group in self.groups.iter().filter(|group| group.kind == Kind::Service) {
            self.check_whole(group)?;
        }
        if now < self.last_call_at.max(self.synced_at) + quiet_time {
            return unfinished("the engine", "it still calls the host, with nothing left to do");
        }
        Ok(())
    }

    fn check_drain_has_ended(&self, node: &Id, order: &DrainOrder) -> Verdict {
        let Some(drain) = self.drains.get(node) else { return unfinished(node, "its drain was never seen") };
        match drain.state {
            DrainState::Drained => self.check_empty(node),
            DrainState::Failed if order.force_from.is_some() => Ok(()),
            state => {
                let reason = drain.reason.as_deref().unwrap_or("no reason is given");
                unfinished(node, format!("its drain is {state:?}: {reason}"))
            }
        }
    }

    fn check_nothing_is_stranded(&self, node: &Id) -> Verdict {
        if self.truth.is_up(node) {
            return Ok(());
        }
        if let Some((mount, _)) = self.truth.attachments_on(node).next() {
            return unfinished(node, format!("it is lost, and {} is not released", mount.volume));
        }
        match self.truth.allocs_on(node).find(|alloc| !alloc.is_system()) {
            Some(alloc) => unfinished(node, format!("it is lost, and {} is not replaced", alloc.id)),
            None => Ok(()),
        }
    }

    /// One too many is a handover that was begun and forgotten.
    fn check_whole(&self, group: &GroupSpec) -> Verdict {
        let allocs = self.truth.allocs_of(group).count();
        let healthy = self.truth.allocs_of(group).filter(|alloc| self.truth.is_serving(alloc)).count();
        if allocs == group.count as usize && healthy == allocs {
            return Ok(());
        }
        let what = format!("it has {allocs} allocations, {healthy} healthy, and should have {}", group.count);
        Err(Violation::new("lost-move", &group.name, what))
    }
}
