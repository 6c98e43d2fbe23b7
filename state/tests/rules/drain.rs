//! Whole drains.

use crate::prelude::*;

const ON_TIME: NodeEventKind = NodeEventKind::DrainComplete { deadline_reached: false };
const AT_DEADLINE: NodeEventKind = NodeEventKind::DrainComplete { deadline_reached: true };

/// A node with two service allocations, two batch allocations and a system allocation, and a spare node.
fn mixed() -> (Cluster, NodeId, NodeId) {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(10);
    cluster.start("web", spec(Service, 2));
    cluster.start("report", spec(Batch, 2));
    cluster.start("logs", spec(System, 1));
    let new = cluster.add_node(10);
    cluster.start_pending();
    (cluster, old, new)
}

#[test]
fn a_service_moves_and_the_node_stays_ineligible() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(2);
    cluster.start("web", spec(Service, 2));
    let new = cluster.add_node(2);
    cluster.run(drain(old, Deadline::After(secs(600))));
    cluster.run_nodes();
    assert_eq!((cluster.active_on(old), cluster.active_on(new)), (0, 2));
    assert_eq!(cluster.events(old), [NodeEventKind::Registered, NodeEventKind::DrainSet, ON_TIME]);
    assert!(cluster.node(old).drain.is_none() && !cluster.node(old).eligible);
    for pair in cluster.allocs("web").chunks(2) {
        assert_eq!((pair[0].next(), pair[1].previous()), (Some(pair[1].id), Some(pair[0].id)));
        assert_eq!(pair[0].name(), pair[1].name());
        assert_eq!(cluster.state.eval(pair[1].eval).unwrap().trigger, Trigger::NodeDrain);
    }
}

#[test]
fn a_move_stops_and_places_at_one_index() {
    let (mut cluster, old, _) = mixed();
    cluster.run(drain(old, Deadline::Never));
    let moved = cluster.allocs("web").into_iter().find(|alloc| alloc.desired.stop.is_some()).unwrap();
    assert_eq!(cluster.state.alloc(moved.next().unwrap()).unwrap().create_index, moved.modify_index);
}

#[test]
fn an_empty_node_finishes_at_once() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.run(drain(node, Deadline::After(secs(600))));
    assert_eq!(cluster.events(node), [NodeEventKind::Registered, NodeEventKind::DrainSet, ON_TIME]);
    assert_eq!(last_drain(&cluster, node), DrainStatus::Complete);
}

#[test]
fn with_no_capacity_an_alloc_runs_until_there_is_some() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(1);
    cluster.start("web", spec(Service, 1));
    cluster.add_node(0);
    cluster.run(drain(old, Deadline::After(HOUR)));
    let wait = cluster.wait_of(&cluster.active("web")[0]).unwrap();
    let Wait::NoRoom(failure) = &wait else { panic!("{wait:?}") };
    assert!(failure.to_string().contains("too little memory on 1 node"), "{wait:?}");
    assert_eq!(cluster.moves(&key("web")).waits["main"], wait);
    assert_eq!(cluster.active_on(old), 1);
    let new = cluster.add_node(1);
    cluster.run_nodes();
    assert_eq!((cluster.active_on(new), last_drain(&cluster, old)), (1, DrainStatus::Complete));
}

#[test]
fn with_no_capacity_the_deadline_stops_it_and_its_replacement_waits() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(2);
    cluster.start("web", spec(Service, 2));
    cluster.run(drain(old, Deadline::After(secs(1))));
    cluster.pass(secs(1) - NANO);
    assert_eq!(cluster.stopped("web"), 0);
    cluster.pass(NANO);
    assert_eq!(cluster.finish_stopping(), 2);
    assert_eq!(cluster.events(old).last(), Some(&AT_DEADLINE));
    assert_eq!(cluster.state.blocked_eval(&key("web")).unwrap().unplaced["main"].allocs, 2);
    cluster.add_node(2);
    assert!(cluster.active("web").iter().map(|alloc| alloc.previous().is_some()).eq([true, true]));
}

