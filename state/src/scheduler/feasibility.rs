//! Whether an allocation fits on a node, and the port that picks among the nodes where it does.

use std::fmt;

use crate::model::{
    Alloc, Constraint, Group, Job, Node, NodeId, Operator, PlacementFailure, Profile, Resources, State,
};

const NEEDS_PROBES: &str = "unmoor.probe needs an agent of 0.3.0 or later";

/// Picks a node for one allocation. `apply` refuses any choice that fails [`PlacementRequest::check`].
pub trait Placer: Send + Sync {
    fn place(&self, state: &State, request: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub node: NodeId,
    /// Higher is better. It settles `reconcile = "best_score"`.
    pub score: i32,
}

/// One allocation that needs a node.
#[derive(Clone, Copy)]
pub struct PlacementRequest<'a> {
    pub job: &'a Job,
    pub group: &'a Group,
    pub index: u32,
    /// The allocation that it takes over from, whose capacity and place it may have. A node starts the new
    /// one only once the old one has ended.
    pub replacing: Option<&'a Alloc>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Infeasible {
    Unavailable,
    Datacenter,
    Rule(String),
    /// A volume cannot be had just now, on any node.
    Storage(String),
    Exhausted(&'static str),
}

impl fmt::Display for Infeasible {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unavailable => f.write_str("it is not ready and eligible"),
            Self::Datacenter => f.write_str("it is in another datacenter"),
            Self::Rule(rule) => write!(f, "it fails `{rule}`"),
            Self::Storage(why) => f.write_str(why),
            Self::Exhausted(resource) => write!(f, "it has too little {resource}"),
        }
    }
}

impl PlacementFailure {
    pub(super) fn note(&mut self, infeasible: Infeasible, nodes: u32) {
        if nodes == 0 {
            return;
        }
        match infeasible {
            Infeasible::Unavailable | Infeasible::Datacenter => {}
            Infeasible::Rule(rule) | Infeasible::Storage(rule) => {
                *self.filtered.entry(rule).or_default() += nodes
            }
            Infeasible::Exhausted(resource) => *self.exhausted.entry(resource.into()).or_default() += nodes,
        }
    }
}

