//! Standing rules. A rule starts a fleet drain of the nodes that match it, and has one at a time.
//!
//! No node is rebooted in a loop: once the rule's hook has begun for a node, the rule takes that node again only after
//! the node has stopped matching **and** the cooldown has passed.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    admission::{self, window_wait},
    policy::{MaintenancePolicy, Rule},
};
use crate::{
    drain::{NewFleetDrain, fleet_drains},
    model::{
        Applied, AuditInfo, FleetDrain, FleetDrainId, Key, MaintenanceWait, Name, Node, NodeId, NodeStatus,
        Record, RuleMark, State, Timestamp, Txn,
    },
};

/// What a rule makes of one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RuleStanding {
    Unwanted,
    /// The node matches, but the rule has run for it before.
    Barred(MaintenanceWait),
    Wanted,
}

pub fn rule_standing(state: &State, name: &Name, rule: &Rule, node: &Node) -> RuleStanding {
    if !is_described(state, node) || !rule.selector.matches(&node.profile) {
        return RuleStanding::Unwanted;
    }
    // A node that is out of service is left to whoever took it out.
    if !node.takes_work() || fleet_drains::check_may_join(state, node.id).is_err() {
        return RuleStanding::Unwanted;
    }
    let rule_name = name.clone();
    match state.rule_mark(node.id, name) {
        None => RuleStanding::Wanted,
        Some(mark) if mark.has_stopped_matching => RuleStanding::Barred(MaintenanceWait::RuleCooldown {
            rule: rule_name,
            until: mark.ran_at + rule.cooldown,
        }),
        Some(_) => RuleStanding::Barred(MaintenanceWait::RuleStillMatches { rule: rule_name }),
    }
}

/// Whether the node's labels are its own latest word. A host's node has none until it is observed.
fn is_described(state: &State, node: &Node) -> bool {
    node.status == NodeStatus::Ready && !node.is_missing() && !state.awaits_sync()
}

/// Why the rule may not start a fleet drain now, with the fleet drain that is in the way.
pub fn rule_wait(
    state: &State,
    name: &Name,
    policy: &MaintenancePolicy,
    now: Timestamp,
) -> Option<(MaintenanceWait, Option<FleetDrainId>)> {
    let is_in_the_way = |fleet_drain: &&Arc<FleetDrain>| {
        let has_not_ended = fleet_drain.status.is_open() || fleet_drain.holds_rule;
        has_not_ended && fleet_drain.options.rule.as_ref() == Some(name)
    };
    if let Some(fleet_drain) = state.fleet_drains(..).find(is_in_the_way) {
        return Some((MaintenanceWait::RuleBusy { rule: name.clone() }, Some(fleet_drain.id)));
    }
    Some((window_wait(state, &policy.rules.get(name)?.options, policy, now)?, None))
}

/// Starts a fleet drain of those of `nodes` that the rule still wants.
pub(super) fn start(
    txn: &mut Txn<'_>,
    name: &Name,
    nodes: &BTreeSet<NodeId>,
    policy: &MaintenancePolicy,
) -> Applied {
    let Some(rule) = policy.rules.get(name) else { return Ok(Vec::new()) };
    let is_wanted = |id: &NodeId| {
        txn.node(*id).is_some_and(|node| rule_standing(txn, name, rule, node) == RuleStanding::Wanted)
    };
    let nodes: BTreeSet<NodeId> = nodes.iter().copied().filter(is_wanted).collect();
    if nodes.is_empty() || rule_wait(txn, name, policy, txn.now).is_some() {
        return Ok(Vec::new());
    }
    let new = NewFleetDrain {
        id: txn.ids.fresh(),
        title: format!("rule {name}"),
        nodes,
        spec: rule.spec,
        max_nodes: policy.max_rule_nodes,
        has_step: true,
        overrides_budgets: false,
        options: rule.options.clone(),
        by: None,
    };
    txn.audit = Some(AuditInfo { by: new.title.clone(), reason: String::new() });
    fleet_drains::start(txn, &new)?;
    admission::admit(txn, new.id, None, policy)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MarkDecision {
    Wait { until: Option<Timestamp> },
    NoteStoppedMatching,
    Delete,
}

pub fn decide_mark(state: &State, mark: &RuleMark, rule: &Rule, now: Timestamp) -> MarkDecision {
    if state.awaits_sync() {
        return MarkDecision::Wait { until: None };
    }
    if !mark.has_stopped_matching
        && let Some(node) = state.node(mark.node)
    {
        if is_described(state, node) && !rule.selector.matches(&node.profile) {
            return MarkDecision::NoteStoppedMatching;
        }
        return MarkDecision::Wait { until: None };
    }
    let cooled_at = mark.ran_at + rule.cooldown;
    if now < cooled_at { MarkDecision::Wait { until: Some(cooled_at) } } else { MarkDecision::Delete }
}

pub(super) fn advance_marks(txn: &mut Txn<'_>, node: NodeId, policy: &MaintenancePolicy) -> Applied {
    for (name, rule) in &policy.rules {
        let Some(mark) = txn.rule_mark(node, name).cloned() else { continue };
        match decide_mark(txn, &mark, rule, txn.now) {
            MarkDecision::Wait { .. } => {}
            MarkDecision::NoteStoppedMatching => {
                txn.put(Record::RuleMark(
                    RuleMark { has_stopped_matching: true, ..RuleMark::clone(&mark) }.into(),
                ));
            }
            MarkDecision::Delete => txn.delete(&Key::RuleMark(node, name.clone())),
        }
    }
    Ok(Vec::new())
}
