//! The budget, while reports come late and jobs change.

use std::sync::Arc;

use crate::prelude::*;

const FLEET_DRAIN: FleetDrainId = FleetDrainId::MAX;

fn serving(cluster: &Cluster) -> u32 {
    cluster.state.serving(&key("web"), "main")
}

fn indexes(cluster: &Cluster, job: &str) -> Vec<u32> {
    cluster.active(job).iter().map(|alloc| alloc.index).collect()
}

/// The service `web`, with each allocation on a node of its own.
fn spread_out(count: u32, change: impl FnOnce(&mut Group)) -> (Cluster, Vec<Arc<Alloc>>) {
    let mut cluster = Cluster::default();
    cluster.add_nodes(count as usize, 1);
    cluster.start("web", service(count, change));
    let allocs = cluster.active("web");
    (cluster, allocs)
}

fn numbered(alloc: &Alloc, sequence: u64, status: ClientStatus, healthy: Option<bool>) -> Command {
    let update = AllocUpdate { id: alloc.id, status, healthy, tasks: None, sequence: Some(sequence) };
    Command::Node(NodeCommand::Report { node: alloc.node, updates: vec![update] })
}

#[test]
fn an_old_healthy_report_does_not_undo_a_newer_unhealthy_one() {
    let (mut cluster, allocs) = spread_out(2, |_| {});
    cluster.add_node(1);
    cluster.run(numbered(&allocs[0], 3, Running, Some(false)));
    cluster.run(numbered(&allocs[0], 5, Running, Some(false)));
    cluster.run(drain(allocs[1].node, Deadline::Never));
    cluster.run(numbered(&allocs[0], 4, Running, Some(true)));
    assert_eq!((serving(&cluster), cluster.stopped("web")), (1, 0));
    cluster.run(numbered(&allocs[0], 6, Running, Some(true)));
    assert_eq!(cluster.stopped("web"), 1);
    cluster.run(numbered(&allocs[0], 1, Failed, None));
    assert_eq!(cluster.current(&allocs[0]).observed.status, Failed, "an end is never late");
}

#[test]
fn a_start_first_move_keeps_the_old_allocation_while_others_are_unhealthy() {
    let (mut cluster, allocs) = spread_out(4, start_first);
    cluster.add_node(1);
    cluster.run(drain(allocs[0].node, Deadline::Never));
    cluster.report(&allocs[1], Running, Some(false));
    cluster.report(&allocs[2], Running, Some(false));
    cluster.start_pending();
    assert_eq!(cluster.wait_of(&allocs[0]), Some(Wait::TooFewHealthy { healthy: 3, floor: 3 }));
    let step = Step::Stop { alloc: allocs[0].id, reason: StopReason::Drained };
    let plan =
        Plan { job: key("web"), revision: Some(allocs[0].revision), eval: EvalId::MAX, steps: vec![step] };
    assert_eq!(cluster.run(JobCommand::Migrate(plan)).stale_steps, 1, "the guard refuses it too");
    cluster.report(&allocs[1], Running, Some(true));
    assert_eq!((cluster.current(&allocs[0]).desired.stop, serving(&cluster)), (Some(StopReason::Drained), 3));
}

#[test]
fn a_lower_count_stops_the_least_healthy_first() {
    let (mut cluster, allocs) = spread_out(5, |_| {});
    cluster.report(&allocs[0], Running, None);
    cluster.report(&allocs[1], Running, Some(false));
    cluster.report(&allocs[2], Failed, None);
    for (count, left) in [(3, vec![0, 3, 4]), (2, vec![3, 4]), (1, vec![3])] {
        cluster.register("web", service(count, |_| {}));
        assert_eq!(indexes(&cluster, "web"), left);
    }
}

