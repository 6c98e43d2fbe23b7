//! What a drain costs the writer, the actors and the blocked queries, in a fleet and in ten times that.

use std::{future::poll_fn, pin::pin};

use tokio::task::JoinSet;

use crate::test_engine::*;

#[derive(Debug, PartialEq)]
struct Cost {
    commits: usize,
    passes: u64,
    /// Of the queries of nodes that have no part in it.
    wake_ups: usize,
}

/// Ten allocations leave a node one at a time, beside `others` nodes that are full.
async fn drain_cost(others: usize) -> (Cost, u64) {
    let mut engine = TestEngine::new();
    let mut full = Vec::new();
    for number in 0..others {
        full.push(engine.add_node(1).await);
        engine.start(&format!("other-{number}"), spec(Service, 1)).await;
    }
    let node = engine.add_node(10).await;
    engine.start("web", spec(Service, 10)).await;
    engine.add_node(10).await;
    let polls = Arc::new(AtomicUsize::new(0));
    let mut queries = JoinSet::new();
    for topic in full.into_iter().map(Topic::Assignments) {
        let store = engine.context.store.clone();
        let polls = polls.clone();
        queries.spawn_local(async move {
            let mut query = pin!(store.changed(&topic, store.snapshot().index()));
            poll_fn(|context| {
                polls.fetch_add(1, SeqCst);
                query.as_mut().poll(context)
            })
            .await
        });
    }
    advance(MS).await;
    let totals = || Cost {
        commits: engine.disk.commits.load(SeqCst),
        passes: [watchers::node_drain::NAME, watchers::job::NAME, watchers::scheduler::NAME]
            .map(|actor| engine.actor(actor).passes)
            .iter()
            .sum(),
        wake_ups: polls.load(SeqCst),
    };
    let before = totals();
    let visited = visits();
    engine.run(drain(node, Deadline::Never)).await;
    while engine.state().node(node).unwrap().drain.is_some() {
        for alloc in engine.state().allocs_of(&key("web")).filter(|alloc| !alloc.has_ended()) {
            match (alloc.desired.stop, alloc.observed.healthy) {
                (Some(_), _) => engine.run(report(alloc, ClientStatus::Complete, None)).await,
                (None, None) => engine.run(report(alloc, ClientStatus::Running, Some(true))).await,
                _ => {}
            }
        }
    }
    let after = totals();
    let cost = Cost {
        commits: after.commits - before.commits,
        passes: after.passes - before.passes,
        wake_ups: after.wake_ups - before.wake_ups,
    };
    (cost, visits() - visited)
}

#[test]
fn a_drain_costs_three_commits_a_move_and_wakes_no_bystander() {
    paused(async {
        let [(small, few), (large, many)] = [drain_cost(5).await, drain_cost(50).await];
        // For each allocation a move and two reports, and the drain's start and end.
        assert!(small.commits <= 32 && small.wake_ups == 0, "{small:?}");
        assert!(large.commits <= 32 && large.wake_ups == 0, "{large:?}");
        assert!(
            large.passes <= small.passes * 5 / 4 && many <= few * 5 / 4,
            "{small:?} {few}, {large:?} {many}"
        );
    });
}
