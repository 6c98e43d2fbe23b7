//! The built-in placer.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use super::feasibility::{Choice, Infeasible, PlacementRequest, Placer};
use crate::model::{
    ClientStatus, Constraint, Node, NodeClassIndex, NodeId, PlacementFailure, State, Timestamp,
};

/// How many nodes that fit are compared in a class before the best of them is taken.
const CANDIDATES: usize = 32;

/// Prefers a node where the allocation has not failed, then one that no fleet drain is going to drain, then
/// the fewest allocations of the group, then the most free memory.
///
/// It checks each class of like nodes once, and walks a class from its emptiest node only until one
/// with no allocation fits, so the cost follows the number of classes and not of nodes.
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

/// The only nodes that a constraint on a node's ID or name allows.
struct Pinned<'a> {
    rule: &'a Constraint,
    nodes: Vec<&'a Arc<Node>>,
}

fn pinned_nodes<'a>(state: &'a State, request: &PlacementRequest<'a>) -> Option<Pinned<'a>> {
    for rule in request.constraints() {
        if let Some(id) = rule.pins("node.unique.id") {
            let node = id.parse().ok().and_then(|id| state.node(id));
            return Some(Pinned { rule, nodes: node.into_iter().collect() });
        }
        if let Some(name) = rule.pins("node.unique.name") {
            return Some(Pinned { rule, nodes: state.nodes_named(name).collect() });
        }
    }
    None
}

struct Search<'a> {
    state: &'a State,
    request: &'a PlacementRequest<'a>,
    best: Option<(Rank, Choice)>,
    failure: PlacementFailure,
    seen: BTreeSet<NodeId>,
}

impl<'a> Search<'a> {
    fn run(state: &'a State, request: &'a PlacementRequest<'a>) -> Self {
        let mut search =
            Self { state, request, best: None, failure: PlacementFailure::default(), seen: BTreeSet::new() };
        let pinned = pinned_nodes(state, request);
        // The class indexes don't know of the capacity that the old allocation hands over.
        if let Some(old_node) = request.replacing.and_then(|old| state.node(old.node))
            && request.check(state, old_node).is_ok()
        {
            search.consider(old_node);
        }
        if let Some(pinned) = &pinned {
            for node in &pinned.nodes {
                search.consider(node);
            }
        }
        for class in state.node_classes() {
            let Some(sample) = class.by_free_memory().next().and_then(|(_, id)| state.node(id)) else {
                continue;
            };
            let verdict =
                request.check_class_rules(sample).and_then(|()| request.check_plugins(state, sample));
            if verdict != Err(Infeasible::Datacenter) {
                *search.failure.available.entry(sample.profile.datacenter.clone()).or_default() +=
                    class.size();
            }
            if pinned.is_some() {
                continue;
            }
            match verdict {
                Ok(()) => search.walk(class, sample),
                Err(infeasible) => search.failure.note(infeasible, class.size()),
            }
        }
        if let Some(pinned) = pinned {
            let named = pinned.nodes.iter().filter(|node| node.takes_work()).count() as u32;
            let others = search.failure.available.values().sum::<u32>().saturating_sub(named);
            search.failure.note(Infeasible::Rule(pinned.rule.to_string()), others);
        }
        search
    }

    /// Walks both orders in step: once either runs out of capacity, every node that fits has been seen.
    fn walk(&mut self, class: &NodeClassIndex, sample: &Node) {
        let is_to_be_drained = sample.is_to_be_drained();
        let need = self.request.group.resources();
        let mut visited = 0;
        let mut fitting = 0;
        for ((memory, first), (cpu, second)) in class.by_free_memory().zip(class.by_free_cpu()) {
            if memory < need.memory_mb || cpu < need.cpu {
                let resource = if memory < need.memory_mb { "memory" } else { "cpu" };
                return self.failure.note(Infeasible::Exhausted(resource), class.size() - visited);
            }
            let best_left =
                Rank { failed_at: None, is_to_be_drained, allocs: 0, most_free_memory: Reverse(memory) };
            let is_unbeatable = self.best.is_some_and(|(best, _)| best <= best_left);
            if is_unbeatable || fitting >= CANDIDATES {
                return;
            }
            for node in [first, second].into_iter().filter_map(|id| self.state.node(id)) {
                if let Some(fits) = self.consider(node) {
                    visited += 1;
                    fitting += usize::from(fits);
                }
            }
        }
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
