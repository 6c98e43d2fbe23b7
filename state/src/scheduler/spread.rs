//! The built-in placer.

use std::{
    cmp::Reverse,
    collections::BTreeSet,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use uuid::Uuid;

use super::feasibility::{Choice, Infeasible, PlacementRequest, Placer};
use crate::model::{
    ClassHash, ClientStatus, Constraint, Node, NodeClassIndex, NodeId, Operator, PlacementFailure, State,
    Timestamp,
};

/// How many nodes that fit are compared in a class before the best of them is taken.
const CANDIDATES: usize = 32;
/// A class in which no more nodes than this have the capacity is walked to its end if need be.
const SHORT_WALK: usize = 64;
/// A longer walk is given up once this many of its emptiest nodes have failed a rule.
const MOST_REJECTIONS: u32 = 4;
/// Sampling stops at this many nodes that fit, if one of them has no allocation of the group.
const SAMPLES: usize = 2;
/// The nodes with one value of a variable are looked at one by one if they are no more than this.
const FEW_NODES: usize = 256;

/// Prefers a node where the allocation has not failed, then one that no fleet drain is going to drain, then
/// the fewest allocations of the group, then the most free memory.
///
/// Its cost does not grow with the number of nodes, as long as the same share of them fits:
///
/// 1. If a constraint names a node, or a value that few nodes have, it looks only at those.
/// 2. Otherwise it checks each class of like nodes once, and walks the class from its emptiest node until one
///    with no allocation fits.
/// 3. Under a rule that tells nodes of one class apart, such as `distinct_property` on a host name, the nodes that
///    fail stay empty and gather at the start of the walk. It then samples the class from a random node on.
#[derive(Clone, Copy, Debug, Default)]
pub struct Spread;

impl Placer for Spread {
    fn place(&self, state: &State, request: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        Search::run(state, request).finish()
    }
}

/// How good a node is, by each field in turn. Least is best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    /// When an earlier try of this allocation last failed there.
    failed_at: Option<Timestamp>,
    is_to_be_drained: bool,
    allocs: u32,
    most_free_memory: Reverse<u64>,
}

/// When an earlier try of the allocation last failed on that node.
fn last_failure_on(request: &PlacementRequest<'_>, node: NodeId) -> Option<Timestamp> {
    let old = request.replacing?;
    if old.node == node && old.observed.status == ClientStatus::Failed {
        return Some(Timestamp::MAX);
    }
    old.attempts.iter().rfind(|attempt| attempt.node == node).map(|attempt| attempt.at)
}

/// The only nodes that a constraint allows.
struct Pinned<'a> {
    rule: &'a Constraint,
    nodes: Vec<NodeId>,
}

/// The nodes with that value, if they are few and no class stands for them.
fn few_nodes_with(state: &State, variable: &str, value: &str) -> Option<Vec<NodeId>> {
    match variable {
        "node.unique.id" => return Some(value.parse().into_iter().collect()),
        "node.unique.name" => return Some(state.nodes_named(value).map(|node| node.id).collect()),
        _ if state.is_uniform_in_classes(variable) => return None,
        _ => {}
    }
    let (count, nodes) = state.nodes_with_value(variable, value)?;
    (count <= FEW_NODES).then(|| nodes.collect())
}

fn pinned_nodes<'a>(state: &State, request: &PlacementRequest<'a>) -> Option<Pinned<'a>> {
    let pins = request.constraints().filter_map(|rule| {
        let (variable, value) = rule.pin()?;
        Some(Pinned { rule, nodes: few_nodes_with(state, variable, value)? })
    });
    pins.min_by_key(|pinned| pinned.nodes.len())
}

/// The nodes that share a `distinct_property` value with the allocation being replaced. They may be the only ones left.
fn nodes_with_same_value(state: &State, request: &PlacementRequest<'_>) -> Vec<NodeId> {
    let Some(old_node) = request.replacing.and_then(|old| state.node(old.node)) else { return Vec::new() };
    let rules = request.constraints().filter(|rule| rule.operator == Operator::DistinctProperty);
    let neighbours = rules.filter_map(|rule| {
        few_nodes_with(state, rule.variables().next()?, &rule.property(old_node.id, &old_node.profile)?)
    });
    neighbours.flatten().collect()
}

/// The same for the same request, so that a simulation repeats exactly.
fn random_node_id(state: &State, request: &PlacementRequest<'_>) -> NodeId {
    let seed = (&request.job.key, &request.group.name, request.index, state.index());
    let bits = BuildHasherDefault::<DefaultHasher>::new().hash_one(seed);
    NodeId(Uuid::from_u64_pair(bits, 0))
}

