//! The node-drain watcher: takes each draining node through its stages to the end, and each roll through its nodes.

use std::collections::BTreeSet;

use unmoor_state::{
    Command, NodeId, Refusal, RollId, Stage, State,
    plan::{Draft, DrainDecision, RollDecision, budget_breaches, decide_drain, decide_roll},
};

use super::{Planned, RECHECK, Watcher};
use crate::{Hub, Role, Subject};

#[derive(Clone, Default)]
pub(crate) struct DrainWatcher {
    /// Drains that wait with their plugins, which another node's claim may need.
    last: BTreeSet<NodeId>,
}

fn next_in_roll(state: &State, roll: RollId) -> Option<Command> {
    match decide_roll(state, state.roll(roll)?) {
        RollDecision::Wait => return None,
        RollDecision::Fail(node, why) => tracing::warn!(%node, "the fleet drain pauses: {why}"),
        RollDecision::Drain(_)
        | RollDecision::Emptied(_)
        | RollDecision::Returned(_)
        | RollDecision::Finish => {}
    }
    Some(Command::AdvanceRoll { roll })
}

impl Watcher for DrainWatcher {
    const ROLE: Role = Role::DrainWatcher;

    fn share(state: &State) -> Vec<Subject> {
        let rolls = state.rolls(..).map(|roll| Subject::Roll(roll.id));
        state.draining_nodes().map(Subject::Node).chain(rolls).collect()
    }

    fn plan(&mut self, draft: &mut Draft<'_>, subject: &Subject, hub: &Hub) -> Result<Planned, Refusal> {
        if let Subject::Roll(roll) = *subject {
            return Ok(Planned { command: next_in_roll(&draft.state, roll), ..Planned::default() });
        }
        let Subject::Node(id) = *subject else {
            let follow_ups = std::mem::take(&mut self.last).into_iter().map(Subject::Node).collect();
            return Ok(Planned { follow_ups, ..Planned::default() });
        };
        let Some((node, drain)) = draft.state.node(id).and_then(|node| Some((node, node.drain?))) else {
            return Ok(Planned::default());
        };
        let (stage_grace, name) = (hub.settings().drain.stage_grace, &*node.profile.name);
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
        let command = Some(Command::AdvanceDrain { node: id, stage_grace });
        Ok(Planned { command, revisit_at: Some(draft.now + RECHECK), ..Planned::default() })
    }
}
