//! A scenario's hooks, window, standing rules, fencing and webhook.

use std::time::Duration;

use serde::Deserialize;

use super::{Churn, ChurnKind, Scenario};

/// In the order of the week.
pub const DAYS: [&str; 7] = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"];

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Maintenance {
    /// The mean time that a hook takes.
    #[serde(with = "humantime_serde")]
    pub hook_time: Duration,
    #[serde(with = "humantime_serde")]
    pub hook_timeout: Duration,
    /// The mean time for which a machine is away when it reboots.
    #[serde(with = "humantime_serde")]
    pub reboot_time: Duration,
    /// Of the step hook.
    pub safe_to_repeat: bool,
    /// How long the operator takes to resume a paused roll.
    #[serde(with = "humantime_serde")]
    pub resume_after: Duration,
    /// How many nodes all rules together may have out.
    pub max_nodes: u32,
    pub webhook: bool,
    pub window: Option<Window>,
    pub fencing: Option<Fencing>,
    pub rules: Vec<Rule>,
}

impl Default for Maintenance {
    fn default() -> Self {
        Self {
            hook_time: Duration::from_secs(2),
            hook_timeout: Duration::from_secs(120),
            reboot_time: Duration::from_secs(30),
            safe_to_repeat: false,
            resume_after: Duration::from_secs(60),
            max_nodes: 1,
            webhook: false,
            window: None,
            fencing: None,
            rules: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Window {
    /// Each is one of [`DAYS`]. `None` means every day.
    pub days: Option<Vec<String>>,
    pub from: String,
    pub to: String,
    /// In hours.
    #[serde(default)]
    pub utc_offset: i8,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fencing {
    pub max_per_hour: u32,
}

impl Default for Fencing {
    fn default() -> Self {
        Self { max_per_hour: 3 }
    }
}

/// A standing rule. It matches the nodes that have raised its label.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    pub gate: bool,
    pub window: bool,
    pub by_rack: bool,
    #[serde(with = "humantime_serde")]
    pub soak: Duration,
    pub expect_reboot: bool,
    #[serde(with = "humantime_serde")]
    pub deadline: Duration,
    #[serde(with = "humantime_serde")]
    pub cooldown: Duration,
}

impl Default for Rule {
    fn default() -> Self {
        Self {
            gate: false,
            window: false,
            by_rack: false,
            soak: Duration::ZERO,
            expect_reboot: false,
            deadline: Duration::from_secs(600),
            cooldown: Duration::from_secs(300),
        }
    }
}

/// Rules are numbered in the scenario's order.
pub type RuleNo = usize;

/// What was asked of a roll, which is a fleet drain whose steps the server runs.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RollTerms {
    pub rule: Option<RuleNo>,
    pub max_nodes: u32,
    pub deadline: Option<Duration>,
    pub has_gate: bool,
    pub has_window: bool,
    pub is_by_rack: bool,
    pub soak: Duration,
    pub expects_reboot: bool,
}

impl Maintenance {
    pub fn terms_of_rule(&self, number: RuleNo) -> Option<RollTerms> {
        let rule = self.rules.get(number)?;
        Some(RollTerms {
            rule: Some(number),
            max_nodes: self.max_nodes,
            deadline: Some(rule.deadline),
            has_gate: rule.gate,
            has_window: rule.window,
            is_by_rack: rule.by_rack,
            soak: rule.soak,
            expects_reboot: rule.expect_reboot,
        })
    }
}

impl Churn {
    /// `None` unless it is a fleet drain with a hook.
    pub fn roll_terms(&self) -> Option<RollTerms> {
        if self.kind != ChurnKind::FleetDrain || self.hook != Some(true) {
            return None;
        }
        Some(RollTerms {
            rule: None,
            max_nodes: self.parallel.unwrap_or(1),
            deadline: self.deadline,
            has_gate: self.gate.unwrap_or(false),
            has_window: self.window.unwrap_or(false),
            is_by_rack: self.by_rack.unwrap_or(false),
            soak: self.soak.unwrap_or_default(),
            expects_reboot: self.expect_reboot.unwrap_or(false),
        })
    }
}

impl Scenario {
    /// The rack of the node with that number, which is like those of that entry of the fleet.
    pub fn rack_of(&self, fleet: usize, node: usize) -> usize {
        node % self.fleet[fleet].racks as usize
    }
}