#[test]
fn a_scale_in_that_was_planned_on_old_health_is_refused() {
    let (mut cluster, allocs) = spread_out(2, |_| {});
    cluster
        .try_apply(&Command::Job(JobCommand::Register(Submission::new(key("web"), service(1, |_| {})))))
        .unwrap();
    let planned = plan_job(&mut cluster.draft(), &key("web")).unwrap().command.map(Command::Job).unwrap();
    cluster.try_apply(&report(&allocs[0], Running, Some(false))).unwrap();
    cluster.run(planned);
    assert_eq!((indexes(&cluster, "web"), serving(&cluster)), (vec![1], 1));
}

#[test]
fn a_drain_does_not_count_on_allocations_that_a_lower_count_is_about_to_stop() {
    let (mut cluster, allocs) = spread_out(4, |_| {});
    cluster.add_nodes(3, 1);
    cluster
        .try_apply(&Command::Job(JobCommand::Register(Submission::new(key("web"), service(2, |_| {})))))
        .unwrap();
    for alloc in &allocs[..3] {
        cluster.try_apply(&drain(alloc.node, Deadline::Never)).unwrap();
    }
    let Some(JobCommand::Migrate(plan)) = cluster.moves(&key("web")).command else { panic!("one may move") };
    assert_eq!(plan.steps.len(), 1);
}

#[test]
fn a_lower_count_keeps_the_low_disks_whatever_drains_or_waits_for_capacity() {
    let shards = |count| {
        database(|group| {
            group.count = count;
            group.volumes[0].per_alloc = true;
        })
    };
    for missing_volume in [None, Some(0)] {
        let mut cluster = Cluster::default();
        for _ in 0..3 {
            cluster.add_storage_node(1);
        }
        for index in (0..3).filter(|index| Some(*index) != missing_volume) {
            let id = format!("data[{index}]");
            cluster.run(register_volume(&id, disk(&id)));
        }
        cluster.start("db", shards(3));
        cluster.run(drain(cluster.active("db")[0].node, Deadline::Never));
        cluster.register("db", shards(2));
        cluster.run_nodes();
        assert_eq!(indexes(&cluster, "db"), if missing_volume.is_some() { vec![1] } else { vec![0, 1] });
    }
}

#[test]
fn settings_and_looser_rules_change_in_place() {
    fn per_rack(limit: &str) -> Constraint {
        Constraint::new("${meta.rack}", Operator::DistinctProperty, limit)
    }
    type Change = fn(&mut JobSpec);
    let cases: [(&str, Change, usize); 7] = [
        ("a higher limit", |job| job.groups[0].constraints[0] = per_rack("3"), 0),
        ("no limit", |job| job.groups[0].constraints.clear(), 0),
        ("start-first", |job| start_first(&mut job.groups[0]), 0),
        ("an order", |job| tier(2)(&mut job.groups[0]), 0),
        ("a lower limit", |job| job.groups[0].constraints[0] = per_rack("1"), 1),
        ("a limit over all groups", |job| job.constraints.push(per_rack("2")), 1),
        ("meta that tasks see", |job| job.groups[0].meta = labels(&[("owner", "ops")]), 1),
    ];
    for (name, change, restarts) in cases {
        let mut cluster = Cluster::default();
        cluster.add_node_with(2, |profile| profile.meta = labels(&[("rack", "r1")]));
        let mut job = service(1, |group| group.constraints.push(per_rack("2")));
        cluster.start("web", job.clone());
        change(&mut job);
        cluster.register("web", job.clone());
        assert_eq!(cluster.stopped("web"), restarts, "{name}");
        assert_eq!(cluster.active("web")[0].tier, job.groups[0].drain_order(), "{name}");
    }
}

