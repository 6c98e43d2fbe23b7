//! The fence watcher: runs the fencing hook for each lost node that holds a single-writer claim.
//!
//! - **Woken by:** `Change::Node` and `NodeAttachments` of a node that is down; the end of a hook; and the deadline
//!   notifier. What holds a fence back can end with a change to any other node, so a held fence is looked at each second.
//! - **Sends:** `MaintenanceCommand::AdvanceFence` to the store. It also starts the tasks that run the hook.

use unmoor_state::{
    maintenance::{FenceDecision, MaintenanceCommand, decide_fence},
    model::{NodeId, NodeStatus, Refusal, State},
    scheduler::Draft,
};

use crate::{
    hooks::HookTask,
    runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, RECHECK, ReconcileKey, Watcher},
};

pub const NAME: ActorName = ActorName("fence-watcher");

#[derive(Clone, Default)]
pub(crate) struct FenceWatcher;

impl Watcher for FenceWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Storage;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Node(node) | Change::NodeAttachments(node)
                if is_down(state, node) || state.fence_attempt(node).is_some() =>
            {
                vec![ReconcileKey::Node(node)]
            }
            Change::TimeOfDay => Self::all_keys(state),
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        let silent = state.silent_nodes().map(|node| node.id);
        silent.chain(state.fence_attempts().map(|attempt| attempt.node)).map(ReconcileKey::Node).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        if context.settings.maintenance.is_run_elsewhere {
            return Ok(Planned::nothing());
        }
        let ReconcileKey::Node(node) = *key else { return Ok(Planned::nothing()) };
        let rules = context.settings.fence_rules(&draft.state, context.leader_since);
        Ok(match decide_fence(&draft.state, node, &rules, draft.now) {
            FenceDecision::Nothing { counts_until } => Planned::wait_until(counts_until),
            FenceDecision::Forget | FenceDecision::NoteMajority { .. } => {
                Planned::submit_and_recheck(MaintenanceCommand::AdvanceFence { node, rules }, draft.now)
            }
            FenceDecision::Wait(wait) => {
                // Even in a wait with a set end, a majority may go silent, and that must be noted.
                let recheck_at = draft.now + RECHECK;
                Planned::wait_until(Some(wait.next().map_or(recheck_at, |next| next.at.min(recheck_at))))
            }
            FenceDecision::Run => Planned::start(HookTask::Fence(node)),
        })
    }
}

fn is_down(state: &State, node: NodeId) -> bool {
    state.node(node).is_some_and(|node| node.status == NodeStatus::Down)
}