#[test]
fn told_to_stop_without_capacity_a_drain_still_keeps_the_budget() {
    let mut cluster = Cluster::default();
    cluster.policy.when_no_room = WhenNoRoom::Stop;
    let old = cluster.add_node(3);
    cluster.start("web", spec(Service, 3));
    cluster.run(drain(old, Deadline::Never));
    cluster.run_nodes();
    assert_eq!((cluster.stopped("web"), cluster.active("web").len()), (1, 2));
    let new = cluster.add_node(3);
    cluster.run_nodes();
    assert_eq!(cluster.active_on(new), 3);
}

#[test]
fn the_deadline_stops_batch_work_for_good_and_system_work_last() {
    let (mut cluster, old, new) = mixed();
    // Ended allocations of a node that is gone are no obstacle.
    let gone = cluster.add_node(1);
    cluster.run(NodeCommand::Purge { node: gone });
    cluster.run(drain(old, Deadline::After(secs(2))));
    cluster.run_nodes();
    assert_eq!(cluster.active_on(old), 3);
    cluster.pass(secs(2));
    assert_eq!(cluster.active_on(old), 1, "the system allocation went with the batch work");
    cluster.run_nodes();
    assert_eq!((cluster.active_on(old), cluster.active_on(new)), (0, 3));
    assert_eq!(cluster.allocs("report").len(), 2);
    assert_eq!(cluster.events(old).last(), Some(&AT_DEADLINE));
}

#[test]
fn batch_work_is_left_to_finish() {
    for deadline in [Deadline::Never, Deadline::After(HOUR)] {
        let (mut cluster, old, new) = mixed();
        cluster.run(drain(old, deadline));
        cluster.run_nodes();
        cluster.pass(secs(300));
        let waits: Vec<Wait> =
            explain_node(&cluster.state, &Spread, &|_| cluster.rules, &cluster.node(old), cluster.now)
                .into_iter()
                .map(|w| w.wait)
                .collect();
        assert_eq!(waits, [Wait::BatchRunning, Wait::BatchRunning, Wait::EarlierStage(Stage::Work)]);
        for alloc in &cluster.active("report") {
            cluster.report(alloc, Complete, None);
        }
        cluster.run_nodes();
        assert_eq!((cluster.active_on(new), cluster.events(old).pop()), (3, Some(ON_TIME)));
    }
}

#[test]
fn a_drain_is_open_until_the_node_reports_every_end() {
    let (mut cluster, old, _) = mixed();
    cluster.run(drain(old, Deadline::Now));
    assert_eq!((cluster.stopped("web"), cluster.stopped("report"), cluster.stopped("logs")), (2, 2, 0));
    assert_eq!(cluster.wait_of(&cluster.allocs("report")[0]), Some(Wait::Stopping));
    assert_eq!(cluster.finish_stopping(), 4);
    assert_eq!((cluster.stopped("logs"), last_drain(&cluster, old)), (1, DrainStatus::Draining));
    assert_eq!(cluster.finish_stopping(), 1);
    assert_eq!(last_drain(&cluster, old), DrainStatus::Complete);
}

#[test]
fn ignoring_system_jobs_leaves_them_running() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(2);
    cluster.start("logs", spec(System, 1));
    cluster.start("probe", spec(Sysbatch, 1));
    let spec = DrainSpec { deadline: Deadline::Now, ignore_system_jobs: true };
    cluster.run(DrainCommand::Start { node, spec, meta: Labels::new(), by: None });
    assert_eq!((cluster.active_on(node), last_drain(&cluster, node)), (2, DrainStatus::Complete));
}

#[test]
fn a_task_keeps_its_kill_timeout_and_then_the_drain_gives_up_by_name() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(2);
    cluster.start("web", service(1, |group| group.tasks[0].kill_timeout = secs(480)));
    cluster.start("logs", spec(System, 1));
    cluster.run(drain(old, Deadline::After(secs(10))));
    cluster.pass(secs(10));
    cluster.pass(secs(480 + 30) - NANO);
    assert_eq!((cluster.stopped("web"), cluster.stopped("logs")), (1, 0));
    cluster.pass(NANO);
    cluster.report(&cluster.allocs("logs")[0], Complete, None);
    assert_eq!(last_drain(&cluster, old), DrainStatus::Canceled);
    let left = vec![format!("web.main[0] ({})", cluster.allocs("web")[0].id)];
    assert_eq!(cluster.events(old).pop(), Some(NodeEventKind::DrainGaveUp { left, count: 1 }));
}

