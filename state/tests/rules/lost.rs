//! Nodes that fall silent, and come back.

use std::sync::Arc;

use crate::prelude::*;

/// One healthy allocation with that policy, and a spare node of the given size.
fn one_alloc(policy: Disconnect, spare_capacity: u64) -> (Cluster, Arc<Alloc>) {
    let mut cluster = Cluster::default();
    cluster.add_node(2);
    cluster.start("web", service(1, |group| group.disconnect = policy));
    cluster.add_node_with(spare_capacity, |_| {});
    let alloc = cluster.active("web")[0].clone();
    (cluster, alloc)
}

fn window() -> Disconnect {
    Disconnect { lost_after: Some(HOUR), ..Disconnect::default() }
}

fn self_fencing() -> Disconnect {
    Disconnect { stop_on_client_after: Some(secs(60)), ..Disconnect::default() }
}

fn status(cluster: &Cluster, alloc: &Alloc) -> (NodeStatus, ClientStatus, usize) {
    (cluster.node(alloc.node).status, cluster.current(alloc).observed.status, cluster.allocs("web").len())
}

fn come_back(cluster: &mut Cluster, alloc: &Alloc) {
    cluster.run(NodeCommand::Heartbeat { node: alloc.node });
    cluster.report(alloc, Running, Some(true));
}

#[test]
fn lost_work_is_replaced_at_once_and_stays_lost_when_its_node_returns() {
    let (mut cluster, alloc) = one_alloc(Disconnect::default(), 2);
    cluster.run(silent(alloc.node));
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 2));
    assert_eq!(cluster.current(&alloc).desired.stop, Some(StopReason::Lost));
    assert!(cluster.active("web")[0].attempts.is_empty(), "no reschedule attempt is spent");
    come_back(&mut cluster, &alloc);
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Ready, Lost, 2));
    assert_eq!(
        cluster.events(alloc.node)[1..],
        [NodeEventKind::HeartbeatMissed { braked: false }, NodeEventKind::Reconnected]
    );
    assert_eq!(cluster.state.assigned_to(alloc.node).count(), 1, "the node must be told to stop it");
    cluster.finish_stopping();
    assert_eq!(
        (cluster.state.assigned_to(alloc.node).count(), cluster.current(&alloc).observed.status),
        (0, Lost)
    );
}

#[test]
fn an_alloc_that_was_stopping_ends_with_its_node() {
    let (mut cluster, alloc) = one_alloc(window(), 2);
    cluster.run(stop_job("web"));
    cluster.run(silent(alloc.node));
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 1));
}

#[test]
fn system_allocs_are_lost_with_their_node_and_return_with_it() {
    let mut cluster = Cluster::default();
    let nodes = cluster.add_nodes(2, 2);
    cluster.start("logs", spec(System, 1));
    cluster.run(silent(nodes[0]));
    assert_eq!(cluster.active("logs").len(), 1);
    cluster.run(NodeCommand::Heartbeat { node: nodes[0] });
    assert_eq!((cluster.active_on(nodes[0]), cluster.active_on(nodes[1])), (1, 1));
}

#[test]
fn inside_its_window_an_alloc_is_unknown_until_its_node_reports() {
    let (mut cluster, alloc) = one_alloc(Disconnect { replace: false, ..window() }, 2);
    cluster.run(silent(alloc.node));
    cluster.pass(secs(600));
    let index = cluster.state.index();
    assert_eq!(cluster.run(silent(alloc.node)).index, index, "a repeated miss writes nothing");
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Disconnected, ClientStatus::Unknown, 1));
    cluster.run(NodeCommand::Heartbeat { node: alloc.node });
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Initializing, ClientStatus::Unknown, 1));
    cluster.report(&alloc, Running, Some(true));
    cluster.pass(HOUR);
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Ready, Running, 1));
}

#[test]
fn when_the_window_closes_the_alloc_is_lost_and_its_node_down() {
    let (mut cluster, alloc) = one_alloc(Disconnect { replace: false, ..window() }, 2);
    cluster.run(silent(alloc.node));
    cluster.pass(HOUR - NANO);
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Disconnected, ClientStatus::Unknown, 1));
    cluster.pass(NANO);
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 2));
}

#[test]
fn only_running_allocs_with_a_window_survive_a_disconnect() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(3);
    cluster.start("kept", service(1, |group| group.disconnect = window()));
    cluster.start("plain", spec(Service, 1));
    cluster.register("starting", service(1, |group| group.disconnect = window()));
    cluster.run(silent(node));
    assert_eq!(
        ["kept", "plain", "starting"].map(|job| cluster.allocs(job)[0].observed.status),
        [ClientStatus::Unknown, Lost, Lost]
    );
}

