//! When a roll may begin a node, and when it may end.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use unmoor_state::model::FleetDrainId;

use super::steps::StepView;
use crate::sim::{
    checker::{Checker, Verdict, require},
    event::NodeNo,
    scenario::RollTerms,
};

#[derive(Default)]
pub(super) struct RollView {
    pub terms: RollTerms,
    pub paused_at: Option<Duration>,
    /// The gate's last run, if that was a success that no node has used yet.
    pub gate_success: Option<(NodeNo, Duration)>,
    /// The nodes that have begun and are not back.
    pub out: BTreeSet<NodeNo>,
    /// For each node that is back, the server time at which its soak ends.
    pub soak_ends: BTreeMap<NodeNo, Duration>,
    /// Of each node that has begun.
    pub steps: BTreeMap<NodeNo, StepView>,
}

impl RollView {
    pub fn new(terms: RollTerms) -> Self {
        Self { terms, ..Self::default() }
    }

    pub fn resume(&mut self) {
        self.paused_at = None;
        for step in self.steps.values_mut() {
            step.needs_resume = false;
        }
    }
}

impl Checker {
    pub(super) fn node_began(&mut self, now: Duration, id: FleetDrainId, node: NodeNo) -> Verdict {
        let Some(roll) = self.maintenance.rolls.get(&id) else { return Ok(()) };
        require(roll.paused_at.is_none(), "pause", || "it began while its roll was paused".into())?;
        if roll.terms.has_window {
            require(self.may_window_be_open(now), "window", || "it began outside its window".into())?;
        }
        if roll.terms.has_gate {
            let is_fresh = |(run_for, at)| run_for == node && self.is_recent(now, at);
            require(roll.gate_success.is_some_and(is_fresh), "gate", || {
                "it began without a fresh success of the gate".into()
            })?;
        }
        let out = self.others_out(roll, node);
        self.check_company(roll, node, &out, ["max-nodes", "failure-domain"])?;
        let out_or_soaking = [out, self.others_soaking(now, roll, node)].concat();
        self.check_company(roll, node, &out_or_soaking, ["soak", "soak"])?;
        if let Some(rule) = roll.terms.rule {
            self.check_rule_limit(now, node)?;
            if !roll.steps.contains_key(&node) {
                self.rule_took(now, node, rule)?;
            }
        }
        self.maintenance.edit_roll(id, |roll| {
            roll.gate_success = None;
            roll.soak_ends.remove(&node);
            let step = roll.steps.entry(node).or_default();
            step.begin_again();
            if roll.out.insert(node) {
                step.forget_reboot();
            }
        });
        Ok(())
    }

    fn others_out(&self, roll: &RollView, node: NodeNo) -> Vec<NodeNo> {
        roll.out.iter().copied().filter(|other| *other != node).collect()
    }

    fn others_soaking(&self, now: Duration, roll: &RollView, node: NodeNo) -> Vec<NodeNo> {
        self.soaking(now, roll).filter(|other| *other != node).collect()
    }

    /// A machine that is declared off is not soaked.
    fn soaking(&self, now: Duration, roll: &RollView) -> impl Iterator<Item = NodeNo> {
        let server_time = self.maintenance.server_time(now);
        let soaking = roll.soak_ends.iter().filter(move |(_, end)| server_time < **end);
        soaking.map(|(node, _)| *node).filter(|node| !self.nodes[*node].is_dead)
    }

    /// Checks that the node may be out together with `others`.
    fn check_company(
        &self,
        roll: &RollView,
        node: NodeNo,
        others: &[NodeNo],
        [of_count, of_racks]: [&'static str; 2],
    ) -> Verdict {
        require(others.len() < roll.terms.max_nodes as usize, of_count, || {
            format!("it began while {} other nodes of its roll counted as out", others.len())
        })?;
        let rack_of = |node: &NodeNo| self.maintenance.places.get(node).map(|place| place.rack);
        let is_one_rack = others.iter().all(|other| rack_of(other) == rack_of(&node));
        require(!roll.terms.is_by_rack || is_one_rack, of_racks, || {
            "it began while a node of another rack counted as out".into()
        })
    }

    fn check_rule_limit(&self, now: Duration, node: NodeNo) -> Verdict {
        let of_rules = self.maintenance.rolls.values().filter(|roll| roll.terms.rule.is_some());
        let count = |roll| self.others_out(roll, node).len() + self.others_soaking(now, roll, node).len();
        let others: usize = of_rules.map(count).sum();
        require(others < self.maintenance.settings.max_nodes as usize, "max-nodes", || {
            format!("it began while the rules had {others} other nodes out")
        })
    }

    pub(super) fn node_back(&mut self, now: Duration, id: FleetDrainId, node: NodeNo) -> Verdict {
        let Some(roll) = self.maintenance.rolls.get(&id) else { return Ok(()) };
        self.check_step_before_return(roll, node)?;
        // The soak counts from the decision, which came a moment before the commit.
        let soak = roll.terms.soak.saturating_sub(self.timing.delivery);
        let soak_end = self.maintenance.server_time(now) + soak;
        self.maintenance.edit_roll(id, |roll| {
            roll.out.remove(&node);
            roll.soak_ends.insert(node, soak_end);
        });
        Ok(())
    }

    pub(super) fn roll_completed(&mut self, now: Duration, id: FleetDrainId) -> Verdict {
        let Some(roll) = self.maintenance.rolls.remove(&id) else { return Ok(()) };
        require(roll.out.is_empty(), "progress", || "a roll was complete while a node was out".into())?;
        require(self.soaking(now, &roll).next().is_none(), "soak", || {
            "a roll was complete before its last soak".into()
        })
    }
}
