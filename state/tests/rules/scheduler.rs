//! Counts, failures, rolling changes and system jobs.

use crate::prelude::*;

/// With ten allocations on ten nodes, what one evaluation does after `befall` and a change of count.
fn stops_and_placements(
    count: u32,
    disturb: impl Fn(&[std::sync::Arc<Alloc>]) -> Vec<Command>,
) -> (usize, usize) {
    let mut cluster = Cluster::default();
    cluster.add_nodes(10, 5);
    let job = |count| service(count, |group| group.migrate.max_parallel = 15);
    cluster.start("web", job(10));
    for command in disturb(&cluster.active("web")) {
        cluster.try_apply(&command).unwrap();
    }
    cluster.register("web", job(count));
    (cluster.stopped("web"), cluster.allocs("web").len() - 10)
}

#[test]
fn lost_and_migrating_allocs_are_the_first_to_go_above_the_count() {
    let down =
        |allocs: &[std::sync::Arc<Alloc>]| allocs[..2].iter().map(|alloc| silent(alloc.node)).collect();
    assert_eq!([10, 15, 5].map(|count| stops_and_placements(count, down)), [(2, 2), (2, 7), (5, 0)]);
    for (nodes, count, expected) in [(2, 10, (2, 2)), (2, 15, (2, 7)), (3, 8, (3, 1))] {
        let draining = |allocs: &[std::sync::Arc<Alloc>]| {
            allocs[..nodes].iter().map(|a| drain(a.node, Deadline::Never)).collect()
        };
        assert_eq!(stops_and_placements(count, draining), expected, "{nodes} draining, count {count}");
    }
}

#[test]
fn a_change_of_count_restarts_nothing_and_drops_the_highest_indexes() {
    let mut cluster = Cluster::default();
    cluster.add_node(9);
    cluster.start("web", spec(Service, 4));
    let before = cluster.active("web");
    cluster.register("web", spec(Service, 2));
    let revision = cluster.state.job(&key("web")).unwrap().revision;
    let after: Vec<_> = cluster.active("web").iter().map(|alloc| (alloc.id, alloc.revision)).collect();
    assert_eq!(after, [(before[0].id, revision), (before[1].id, revision)]);
}

#[test]
fn the_same_job_again_is_no_new_version_and_reruns_no_batch_work() {
    let mut cluster = Cluster::default();
    cluster.add_node(2);
    cluster.start("report", spec(Batch, 1));
    cluster.report(&cluster.active("report")[0], Complete, None);
    cluster.register("report", spec(Batch, 1));
    let job = cluster.state.job(&key("report")).unwrap();
    assert_eq!(
        (job.version, cluster.state.job_status(job), cluster.allocs("report").len()),
        (0, JobStatus::Dead, 1)
    );
    cluster.register("report", changed(spec(Batch, 1), "again"));
    assert_eq!(cluster.active("report").len(), 1);
}

#[test]
fn a_service_alloc_that_completes_is_replaced_at_once() {
    let mut cluster = Cluster::default();
    cluster.add_node(1);
    cluster.start("web", spec(Service, 1));
    cluster.report(&cluster.active("web")[0], Complete, None);
    assert_eq!(cluster.active("web")[0].observed.status, Pending);
}

#[test]
fn a_failure_is_rescheduled_elsewhere_after_its_delay_until_the_attempts_are_spent() {
    let mut cluster = Cluster::default();
    cluster.add_nodes(2, 5);
    let policy = Reschedule { delay: secs(15), ..Reschedule::default_for(Batch) };
    cluster.start("web", service(1, |group| group.reschedule = policy));
    let first = cluster.active("web")[0].clone();
    cluster.report(&first, Failed, None);
    let until = cluster.now + secs(15);
    assert_eq!(cluster.wait_of(&first), Some(Wait::RescheduleDelay { until }));
    assert_eq!(
        cluster.state.eval(**cluster.current(&first).followup.as_ref().unwrap()).unwrap().wait_until,
        Some(until)
    );
    cluster.pass(secs(13));
    assert!(cluster.active("web").is_empty());
    cluster.pass(secs(2));
    let second = cluster.active("web")[0].clone();
    assert_eq!((second.previous(), second.attempts.len()), (Some(first.id), 1));
    assert_ne!(second.node, first.node);

    cluster.report(&second, Failed, None);
    cluster.pass(HOUR);
    assert_eq!((cluster.active("web").len(), cluster.wait_of(&second)), (0, Some(Wait::NoAttemptsLeft)));
    cluster.run(JobCommand::Evaluate { job: key("web"), force_reschedule: true });
    assert_eq!(cluster.active("web").len(), 1);
}

#[test]
fn a_spent_and_a_waiting_failure_keep_their_indexes_while_a_stopped_alloc_is_replaced() {
    let mut cluster = Cluster::default();
    cluster.add_nodes(5, 2);
    cluster.start(
        "web",
        service(5, |group| {
            group.reschedule = Reschedule { delay: secs(15), ..Reschedule::default_for(Batch) }
        }),
    );
    cluster.report(&cluster.active("web")[0], Failed, None);
    cluster.pass(secs(15));
    let allocs = cluster.active("web");
    let before = cluster.allocs("web").len();
    cluster.report(&allocs[0], Failed, None);
    cluster.report(&allocs[1], Failed, None);
    cluster.run(JobCommand::StopAlloc { alloc: allocs[2].id, skip_shutdown_delay: false });
    assert_eq!(cluster.allocs("web").len(), before + 1);
    assert!(cluster.current(&allocs[2]).next().is_some());
}

