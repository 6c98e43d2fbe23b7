//! The writer, on the memory back end, so that no disk is measured.

use std::sync::Arc;

use criterion::Criterion;
use tokio::{runtime::Runtime, task::JoinSet};
use unmoor_actors::{Backend, Memory, Store, SystemClock, Writer};
use unmoor_state::{liveness::*, model::*, testing::*};

use crate::bench;

const GROUP: usize = 100;

fn open(fleet: &Cluster) -> (Runtime, Store) {
    let mut memory = Memory::default();
    let writes: Vec<_> = fleet.state.records().map(|record| (record.key(), Some(record))).collect();
    memory.commit(fleet.state.index(), &writes).unwrap();
    let (writer, store) =
        Writer::open(Box::new(memory), Arc::new(SystemClock), IdSource::new(2), 1024).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.spawn(writer.run_as_task(async || {}));
    (runtime, store)
}

pub fn load(criterion: &mut Criterion, fleet: &Cluster) {
    bench(criterion, "load", fleet.state.node_count(), || State::load(1, fleet.state.records()));
}

/// A hundred nodes report at once.
pub fn group_commit(criterion: &mut Criterion, fleet: &Cluster) {
    let (runtime, store) = open(fleet);
    let mut is_healthy = true;
    bench(criterion, "commit/100-reports", fleet.state.node_count(), || {
        is_healthy = !is_healthy;
        let reports =
            fleet.state.allocs(..).take(GROUP).map(|it| report(it, ClientStatus::Running, Some(is_healthy)));
        runtime.block_on(store.submit_all(reports.collect())).unwrap()
    });
}

/// Every node is watched by a blocking query, and one of them changes.
pub fn wake_up(criterion: &mut Criterion, fleet: &Cluster) {
    let (runtime, store) = open(fleet);
    let mut waiters = JoinSet::new();
    let mut eligible = true;
    let mut ids = fleet.state.nodes(..).map(|node| node.id);
    let node = ids.next().unwrap();
    for topic in ids.map(Topic::Node) {
        let store = store.clone();
        waiters.spawn_on(async move { store.changed(&topic, Index::MAX).await }, runtime.handle());
    }
    bench(criterion, "wake-up", fleet.state.node_count(), || {
        eligible = !eligible;
        let topic = Topic::Node(node);
        let woken = store.changed(&topic, store.snapshot().index());
        runtime.block_on(async {
            tokio::join!(woken, store.submit(NodeCommand::SetEligibility { node, eligible }))
        })
    });
}
