//! Fleet drains, and a node's drain of itself.

use FleetPhase::*;

use crate::prelude::*;

const FLEET_DRAIN: FleetDrainId = FleetDrainId::MAX;
const BEGUN: StepStatus = StepStatus::Begun { runner: 0 };

/// Whether an empty node waits for the operator before it goes back into service.
#[derive(Clone, Copy, PartialEq)]
enum OperatorStep {
    None,
    Required,
}

/// Three nodes with an allocation each, and a fleet drain over them. The nodes come in the fleet drain's order.
fn draining_fleet(
    max_nodes: u32,
    step: OperatorStep,
    prepare: impl FnOnce(&mut Cluster, &[NodeId]),
) -> (Cluster, Vec<NodeId>) {
    let mut cluster = Cluster::default();
    let nodes = cluster.add_nodes(3, 9);
    cluster.start("web", service(3, |_| {}));
    prepare(&mut cluster, &nodes);
    cluster.run(start_fleet_drain(&nodes, max_nodes, step));
    (cluster, nodes)
}

fn start_fleet_drain(nodes: &[NodeId], max_nodes: u32, step: OperatorStep) -> Command {
    let spec = DrainSpec { deadline: Deadline::Never, ignore_system_jobs: false };
    let nodes = nodes.iter().copied().collect();
    Command::Drain(DrainCommand::StartFleet(NewFleetDrain {
        id: FLEET_DRAIN,
        title: String::new(),
        nodes,
        spec,
        max_nodes,
        has_step: step == OperatorStep::Required,
        overrides_budgets: false,
        options: Default::default(),
        by: None,
    }))
}

fn phases(cluster: &Cluster, nodes: &[NodeId]) -> Vec<FleetPhase> {
    nodes.iter().map(|node| cluster.node(*node).fleet_member.unwrap().phase).collect()
}

fn status(cluster: &Cluster) -> FleetDrainStatus {
    cluster.state.fleet_drain(FLEET_DRAIN).unwrap().status.clone()
}

fn report_step(node: NodeId, status: StepStatus) -> Command {
    Command::Drain(DrainCommand::ReportStep { fleet_drain: FLEET_DRAIN, node, status })
}

fn control(control: FleetControl) -> Command {
    Command::Drain(DrainCommand::ControlFleet { fleet_drain: FLEET_DRAIN, control })
}

#[test]
fn work_goes_to_a_node_outside_the_fleet_drain_while_that_has_capacity_however_full_it_is() {
    for (room, moves) in [(3, 3), (2, 2)] {
        let (mut cluster, _) = draining_fleet(1, OperatorStep::None, |cluster, _| _ = cluster.add_node(room));
        cluster.run_nodes();
        let landed_outside = cluster
            .allocs("web")
            .into_iter()
            .filter(|alloc| cluster.node(alloc.node).fleet_member.is_none())
            .count();
        assert_eq!((landed_outside, cluster.stopped("web")), (moves, moves));
        assert_eq!(status(&cluster) == FleetDrainStatus::Complete, room == 3);
    }
}

#[test]
fn a_move_to_a_waiting_node_is_planned_again_if_another_node_came_back_meanwhile() {
    let (mut cluster, nodes) = draining_fleet(1, OperatorStep::Required, |_, _| {});
    cluster.run_nodes();
    cluster.run(report_step(nodes[0], BEGUN));
    cluster.try_apply(&drain(nodes[1], Deadline::Never)).unwrap();
    let stale = cluster.moves(&key("web")).command.map(Command::Job).unwrap();
    cluster.try_apply(&report_step(nodes[0], StepStatus::Done)).unwrap();
    assert_eq!(cluster.try_apply(&stale).unwrap().stale_steps, 1);
    let fresh = cluster.moves(&key("web")).command.map(Command::Job).unwrap();
    assert_eq!(cluster.try_apply(&fresh).unwrap().stale_steps, 0);
    assert_eq!(cluster.state.assigned_to(nodes[0]).count(), 1);
}

#[test]
fn an_alloc_is_not_placed_by_a_plan_from_before_its_nodes_fleet_drain_began() {
    let mut cluster = Cluster::default();
    let nodes = [0, 9].map(|capacity| cluster.add_node(capacity));
    cluster
        .try_apply(&Command::Job(JobCommand::Register(Submission::new(key("web"), spec(Service, 1)))))
        .unwrap();
    let stale = plan_job(&mut cluster.draft(), &key("web")).unwrap().command.map(Command::Job).unwrap();
    cluster.try_apply(&start_fleet_drain(&nodes, 1, OperatorStep::Required)).unwrap();
    assert_eq!(phases(&cluster, &nodes)[1], Waiting);
    assert_eq!(cluster.try_apply(&stale).unwrap().stale_steps, 1);
    cluster.settle();
    assert_eq!(cluster.active("web").len(), 1, "it is still the last resort");
}

