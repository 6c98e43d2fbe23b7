//! Who is marked down, and when.

use NodeStatus::{Disconnected, Down, Ready};

use crate::test_engine::*;

async fn fleet(size: usize, change: impl FnOnce(&mut Settings)) -> (TestEngine, Vec<NodeId>) {
    let mut settings = Settings::default();
    change(&mut settings);
    let mut engine = TestEngine::with(settings, Arc::new(Spread));
    let mut nodes = Vec::new();
    advance(MS).await;
    for _ in 0..size {
        nodes.push(engine.add_node(1).await);
    }
    engine.start("web", spec(Service, size as u32)).await;
    (engine, nodes)
}

/// Lets that many seconds pass, in which only these nodes send heartbeats.
async fn send_heartbeats(engine: &TestEngine, nodes: &[NodeId], seconds: u64) {
    for _ in 0..seconds {
        for node in nodes {
            engine.context.nodes.heartbeat(*node).await.unwrap();
        }
        advance(secs(1)).await;
    }
}

fn count(engine: &TestEngine, status: NodeStatus) -> usize {
    engine.state().nodes(..).filter(|node| node.status == status).count()
}

#[test]
fn a_node_is_down_one_ttl_and_grace_after_its_last_heartbeat() {
    paused(async {
        let (engine, nodes) = fleet(1, |_| {}).await;
        let commits = engine.disk.commits.load(SeqCst);
        send_heartbeats(&engine, &nodes, 60).await;
        assert_eq!(engine.disk.commits.load(SeqCst), commits, "heartbeats are not stored");
        assert_eq!(engine.context.nodes.heartbeat(nodes[0]).await.unwrap().ttl, secs(10));
        advance(secs(20) - MS).await;
        assert_eq!(engine.status(nodes[0]), Ready);
        advance(2 * MS).await;
        assert_eq!(engine.status(nodes[0]), Down);

        assert_eq!(engine.context.nodes.heartbeat(nodes[0]).await.unwrap().status, Ready);
        advance(secs(20) + MS).await;
        assert_eq!(engine.status(nodes[0]), Down, "a node that came back is watched again");
    });
}

#[test]
fn the_ttl_grows_with_the_fleet() {
    assert_eq!(
        [10, 10_000, 30_000].map(|nodes| HeartbeatSettings::default().ttl(nodes)),
        [secs(10), secs(10), secs(30)]
    );
}

#[test]
fn after_a_restart_nodes_get_the_failover_ttl_until_their_first_heartbeat() {
    paused(async {
        let (engine, nodes) = fleet(3, |settings| settings.heartbeat.failover_ttl = secs(45)).await;
        let engine = engine.restart();
        send_heartbeats(&engine, &nodes[2..], 12).await;
        send_heartbeats(&engine, &nodes[1..], 1).await;
        send_heartbeats(&engine, &nodes[2..], 20).await;
        assert_eq!([0, 1, 2].map(|at| engine.status(nodes[at])), [Ready, Down, Ready]);
        send_heartbeats(&engine, &nodes[2..], 11).await;
        assert_eq!(engine.status(nodes[0]), Ready);
        send_heartbeats(&engine, &nodes[2..], 2).await;
        assert_eq!([0, 2].map(|at| engine.status(nodes[at])), [Down, Ready]);
    });
}

#[test]
fn time_in_which_the_server_was_frozen_is_not_held_against_nodes() {
    paused(async {
        let (engine, nodes) = fleet(2, |_| {}).await;
        send_heartbeats(&engine, &nodes, 5).await;
        tokio::time::advance(HOUR).await;
        advance(secs(5)).await;
        assert_eq!(count(&engine, Ready), 2);
        send_heartbeats(&engine, &nodes[1..], 15).await;
        assert_eq!([0, 1].map(|at| engine.status(nodes[at])), [Down, Ready], "a dead node is still found");
    });
}

#[test]
fn the_brake_trips_for_most_of_a_datacenter_but_not_for_a_few() {
    for (silent, expected) in [(1, (1, 0)), (11, (11, 0)), (12, (0, 12))] {
        paused(async {
            let (engine, nodes) = fleet(20, |_| {}).await;
            send_heartbeats(&engine, &nodes[silent..], 30).await;
            assert_eq!((count(&engine, Down), count(&engine, Disconnected)), expected, "{silent} silent");
        });
    }
}

#[test]
fn after_its_hold_the_brake_lets_go_one_node_at_a_time() {
    paused(async {
        let (engine, nodes) = fleet(10, |_| {}).await;
        send_heartbeats(&engine, &nodes[8..], 139).await;
        assert_eq!(count(&engine, Down), 0);
        send_heartbeats(&engine, &nodes[8..], 5).await;
        assert_eq!(count(&engine, Down), 5);
        assert_eq!(engine.context.nodes.release_brake(Some("elsewhere"), &Default::default()).await, Ok(0));
        engine.context.nodes.release_brake(None, &Default::default()).await.unwrap();
        assert_eq!(count(&engine, Down), 8);
    });
}

#[test]
fn while_no_node_is_connected_the_brake_holds_and_then_each_gets_a_full_period() {
    paused(async {
        let (engine, nodes) = fleet(10, |_| {}).await;
        advance(secs(600)).await;
        assert_eq!(count(&engine, Disconnected), 10);
        send_heartbeats(&engine, &nodes[..1], 18).await;
        assert_eq!(count(&engine, Down), 0);
        for alloc in engine.active("web") {
            engine.context.nodes.heartbeat(alloc.node).await.unwrap();
            engine.run(report(&alloc, ClientStatus::Running, Some(true))).await;
        }
        send_heartbeats(&engine, &nodes, 60).await;
        assert_eq!(
            (count(&engine, Ready), engine.state().allocs(..).count(), engine.active("web").len()),
            (10, 10, 10)
        );
    });
}

#[test]
fn with_the_brake_off_a_silent_fleet_is_down() {
    paused(async {
        let (engine, _) = fleet(10, |settings| settings.brake.enabled = false).await;
        advance(secs(21)).await;
        assert_eq!(count(&engine, Down), 10);
    });
}

#[test]
fn an_expiry_that_may_have_been_stored_renews_no_lease() {
    paused(async {
        let (engine, nodes) = fleet(1, |_| {}).await;
        *engine.disk.fault.lock().unwrap() = DiskFault::FailsAfterWrite;
        advance(secs(21)).await;
        assert!(matches!(engine.context.nodes.heartbeat(nodes[0]).await, Err(SubmitError::Unavailable(_))));
        *engine.disk.fault.lock().unwrap() = DiskFault::None;
        assert_eq!(engine.context.nodes.heartbeat(nodes[0]).await.unwrap().status, Ready);
        assert!(engine.state().allocs(..).any(|alloc| alloc.observed.status == ClientStatus::Lost));
    });
}
