//! Whether an allocation fits on a node, and the port that picks among the nodes where it does.

use std::{fmt, iter};

use crate::model::{
    Alloc, Constraint, Group, GroupTally, Job, JobKey, Node, NodeId, Operator, PlacementFailure, Profile,
    Resources, State,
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

    /// Those of [`Self::check_rules`] that give one answer for all nodes of a class.
    pub(super) fn check_class_rules(&self, node: &Node) -> Result<(), Infeasible> {
        self.check_some_rules(node, |rule| !rule.reads_unique_value())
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
        for rule in self.job.spec.constraints.iter().filter(|rule| rule.is_distinct()) {
            let all_groups = state.groups_of(&self.job.key).map(|(_, tally)| tally);
            if !self.is_distinct(state, node, rule, all_groups) {
                return Err(Infeasible::Rule(rule.to_string()));
            }
        }
        for rule in self.group.constraints.iter().filter(|rule| rule.is_distinct()) {
            let own_group = iter::once(state.tally(&self.job.key, &self.group.name));
            if !self.is_distinct(state, node, rule, own_group) {
                return Err(Infeasible::Rule(rule.to_string()));
            }
        }
        Ok(())
    }

    fn is_distinct<'t>(
        &self,
        state: &State,
        node: &Node,
        rule: &Constraint,
        groups: impl Iterator<Item = &'t GroupTally>,
    ) -> bool {
        if rule.operator == Operator::DistinctHosts {
            let allocs: u32 = groups.map(|tally| tally.allocs_on(node.id)).sum();
            return allocs <= u32::from(self.leaving_from() == Some(node.id));
        }
        let Some(value) = rule.property(node.id, &node.profile) else { return false };
        let shares_value = |id: NodeId| {
            let other_value = state.node(id).and_then(|other| rule.property(id, &other.profile));
            other_value.is_some_and(|other_value| other_value == value)
        };
        let sharing = groups.flat_map(GroupTally::nodes).filter(|(id, _)| shares_value(*id));
        let allocs: u32 = sharing.map(|(_, count)| count).sum();
        let leaving = u32::from(self.leaving_from().is_some_and(shares_value));
        allocs < rule.share_limit().saturating_add(leaving)
    }

    /// Whether another allocation of the group might find a node where this one found none.
    pub(super) fn depends_on_alloc(&self) -> bool {
        self.group.has_per_alloc_volume() || (self.leaving_from().is_some() && self.depends_on_other_nodes())
    }

    fn depends_on_other_nodes(&self) -> bool {
        self.constraints().any(|rule| rule.operator == Operator::DistinctProperty)
    }
}

/// Whether a change on this node could let a waiting job place something. It may say yes in vain.
pub fn room_may_help(state: &State, key: &JobKey, node: NodeId) -> bool {
    let Some(job) = state.job(key) else { return false };
    job.spec.groups.iter().any(|group| {
        let request = PlacementRequest { job, group, index: 0, replacing: None };
        if request.depends_on_other_nodes() {
            return true;
        }
        let Some(node) = state.node(node) else { return false };
        if !node.takes_work() || request.check_rules(node).is_err() {
            return false;
        }
        // An update could inherit the capacity of an allocation that is on the node already.
        let has_alloc = state.tally(key, &group.name).allocs_on(node.id) > 0;
        has_alloc || request.check_capacity(state, node).is_ok()
    })
}

pub(crate) fn replacement_request<'a>(
    job: &'a Job,
    group: &'a Group,
    old: &'a Alloc,
) -> PlacementRequest<'a> {
    PlacementRequest { job, group, index: old.index, replacing: Some(old) }
}