impl<'a> PlacementRequest<'a> {
    pub fn constraints(&self) -> impl Iterator<Item = &'a Constraint> {
        self.job.spec.constraints_on(self.group)
    }

    /// Everything that must hold for the allocation to be placed on this node.
    pub fn check(&self, state: &State, node: &Node) -> Result<(), Infeasible> {
        if !node.takes_work() {
            return Err(Infeasible::Unavailable);
        }
        self.check_rules(node)?;
        self.check_capacity(state, node)?;
        self.check_storage(state, node)?;
        self.check_distinct(state, node)
    }

    /// The datacenter, the namespace, the probe, and the constraints that depend on the node alone.
    pub(super) fn check_rules(&self, node: &Node) -> Result<(), Infeasible> {
        self.check_some_rules(node, |_| true)
    }

    /// What gives the same answer for every node of this node's class.
    pub(super) fn check_class(&self, state: &State, node: &Node) -> Result<(), Infeasible> {
        let is_uniform = |rule: &Constraint| {
            rule.operator != Operator::DistinctHosts
                && rule.variables().all(|variable| state.is_uniform_in_classes(variable))
        };
        self.check_some_rules(node, is_uniform)?;
        self.check_plugins(state, node)?;
        self.check_some_distinct(state, node, is_uniform)
    }

    fn check_some_rules(&self, node: &Node, pick: impl Fn(&Constraint) -> bool) -> Result<(), Infeasible> {
        if !self.job.spec.runs_in(&node.profile.datacenter) {
            return Err(Infeasible::Datacenter);
        }
        let only_namespace = node.profile.attributes.get(Profile::ONLY_NAMESPACE);
        if only_namespace.is_some_and(|only| **only != *self.job.key.namespace) {
            return Err(Infeasible::Rule(Profile::ONLY_NAMESPACE.into()));
        }
        if self.group.has_probe() && !node.profile.runs_probes() {
            return Err(Infeasible::Rule(NEEDS_PROBES.into()));
        }
        let broken = self.constraints().find(|rule| pick(rule) && !rule.allows(node.id, &node.profile));
        broken.map_or(Ok(()), |rule| Err(Infeasible::Rule(rule.to_string())))
    }

    /// The node's free capacity, counting that of the allocation being replaced.
    pub fn room_on(&self, state: &State, node: &Node) -> Resources {
        let handed_over = self.replacing.filter(|old| old.node == node.id && !old.observed.end_confirmed);
        let used = state.used_on(node.id).minus(handed_over.map(|old| old.resources).unwrap_or_default());
        node.profile.capacity.minus(used)
    }

    pub(super) fn check_capacity(&self, state: &State, node: &Node) -> Result<(), Infeasible> {
        let free = self.room_on(state, node);
        let need = self.group.resources();
        if free.memory_mb < need.memory_mb {
            return Err(Infeasible::Exhausted("memory"));
        }
        if free.cpu < need.cpu {
            return Err(Infeasible::Exhausted("cpu"));
        }
        Ok(())
    }

    /// The node of the allocation being replaced, while that allocation still counts there.
    pub(super) fn leaving_from(&self) -> Option<NodeId> {
        self.replacing.filter(|old| !old.has_ended()).map(|old| old.node)
    }

    pub(super) fn check_distinct(&self, state: &State, node: &Node) -> Result<(), Infeasible> {
        self.check_some_distinct(state, node, |_| true)
    }

    fn check_some_distinct(
        &self,
        state: &State,
        node: &Node,
        pick: impl Fn(&Constraint) -> bool,
    ) -> Result<(), Infeasible> {
        let of_job = self.job.spec.constraints.iter().map(|rule| (rule, Among::AllGroups));
        let of_group = self.group.constraints.iter().map(|rule| (rule, Among::OwnGroup));
        for (rule, among) in of_job.chain(of_group).filter(|(rule, _)| rule.is_distinct() && pick(rule)) {
            let is_distinct = match rule.operator {
                Operator::DistinctHosts => self.is_distinct_host(state, node, among),
                _ => self.is_distinct_property(state, node, rule, among),
            };
            if !is_distinct {
                return Err(Infeasible::Rule(rule.to_string()));
            }
        }
        Ok(())
    }

    fn is_distinct_host(&self, state: &State, node: &Node, among: Among) -> bool {
        let allocs = match among {
            Among::AllGroups => {
                state.groups_of(&self.job.key).map(|(_, tally)| tally.allocs_on(node.id)).sum()
            }
            Among::OwnGroup => state.tally(&self.job.key, &self.group.name).allocs_on(node.id),
        };
        allocs <= u32::from(self.leaving_from() == Some(node.id))
    }

    fn is_distinct_property(&self, state: &State, node: &Node, rule: &Constraint, among: Among) -> bool {
        let Some(value) = rule.property(node.id, &node.profile) else { return false };
        let Some(by_group) = state.allocs_with_value(&self.job.key, &rule.left, &value) else { return true };
        let allocs = match among {
            Among::AllGroups => by_group.values().sum(),
            Among::OwnGroup => by_group.get(&self.group.name).copied().unwrap_or(0),
        };
        let old_node = self.leaving_from().and_then(|id| state.node(id));
        let frees_value = old_node.and_then(|old| rule.property(old.id, &old.profile)) == Some(value);
        allocs < rule.share_limit().saturating_add(u32::from(frees_value))
    }

    /// Whether another allocation of the group might find a node where this one found none.
    pub(super) fn depends_on_alloc(&self) -> bool {
        self.group.has_per_alloc_volume() || (self.leaving_from().is_some() && self.depends_on_other_nodes())
    }

    pub(super) fn depends_on_other_nodes(&self) -> bool {
        self.constraints().any(|rule| rule.operator == Operator::DistinctProperty)
    }
}

/// Whose allocations a distinct rule counts.
#[derive(Clone, Copy)]
enum Among {
    AllGroups,
    OwnGroup,
}

pub(crate) fn replacement_request<'a>(
    job: &'a Job,
    group: &'a Group,
    old: &'a Alloc,
) -> PlacementRequest<'a> {
    PlacementRequest { job, group, index: old.index, replacing: Some(old) }
}