#[test]
fn failures_close_together_share_an_evaluation_and_none_is_early() {
    let mut cluster = Cluster::default();
    cluster.add_node(5);
    cluster.start("web", spec(Service, 2));
    let allocs = cluster.active("web");
    cluster.report(&allocs[0], Failed, None);
    cluster.pass(secs(4));
    cluster.report(&allocs[1], Failed, None);
    assert_eq!(cluster.state.pending_evals(&key("web")).count(), 1);
    cluster.pass(secs(26));
    assert_eq!(cluster.active("web").len(), 1);
    cluster.pass(secs(4));
    assert_eq!(cluster.active("web").len(), 2);
}

#[test]
fn a_job_keeps_only_its_newest_blocked_evaluation() {
    let mut cluster = Cluster::default();
    let first = cluster.register("web", spec(Service, 1)).evals[0];
    let blocked = cluster.state.eval(first).unwrap().blocked.unwrap();
    cluster.register("web", spec(Service, 2));
    assert_eq!(cluster.state.eval(blocked).unwrap().status, EvalStatus::Canceled);
    assert_eq!(cluster.state.evals(..).filter(|eval| eval.status == EvalStatus::Blocked).count(), 1);
    cluster.run(stop_job("web"));
    assert!(cluster.state.evals(..).all(|eval| !eval.status.is_open()));
}

#[test]
fn a_change_fleet_drains_within_max_parallel_even_on_full_nodes() {
    for kind in [Service, System] {
        let mut cluster = Cluster::default();
        cluster.add_nodes(5, 1);
        let mut job = spec(kind, if kind == System { 1 } else { 5 });
        job.groups[0].update.max_parallel = 2;
        cluster.start("web", job.clone());
        cluster.register("web", changed(job, "new"));
        for wave in [2, 2, 1, 0] {
            assert_eq!((cluster.finish_stopping(), cluster.start_pending()), (wave, wave), "{kind:?}");
        }
    }
}

#[test]
fn a_broken_version_halts_its_rollout_and_a_fix_replaces_it_first() {
    let mut cluster = Cluster::default();
    cluster.add_node(9);
    cluster.start("web", spec(Service, 3));
    cluster.register("web", changed(spec(Service, 3), "broken"));
    let broken = cluster.active("web").into_iter().find(|alloc| alloc.observed.status == Pending).unwrap();
    cluster.report(&broken, Running, Some(false));
    cluster.pass(HOUR);
    assert_eq!(cluster.stopped("web"), 1);
    cluster.register("web", changed(spec(Service, 3), "fixed"));
    assert_eq!(
        (cluster.stopped("web"), cluster.current(&broken).desired.stop),
        (2, Some(StopReason::Updated))
    );
    cluster.run_nodes();
    assert_eq!((cluster.stopped("web"), cluster.active("web").len()), (4, 3));
}

#[test]
fn a_version_that_fits_nowhere_stops_nothing() {
    let mut cluster = Cluster::default();
    cluster.add_node(2);
    cluster.start("web", spec(Service, 2));
    cluster.register("web", service(2, |group| group.tasks[0].resources.cpu = 500));
    assert_eq!(cluster.stopped("web"), 0);
    assert!(cluster.state.blocked_eval(&key("web")).is_some());
}

#[test]
fn a_max_parallel_of_zero_replaces_everything_at_once() {
    let mut cluster = Cluster::default();
    cluster.add_node(3);
    let job = service(3, |group| group.update.max_parallel = 0);
    cluster.start("web", job.clone());
    cluster.register("web", changed(job, "new"));
    assert_eq!(cluster.stopped("web"), 3);
}

#[test]
fn a_system_job_follows_the_nodes_and_a_sysbatch_job_runs_once() {
    let mut cluster = Cluster::default();
    let first = cluster.add_node(2);
    let mut logs = spec(System, 1);
    logs.constraints.push(Constraint::new("${node.class}", Operator::NotEqual, "spot"));
    cluster.start("logs", logs);
    cluster.start("probe", spec(Sysbatch, 1));
    cluster.report(&cluster.active("probe")[0], Complete, None);
    let second = cluster.add_node(2);
    cluster.run(NodeCommand::Evaluate { node: first });
    assert_eq!(
        (cluster.active_on(first), cluster.active_on(second), cluster.allocs("probe").len()),
        (1, 1, 1)
    );
    cluster.run(registration(second, Profile { class: "spot".into(), ..profile("node-1", 2) }));
    assert_eq!(cluster.active_on(second), 0);
    assert!(cluster.state.blocked_eval(&key("logs")).is_none());
}

#[test]
fn a_system_job_waits_for_capacity_on_a_full_node() {
    let mut cluster = Cluster::default();
    let full = cluster.add_node(1);
    cluster.start("web", spec(Service, 1));
    cluster.start("logs", spec(System, 1));
    cluster.add_node(1);
    assert_eq!(cluster.active("logs").len(), 1);
    cluster.run(stop_job("web"));
    cluster.run_nodes();
    assert_eq!((cluster.active_on(full), cluster.active("logs").len()), (1, 2));
}

#[test]
fn a_stopped_job_starts_afresh() {
    for purge in [false, true] {
        let mut cluster = Cluster::default();
        cluster.add_node(4);
        cluster.start("web", spec(Service, 2));
        cluster.run(if purge { purge_job("web") } else { stop_job("web") });
        assert_eq!(cluster.stopped("web"), 2);
        cluster.register("web", spec(Service, 2));
        assert_eq!(
            (cluster.active("web").len(), cluster.state.job(&key("web")).unwrap().version),
            (2, if purge { 0 } else { 2 })
        );
    }
}
