//! The node-drain watcher: takes each draining node through its stages to the end, and each roll through its nodes.

use std::collections::BTreeSet;

use unmoor_state::{
    command::Command,
    drain::{DrainCommand, DrainDecision, FleetDecision, budget_breaches, decide_drain, decide_fleet_drain},
    model::{FleetDrainId, NodeId, Refusal, Stage, State},
    scheduler::Draft,
};

use super::{Planned, RECHECK, Watcher};
use crate::{ActorKind, EngineContext, ReconcileKey};

#[derive(Clone, Default)]
pub(crate) struct DrainWatcher {
    /// Drains that wait with their plugins, which another node's claim may need.
    last: BTreeSet<NodeId>,
}

fn next_in_fleet_drain(state: &State, fleet_drain: FleetDrainId) -> Option<Command> {
    match decide_fleet_drain(state, state.fleet_drain(fleet_drain)?) {
        FleetDecision::Wait => return None,
        FleetDecision::Fail(node, why) => tracing::warn!(%node, "the fleet drain pauses: {why}"),
        FleetDecision::Drain(_)
        | FleetDecision::Emptied(_)
        | FleetDecision::Returned(_)
        | FleetDecision::Finish => {}
    }
    Some(Command::Drain(DrainCommand::AdvanceFleet { fleet_drain }))
}

impl Watcher for DrainWatcher {
    const ROLE: ActorKind = ActorKind::DrainWatcher;

    fn share(state: &State) -> Vec<ReconcileKey> {
        let fleet_drains = state.fleet_drains(..).map(|fleet_drain| ReconcileKey::FleetDrain(fleet_drain.id));
        state.draining_nodes().map(ReconcileKey::Node).chain(fleet_drains).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        subject: &ReconcileKey,
        context: &EngineContext,
    ) -> Result<Planned, Refusal> {
        if let ReconcileKey::FleetDrain(fleet_drain) = *subject {
            return Ok(Planned {
                command: next_in_fleet_drain(&draft.state, fleet_drain),
                ..Planned::default()
            });
        }
        let ReconcileKey::Node(id) = *subject else {
            let follow_ups = std::mem::take(&mut self.last).into_iter().map(ReconcileKey::Node).collect();
            return Ok(Planned { follow_ups, ..Planned::default() });
        };
        let Some((node, drain)) = draft.state.node(id).and_then(|node| Some((node, node.drain?))) else {
            return Ok(Planned::default());
        };
        let (stage_grace, name) = (context.settings().drain.stage_grace, &*node.profile.name);
        match decide_drain(&draft.state, node, &drain, stage_grace, draft.now) {
            DrainDecision::Wait { until } => {
                self.last.extend((drain.stage == Stage::Plugins).then_some(id));
                return Ok(Planned { revisit_at: until, ..Planned::default() });
            }
            DrainDecision::Stop(allocs) => {
                tracing::info!(node = name, count = allocs.len(), "stopping {}", drain.stage);
                for breach in budget_breaches(&draft.state, &allocs) {
                    tracing::warn!(node = name, "the deadline takes {breach}");
                }
            }
            DrainDecision::SuspendDeadline(breaches) => {
                for breach in breaches {
                    tracing::warn!(
                        node = name,
                        "the fleet drain pauses, since the deadline would take {breach}"
                    );
                }
            }
            DrainDecision::Enter(stage) => tracing::debug!(node = name, "the drain turns to {stage}"),
            DrainDecision::Finish { left } if left.is_empty() => {
                tracing::info!(node = name, "the drain is complete")
            }
            DrainDecision::Finish { left } => tracing::warn!(node = name, ?left, "the drain ran out of time"),
        }
        let command = Some(Command::Drain(DrainCommand::Advance { node: id, stage_grace }));
        Ok(Planned { command, revisit_at: Some(draft.now + RECHECK), ..Planned::default() })
    }
}
