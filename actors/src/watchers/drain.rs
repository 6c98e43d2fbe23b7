//! The node-drain watcher: takes each draining node through its stages to the end.

use std::collections::BTreeSet;

use unmoor_state::{
    Command, NodeId, Refusal, Stage, State,
    plan::{Draft, DrainDecision, decide_drain},
};

use super::{Planned, RECHECK, Watcher};
use crate::{Hub, Role, Subject};

#[derive(Default)]
pub(crate) struct DrainWatcher {
    /// Drains that wait with their plugins, which another node's claim may need.
    last: BTreeSet<NodeId>,
}

impl Watcher for DrainWatcher {
    const ROLE: Role = Role::DrainWatcher;

    fn share(state: &State) -> Vec<Subject> {
        state.draining_nodes().map(Subject::Node).collect()
    }

    fn plan(&mut self, draft: &mut Draft<'_>, subject: &Subject, hub: &Hub) -> Result<Planned, Refusal> {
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
                tracing::info!(node = name, count = allocs.len(), "stopping {}", drain.stage)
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