#[test]
fn a_retry_goes_to_a_node_where_it_has_not_failed_however_empty_that_one_is() {
    let mut cluster = Cluster::default();
    let good = cluster.add_node(9);
    cluster.start("web", service(4, |_| {}));
    let broken = cluster.add_nodes(2, 9);
    cluster.run(JobCommand::StopAlloc { alloc: cluster.active("web")[0].id, skip_shutdown_delay: false });
    for _ in &broken {
        let retry = cluster.active("web").remove(0);
        assert!(broken.contains(&retry.node));
        cluster.report(&retry, Failed, None);
        cluster.pass(HOUR);
    }
    assert_eq!(cluster.active_on(good), 4);
}

/// A fleet drain of two nodes, with an hour's deadline, whose replacements never turn healthy.
fn draining_onto_broken_nodes(deadline: Deadline, overrides_budgets: bool) -> (Cluster, Vec<NodeId>) {
    let mut cluster = Cluster::default();
    let nodes = cluster.add_nodes(2, 2);
    cluster.start("web", service(4, |_| {}));
    cluster.add_node(9);
    cluster.run(DrainCommand::StartFleet(NewFleetDrain {
        id: FLEET_DRAIN,
        title: String::new(),
        nodes: nodes.iter().copied().collect(),
        spec: DrainSpec { deadline, ignore_system_jobs: false },
        max_nodes: 1,
        has_step: false,
        overrides_budgets,
        options: Default::default(),
        by: None,
    }));
    for _ in 0..3 {
        while cluster.finish_stopping() > 0 {}
        cluster.pass(HOUR);
    }
    (cluster, nodes)
}

fn fleet_drain_status(cluster: &Cluster) -> FleetDrainStatus {
    cluster.state.fleet_drain(FLEET_DRAIN).unwrap().status.clone()
}

#[test]
fn a_fleet_drain_pauses_at_each_deadline_that_would_break_a_budget() {
    let (mut cluster, nodes) = draining_onto_broken_nodes(Deadline::After(HOUR), false);
    let why = "node node-0: its deadline would take web.main to 2 healthy, below its floor of 3";
    assert_eq!((fleet_drain_status(&cluster), serving(&cluster)), (FleetDrainStatus::Paused(why.into()), 3));

    cluster.run(DrainCommand::ControlFleet { fleet_drain: FLEET_DRAIN, control: FleetControl::Resume });
    cluster.pass(HOUR - NANO);
    assert_eq!(fleet_drain_status(&cluster), FleetDrainStatus::Running);
    cluster.pass(NANO);
    assert_eq!((fleet_drain_status(&cluster), serving(&cluster)), (FleetDrainStatus::Paused(why.into()), 3));

    cluster.run(DrainCommand::ControlFleet {
        fleet_drain: FLEET_DRAIN,
        control: FleetControl::ResumeAndOverrideBudgets,
    });
    let breach = BudgetBreach { job: key("web"), group: "main".into(), healthy: 2, floor: 3 };
    assert_eq!(cluster.node(nodes[0]).last_drain.as_ref().unwrap().overridden_budgets, [breach]);
}

#[test]
fn a_fleet_drain_breaks_a_budget_only_when_asked_to_and_then_records_it() {
    for (deadline, overrides_budgets) in [(Deadline::After(HOUR), true), (Deadline::Now, false)] {
        let (cluster, _) = draining_onto_broken_nodes(deadline, overrides_budgets);
        let breach = BudgetBreach { job: key("web"), group: "main".into(), healthy: 0, floor: 3 };
        assert_eq!(cluster.state.fleet_drain(FLEET_DRAIN).unwrap().overridden_budgets, [breach]);
        assert_eq!(fleet_drain_status(&cluster), FleetDrainStatus::Complete);
    }
}

#[test]
fn a_node_that_is_about_to_shut_down_keeps_its_own_deadline_in_a_paused_fleet_drain() {
    let (mut cluster, nodes) = draining_onto_broken_nodes(Deadline::After(HOUR), false);
    cluster.run(DrainCommand::StartOwn { node: nodes[0], within: secs(90) });
    cluster.pass(secs(90));
    assert_eq!(cluster.active_on(nodes[0]), 0);
}
