//! The node-drain watcher: takes each draining node through its stages, and each fleet drain through its nodes.
//!
//! - **Woken by:** `Change::Node`; `NodeAllocs`, `NodeAttachments` and `Intent` of a draining node; `FleetDrain`;
//!   `PluginDemand`; and the deadline notifier, at a drain's deadline or the end of a stage's grace or of a soak.
//! - **Sends:** `DrainCommand::Advance` and `DrainCommand::AdvanceFleet` to the store.
//!
//! Moves within a budget are the job watcher's part.

use std::{collections::BTreeSet, mem};

use unmoor_state::{
    drain::{
        DrainCommand, DrainDecision, FleetDecision, budget_breaches, decide_drain, decide_fleet_drain,
        next_soak_end,
    },
    model::{FleetDrainId, NodeId, Refusal, Stage, State, Timestamp},
    scheduler::Draft,
};

use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("node-drain-watcher");

#[derive(Clone, Default)]
pub(crate) struct NodeDrainWatcher {
    /// Drains that wait to stop their plugins, which another node's claim may need.
    waiting_for_plugins: BTreeSet<NodeId>,
}

impl Watcher for NodeDrainWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Timing;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Node(node) => vec![ReconcileKey::Node(node)],
            Change::NodeAllocs(node) | Change::NodeAttachments(node) if is_draining(state, node) => {
                vec![ReconcileKey::Node(node)]
            }
            Change::Intent(key) if is_draining(state, key.node) => vec![ReconcileKey::Node(key.node)],
            Change::FleetDrain(id) => vec![ReconcileKey::FleetDrain(id)],
            Change::PluginDemand => vec![ReconcileKey::Storage],
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        let fleet_drains = state.fleet_drains(..).map(|fleet_drain| ReconcileKey::FleetDrain(fleet_drain.id));
        state.draining_nodes().map(ReconcileKey::Node).chain(fleet_drains).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        Ok(match *key {
            ReconcileKey::Node(node) => self.plan_drain(draft, node, context),
            ReconcileKey::FleetDrain(id) => plan_fleet_drain(&draft.state, id, draft.now, context),
            ReconcileKey::Storage => {
                let waiting = mem::take(&mut self.waiting_for_plugins);
                Planned::follow_up(waiting.into_iter().map(ReconcileKey::Node))
            }
            _ => Planned::nothing(),
        })
    }
}

pub(super) fn is_draining(state: &State, node: NodeId) -> bool {
    state.node(node).is_some_and(|node| node.drain.is_some())
}

impl NodeDrainWatcher {
    fn plan_drain(&mut self, draft: &Draft<'_>, id: NodeId, context: &PlanContext<'_>) -> Planned {
        let Some(node) = draft.state.node(id) else { return Planned::nothing() };
        let Some(drain) = node.drain else { return Planned::nothing() };
        let stage_grace = context.settings.drain.stage_grace;
        let decision = decide_drain(&draft.state, node, &drain, stage_grace, draft.now);
        if let DrainDecision::Wait { until } = decision {
            if drain.stage == Stage::Plugins {
                self.waiting_for_plugins.insert(id);
            }
            return Planned::wait_until(until);
        }
        if !context.is_dry_run {
            log_decision(&draft.state, &node.profile.name, drain.stage, decision);
        }
        Planned::submit_and_recheck(DrainCommand::Advance { node: id, stage_grace }, draft.now)
    }
}

fn plan_fleet_drain(state: &State, id: FleetDrainId, now: Timestamp, context: &PlanContext<'_>) -> Planned {
    let Some(fleet_drain) = state.fleet_drain(id) else { return Planned::nothing() };
    match decide_fleet_drain(state, fleet_drain, now) {
        // The hook watcher admits a node.
        FleetDecision::Wait | FleetDecision::Admit(_) => {
            return Planned::wait_until(next_soak_end(state, fleet_drain, now));
        }
        FleetDecision::Fail(node, why) if !context.is_dry_run => {
            let node = state.node(node).map(|node| &*node.profile.name);
            tracing::warn!(node, "the fleet drain pauses: {why}")
        }
        _ => {}
    }
    Planned::submit_and_recheck(DrainCommand::AdvanceFleet { fleet_drain: id }, now)
}

fn log_decision(state: &State, node: &str, stage: Stage, decision: DrainDecision) {
    match decision {
        DrainDecision::Wait { .. } => {}
        DrainDecision::Stop(allocs) => {
            tracing::info!(node, count = allocs.len(), "stopping {stage}");
            for breach in budget_breaches(state, &allocs) {
                tracing::warn!(node, "the deadline takes {breach}");
            }
        }
        DrainDecision::SuspendDeadline(breaches) => {
            for breach in breaches {
                tracing::warn!(node, "the fleet drain pauses, since the deadline would take {breach}");
            }
        }
        DrainDecision::Enter(next) => tracing::debug!(node, "the drain turns to {next}"),
        DrainDecision::Finish { left } if left.is_empty() => tracing::info!(node, "the drain is complete"),
        DrainDecision::Finish { left } => tracing::warn!(node, ?left, "the drain ran out of time"),
    }
}
