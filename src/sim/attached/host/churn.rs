//! Fires a scenario's `[[churn]]` entries.

use std::time::Duration;

use super::{Host, HostStep, OperatorStep, Step, placement::AllocStep};
use crate::{
    api::attach::{NodeState, Phase},
    sim::attached::{
        cluster::{Alloc, Id},
        scenario::{Churn, ChurnKind},
    },
};

const DEFAULT_LASTS: Duration = Duration::from_secs(60);

impl Host {
    pub(super) fn schedule_churn(&mut self) {
        for churn in self.scenario.churn.clone() {
            let first = churn.at.unwrap_or_else(|| self.up_to(churn.every.unwrap_or_default()));
            self.schedule_own(first, HostStep::Churn(churn));
        }
        self.schedule_own(self.scenario.duration, HostStep::EndChurn);
    }

    pub(super) fn fire(&mut self, churn: Churn) {
        if self.is_calm() {
            return;
        }
        if let Some(every) = churn.every {
            let next = self.around(every).max(Duration::from_millis(1));
            self.schedule_own(next, HostStep::Churn(churn));
        }
        let lasts = churn.lasts.unwrap_or(DEFAULT_LASTS);
        match churn.kind {
            ChurnKind::Drain => self.tell_operator(OperatorStep::Drain(churn)),
            ChurnKind::FleetDrain => self.tell_operator(OperatorStep::DrainFleet(churn)),
            ChurnKind::Cancel => self.tell_operator(OperatorStep::CancelAny),
            ChurnKind::Force => self.tell_operator(OperatorStep::ForceAny),
            ChurnKind::Death => self.kill_node(churn.lasts),
            ChurnKind::Partition => self.cut_off_node(lasts),
            ChurnKind::Crash => {
                if let Some(alloc) = self.any_running_alloc() {
                    self.end_alloc(&alloc);
                }
            }
            ChurnKind::HostMove => {
                if let Some(alloc) = self.any_running_alloc() {
                    self.stop_alloc(alloc);
                }
            }
            ChurnKind::GiveUp => self.give_up_lost_work(),
            ChurnKind::HealthFlap => self.flap_health(lasts),
            ChurnKind::FeedBreak => self.break_feed(lasts),
            ChurnKind::Resync => self.resync(),
            ChurnKind::Restart => {
                let downtime = self.episode(lasts);
                self.schedule(Duration::ZERO, Step::KillEngine { downtime });
            }
            ChurnKind::RestartInCall => self.actions.kill_in_call = Some(self.episode(lasts)),
        }
    }

    /// New nodes join with room for all the work twice over, so that nothing can wait for capacity.
    pub(super) fn end_churn(&mut self) {
        self.actions.kill_in_call = None;
        let allocs: u32 = self.groups.iter().map(|group| group.count).sum();
        for _ in 0..(2 * allocs).div_ceil(self.scenario.capacity) {
            self.add_node();
        }
        self.schedule(Duration::ZERO, Step::CheckRest);
    }

    fn tell_operator(&mut self, step: OperatorStep) {
        self.schedule(Duration::ZERO, Step::Operator(step));
    }

    fn any_running_alloc(&mut self) -> Option<Alloc> {
        let is_running = |alloc: &&Alloc| alloc.phase == Phase::Running && self.cluster.is_up(&alloc.node);
        let running: Vec<&Alloc> = self.cluster.allocs.values().filter(is_running).collect();
        self.rng.choice(running).cloned()
    }

    /// The host replaces the work of the nodes that it cannot reach, without waiting to be asked.
    fn give_up_lost_work(&mut self) {
        let lost = self.cluster.allocs.values().filter(|alloc| !self.cluster.is_up(&alloc.node));
        for alloc in lost.cloned().collect::<Vec<_>>() {
            self.end_alloc(&alloc);
        }
    }

    fn flap_health(&mut self, lasts: Duration) {
        let Some(alloc) = self.any_running_alloc() else { return };
        let recovery =
            HostStep::Alloc { id: alloc.id.clone(), life: alloc.life, step: AllocStep::TurnHealthy };
        let lasts = self.episode(lasts);
        self.schedule_own(lasts, recovery);
        self.put_alloc(Alloc { healthy: Some(false), ..alloc });
    }

    fn any_node_to_lose(&mut self) -> Option<Id> {
        let now = self.now();
        let is_spared = |node: &Id| self.spared_until.get(node).is_some_and(|until| now <= *until);
        let nodes = self.cluster.nodes.keys().filter(|node| self.cluster.is_up(node) && !is_spared(node));
        self.rng.choice(nodes.cloned().collect::<Vec<_>>())
    }

    /// Its processes run on, and write to their volumes.
    fn cut_off_node(&mut self, lasts: Duration) {
        let Some(node) = self.any_node_to_lose() else { return };
        self.edit_node(&node, |node| node.state = NodeState::Down);
        let lasts = self.episode(lasts);
        self.schedule_own(lasts, HostStep::NodeReturns(node));
    }

    /// The host may or may not learn that the machine is off.
    fn kill_node(&mut self, lasts: Option<Duration>) {
        let Some(node) = self.any_node_to_lose() else { return };
        self.stop_writers(|mount, _| mount.node == node);
        let state = if self.rng.bool() { NodeState::Off } else { NodeState::Down };
        self.edit_node(&node, |node| node.state = state);
        match lasts {
            Some(lasts) => {
                let lasts = self.episode(lasts);
                self.schedule_own(lasts, HostStep::NodeReturns(node));
            }
            None => drop(self.dead_nodes.insert(node)),
        }
    }
}