struct Search<'a> {
    state: &'a State,
    request: &'a PlacementRequest<'a>,
    best: Option<(Rank, Choice)>,
    failure: PlacementFailure,
    seen: BTreeSet<NodeId>,
    /// The classes whose walk was given up.
    unfinished: BTreeSet<ClassHash>,
}

impl<'a> Search<'a> {
    fn run(state: &'a State, request: &'a PlacementRequest<'a>) -> Self {
        let mut search = Self {
            state,
            request,
            best: None,
            failure: PlacementFailure::default(),
            seen: BTreeSet::new(),
            unfinished: BTreeSet::new(),
        };
        // The class indexes don't know of the capacity that the old allocation hands over.
        if let Some(old_node) = request.replacing.and_then(|old| state.node(old.node))
            && request.check(state, old_node).is_ok()
        {
            search.consider(old_node);
        }
        match pinned_nodes(state, request) {
            Some(pinned) => search.look_at_pinned(&pinned),
            None => {
                search.walk_classes();
                search.sample_unfinished_classes();
            }
        }
        search
    }

    fn look_at_pinned(&mut self, pinned: &Pinned<'_>) {
        let state = self.state;
        let mut allowed = 0;
        for node in pinned.nodes.iter().filter_map(|id| state.node(*id)) {
            self.consider(node);
            allowed +=
                u32::from(node.takes_work() && self.request.job.spec.runs_in(&node.profile.datacenter));
        }
        if self.best.is_some() {
            return;
        }
        for (_, class) in state.node_classes() {
            if let Some(sample) = class.by_free_memory().next().and_then(|(_, id)| state.node(id)) {
                self.count_available(class, sample);
            }
        }
        let others = self.failure.available.values().sum::<u32>().saturating_sub(allowed);
        self.failure.note(Infeasible::Rule(pinned.rule.to_string()), others);
    }

    fn count_available(&mut self, class: &NodeClassIndex, sample: &Node) {
        let datacenter = &sample.profile.datacenter;
        if self.request.job.spec.runs_in(datacenter) {
            *self.failure.available.entry(datacenter.clone()).or_default() += class.size();
        }
    }

    /// Whether no node with that much free memory or less can be better than the best so far.
    fn is_unbeatable(&self, is_to_be_drained: bool, memory: u64) -> bool {
        let best_left =
            Rank { failed_at: None, is_to_be_drained, allocs: 0, most_free_memory: Reverse(memory) };
        self.best.is_some_and(|(best, _)| best <= best_left)
    }

    fn walk_classes(&mut self) {
        let Self { state, request, .. } = *self;
        for (hash, class) in state.node_classes() {
            let Some((memory, emptiest)) = class.by_free_memory().next() else { continue };
            if self.is_unbeatable(false, memory) {
                continue;
            }
            let Some(sample) = state.node(emptiest) else { continue };
            self.count_available(class, sample);
            match request.check_class(state, sample) {
                Ok(()) => self.walk(hash, class, sample),
                Err(infeasible) => self.failure.note(infeasible, class.size()),
            }
        }
    }

    /// Walks both orders in step: once either runs out of capacity, every node that fits has been seen.
    fn walk(&mut self, hash: ClassHash, class: &NodeClassIndex, sample: &Node) {
        let need = self.request.group.resources();
        let mut is_short = false;
        let mut rejected = 0;
        let mut fitting = 0;
        for ((memory, first), (cpu, second)) in class.by_free_memory().zip(class.by_free_cpu()) {
            if memory < need.memory_mb || cpu < need.cpu {
                let resource = if memory < need.memory_mb { "memory" } else { "cpu" };
                let unseen = class.size() - rejected - fitting as u32;
                return self.failure.note(Infeasible::Exhausted(resource), unseen);
            }
            if self.is_unbeatable(sample.is_to_be_drained(), memory) || fitting >= CANDIDATES {
                return;
            }
            if rejected >= MOST_REJECTIONS && !is_short {
                if class.has_many_with_room(SHORT_WALK, need) {
                    self.unfinished.insert(hash);
                    return;
                }
                is_short = true;
            }
            for id in [first, second] {
                match self.consider_id(id) {
                    Some(true) => fitting += 1,
                    Some(false) => rejected += 1,
                    None => {}
                }
            }
        }
    }

    /// Whether a node fits, other than one that is only a last resort.
    fn has_good_node(&self) -> bool {
        self.best.is_some_and(|(best, _)| best.failed_at.is_none() && !best.is_to_be_drained)
    }

    fn has_good_node_without_alloc(&self) -> bool {
        self.has_good_node() && self.best.is_some_and(|(best, _)| best.allocs == 0)
    }

