//! Builds a state from stored records.
//!
//! Allocations are most of them, so their indexes are built a job and a node at a time. [`State::indexes_are_sound`]
//! checks that this gives the same as adding them one by one.

use std::{collections::HashMap, hash::Hash, panic::resume_unwind, sync::Arc, thread};

use foldhash::fast::RandomState;

use super::{
    TopicIndexes,
    multi::IndexOp,
    tally::{AllocOnNode, JobTally, NodeCondition, NodeTally},
};
use crate::model::{
    Alloc, DEFAULT_NAMESPACE, Index, JobKey, Labels, Namespace, Node, NodeId, Record, State,
    collections::Table,
};

/// With this many allocations, loading uses a second thread.
const WORTH_A_THREAD: usize = 2000;

fn grouped<'a, K: Eq + Hash>(
    allocs: &'a [Arc<Alloc>],
    key: impl Fn(&'a Alloc) -> K,
) -> impl Iterator<Item = (K, Vec<&'a Alloc>)> {
    let mut groups: HashMap<K, Vec<&Alloc>, RandomState> = HashMap::default();
    for alloc in allocs {
        groups.entry(key(alloc)).or_default().push(alloc);
    }
    groups.into_iter()
}

fn total_by_job(allocs: &[Arc<Alloc>], nodes: &[Arc<Node>]) -> Table<JobKey, Arc<JobTally>> {
    let conditions: HashMap<NodeId, NodeCondition, RandomState> =
        nodes.iter().map(|node| (node.id, NodeCondition::of(Some(node)))).collect();
    let on_node =
        |alloc| AllocOnNode { alloc, node: conditions.get(&alloc.node).copied().unwrap_or_default() };
    let total = |allocs: Vec<_>| JobTally::of(&mut allocs.into_iter().map(on_node).collect::<Vec<_>>());
    grouped(allocs, |alloc| &alloc.job).map(|(job, allocs)| (job.clone(), total(allocs).into())).collect()
}

impl State {
    /// The state that holds `records`, as of `index`. They may come in any order, and each key comes once.
    /// An empty store has index 0.
    pub fn load(index: Index, records: impl IntoIterator<Item = Record>) -> Self {
        let index = index.max(1);
        let mut state =
            Self { index, touched: TopicIndexes::all_at(index), loaded_at: index, ..Self::default() };
        state.insert(Record::Namespace(Arc::new(Namespace {
            name: DEFAULT_NAMESPACE.into(),
            description: "Default shared namespace".into(),
            meta: Labels::new(),
            create_index: 1,
            modify_index: 1,
        })));
        let mut nodes = Vec::new();
        let mut allocs = Vec::new();
        let mut others = Vec::new();
        for record in records {
            state.last_write = state.last_write.max(record.last_write());
            match record {
                Record::Node(node) => nodes.push(node),
                Record::Alloc(alloc) => allocs.push(alloc),
                _ => others.push(record),
            }
        }
        state.load_nodes_and_allocs(nodes, allocs);
        // Each needs what is there by now: whether an evaluation may be collected, say, depends on its allocations.
        for record in others {
            state.insert(record);
        }
        state
    }

    fn load_nodes_and_allocs(&mut self, nodes: Vec<Arc<Node>>, allocs: Vec<Arc<Alloc>>) {
        self.derived.by_job = thread::scope(|scope| {
            let total_jobs = || total_by_job(&allocs, &nodes);
            let helper = if allocs.len() >= WORTH_A_THREAD {
                thread::Builder::new().spawn_scoped(scope, total_jobs).ok()
            } else {
                None
            };
            let by_node = grouped(&allocs, |alloc| alloc.node);
            let by_node = by_node.map(|(node, allocs)| (node, NodeTally::of(&allocs).into())).collect();
            self.load_nodes(&nodes, by_node);
            for alloc in &allocs {
                self.derived.gc.load_alloc(alloc);
                self.derived.host.index_alloc(alloc, IndexOp::Insert);
            }
            match helper {
                Some(helper) => helper.join().unwrap_or_else(|panic| resume_unwind(panic)),
                None => total_jobs(),
            }
        });
        self.allocs = allocs.into_iter().map(|alloc| (alloc.id, alloc)).collect();
    }

    fn load_nodes(&mut self, nodes: &[Arc<Node>], by_node: Table<NodeId, Arc<NodeTally>>) {
        self.nodes = nodes.iter().map(|node| (node.id, node.clone())).collect();
        self.derived.by_node = by_node;
        for node in nodes {
            self.derived.index_node(node.id, None, Some(node));
            self.index_for_gc(&Record::Node(node.clone()));
        }
        self.classify_all_nodes();
    }
}
