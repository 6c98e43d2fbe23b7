//! The rule watcher: finds the nodes that match a standing rule, and starts a fleet drain of them.
//!
//! - **Woken by:** `Change::Node` and `RuleMark`; `FleetDrain` of a fleet drain that has ended; `TimeOfDay`; and the
//!   deadline notifier, when a window opens or a cooldown ends.
//! - **Sends:** `MaintenanceCommand::StartRule` and `MaintenanceCommand::AdvanceRuleMarks` to the store.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_state::{
    maintenance::{MaintenanceCommand, MarkDecision, RuleStanding, decide_mark, rule_standing, rule_wait},
    model::{FleetPhase, Name, NodeId, Refusal, State},
    scheduler::Draft,
};

use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("rule-watcher");

#[derive(Clone, Default)]
pub(crate) struct RuleWatcher {
    /// By rule, so that a change to one node costs no scan of the others.
    wanted: BTreeMap<Name, BTreeSet<NodeId>>,
}

impl Watcher for RuleWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Storage;
    /// Its one key stands for every node, and always leads to more.
    const NEEDS_RESYNC: bool = false;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Node(node) | Change::RuleMark(node) => vec![ReconcileKey::Node(node)],
            Change::FleetDrain(id) => {
                let Some(ended) = state.fleet_drain(id).filter(|it| !it.status.is_open()) else {
                    return Vec::new();
                };
                // Its end frees these nodes without changing their records.
                let failed =
                    state.nodes_in_phase(id, FleetPhase::Failed).map(|node| ReconcileKey::Node(node.id));
                failed.chain(ended.options.rule.clone().map(ReconcileKey::Rule)).collect()
            }
            Change::TimeOfDay => vec![ReconcileKey::AllNodes],
            _ => Vec::new(),
        }
    }

    fn all_keys(_: &State) -> Vec<ReconcileKey> {
        vec![ReconcileKey::AllNodes]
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
        if context.settings.maintenance.rules.is_empty() || draft.state.may_have_older_servers() {
            return Ok(Planned::nothing());
        }
        Ok(match key {
            ReconcileKey::AllNodes => {
                self.wanted.clear();
                let nodes = draft.state.nodes(..).map(|node| node.id);
                let marked = draft.state.rule_marks().map(|mark| mark.node);
                Planned::follow_up(nodes.chain(marked).map(ReconcileKey::Node))
            }
            ReconcileKey::Node(node) => {
                let follow_ups = self.sort_node(&draft.state, *node, context);
                Planned { follow_ups, ..plan_marks(draft, *node, context) }
            }
            ReconcileKey::Rule(rule) => self.plan_rule(draft, rule, context),
            _ => Planned::nothing(),
        })
    }
}

impl RuleWatcher {
    /// Returns the rules that want the node.
    fn sort_node(&mut self, state: &State, id: NodeId, context: &PlanContext<'_>) -> Vec<ReconcileKey> {
        let mut wanting = Vec::new();
        for (name, rule) in &context.settings.maintenance.rules {
            let wanted = self.wanted.entry(name.clone()).or_default();
            let standing = state.node(id).map(|node| rule_standing(state, name, rule, node));
            if standing == Some(RuleStanding::Wanted) {
                wanted.insert(id);
                wanting.push(ReconcileKey::Rule(name.clone()));
            } else {
                wanted.remove(&id);
            }
        }
        wanting
    }

    fn plan_rule(&self, draft: &Draft<'_>, rule: &Name, context: &PlanContext<'_>) -> Planned {
        let policy = &context.settings.maintenance;
        let Some(nodes) = self.wanted.get(rule).filter(|nodes| !nodes.is_empty()) else {
            return Planned::nothing();
        };
        if let Some((wait, _)) = rule_wait(&draft.state, rule, policy, draft.now) {
            return Planned::wait_until(wait.next().map(|next| next.at));
        }
        let command = MaintenanceCommand::StartRule {
            rule: rule.clone(),
            nodes: nodes.clone(),
            policy: policy.clone(),
        };
        Planned::submit_and_recheck(command, draft.now)
    }
}

fn plan_marks(draft: &Draft<'_>, node: NodeId, context: &PlanContext<'_>) -> Planned {
    let policy = &context.settings.maintenance;
    let mut times = Vec::new();
    for (name, rule) in &policy.rules {
        let Some(mark) = draft.state.rule_mark(node, name) else { continue };
        let MarkDecision::Wait { until } = decide_mark(&draft.state, mark, rule, draft.now) else {
            let command = MaintenanceCommand::AdvanceRuleMarks { node, policy: policy.clone() };
            return Planned::submit_and_recheck(command, draft.now);
        };
        times.extend(until);
    }
    Planned::wait_until(times.into_iter().min())
}