#[test]
fn a_node_stays_out_until_its_step_is_done_and_a_step_begins_once() {
    let (mut cluster, nodes) = draining_fleet(2, OperatorStep::Required, |cluster, nodes| {
        drop(cluster.run(NodeCommand::SetEligibility { node: nodes[1], eligible: false }))
    });
    assert!(cluster.try_apply(&report_step(nodes[0], BEGUN)).is_err());
    cluster.run_nodes();
    assert_eq!(phases(&cluster, &nodes), [Empty, Empty, Waiting]);
    for (node, was_eligible) in [(nodes[0], true), (nodes[1], false), (nodes[2], true)] {
        assert!(cluster.try_apply(&report_step(node, StepStatus::Done)).is_err());
        cluster.run(report_step(node, BEGUN));
        assert!(cluster.try_apply(&report_step(node, BEGUN)).is_err() && !cluster.node(node).eligible);
        for _ in 0..2 {
            cluster.run(report_step(node, StepStatus::Done));
        }
        assert_eq!(cluster.node(node).eligible, was_eligible);
        cluster.run_nodes();
    }
    assert_eq!(status(&cluster), FleetDrainStatus::Complete);
    assert!(cluster.state.indexes_are_sound());
}

#[test]
fn whatever_leaves_a_node_in_doubt_pauses_the_fleet_drain_and_resuming_takes_that_node_first() {
    let mishaps: [fn(&mut Cluster, NodeId); 3] = [
        |cluster, node| drop(cluster.run(cancel(node))),
        |cluster, node| {
            cluster.run_nodes();
            cluster.run(NodeCommand::SetEligibility { node, eligible: true });
        },
        |cluster, node| {
            cluster.run_nodes();
            cluster.run(report_step(node, BEGUN));
            cluster.run(report_step(node, StepStatus::Failed("no".into())));
        },
    ];
    for mishap in mishaps {
        let (mut cluster, nodes) = draining_fleet(1, OperatorStep::Required, |_, _| {});
        mishap(&mut cluster, nodes[0]);
        cluster.run_nodes();
        assert!(matches!(status(&cluster), FleetDrainStatus::Paused(_)));
        assert_eq!(phases(&cluster, &nodes), [FleetPhase::Failed, Waiting, Waiting]);
        cluster.run(control(FleetControl::Resume));
        cluster.run_nodes();
        assert_eq!(phases(&cluster, &nodes), [Empty, Waiting, Waiting]);
    }
}

/// The first node of a fleet drain that takes one at a time, in its step.
fn in_step() -> (Cluster, Vec<NodeId>) {
    let (mut cluster, nodes) = draining_fleet(1, OperatorStep::Required, |_, _| {});
    cluster.run_nodes();
    cluster.run(report_step(nodes[0], StepStatus::Begun { runner: 7 }));
    (cluster, nodes)
}

#[test]
fn only_its_own_runner_may_begin_a_step_again() {
    let (mut cluster, nodes) = in_step();
    assert_eq!(
        [7, 8, 0]
            .map(|runner| cluster.try_apply(&report_step(nodes[0], StepStatus::Begun { runner })).is_ok()),
        [true, false, false]
    );
    assert_eq!(cluster.state.fleet_drain(FLEET_DRAIN).unwrap().steps.len(), 1);
}

#[test]
fn a_step_that_purges_its_node_holds_its_place_until_it_is_reported() {
    for (verdict, next) in [(StepStatus::Done, Draining), (StepStatus::Failed("no".into()), Waiting)] {
        let (mut cluster, nodes) = in_step();
        cluster.run(NodeCommand::Purge { node: nodes[0] });
        assert_eq!(phases(&cluster, &nodes[1..]), [Waiting, Waiting]);
        cluster.run(report_step(nodes[0], verdict));
        assert_eq!(
            (phases(&cluster, &nodes[1..])[0], status(&cluster) == FleetDrainStatus::Running),
            (next, next == Draining)
        );
    }
}

#[test]
fn the_next_node_waits_until_the_last_is_back_or_is_declared_gone() {
    let ways: [fn(NodeId) -> Command; 3] = [
        |node| Command::Node(NodeCommand::Heartbeat { node }),
        fence,
        |node| Command::Node(NodeCommand::Purge { node }),
    ];
    for way in ways {
        let (mut cluster, nodes) = in_step();
        cluster.run(silent(nodes[0]));
        cluster.run(report_step(nodes[0], StepStatus::Done));
        cluster.pass(1000 * HOUR);
        cluster.collect(GcThresholds::default());
        assert_eq!(phases(&cluster, &nodes), [Returning, Waiting, Waiting]);
        cluster.run(way(nodes[0]));
        assert_eq!(phases(&cluster, &nodes[1..]), [Draining, Waiting]);
        assert!(cluster.state.node(nodes[0]).is_none_or(|node| node.eligible));
    }
}

#[test]
fn no_step_begins_while_a_returned_node_still_runs_lost_work() {
    let (mut cluster, nodes) = draining_fleet(1, OperatorStep::Required, |_, _| {});
    cluster.run(silent(nodes[0]));
    cluster.run(NodeCommand::Heartbeat { node: nodes[0] });
    assert!(
        phases(&cluster, &nodes)[0] == Empty && cluster.try_apply(&report_step(nodes[0], BEGUN)).is_err()
    );
    cluster.run_nodes();
    cluster.run(report_step(nodes[0], BEGUN));
}

