//! Which nodes a standing rule may take, and which it must.

use std::{collections::BTreeMap, time::Duration};

use crate::sim::{
    checker::{Checker, Verdict, require},
    event::NodeNo,
    scenario::RuleNo,
};

/// A server and a node that are well for this long have dealt with a cleared label, even if an actor hung.
const NOTICE_TIME: Duration = Duration::from_secs(90);

#[derive(Default)]
pub(super) struct RuleView {
    /// For each node that has ever raised that rule's label.
    labels: BTreeMap<(NodeNo, RuleNo), LabelView>,
}

#[derive(Default)]
struct LabelView {
    is_raised: bool,
    cleared_at: Duration,
    /// The server time at which the rule's hook last began.
    ran_at: Option<Duration>,
    /// The label has been raised ever since the rule last took the node.
    has_matched_throughout: bool,
    /// The rule owes the node a run.
    is_due: bool,
}

impl RuleView {
    fn labels_of(&mut self, node: NodeNo) -> impl Iterator<Item = &mut LabelView> {
        self.labels.range_mut((node, 0)..=(node, RuleNo::MAX)).map(|(_, label)| label)
    }

    pub fn note_cleared(&mut self, node: NodeNo, now: Duration) {
        for label in self.labels_of(node).filter(|label| label.is_raised) {
            *label = LabelView { cleared_at: now, ran_at: label.ran_at, ..LabelView::default() };
        }
    }

    /// To the server, a node that registers after it was collected is a new one. Only its cooldown holds.
    pub fn note_collected(&mut self, node: NodeNo) {
        for label in self.labels_of(node) {
            label.has_matched_throughout = false;
        }
    }

    pub fn note_step(&mut self, node: NodeNo, rule: RuleNo, server_time: Duration) {
        self.labels.entry((node, rule)).or_default().ran_at = Some(server_time);
    }
}

impl Checker {
    pub(super) fn label_raised(&mut self, now: Duration, node: NodeNo, rule: RuleNo) {
        let view = &self.nodes[node];
        let label = self.maintenance.rules.labels.entry((node, rule)).or_default();
        let calm_since = label.cleared_at.max(self.outage_until).max(view.reconnected_at);
        let was_seen_clear = view.disconnected_since.is_none() && calm_since + NOTICE_TIME <= now;
        label.is_raised = true;
        label.is_due = label.cleared_at.is_zero() || was_seen_clear;
    }

    /// The rule's roll begins the node for the first time.
    pub(super) fn rule_took(&mut self, now: Duration, node: NodeNo, rule: RuleNo) -> Verdict {
        let server_time = self.maintenance.server_time(now) + self.timing.delivery;
        let cooldown = self.maintenance.settings.rules.get(rule).map_or(Duration::ZERO, |rule| rule.cooldown);
        let Some(label) = self.maintenance.rules.labels.get_mut(&(node, rule)) else {
            return require(false, "rule", || "a rule took it although it never matched".into());
        };
        if let Some(ran_at) = label.ran_at {
            require(!label.has_matched_throughout, "rule", || {
                "a rule took it again before it had stopped matching".into()
            })?;
            require(ran_at + cooldown <= server_time, "rule", || {
                "a rule took it again within the cooldown".into()
            })?;
        }
        label.has_matched_throughout = label.is_raised;
        label.is_due = false;
        Ok(())
    }

    pub(super) fn node_neglected_by_rule(&self) -> Option<NodeNo> {
        let due = self.maintenance.rules.labels.iter().filter(|(_, label)| label.is_due);
        due.map(|((node, _), _)| *node).find(|node| !self.nodes[*node].is_dead)
    }
}
