//! When the fencing hook is run, and when it is held back.

use crate::{hooks::*, host::*};

const FENCING: &str = "[fencing]\nhook = 'power-off'\n";

/// Nodes `n0`, `n1` and so on, each with a database on a disk of its own.
fn with_disks(nodes: usize) -> Host {
    let host = Host::default();
    host.put("db", Group::service("db", nodes as u32));
    for node in (0..nodes).map(|number| format!("n{number}")) {
        host.put(&node, Node::new(&node));
        host.start("db", &node);
        host.put(
            &format!("disk-{node}"),
            Attachment::new(format!("disk-{node}"), &node, format!("db-{node}")),
        );
    }
    host
}

fn report(host: &Host, nodes: std::ops::Range<usize>, state: NodeState) {
    for node in nodes.map(|number| format!("n{number}")) {
        host.put(&node, Node::new(&node).state(state));
    }
}

fn root_cause(engine: &Engine, volume: &str) -> String {
    engine.explain_volume(volume).unwrap()[0].root().code.clone()
}

async fn releases_after(host: &Host, seconds: u64) -> Vec<String> {
    let mut asked = host.asked_after(seconds).await;
    asked.retain(|action| !action.starts_with("move"));
    asked
}

#[tokio::test(start_paused = true)]
async fn a_claim_is_released_only_after_the_hook_has_succeeded() {
    let host = with_disks(3);
    let hooks = Hooks::default();
    hooks.set("power-off", Behaviour::Fail);
    hooks
        .run(&host, FENCING, async |engine| {
            report(&host, 0..1, NodeState::Down);
            assert_eq!(hooks.begun_after(19).await, NOTHING, "the grace, and then one TTL");
            assert_eq!(hooks.begun_after(8).await, ["power-off n0"; 4], "at 0, 1, 3 and 7 s");
            assert_eq!(releases_after(&host, 600).await, NOTHING, "nor is the host asked to fence");
            assert_eq!(root_cause(&engine, "disk-n0"), "fence-failed");
            hooks.set("power-off", Behaviour::Succeed);
            assert_eq!(releases_after(&host, 60).await, ["release disk-n0"]);
            let codes: Vec<String> = engine.history().unwrap().into_iter().map(|entry| entry.code).collect();
            assert_eq!(codes, ["fence-failed", "node-fenced"]);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_node_with_no_claim_is_left_running() {
    let host = with_disks(3);
    let hooks = Hooks::default();
    hooks
        .run(&host, FENCING, async |_| {
            host.detach("disk-n0", "n0");
            report(&host, 0..1, NodeState::Down);
            assert_eq!(hooks.begun_after(600).await, NOTHING);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_cut_off_majority_is_never_fenced_however_it_goes_silent() {
    // With 3 nodes the brake does not engage at all. With 9 it does, and lets go after its hold.
    for (nodes, cut_off, stagger) in [(3, 2, 0), (3, 2, 9), (9, 6, 0), (9, 6, 9), (1, 1, 0)] {
        let host = with_disks(nodes);
        let hooks = Hooks::default();
        hooks
            .run(&host, FENCING, async |engine| {
                report(&host, 0..1, NodeState::Down);
                pass(stagger).await;
                report(&host, 1..cut_off, NodeState::Down);
                assert_eq!(hooks.begun_after(600).await, NOTHING, "{cut_off} of {nodes}");
                assert_eq!(root_cause(&engine, "disk-n0"), "fence-majority");
                report(&host, 1..cut_off, NodeState::Up);
                let expected: &[&str] = if nodes > 1 { &["power-off n0"] } else { &[] };
                assert_eq!(hooks.begun_after(60).await, expected);
            })
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_was_drained_while_cut_off_still_counts_as_silent_after_a_restart() {
    let host = with_disks(2);
    host.put("n2", Node::new("n2"));
    let hooks = Hooks::default();
    hooks
        .run(&host, FENCING, async |engine| {
            host.put("n0", Node::new("n0").state(NodeState::Down));
            host.put("n2", Node::new("n2").state(NodeState::Down).schedulable(false));
            pass(60).await;
            engine.drain(&Drain::nodes(["n2"])).await.unwrap();
            assert_eq!(hooks.begun_after(60).await, NOTHING);
            assert_eq!(state(&engine, "n2"), DrainState::Drained);
        })
        .await;
    hooks.run(&host, FENCING, async |_| assert_eq!(hooks.begun_after(600).await, NOTHING)).await;
}

#[tokio::test(start_paused = true)]
async fn the_hourly_limit_counts_failures_and_outlasts_a_restart() {
    let host = with_disks(12);
    let hooks = Hooks::default();
    let config = format!("{FENCING}max_per_hour = 2");
    hooks.set("power-off", Behaviour::Fail);
    hooks
        .run(&host, &config, async |_| {
            report(&host, 0..2, NodeState::Down);
            assert_eq!(hooks.begun_after(20).await, ["power-off n0", "power-off n1"]);
        })
        .await;
    report(&host, 0..2, NodeState::Up);
    report(&host, 2..3, NodeState::Down);
    hooks
        .run(&host, &config, async |engine| {
            assert_eq!(hooks.begun_after(3599).await, NOTHING);
            assert_eq!(root_cause(&engine, "disk-n2"), "fence-limit");
            hooks.set("power-off", Behaviour::Succeed);
            assert_eq!(hooks.begun_after(2).await, ["power-off n2"]);
        })
        .await;
}

#[tokio::test(start_paused = true)]
async fn a_success_declares_nothing_if_the_node_was_heard_while_the_hook_ran() {
    let host = with_disks(3);
    let hooks = Hooks::default();
    hooks.set("power-off", Behaviour::SucceedAfter(Duration::from_secs(100)));
    hooks
        .run(&host, FENCING, async |_| {
            report(&host, 0..1, NodeState::Down);
            assert_eq!(hooks.begun_after(30).await, ["power-off n0"]);
            report(&host, 0..1, NodeState::Up);
            pass(1).await;
            report(&host, 0..1, NodeState::Down);
            assert_eq!(releases_after(&host, 180).await, NOTHING);
            assert_eq!(hooks.begun_after(0).await, ["power-off n0"]);
            assert_eq!(releases_after(&host, 20).await, ["release disk-n0"]);
        })
        .await;
}