#[test]
fn a_node_is_taken_as_it_is_when_its_drain_begins() {
    let cordon = |node| Command::Node(NodeCommand::SetEligibility { node, eligible: false });
    let leave = |node| Command::Drain(DrainCommand::StartOwn { node, within: secs(120) });
    for (change, deadline, comes_back) in
        [(&cordon as &dyn Fn(_) -> _, None, false), (&leave, Some(secs(120)), true)]
    {
        let (mut cluster, nodes) = in_step();
        cluster.run(change(nodes[1]));
        cluster.run(report_step(nodes[0], StepStatus::Done));
        assert_eq!(cluster.node(nodes[1]).drain.unwrap().force_at, deadline.map(|span| cluster.now + span));
        cluster.run_nodes();
        cluster.run(DrainCommand::UndoOwn { node: nodes[1] });
        for it in [BEGUN, StepStatus::Done] {
            cluster.run(report_step(nodes[1], it));
        }
        assert_eq!(cluster.node(nodes[1]).eligible, comes_back);
    }
}

#[test]
fn a_new_fleet_drain_waits_for_the_step_of_a_cancelled_one_and_brings_back_what_that_left_out() {
    let again = |node| {
        let spec = DrainSpec { deadline: Deadline::Never, ignore_system_jobs: false };
        Command::Drain(DrainCommand::StartFleet(NewFleetDrain {
            overrides_budgets: false,
            options: Default::default(),
            id: FleetDrainId::MIN,
            title: String::new(),
            nodes: [node].into(),
            spec,
            max_nodes: 1,
            has_step: true,
            by: None,
        }))
    };
    let (mut cluster, nodes) = in_step();
    cluster.run(control(FleetControl::Cancel));
    assert!(cluster.try_apply(&again(nodes[0])).is_err());
    cluster.run(report_step(nodes[0], StepStatus::Failed("no".into())));
    cluster.run(again(nodes[0]));
    for status in [BEGUN, StepStatus::Done] {
        cluster.run(DrainCommand::ReportStep { fleet_drain: FleetDrainId::MIN, node: nodes[0], status });
    }
    assert!(cluster.node(nodes[0]).eligible);
}

#[test]
fn a_restored_fleet_drain_is_paused_and_trusts_no_node_to_be_empty() {
    let (mut cluster, nodes) = draining_fleet(1, OperatorStep::Required, |_, _| {});
    cluster.run_nodes();
    cluster.state = cluster.state.restored(1, cluster.state.records());
    cluster.settle();
    assert!(
        matches!(status(&cluster), FleetDrainStatus::Paused(_))
            && phases(&cluster, &nodes)[0] == FleetPhase::Failed
    );
}

#[test]
fn a_node_that_an_earlier_version_put_back_into_service_does_not_pass_for_drained() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.run(drain(node, Deadline::Never));
    cluster.state =
        State::load(9, [Record::Node(Node { eligible: true, ..Node::clone(&cluster.node(node)) }.into())]);
    cluster.run(NodeCommand::SetEligibility { node, eligible: false });
    assert!(!cluster.node(node).is_drained());
}

#[test]
fn a_cancelled_fleet_drain_gives_its_nodes_back() {
    let (mut cluster, nodes) = draining_fleet(1, OperatorStep::None, |_, _| {});
    cluster.run(control(FleetControl::Cancel));
    assert!(
        nodes
            .iter()
            .map(|node| cluster.node(*node))
            .all(|node| node.takes_work() && !node.is_to_be_drained())
    );
    assert!(cluster.try_apply(&control(FleetControl::Resume)).is_err());
}

#[test]
fn a_node_undoes_only_its_own_drain_and_never_puts_off_a_deadline() {
    let own = |node| Command::Drain(DrainCommand::StartOwn { node, within: secs(120) });
    type Script<'a> = &'a dyn Fn(NodeId) -> Vec<Command>;
    let cases: [(Script, u64, bool); 6] = [
        (
            &|node| vec![own(node), Command::Drain(DrainCommand::StartOwn { node, within: secs(119) })],
            119,
            true,
        ),
        (
            &|node| vec![own(node), Command::Node(NodeCommand::SetEligibility { node, eligible: false })],
            120,
            false,
        ),
        (&|node| vec![own(node), own(node)], 120, true),
        (&|node| vec![drain(node, Deadline::After(HOUR)), own(node)], 120, false),
        (&|node| vec![drain(node, Deadline::After(secs(5))), own(node)], 5, false),
        (&|node| vec![own(node), drain(node, Deadline::After(secs(9)))], 9, false),
    ];
    for (commands, deadline, comes_back) in cases {
        let mut cluster = Cluster::default();
        let node = cluster.add_node(1);
        cluster.start("web", service(1, |_| {}));
        for command in commands(node) {
            cluster.run(command);
        }
        assert_eq!(cluster.node(node).drain.unwrap().force_at, Some(cluster.now + secs(deadline)));
        cluster.run(DrainCommand::UndoOwn { node });
        assert_eq!(cluster.node(node).eligible, comes_back);
    }
}