    /// It looks at every node of those classes before it gives up.
    fn sample_unfinished_classes(&mut self) {
        if self.unfinished.is_empty() || self.has_good_node_without_alloc() {
            return;
        }
        let Self { state, request, .. } = *self;
        for node in nodes_with_same_value(state, request).into_iter().filter_map(|id| state.node(id)) {
            // One that fails is counted with its class.
            if request.check(state, node).is_ok() {
                self.consider(node);
            }
        }
        if self.has_good_node_without_alloc() {
            return;
        }
        self.sample_from(random_node_id(state, request));
    }

    fn sample_from(&mut self, first: NodeId) {
        let need = self.request.group.resources();
        let mut lacking_memory = 0;
        let mut lacking_cpu = 0;
        let mut fitting = 0;
        for (id, class, free) in self.state.classed_nodes_from(first) {
            if !self.unfinished.contains(&class) {
                continue;
            }
            // In a cluster that is nearly full, this spares reading most of the nodes.
            if free.memory_mb < need.memory_mb && !self.seen.contains(&id) {
                lacking_memory += 1;
                continue;
            }
            if free.cpu < need.cpu && !self.seen.contains(&id) {
                lacking_cpu += 1;
                continue;
            }
            if self.consider_id(id) != Some(true) {
                continue;
            }
            fitting += 1;
            if fitting >= SAMPLES && self.has_good_node_without_alloc() {
                return;
            }
            if fitting >= CANDIDATES && self.has_good_node() {
                return;
            }
        }
        self.failure.note(Infeasible::Exhausted("memory"), lacking_memory);
        self.failure.note(Infeasible::Exhausted("cpu"), lacking_cpu);
    }

    fn consider_id(&mut self, id: NodeId) -> Option<bool> {
        if self.seen.contains(&id) {
            return None;
        }
        self.consider(self.state.node(id)?)
    }

    /// Whether the node fits, or `None` if it has been looked at before.
    fn consider(&mut self, node: &Node) -> Option<bool> {
        let Self { state, request, .. } = *self;
        if !self.seen.insert(node.id) {
            return None;
        }
        if let Err(infeasible) = request.check(state, node) {
            self.failure.note(infeasible, 1);
            return Some(false);
        }
        let allocs = state.tally(&request.job.key, &request.group.name).allocs_on(node.id)
            - u32::from(request.leaving_from() == Some(node.id));
        let free = request.room_on(state, node).memory_mb;
        let rank = Rank {
            failed_at: last_failure_on(request, node.id),
            is_to_be_drained: node.is_to_be_drained(),
            allocs,
            most_free_memory: Reverse(free),
        };
        if self.best.is_none_or(|(best, _)| rank < best) {
            // Thousandths of the node's memory that are free, less a whole node for each allocation there.
            let score = (free * 1000 / node.profile.capacity.memory_mb.max(1)) as i32
                - allocs.min(1000) as i32 * 1000;
            self.best = Some((rank, Choice { node: node.id, score }));
        }
        Some(true)
    }

    fn finish(self) -> Result<Choice, PlacementFailure> {
        self.best.map(|(_, choice)| choice).ok_or(PlacementFailure { allocs: 1, ..self.failure })
    }
}

#[cfg(all(test, feature = "testing"))]
mod tests {
    use super::*;
    use crate::{
        model::{JobKind, Operator},
        testing::{Cluster, key, spec},
    };

    #[test]
    fn the_nodes_looked_at_do_not_grow_with_the_fleet() {
        let looked_at = |nodes: usize, change: fn(&mut crate::model::JobSpec)| {
            let mut cluster = Cluster::default();
            cluster.add_nodes(nodes, 4);
            let mut job = spec(JobKind::Service, 0);
            change(&mut job);
            cluster.register("web", job);
            let job = cluster.state.job(&key("web")).unwrap();
            let request = PlacementRequest { job, group: &job.spec.groups[0], index: 0, replacing: None };
            let search = Search::run(&cluster.state, &request);
            (search.seen.len(), search.finish().is_ok())
        };
        let cases: [(fn(&mut crate::model::JobSpec), _); 5] = [
            (|_| {}, (1, true)),
            (|job| job.groups[0].tasks[0].resources.cpu = 9000, (0, false)),
            (|job| job.groups[0].tasks[0].resources.memory_mb = 9000, (0, false)),
            (|job| job.constraints.push(Constraint::new("${meta.gpu}", Operator::IsSet, "")), (0, false)),
            (
                |job| job.constraints.push(Constraint::new("${node.unique.name}", Operator::Equal, "node-7")),
                (1, true),
            ),
        ];
        for (change, expected) in cases {
            assert_eq!([looked_at(20, change), looked_at(200, change)], [expected; 2]);
        }
    }
}
