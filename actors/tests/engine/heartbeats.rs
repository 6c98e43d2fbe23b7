//! Who is marked down, and when.

use NodeStatus::{Disconnected, Down, Ready};

use crate::rig::*;

async fn fleet(size: usize, change: impl FnOnce(&mut Settings)) -> (Rig, Vec<NodeId>) {
    let mut settings = Settings::default();
    change(&mut settings);
    let (mut rig, mut nodes) = (Rig::with(settings, Arc::new(Spread)), Vec::new());
    pass(MS).await;
    for _ in 0..size {
        nodes.push(rig.add_node(1).await);
    }
    rig.start("web", spec(Service, size as u32)).await;
    (rig, nodes)
}

/// Lets that many seconds pass, in which only these nodes are heard.
async fn hear(rig: &Rig, nodes: &[NodeId], seconds: u64) {
    for _ in 0..seconds {
        for node in nodes {
            rig.context.heartbeat(*node).await.unwrap();
        }
        pass(secs(1)).await;
    }
}

fn count(rig: &Rig, status: NodeStatus) -> usize {
    rig.state().nodes(..).filter(|node| node.status == status).count()
}

#[test]
fn a_node_is_down_one_ttl_and_grace_after_its_last_heartbeat() {
    paused(async {
        let (rig, nodes) = fleet(1, |_| {}).await;
        let commits = rig.disk.commits.load(SeqCst);
        hear(&rig, &nodes, 60).await;
        assert_eq!(rig.disk.commits.load(SeqCst), commits, "heartbeats are not stored");
        assert_eq!(rig.context.heartbeat(nodes[0]).await.unwrap().ttl, secs(10));
        pass(secs(20) - MS).await;
        assert_eq!(rig.status(nodes[0]), Ready);
        pass(2 * MS).await;
        assert_eq!(rig.status(nodes[0]), Down);

        assert_eq!(rig.context.heartbeat(nodes[0]).await.unwrap().status, Ready);
        pass(secs(20) + MS).await;
        assert_eq!(rig.status(nodes[0]), Down, "a node that came back is watched again");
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
fn after_a_restart_nodes_get_the_failover_ttl_until_they_are_heard() {
    paused(async {
        let (rig, nodes) = fleet(3, |settings| settings.heartbeat.failover_ttl = secs(45)).await;
        let rig = rig.restart();
        hear(&rig, &nodes[2..], 12).await;
        hear(&rig, &nodes[1..], 1).await;
        hear(&rig, &nodes[2..], 20).await;
        assert_eq!([0, 1, 2].map(|at| rig.status(nodes[at])), [Ready, Down, Ready]);
        hear(&rig, &nodes[2..], 11).await;
        assert_eq!(rig.status(nodes[0]), Ready);
        hear(&rig, &nodes[2..], 2).await;
        assert_eq!([0, 2].map(|at| rig.status(nodes[at])), [Down, Ready]);
    });
}

#[test]
fn time_in_which_the_server_was_frozen_is_not_held_against_nodes() {
    paused(async {
        let (rig, nodes) = fleet(2, |_| {}).await;
        hear(&rig, &nodes, 5).await;
        tokio::time::advance(HOUR).await;
        pass(secs(5)).await;
        assert_eq!(count(&rig, Ready), 2);
        hear(&rig, &nodes[1..], 15).await;
        assert_eq!([0, 1].map(|at| rig.status(nodes[at])), [Down, Ready], "a dead node is still found");
    });
}

#[test]
fn the_brake_trips_for_most_of_a_datacenter_but_not_for_a_few() {
    for (silent, expected) in [(1, (1, 0)), (11, (11, 0)), (12, (0, 12))] {
        paused(async {
            let (rig, nodes) = fleet(20, |_| {}).await;
            hear(&rig, &nodes[silent..], 30).await;
            assert_eq!((count(&rig, Down), count(&rig, Disconnected)), expected, "{silent} silent");
        });
    }
}

#[test]
fn after_its_hold_the_brake_lets_go_one_node_at_a_time() {
    paused(async {
        let (rig, nodes) = fleet(10, |_| {}).await;
        hear(&rig, &nodes[8..], 139).await;
        assert_eq!(count(&rig, Down), 0);
        hear(&rig, &nodes[8..], 5).await;
        assert_eq!(count(&rig, Down), 5);
        assert_eq!(rig.context.release_brake(Some("elsewhere")).await, Ok(0));
        rig.context.release_brake(None).await.unwrap();
        assert_eq!(count(&rig, Down), 8);
    });
}

#[test]
fn while_no_node_is_heard_the_brake_holds_and_then_each_gets_a_full_period() {
    paused(async {
        let (rig, nodes) = fleet(10, |_| {}).await;
        pass(secs(600)).await;
        assert_eq!(count(&rig, Disconnected), 10);
        hear(&rig, &nodes[..1], 18).await;
        assert_eq!(count(&rig, Down), 0);
        for alloc in rig.active("web") {
            rig.context.heartbeat(alloc.node).await.unwrap();
            rig.run(report(&alloc, ClientStatus::Running, Some(true))).await;
        }
        hear(&rig, &nodes, 60).await;
        assert_eq!(
            (count(&rig, Ready), rig.state().allocs(..).count(), rig.active("web").len()),
            (10, 10, 10)
        );
    });
}

#[test]
fn with_the_brake_off_a_silent_fleet_is_down() {
    paused(async {
        let (rig, _) = fleet(10, |settings| settings.brake.enabled = false).await;
        pass(secs(21)).await;
        assert_eq!(count(&rig, Down), 10);
    });
}

#[test]
fn a_verdict_that_may_have_been_stored_renews_no_lease() {
    paused(async {
        let (rig, nodes) = fleet(1, |_| {}).await;
        *rig.disk.trouble.lock().unwrap() = Finding::Doubts;
        pass(secs(21)).await;
        assert!(matches!(rig.context.heartbeat(nodes[0]).await, Err(SubmitError::Unavailable(_))));
        *rig.disk.trouble.lock().unwrap() = Finding::None;
        assert_eq!(rig.context.heartbeat(nodes[0]).await.unwrap().status, Ready);
        assert!(rig.state().allocs(..).any(|alloc| alloc.observed.status == ClientStatus::Lost));
    });
}
