//! The node-drain watcher: takes each draining node through its stages to the end.

use std::time::Duration;

use unmoor_state::{
    Command, Refusal, State,
    plan::{Draft, DrainDecision, decide_drain},
};

use super::{Planned, Watcher};
use crate::{Hub, Role, Subject};

/// If the clock steps back, `apply` may find nothing due and write nothing, which wakes nobody.
const RECHECK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct DrainWatcher;

impl Watcher for DrainWatcher {
    const ROLE: Role = Role::DrainWatcher;

    fn share(state: &State) -> Vec<Subject> {
        state.draining_nodes().map(Subject::Node).collect()
    }

    fn plan(&mut self, draft: &mut Draft<'_>, subject: &Subject, hub: &Hub) -> Result<Planned, Refusal> {
        let Subject::Node(id) = *subject else { return Ok(Planned::default()) };
        let Some((node, drain)) = draft.state.node(id).and_then(|node| Some((node, node.drain?))) else {
            return Ok(Planned::default());
        };
        let (stage_grace, name) = (hub.settings.drain.stage_grace, &*node.profile.name);
        match decide_drain(&draft.state, node, &drain, stage_grace, draft.now) {
            DrainDecision::Wait { until } => return Ok(Planned { revisit_at: until, ..Planned::default() }),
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