#[test]
fn a_deadline_that_passed_while_no_server_ran_still_gives_work_its_time_to_stop() {
    let (mut cluster, old, _) = mixed();
    cluster.run(drain(old, Deadline::After(secs(10))));
    cluster.pass(HOUR);
    assert_eq!((cluster.stopped("logs"), last_drain(&cluster, old)), (0, DrainStatus::Draining));
}

#[test]
fn a_deadline_can_be_extended_and_shortened() {
    let (mut cluster, old, _) = mixed();
    let began = cluster.now;
    cluster.run(drain(old, Deadline::After(secs(600))));
    cluster.pass(secs(300));
    cluster.run(drain(old, Deadline::After(HOUR)));
    let extended = cluster.node(old).drain.unwrap();
    assert_eq!((extended.started_at, extended.force_at), (began, Some(began + secs(3900))));
    cluster.pass(secs(600));
    assert_eq!(cluster.stopped("report"), 0);
    cluster.run(drain(old, Deadline::After(secs(1))));
    cluster.pass(secs(1));
    assert_eq!(cluster.stopped("report"), 2);
    assert_eq!(
        cluster.events(old)[1..],
        [NodeEventKind::DrainSet, NodeEventKind::DrainUpdated, NodeEventKind::DrainUpdated]
    );
}

#[test]
fn a_cancel_keeps_what_has_not_moved_and_the_meta() {
    let (mut cluster, node, _) = mixed();
    let spec = DrainSpec { deadline: Deadline::After(secs(10)), ignore_system_jobs: false };
    cluster.run(DrainCommand::Start { node, spec, meta: labels(&[("message", "kernel")]), by: None });
    assert!(matches!(
        cluster.try_apply(&Command::Node(NodeCommand::SetEligibility { node, eligible: true })),
        Err(Refusal::NodeIsDraining { .. })
    ));
    cluster.run(cancel_keeping_ineligible(node));
    cluster.run_nodes();
    cluster.pass(HOUR);
    let last = cluster.node(node).last_drain.clone().unwrap();
    assert_eq!((last.status, last.meta), (DrainStatus::Canceled, labels(&[("message", "kernel")])));
    assert_eq!((cluster.active_on(node), cluster.node(node).eligible), (4, false));
    cluster.run(drain(node, Deadline::Never));
    assert_eq!(cluster.node(node).last_drain.as_ref().unwrap().meta, Labels::new());
}

#[test]
fn cancelling_no_drain_adds_no_event_and_brings_system_jobs_back() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.start("logs", spec(System, 1));
    cluster.run(drain(node, Deadline::Never));
    cluster.run_nodes();
    let before = cluster.node(node);
    cluster.pass(secs(30));
    cluster.run(cancel(node));
    let spent = before.last_drain.clone().map(|last| LastDrain { is_outdated: true, ..last });
    assert_eq!((&cluster.node(node).events, &cluster.node(node).last_drain), (&before.events, &spent));
    assert_eq!(cluster.active_on(node), 1);
}

#[test]
fn purging_the_last_job_lets_a_drain_finish() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.start("web", spec(Service, 1));
    cluster.run(drain(node, Deadline::Never));
    cluster.run(purge_job("web"));
    cluster.run_nodes();
    assert_eq!(last_drain(&cluster, node), DrainStatus::Complete);
}

#[test]
fn plans_are_split_at_the_batch_limit() {
    let mut cluster = Cluster { max_steps: 2, ..Cluster::default() };
    let old = cluster.add_node(5);
    cluster.start("web", service(5, |group| group.migrate.max_parallel = 5));
    cluster.add_node(5);
    cluster.try_apply(&drain(old, Deadline::Never)).unwrap();
    for (stopped, cut_short) in [(2, true), (4, true), (5, false)] {
        let moves = cluster.moves(&key("web"));
        cluster.try_apply(&moves.command.map(Command::Job).unwrap()).unwrap();
        assert_eq!((cluster.stopped("web"), moves.cut_short), (stopped, cut_short));
    }
}

