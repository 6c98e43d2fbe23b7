//! Builds a state from stored records.

use std::{collections::HashMap, hash::Hash, sync::Arc, thread};

use super::{
    Derived,
    multi::{IndexOp, edit},
    tally::{AllocOnNode, JobTally, NodeCondition, NodeTally},
};
use crate::model::{Alloc, DEFAULT_NAMESPACE, Index, Labels, Namespace, NodeId, Record, State};

/// With this many allocations, loading uses a second thread.
const WORTH_A_THREAD: usize = 2000;

fn grouped<'a, K: Eq + Hash>(
    allocs: &'a [Arc<Alloc>],
    key: impl Fn(&'a Alloc) -> K,
) -> HashMap<K, Vec<&'a Alloc>> {
    let mut groups: HashMap<K, Vec<&Alloc>> = HashMap::new();
    for alloc in allocs {
        groups.entry(key(alloc)).or_default().push(alloc);
    }
    groups
}

impl State {
    /// The state that holds `records`, as of `index`. They may come in any order, and each key comes once.
    /// An empty store has index 0.
    pub fn load(index: Index, records: impl IntoIterator<Item = Record>) -> Self {
        let index = index.max(1);
        let mut state = Self { index, touched_floor: index, loaded_at: index, ..Self::default() };
        state.insert(Record::Namespace(Arc::new(Namespace {
            name: DEFAULT_NAMESPACE.into(),
            description: "Default shared namespace".into(),
            meta: Labels::new(),
            create_index: 1,
            modify_index: 1,
        })));
        let mut allocs = Vec::new();
        let mut evals = Vec::new();
        for record in records {
            state.last_write = state.last_write.max(record.last_write());
            match record {
                Record::Alloc(alloc) => allocs.push(alloc),
                Record::Eval(_) => evals.push(record),
                _ => state.insert(record),
            }
        }
        state.load_allocs(allocs);
        // Whether an evaluation may be collected depends on its allocations.
        for eval in evals {
            state.insert(eval);
        }
        state
    }

    /// Totals them a job and a node at a time. In the order of their IDs, nearly every step would miss the cache.
    fn load_allocs(&mut self, allocs: Vec<Arc<Alloc>>) {
        let Self {
            derived: Derived { by_job, by_node, node_classes, gc, host, .. },
            nodes,
            allocs: table,
            ..
        } = self;
        let nodes = &*nodes;
        let allocs = &allocs;
        let mut total_jobs = || {
            let conditions: HashMap<NodeId, NodeCondition> =
                nodes.values().map(|node| (node.id, NodeCondition::of(Some(node)))).collect();
            for (job, allocs) in grouped(allocs, |alloc| &alloc.job) {
                edit(by_job, job, JobTally::is_empty, |tally| {
                    for alloc in allocs {
                        let node = conditions.get(&alloc.node).copied().unwrap_or_default();
                        tally.update_alloc(&alloc.group, None, Some(AllocOnNode { alloc, node }));
                    }
                });
            }
        };
        let mut total_nodes_and_store = || {
            for (id, allocs) in grouped(allocs, |alloc| alloc.node) {
                let mut tally = NodeTally::default();
                for alloc in allocs {
                    tally.update(None, Some(alloc));
                }
                if let Some(node) = nodes.get(&id) {
                    node_classes.update_use(node, tally.used);
                }
                by_node.insert(id, tally);
            }
            for alloc in allocs {
                gc.load_alloc(alloc);
                host.index_alloc(alloc, IndexOp::Insert);
                table.insert(alloc.id, alloc.clone());
            }
        };
        let are_jobs_totalled = thread::scope(|scope| {
            let helper = (allocs.len() >= WORTH_A_THREAD)
                .then(|| thread::Builder::new().spawn_scoped(scope, &mut total_jobs));
            total_nodes_and_store();
            helper.is_some_and(|helper| helper.is_ok())
        });
        if !are_jobs_totalled {
            total_jobs();
        }
    }
}
