//! When the fence hook may run, and when it declares a machine off.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::sim::{
    checker::{Checker, Verdict, require},
    event::NodeNo,
    maintenance_event::HookEnd,
};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub(super) struct FencingView {
    /// For each node that is cut off or dead, when the server last may have heard it.
    silent_since: BTreeMap<NodeNo, Duration>,
    braked: BTreeSet<NodeNo>,
    brake_lifted_at: BTreeMap<NodeNo, Duration>,
    /// For each silent node that the server has collected.
    collected_at: BTreeMap<NodeNo, Duration>,
    /// The server time at which the hook last began for each machine.
    began_at: BTreeMap<NodeNo, Duration>,
    /// The machines for which its last run has succeeded.
    powered_off: BTreeSet<NodeNo>,
}

impl FencingView {
    pub fn note_silence(&mut self, node: NodeNo, now: Duration) {
        self.silent_since.entry(node).or_insert(now);
    }

    pub fn note_heard(&mut self, node: NodeNo, now: Duration) {
        self.silent_since.entry(node).and_modify(|since| *since = now);
    }

    pub fn note_reconnected(&mut self, node: NodeNo) {
        self.silent_since.remove(&node);
        self.collected_at.remove(&node);
    }

    pub fn note_collected(&mut self, node: NodeNo, now: Duration) {
        self.collected_at.insert(node, now);
    }

    pub fn note_brake(&mut self, node: NodeNo) {
        self.braked.insert(node);
    }

    pub fn note_brake_lifted(&mut self, node: NodeNo, now: Duration) {
        self.braked.remove(&node);
        self.brake_lifted_at.insert(node, now);
    }

    pub fn note_hook_end(&mut self, node: NodeNo, how: HookEnd) {
        if how == HookEnd::Succeeded {
            self.powered_off.insert(node);
        }
    }

    pub fn check_declaration(&self, node: NodeNo) -> Verdict {
        require(self.powered_off.contains(&node), "fence", || {
            "it was declared off although the fence hook had not succeeded".into()
        })
    }
}

impl Checker {
    pub(super) fn fence_began(&mut self, now: Duration, node: NodeNo) -> Verdict {
        let may_be_lost = self.nodes[node].may_have_been_lost(now.saturating_sub(self.timing.delivery));
        require(may_be_lost, "fence", || "the fence hook ran for a node that was in touch".into())?;
        let is_braked = self.neighbours(node).any(|other| self.maintenance.fencing.braked.contains(&other));
        require(!is_braked, "fence", || "the fence hook ran while the brake held".into())?;
        self.check_majority(now, node)?;
        self.check_hourly_limit(now, node)?;
        let server_time = self.maintenance.server_time(now);
        self.maintenance.fencing.began_at.insert(node, server_time);
        self.maintenance.fencing.powered_off.remove(&node);
        Ok(())
    }

    /// The nodes of the node's datacenter, itself among them.
    fn neighbours(&self, node: NodeNo) -> impl Iterator<Item = NodeNo> {
        let places = &self.maintenance.places;
        let datacenter = places.get(&node).map(|place| place.datacenter);
        places.iter().filter(move |(_, place)| Some(place.datacenter) == datacenter).map(|(other, _)| *other)
    }

    /// Counts as cut off only running machines whose silence the server must have noticed, and no drain explains.
    fn check_majority(&self, now: Duration, node: NodeNo) -> Verdict {
        let fencing = &self.maintenance.fencing;
        let mut cut_off = 0;
        let mut maybe_heard = 0;
        for other in self.neighbours(node) {
            let view = &self.nodes[other];
            let noticed = fencing.silent_since.get(&other).filter(|since| self.noticed_by(**since) < now);
            let Some(since) = noticed else {
                maybe_heard += 1;
                continue;
            };
            let has_left = view.is_dead || self.may_have_been_drained_by(other, self.noticed_by(*since));
            let is_long_gone = *since + HOUR < self.maintenance.server_time(now);
            if !has_left && !is_long_gone && !self.was_collected_before_loss_of(other, node) {
                cut_off += 1;
            }
        }
        require(cut_off <= maybe_heard, "fence", || {
            format!("the fence hook ran while {cut_off} nodes were cut off and {maybe_heard} were not")
        })
    }

    /// The server cannot count a node that it had collected by the time that `lost` went down.
    fn was_collected_before_loss_of(&self, other: NodeNo, lost: NodeNo) -> bool {
        let fencing = &self.maintenance.fencing;
        let noticed_at = fencing.silent_since.get(&lost).map(|since| self.noticed_by(*since));
        let down_by = noticed_at.max(fencing.brake_lifted_at.get(&lost).copied());
        fencing.collected_at.get(&other).is_some_and(|at| Some(*at) < down_by)
    }

    fn may_have_been_drained_by(&self, node: NodeNo, time: Duration) -> bool {
        let view = &self.nodes[node];
        let may_be_out = view.is_ineligible || self.draining_nodes.contains(&node);
        may_be_out && view.drains.iter().any(|drain| drain.asked_at <= time)
    }

    fn check_hourly_limit(&self, now: Duration, node: NodeNo) -> Verdict {
        let view = &self.maintenance;
        let limit = view.settings.fencing.as_ref().map_or(0, |fencing| fencing.max_per_hour);
        let server_time = view.server_time(now) + self.timing.delivery;
        let others = view.fencing.began_at.iter().filter(|(other, _)| **other != node);
        let in_last_hour = others.filter(|(_, at)| server_time < **at + HOUR).count();
        require(in_last_hour < limit as usize, "fence", || {
            format!("the fence hook had run for {in_last_hour} other machines within an hour")
        })
    }
}
