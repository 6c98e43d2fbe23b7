//! Builds a state from stored records.
//!
//! Allocations are most of them, so their indexes are built a job and a node at a time. [`State::indexes_are_sound`]
//! checks that this gives the same as adding them one by one.

use std::{collections::HashMap, panic::resume_unwind, sync::Arc, thread};

use foldhash::fast::RandomState;

use super::{
    TopicIndexes,
    multi::IndexOp,
    tally::{AllocOnNode, JobTally, NodeCondition, NodeTally},
};
use crate::model::{
    Alloc, AllocId, DEFAULT_NAMESPACE, Index, JobKey, Labels, Namespace, Node, NodeId, Record, State,
    collections::Table,
};

/// With this many allocations, loading uses a second thread.
const WORTH_A_THREAD: usize = 2000;

type Allocs = [(AllocId, Arc<Alloc>)];

/// Runs `own` on this thread, and `other` beside it if that is worth it and a thread can be had.
fn both<T: Send>(allocs: &Allocs, own: impl FnOnce(), other: impl Fn() -> T + Sync) -> T {
    thread::scope(|scope| {
        let is_worth_a_thread = allocs.len() >= WORTH_A_THREAD;
        let helper = is_worth_a_thread.then(|| thread::Builder::new().spawn_scoped(scope, &other));
        own();
        match helper {
            Some(Ok(helper)) => helper.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Some(Err(_)) | None => other(),
        }
    })
}

fn total_by_job(allocs: &Allocs, nodes: &[Arc<Node>]) -> Table<JobKey, Arc<JobTally>> {
    let conditions: HashMap<NodeId, NodeCondition, RandomState> =
        nodes.iter().map(|node| (node.id, NodeCondition::of(Some(node)))).collect();
    // Sorting by the template's address reads no template, and so misses no cache.
    let mut by_template: Vec<_> =
        allocs.iter().map(|(_, alloc)| (Arc::as_ptr(&alloc.template), &**alloc)).collect();
    by_template.sort_unstable_by_key(|(address, _)| *address);
    let mut by_job: HashMap<&JobKey, Vec<&[_]>, RandomState> = HashMap::default();
    for alike in by_template.chunk_by(|one, other| one.0 == other.0) {
        by_job.entry(&alike[0].1.job).or_default().push(alike);
    }
    let totals = by_job.into_iter().map(|(job, parts)| {
        let allocs = parts.into_iter().flatten().map(|(_, alloc)| AllocOnNode {
            alloc,
            node: conditions.get(&alloc.node).copied().unwrap_or_default(),
        });
        (job.clone(), JobTally::of(&mut allocs.collect::<Vec<_>>()).into())
    });
    totals.collect()
}

fn total_by_node(allocs: &Allocs) -> Table<NodeId, Arc<NodeTally>> {
    let mut by_node: Vec<(NodeId, &Alloc)> = allocs.iter().map(|(_, alloc)| (alloc.node, &**alloc)).collect();
    by_node.sort_unstable_by_key(|(node, _)| *node);
    let totals = by_node.chunk_by(|one, other| one.0 == other.0).map(|on_node| {
        let allocs: Vec<&Alloc> = on_node.iter().map(|(_, alloc)| *alloc).collect();
        (on_node[0].0, NodeTally::of(&allocs).into())
    });
    totals.collect()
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
                Record::Alloc(alloc) => {
                    state.derived.gc.load_alloc(&alloc);
                    state.derived.host.index_alloc(&alloc, IndexOp::Insert);
                    allocs.push((alloc.id, alloc));
                }
                _ => others.push(record),
            }
        }
        state.derived.by_job =
            both(&allocs, || state.load_nodes(&nodes, &allocs), || total_by_job(&allocs, &nodes));
        state.allocs = allocs.into_iter().collect();
        // These need the totals: whether an evaluation may be collected, say, depends on its allocations.
        for record in others {
            state.insert(record);
        }
        state
    }

    fn load_nodes(&mut self, nodes: &[Arc<Node>], allocs: &Allocs) {
        self.nodes = nodes.iter().map(|node| (node.id, node.clone())).collect();
        self.derived.by_node = total_by_node(allocs);
        for node in nodes {
            self.derived.index_node(node.id, None, Some(node));
            self.index_for_gc(&Record::Node(node.clone()));
        }
        self.classify_all_nodes();
    }
}