#[test]
fn a_node_that_misses_again_before_reporting_is_down() {
    let (mut cluster, alloc) = one_alloc(window(), 0);
    cluster.run(silent(alloc.node));
    cluster.run(NodeCommand::Heartbeat { node: alloc.node });
    cluster.run(silent(alloc.node));
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 1));
}

#[test]
fn an_alloc_that_must_not_be_replaced_outlives_its_node_until_a_fence() {
    let (mut cluster, alloc) = one_alloc(Disconnect { replace: false, ..Disconnect::default() }, 2);
    cluster.run(silent(alloc.node));
    cluster.pass(100 * HOUR);
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, ClientStatus::Unknown, 1));
    cluster.run(drain(alloc.node, Deadline::Never));
    assert_eq!((last_drain(&cluster, alloc.node), cluster.allocs("web").len()), (DrainStatus::Complete, 1));
    cluster.run(NodeCommand::Fence { node: alloc.node, reason: String::new() });
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 2));
}

#[test]
fn a_pinned_alloc_that_returns_was_only_ever_one() {
    let (mut cluster, alloc) = one_alloc(window(), 0);
    cluster.run(silent(alloc.node));
    cluster.pass(secs(60));
    cluster.run(NodeCommand::Heartbeat { node: alloc.node });
    assert_eq!(cluster.wait_of(&alloc), Some(Wait::Unreported));
    cluster.report(&alloc, Running, Some(true));
    assert_eq!(status(&cluster, &alloc), (NodeStatus::Ready, Running, 1));
    assert!(cluster.state.blocked_eval(&key("web")).is_none());

    cluster.register("web", changed(service(1, |group| group.disconnect = window()), "new"));
    assert_eq!(
        cluster.current(&alloc).desired.stop,
        Some(StopReason::Updated),
        "it is updated like any other"
    );
}

#[test]
fn reconcile_picks_who_stays() {
    // The spare node scores better when it is empty, and worse when half of it is taken.
    let cases = [
        (Reconcile::KeepOriginal, true, true, true),
        (Reconcile::KeepReplacement, false, false, false),
        (Reconcile::LongestRunning, true, true, true),
        (Reconcile::BestScore, true, true, false),
        (Reconcile::BestScore, true, false, true),
        (Reconcile::BestScore, false, true, true),
    ];
    for (reconcile, scores_better, has_started, original_stays) in cases {
        let mut cluster = Cluster::default();
        cluster.add_node(2);
        cluster.start("filler", spec(Batch, u32::from(scores_better)));
        cluster.start("web", service(1, |group| group.disconnect = Disconnect { reconcile, ..window() }));
        let original = cluster.active("web")[0].clone();
        cluster.add_node(9);
        cluster.run(silent(original.node));
        cluster.pass(secs(28));
        assert_eq!(cluster.allocs("web").len(), 1, "the reschedule delay comes first");
        cluster.pass(secs(2));
        if has_started {
            cluster.start_pending();
        }
        come_back(&mut cluster, &original);
        let active = cluster.active("web");
        assert_eq!(
            (active.len(), active[0].id == original.id),
            (1, original_stays),
            "{reconcile:?} {scores_better} {has_started}"
        );
    }
}

#[test]
fn an_original_that_failed_is_outdated_or_must_leave_never_wins() {
    let job =
        service(1, |group| group.disconnect = Disconnect { reconcile: Reconcile::KeepOriginal, ..window() });
    for case in ["failed", "outdated", "draining"] {
        let (mut cluster, original) = one_alloc(job.groups[0].disconnect, 2);
        cluster.run(silent(original.node));
        cluster.pass(secs(30));
        match case {
            "outdated" => drop(cluster.register("web", changed(job.clone(), "new"))),
            "draining" => drop(cluster.run(drain(original.node, Deadline::Never))),
            _ => {}
        }
        cluster.run_nodes();
        let replacement = cluster.active("web").into_iter().find(|alloc| alloc.id != original.id).unwrap();
        cluster.run(NodeCommand::Heartbeat { node: original.node });
        cluster.report(&original, if case == "failed" { Failed } else { Running }, None);
        cluster.pass(secs(600));
        assert_eq!(cluster.active("web"), [replacement], "{case}");
    }
}

