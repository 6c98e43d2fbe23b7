//! Start-first moves.

use std::sync::Arc;

use crate::prelude::*;

/// One allocation on a draining node, and its replacement on the spare.
fn handing_over(deadline: Deadline) -> (Cluster, Arc<Alloc>, Arc<Alloc>) {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.start("web", service(1, start_first));
    cluster.add_nodes(2, 1);
    cluster.run(drain(node, deadline));
    let [old, new] = cluster.allocs("web").try_into().unwrap();
    assert_eq!(cluster.wait_of(&old), Some(Wait::HandingOver { to: new.id }));
    (cluster, old, new)
}

#[test]
fn the_old_alloc_stops_only_once_the_new_one_is_healthy() {
    let (mut cluster, old, new) = handing_over(Deadline::Never);
    for verdict in [None, Some(false)] {
        cluster.report(&new, Running, verdict);
        assert!(cluster.current(&old).is_active() && cluster.state.serving(&key("web"), "main") == 1);
    }
    cluster.report(&new, Running, Some(true));
    assert_eq!(cluster.current(&old).desired.stop, Some(StopReason::Drained));
    cluster.run_nodes();
    assert_eq!((last_drain(&cluster, old.node), cluster.active("web").len()), (DrainStatus::Complete, 1));
}

#[test]
fn it_serves_on_whatever_befalls_its_replacement() {
    let mishaps: [fn(&Alloc) -> Command; 4] = [
        |new| report(new, Failed, None),
        |new| silent(new.node),
        |new| drain(new.node, Deadline::Never),
        |new| Command::Job(JobCommand::StopAlloc { alloc: new.id, skip_shutdown_delay: false }),
    ];
    for mishap in mishaps {
        let (mut cluster, old, new) = handing_over(Deadline::Never);
        cluster.run(mishap(&new));
        cluster.pass(HOUR);
        assert!(cluster.current(&old).is_active() && cluster.active("web").len() <= 2, "{:?}", mishap(&new));
        // A replacement with no verdict is given one, so that its own drain can go on.
        cluster.run_nodes();
        assert_eq!((last_drain(&cluster, old.node), cluster.active("web").len()), (DrainStatus::Complete, 1));
    }
}

#[test]
fn the_deadline_and_a_stopped_job_end_the_handover() {
    let (mut cluster, old, new) = handing_over(Deadline::After(HOUR));
    cluster.pass(HOUR);
    assert_eq!(
        (cluster.current(&old).is_active(), cluster.active("web")),
        (false, vec![cluster.current(&new)])
    );
    let (mut cluster, ..) = handing_over(Deadline::Never);
    cluster.run(stop_job("web"));
    assert_eq!(cluster.active("web"), []);
}

#[test]
fn max_parallel_bounds_the_extra_allocs_and_no_capacity_holds_the_old_ones() {
    let mut cluster = Cluster::default();
    cluster.policy.when_no_room = WhenNoRoom::Stop;
    let node = cluster.add_node(5);
    cluster.start(
        "web",
        service(5, |group| {
            start_first(group);
            group.migrate.max_parallel = 2;
        }),
    );
    cluster.run(drain(node, Deadline::Never));
    assert_eq!(cluster.stopped("web"), 0);
    cluster.add_node(5);
    for expected in [2, 2, 1, 0] {
        assert!(cluster.state.serving(&key("web"), "main") >= 5);
        assert_eq!(cluster.start_pending(), expected);
    }
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let meta = |name: &'static str, value: &'static str| {
        service(1, move |group| group.meta = labels(&[(name, value)]))
    };
    let mut batch = spec(Batch, 1);
    start_first(&mut batch.groups[0]);
    let cases = [
        (database(start_first), "only one can have the volume"),
        (batch, "service jobs only"),
        (meta(Group::MIGRATE, "Start-First"), "start-first"),
        (meta(Group::DRAIN_ORDER, "256"), "from 0 to 255"),
    ];
    for (job, expected) in cases {
        assert!(job.problems(&key("job")).join("; ").contains(expected), "{expected}");
    }
}