#[test]
fn batch_work_that_its_node_had_stopped_before_the_deadlines_order_runs_again() {
    for (status, reruns) in [(Lost, 1), (Complete, 0)] {
        let mut cluster = Cluster::default();
        let old = cluster.add_node(1);
        cluster.start("report", spec(Batch, 1));
        let alloc = cluster.active("report").remove(0);
        let new = cluster.add_node(1);
        cluster.run(drain(old, Deadline::Now));
        cluster.report(&alloc, status, None);
        assert_eq!(cluster.active_on(new), reruns, "{status:?}");
    }
}

#[test]
fn batch_work_that_had_not_started_by_the_deadline_is_moved() {
    let mut cluster = Cluster::default();
    let old = cluster.add_node(1);
    cluster.register("report", spec(Batch, 1));
    let new = cluster.add_node(1);
    cluster.run(drain(old, Deadline::Now));
    assert_eq!(cluster.active_on(new), 1);
}

#[test]
fn a_drain_is_not_complete_while_the_node_has_work_that_the_server_has_forgotten() {
    for is_stopped_in_time in [true, false] {
        let mut cluster = Cluster::default();
        let node = cluster.add_node_with(1, |it| it.attributes = labels(&[(Profile::UNLISTED, "3f2a9c1e")]));
        cluster.run(drain(node, Deadline::After(HOUR)));
        cluster.pass(HOUR + cluster.policy.stage_grace - NANO);
        assert_eq!(last_drain(&cluster, node), DrainStatus::Draining);
        if is_stopped_in_time {
            cluster.run(registration(node, profile("node-0", 1)));
        }
        cluster.pass(NANO);
        let expected = if is_stopped_in_time { DrainStatus::Complete } else { DrainStatus::Canceled };
        assert_eq!(last_drain(&cluster, node), expected);
    }
}

#[test]
fn a_fleet_drains_deadline_spares_an_alloc_whose_node_is_back_and_has_not_reported() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(2);
    cluster.start("web", service(2, |group| group.disconnect.lost_after = Some(HOUR)));
    cluster.run(NodeCommand::MissedHeartbeat { node, brake: false });
    cluster.run(DrainCommand::StartFleet(NewFleetDrain {
        id: FleetDrainId::MIN,
        title: String::new(),
        nodes: [node].into(),
        spec: DrainSpec { deadline: Deadline::After(secs(5)), ignore_system_jobs: false },
        max_nodes: 1,
        has_step: false,
        overrides_budgets: false,
        options: Default::default(),
        by: None,
    }));
    cluster.pass(secs(10));
    cluster.run(NodeCommand::Heartbeat { node });
    assert_eq!(cluster.active_on(node), 2);
    assert!(matches!(
        cluster.state.fleet_drain(FleetDrainId::MIN).unwrap().status,
        FleetDrainStatus::Paused(_)
    ));
}

#[test]
fn a_scale_in_is_planned_again_if_a_drain_has_moved_the_alloc_that_it_meant_to_stop() {
    let start_first = |group: &mut Group| {
        group.meta.insert(Group::MIGRATE.into(), Group::START_FIRST.into());
    };
    let mut cluster = Cluster::default();
    let old = cluster.add_node(1);
    cluster.start("web", service(1, start_first));
    let outgoing = cluster.active("web").remove(0);
    cluster.add_node(1);
    cluster.run(drain(old, Deadline::Never));
    let steps = vec![Step::Stop { alloc: outgoing.id, reason: StopReason::NotNeeded }];
    let plan = Plan { job: key("web"), revision: Some(outgoing.revision), eval: EvalId::MIN, steps };
    assert_eq!(cluster.try_apply(&Command::Job(JobCommand::Migrate(plan))).unwrap().stale_steps, 1);
    assert_eq!(cluster.current(&outgoing).desired.membership, Membership::Outgoing);
}

#[test]
fn a_countdown_that_a_new_leader_restarts_ends_although_its_job_waited_for_capacity() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.start("web", service(1, |group| group.disconnect.stop_on_client_after = Some(secs(30))));
    cluster.run(NodeCommand::MissedHeartbeat { node, brake: false });
    cluster.pass(HOUR);
    assert_eq!(cluster.state.pending_evals(&key("web")).count(), 0);
    cluster.try_apply(&Command::Node(NodeCommand::RestartSafetyWaits { call_timeout: secs(60) })).unwrap();
    assert_eq!(cluster.state.pending_evals(&key("web")).count(), 1);
}