#[test]
fn a_self_fencing_alloc_is_replaced_once_it_has_surely_stopped() {
    for purge in [false, true] {
        let (mut cluster, alloc) = one_alloc(self_fencing(), 2);
        cluster.run(if purge {
            Command::Node(NodeCommand::Purge { node: alloc.node })
        } else {
            silent(alloc.node)
        });
        assert_eq!(
            cluster.wait_of(&alloc),
            Some(Wait::SelfFencing { node: alloc.node, until: cluster.now + secs(65) })
        );
        // Neither a higher count nor a fresh start gets round the wait.
        cluster.run(stop_job("web"));
        cluster.register("web", service(2, |group| group.disconnect = self_fencing()));
        cluster.pass(secs(65) - NANO);
        assert_eq!(cluster.active("web").len(), 0);
        cluster.pass(NANO);
        assert_eq!(cluster.active("web").len(), 2);
    }
}

#[test]
fn a_return_voids_the_countdown_and_a_second_loss_starts_it_anew() {
    for reports in [true, false] {
        let (mut cluster, alloc) = one_alloc(self_fencing(), 2);
        cluster.run(silent(alloc.node));
        cluster.pass(secs(30));
        cluster.run(NodeCommand::Heartbeat { node: alloc.node });
        cluster.pass(HOUR);
        assert_eq!(cluster.active("web").len(), 0);
        if reports {
            cluster.finish_stopping();
        } else {
            cluster.run(silent(alloc.node));
            cluster.pass(secs(64));
            assert_eq!(cluster.active("web").len(), 0);
            cluster.pass(secs(1));
        }
        assert_eq!(cluster.active("web").len(), 1);
    }
}

#[test]
fn work_that_its_node_fenced_runs_again_with_no_attempt_spent() {
    let mut cluster = Cluster::default();
    cluster.add_node(1);
    cluster.start("report", spec(Batch, 1));
    cluster.report(&cluster.active("report")[0], Lost, None);
    assert!(cluster.active("report")[0].attempts.is_empty());
}

#[test]
fn under_the_brake_nothing_is_stopped_or_replaced() {
    for policy in [Disconnect::default(), window(), self_fencing()] {
        let (mut cluster, alloc) = one_alloc(policy, 2);
        cluster.run(NodeCommand::MissedHeartbeat { node: alloc.node, brake: true });
        cluster.run(drain(alloc.node, Deadline::Now));
        cluster.run(JobCommand::Evaluate { job: key("web"), force_reschedule: true });
        cluster.pass(2 * HOUR);
        cluster.run(silent(alloc.node));
        assert_eq!(status(&cluster, &alloc), (NodeStatus::Disconnected, ClientStatus::Unknown, 1));
        assert_eq!(
            (cluster.stopped("web"), cluster.wait_of(&alloc)),
            (0, Some(Wait::Brake { node: alloc.node }))
        );
        cluster.run(NodeCommand::LiftBrake { node: alloc.node });
        cluster.pass(secs(65));
        assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 2));
    }
}

#[test]
fn a_fence_goes_past_any_window_brake_or_countdown_until_the_next_heartbeat() {
    for (policy, brake) in [(window(), false), (self_fencing(), false), (Disconnect::default(), true)] {
        let (mut cluster, alloc) = one_alloc(policy, 2);
        cluster.run(NodeCommand::MissedHeartbeat { node: alloc.node, brake });
        cluster.run(NodeCommand::Fence { node: alloc.node, reason: "terminated".into() });
        cluster.report(&alloc, Running, Some(true));
        assert_eq!(status(&cluster, &alloc), (NodeStatus::Down, Lost, 2));
        cluster.run(NodeCommand::Heartbeat { node: alloc.node });
        assert!(!cluster.node(alloc.node).fenced);
    }
}

#[test]
fn a_draining_node_that_goes_down_is_done() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(4);
    cluster.start("web", spec(Service, 3));
    cluster.start("logs", spec(System, 1));
    let new = cluster.add_node(4);
    cluster.run(drain(old, Deadline::Never));
    cluster.run(silent(old));
    assert_eq!((last_drain(&cluster, old), cluster.active_on(new)), (DrainStatus::Complete, 4));
}

#[test]
fn a_returned_node_is_not_empty_until_it_has_stopped_its_lost_allocs() {
    let (mut cluster, alloc) = one_alloc(Disconnect::default(), 2);
    cluster.run(silent(alloc.node));
    cluster.run(NodeCommand::Heartbeat { node: alloc.node });
    cluster.run(drain(alloc.node, Deadline::Never));
    assert_eq!(last_drain(&cluster, alloc.node), DrainStatus::Draining);
    cluster.finish_stopping();
    assert_eq!(last_drain(&cluster, alloc.node), DrainStatus::Complete);
}
