//! The intent watcher of attached mode: sends each intent's action to the host until its result is observed. It also
//! stores the intents that cordon a node, and those that fence a lost one, release its claims and replace its work.
//!
//! - **Woken by:** `Change::Intent`; `Node`, `NodeAllocs` and `NodeAttachments` of a projected node; `Job` of a group
//!   with an intent; the end of a call; and the deadline notifier, when a retry or a drain's deadline is due.
//! - **Sends:** `HostCommand::Reconcile` to the store. It also starts calls to the host, each of which sends
//!   `HostCommand::BeginCall` and then `HostCommand::EndCall`.

use unmoor_state::{
    attached::{HostCommand, plan_node},
    model::{NodeId, Refusal, State},
    scheduler::Draft,
};

use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("intent-watcher");

#[derive(Clone, Default)]
pub(crate) struct IntentWatcher;

impl Watcher for IntentWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Storage;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Intent(key) => vec![ReconcileKey::Node(key.node)],
            Change::Node(node) | Change::NodeAllocs(node) | Change::NodeAttachments(node)
                if is_projected(state, node) =>
            {
                vec![ReconcileKey::Node(node)]
            }
            Change::Job(job) => {
                state.removals_of(job).map(|intent| ReconcileKey::Node(intent.node)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        state.projected_nodes().map(|node| ReconcileKey::Node(node.id)).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        let ReconcileKey::Node(node) = *key else { return Ok(Planned::nothing()) };
        let rules = context.settings.intent_rules((context.claim_rules)(""));
        let plan = plan_node(&draft.state, node, &rules, draft.now);
        let mut planned = if plan.has_changes {
            Planned::submit_and_recheck(HostCommand::Reconcile { node, rules }, draft.now)
        } else {
            Planned::wait_until(plan.revisit_at)
        };
        planned.host_calls = plan.calls.iter().filter_map(|key| draft.state.intent(key)).cloned().collect();
        Ok(planned)
    }
}

fn is_projected(state: &State, node: NodeId) -> bool {
    state.node(node).and_then(|node| node.host).is_some_and(|host| host.is_projected)
}
