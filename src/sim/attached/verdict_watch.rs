//! Gathers the verdict of an attached run: dips from the host's truth, and drains' reasons from the operator's looks.

use std::{collections::BTreeMap, time::Duration};

use super::{
    cluster::{Cluster, Fact, Id},
    event::Event,
};
use crate::{
    api::{
        DrainState, NodeDrain,
        attach::{ActionKind, NodeState, Phase},
    },
    sim::{
        dips::{Dips, Level, Loss},
        scenario::Kind,
        slow_drains::SlowDrains,
        verdict::{DrainOutcome, Verdict},
    },
};

#[derive(Default)]
pub struct VerdictWatch {
    /// The allocations that the engine has asked to remove, each with how to say so.
    removals: BTreeMap<Id, &'static str>,
    dips: Dips,
    drains: SlowDrains,
}

impl VerdictWatch {
    pub fn observe(&mut self, now: Duration, event: &Event) {
        match event {
            Event::Asked(call) => {
                if let ActionKind::Move { allocation, .. } | ActionKind::Stop { allocation, .. } =
                    &call.action.kind
                {
                    let how = if call.action.is_forced { "drained by force from" } else { "drained from" };
                    self.removals.insert(allocation.as_str().into(), how);
                }
            }
            Event::Ordered { node, order: None } => self.drains.end(now, node, DrainOutcome::Canceled),
            _ => {}
        }
    }

    pub fn see_drain(&mut self, now: Duration, node: &str, progress: &NodeDrain) {
        match progress.state {
            DrainState::Draining => {
                self.drains.begin(now, node);
                self.drains.note_reason(now, node, progress.reason.as_ref());
            }
            DrainState::Failed => self.drains.end(now, node, DrainOutcome::GivenUp),
            DrainState::InService => self.drains.end(now, node, DrainOutcome::Canceled),
            _ => self.drains.end(now, node, DrainOutcome::Complete),
        }
    }

    /// Call it before the fact is applied to `cluster`.
    pub fn before_change(&mut self, now: Duration, cluster: &Cluster, fact: &Fact) {
        let (lost, how): (Vec<_>, _) = match fact {
            Fact::Node(id, node) if node.state != NodeState::Up => {
                (cluster.allocs_on(id).collect(), "lost with")
            }
            Fact::Alloc(id, new) => {
                let is_ending = new.as_ref().is_none_or(|new| new.phase != Phase::Running);
                let removal = if is_ending { self.removals.remove(id) } else { None };
                let how = match new {
                    None => "ended on",
                    Some(new) if cluster.is_serving(new) => return,
                    Some(_) if is_ending => "stopped by the host on",
                    Some(_) => "turned unhealthy on",
                };
                (cluster.allocs.get(id).into_iter().collect(), removal.unwrap_or(how))
            }
            Fact::Node(..) | Fact::Attachment(..) => return,
        };
        let mut lost_by_group: BTreeMap<&str, u32> = BTreeMap::new();
        for alloc in lost.into_iter().filter(|alloc| cluster.is_serving(alloc)) {
            let group = &alloc.group;
            if group.kind != Kind::Service {
                continue;
            }
            let lost_so_far = lost_by_group.entry(&group.name).or_default();
            *lost_so_far += 1;
            let serving = cluster.allocs_of(group).filter(|other| cluster.is_serving(other)).count() as u32;
            let floor = group.count.saturating_sub(group.max_parallel);
            let level = Level { healthy: serving.saturating_sub(*lost_so_far), count: group.count, floor };
            self.dips.note(now, &group.name, level, 1, Loss { how, node: alloc.node.to_string() });
        }
    }

    pub fn into_verdict(self, now: Duration, promises_held: bool) -> Verdict {
        Verdict {
            promises_held,
            worst_dip: self.dips.into_worst(),
            slowest_drain: self.drains.into_slowest(now),
        }
    }
}
