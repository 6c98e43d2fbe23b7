//! What a drain costs the writer, the actors and the blocked queries, in a fleet and in ten times that.

use std::{future::poll_fn, pin::pin};

use tokio::task::JoinSet;

use crate::rig::*;

#[derive(Debug, PartialEq)]
struct Cost {
    commits: usize,
    passes: u64,
    /// Of the queries of nodes that have no part in it.
    wake_ups: usize,
}

/// Ten copies leave a node one at a time, beside `others` nodes that are full.
async fn chain(others: usize) -> (Cost, u64) {
    let (mut rig, mut full) = (Rig::new(), Vec::new());
    for number in 0..others {
        full.push(rig.add_node(1).await);
        rig.start(&format!("other-{number}"), spec(Service, 1)).await;
    }
    let node = rig.add_node(10).await;
    rig.start("web", spec(Service, 10)).await;
    rig.add_node(10).await;
    let (polls, mut queries) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
    for topic in full.into_iter().map(Topic::Assignments) {
        let (store, polls) = (rig.context.store.clone(), polls.clone());
        queries.spawn_local(async move {
            let mut query = pin!(store.changed(&topic, store.snapshot().index()));
            poll_fn(|context| (polls.fetch_add(1, SeqCst), query.as_mut().poll(context)).1).await
        });
    }
    pass(MS).await;
    let totals = || Cost {
        commits: rig.disk.commits.load(SeqCst),
        passes: [ActorKind::DrainWatcher, ActorKind::JobWatcher, ActorKind::Scheduler]
            .map(|role| rig.actor(role).passes)
            .iter()
            .sum(),
        wake_ups: polls.load(SeqCst),
    };
    let (before, visited) = (totals(), visits());
    rig.run(drain(node, Deadline::Never)).await;
    while rig.state().node(node).unwrap().drain.is_some() {
        for alloc in rig.state().allocs_of(&key("web")).filter(|alloc| !alloc.has_ended()) {
            match (alloc.desired.stop, alloc.observed.healthy) {
                (Some(_), _) => rig.run(report(alloc, ClientStatus::Complete, None)).await,
                (None, None) => rig.run(report(alloc, ClientStatus::Running, Some(true))).await,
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
        let [(small, few), (large, many)] = [chain(5).await, chain(50).await];
        // For each copy a move and two reports, and the drain's start and end.
        assert!(small.commits <= 32 && small.wake_ups == 0, "{small:?}");
        assert!(large.commits <= 32 && large.wake_ups == 0, "{large:?}");
        assert!(
            large.passes <= small.passes * 5 / 4 && many <= few * 5 / 4,
            "{small:?} {few}, {large:?} {many}"
        );
    });
}
