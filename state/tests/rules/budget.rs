//! How many allocations one pass may move.

use crate::prelude::*;

/// Ten allocations: `proven` and `unproven` ones on another node, the rest healthy on a draining one.
fn moves_in_one_pass(max_parallel: u32, proven: usize, unproven: usize) -> usize {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(10);
    cluster.start("web", service(10, |group| group.migrate.max_parallel = max_parallel));
    cluster.add_node(20);
    cluster.run(NodeCommand::SetEligibility { node: old, eligible: false });
    for (at, alloc) in cluster.active("web").iter().take(proven + unproven).enumerate() {
        cluster.run(JobCommand::StopAlloc { alloc: alloc.id, skip_shutdown_delay: false });
        if at < proven {
            cluster.start_pending();
        }
    }
    cluster.run(drain(old, Deadline::Never));
    cluster.stopped("web") - proven - unproven
}

#[test]
fn a_pass_moves_what_the_healthy_allocs_leave_of_the_budget() {
    let cases = [
        (1, 0, 0, 1),
        (2, 0, 0, 2),
        (10, 0, 0, 10),
        (1, 0, 1, 0),
        (5, 0, 4, 1),
        (1, 10, 0, 0),
        (1, 0, 5, 0),
        (1, 9, 0, 1),
        (5, 7, 0, 3),
        (3, 5, 2, 1),
        (5, 4, 3, 2),
        (0, 0, 0, 0),
    ];
    for (max_parallel, proven, unproven, expected) in cases {
        let moved = moves_in_one_pass(max_parallel, proven, unproven);
        assert_eq!(moved, expected, "max_parallel {max_parallel}, {proven} proven, {unproven} unproven");
    }
}

#[test]
fn only_healthy_replacements_open_the_next_wave() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(16);
    for job in ["a", "b"] {
        cluster.start(job, service(8, |group| group.migrate.max_parallel = 3));
    }
    cluster.add_node(16);
    cluster.run(drain(old, Deadline::Never));
    for wave in [6, 6, 4] {
        assert_eq!(cluster.finish_stopping(), wave);
        cluster.pass(HOUR);
        assert_eq!(cluster.finish_stopping(), 0, "a wave began before the last one was healthy");
        assert_eq!(cluster.start_pending(), wave);
    }
    assert_eq!(last_drain(&cluster, old), DrainStatus::Complete);
    assert!(!cluster.state.has_allocs_to_move(&key("a")) && !cluster.state.has_allocs_to_move(&key("b")));
}

#[test]
fn two_draining_nodes_share_one_budget() {
    let mut cluster = Cluster::default();
    let old = cluster.add_nodes(2, 1);
    cluster.start("web", spec(Service, 2));
    cluster.add_node(2);
    cluster.run(drain(old[0], Deadline::Never));
    cluster.run(drain(old[1], Deadline::Never));
    assert_eq!(cluster.stopped("web"), 1);
    let waiting = cluster.state.assigned_to(old[1]).next().unwrap();
    assert_eq!(cluster.wait_of(waiting), Some(Wait::TooFewHealthy { healthy: 1, floor: 1 }));
    cluster.start_pending();
    assert_eq!(cluster.stopped("web"), 2);
}

#[test]
fn the_nearest_deadline_gets_the_budget_first() {
    let mut cluster = Cluster::default();
    let old = cluster.add_nodes(3, 1);
    cluster.start("web", spec(Service, 3));
    for (node, deadline) in
        old.iter().zip([Deadline::Never, Deadline::After(secs(60)), Deadline::After(HOUR)])
    {
        cluster.run(drain(*node, deadline));
    }
    cluster.add_node(3);
    assert_eq!(old.iter().map(|node| cluster.active_on(*node)).collect::<Vec<_>>(), [1, 0, 1]);
}

#[test]
fn an_unhealthy_or_withdrawn_replacement_stops_the_drain() {
    for verdict in [Some(false), None] {
        let mut cluster = Cluster::default();
        let old = cluster.add_node(3);
        cluster.start("web", spec(Service, 3));
        let new = cluster.add_node(3);
        cluster.run(drain(old, Deadline::Never));
        let first = cluster.state.assigned_to(new).next().unwrap().clone();
        cluster.report(&first, Running, Some(true));
        cluster.report(&first, Running, verdict);
        cluster.start_pending();
        assert_eq!(cluster.stopped("web"), 2, "{verdict:?}");
    }
}

#[test]
fn unhealthy_allocs_move_first_and_for_free() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(4);
    cluster.start("web", spec(Service, 4));
    let allocs = cluster.active("web");
    cluster.report(&allocs[2], Running, Some(false));
    cluster.report(&allocs[3], Running, Some(false));
    cluster.add_node(4);
    cluster.run(drain(old, Deadline::Never));
    let stopped: Vec<bool> =
        allocs.iter().map(|alloc| cluster.current(alloc).desired.stop.is_some()).collect();
    assert_eq!(stopped, [false, false, true, true]);
}

#[test]
fn an_alloc_with_no_verdict_moves_only_if_the_others_suffice() {
    for (healthy, moved) in [(1, 0), (2, 1)] {
        let mut cluster = Cluster::default();
        let old = cluster.add_node(3);
        cluster.register("web", spec(Service, 3));
        for alloc in &cluster.active("web")[..healthy] {
            cluster.report(alloc, Running, Some(true));
        }
        cluster.add_node(3);
        cluster.run(drain(old, Deadline::Never));
        assert_eq!(
            (cluster.stopped("web"), cluster.state.tally(&key("web"), "main").healthy()),
            (moved, healthy as u32)
        );
    }
}
