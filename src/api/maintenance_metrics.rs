//! The metrics of fleet drains, rules, hooks, automatic fences and the webhook.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_actors::EngineContext;
use unmoor_state::model::{FleetDrain, FleetDrainStatus, FleetPhase, HookPurpose, MaintenanceWait, State};

const MAX_NAMED_FLEET_DRAINS: usize = 100;

/// What runs with nobody watching, and what of it needs someone now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MaintenanceMetrics {
    /// `running` and `paused`.
    pub fleet_drains_by_state: BTreeMap<&'static str, usize>,
    /// The IDs of the paused fleet drains. At most 100.
    pub paused_fleet_drains: Vec<String>,
    /// The standing rules that start nothing until their cancelled fleet drain is resumed.
    pub held_rules: BTreeSet<String>,
    /// By hook, the nodes whose step has failed and has not been repeated or skipped.
    pub failing_steps: BTreeMap<String, usize>,
    /// By hook, the running fleet drains whose gate failed at its last run.
    pub failing_gates: BTreeMap<String, usize>,
    /// By hook, the lost nodes whose fence failed at its last run.
    pub failing_fences: BTreeMap<String, usize>,
    /// The lost nodes that are yet to be fenced, by reason code.
    pub fences_by_reason: BTreeMap<&'static str, usize>,
    /// The webhook did not take its last message.
    pub is_webhook_failing: bool,
}

impl MaintenanceMetrics {
    pub(super) fn gather(context: &EngineContext, state: &State) -> Self {
        let waits = context.maintenance_waits(state);
        let mut metrics =
            Self { fleet_drains_by_state: [("running", 0), ("paused", 0)].into(), ..Self::default() };
        for fleet_drain in state.fleet_drains(..) {
            metrics.add_fleet_drain(fleet_drain);
        }
        metrics.paused_fleet_drains.truncate(MAX_NAMED_FLEET_DRAINS);
        metrics.held_rules.retain(|rule| waits.rules.policy.rules.contains_key(rule.as_str()));
        metrics.add_failed_steps(state);
        for fence in state.silent_nodes().filter_map(|node| waits.of_fence(node.id)) {
            *metrics.fences_by_reason.entry(fence.wait.code()).or_default() += 1;
            if let MaintenanceWait::FenceFailed { hook, .. } = &fence.wait {
                *metrics.failing_fences.entry(hook.to_string()).or_default() += 1;
            }
        }
        if waits.rules.policy.notify.is_some() {
            metrics.is_webhook_failing = state.outbox().is_some_and(|outbox| outbox.failing.is_some());
        }
        metrics
    }

    fn add_fleet_drain(&mut self, fleet_drain: &FleetDrain) {
        let options = &fleet_drain.options;
        match fleet_drain.status {
            FleetDrainStatus::Running => {
                *self.fleet_drains_by_state.entry("running").or_default() += 1;
                if let Some(gate) = &options.gate
                    && fleet_drain.closed_gate.is_some()
                {
                    *self.failing_gates.entry(gate.to_string()).or_default() += 1;
                }
            }
            FleetDrainStatus::Paused(_) => {
                *self.fleet_drains_by_state.entry("paused").or_default() += 1;
                self.paused_fleet_drains.push(fleet_drain.id.to_string());
            }
            FleetDrainStatus::Canceled if fleet_drain.holds_rule => {
                self.held_rules.extend(options.rule.as_ref().map(|rule| rule.to_string()));
            }
            FleetDrainStatus::Canceled | FleetDrainStatus::Complete => {}
        }
    }

    /// A failed run is kept long after it has stopped mattering, so it counts only while its node is still failed.
    fn add_failed_steps(&mut self, state: &State) {
        for run in state.hook_runs() {
            if run.purpose != HookPurpose::Step || run.outcome.failure.is_none() {
                continue;
            }
            let Some(node) = state.node(run.node.id) else { continue };
            let Some(fleet_drain) = state.fleet_drain_holding(node) else { continue };
            let has_failed = node.fleet_member.is_some_and(|member| member.phase == FleetPhase::Failed);
            if has_failed && run.fleet_drain == Some(fleet_drain.id) {
                *self.failing_steps.entry(run.hook.to_string()).or_default() += 1;
            }
        }
    }
}
