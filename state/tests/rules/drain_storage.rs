//! Drains of nodes that have volumes and storage plugins.

use crate::prelude::*;

fn plugin_job(kind: JobKind, side: PluginKind) -> JobSpec {
    let mut job = spec(kind, 1);
    job.groups[0].tasks[0].plugin =
        Some(PluginTask { id: PLUGIN.into(), kind: side, health_timeout: secs(30) });
    job
}

fn told(cluster: &Cluster, node: NodeId) -> Vec<String> {
    let stopping = cluster.state.assigned_to(node).filter(|alloc| alloc.desired.stop.is_some());
    stopping.map(|alloc| alloc.job.id.to_string()).collect()
}

#[test]
fn work_goes_then_its_claims_then_system_jobs_then_theirs_then_the_plugin() {
    for deadline in [Deadline::Never, Deadline::Now] {
        let Db { mut cluster, old, writer, .. } = db(&[Attach], |_| {});
        cluster.run(register_volume("logs", disk("logs")));
        let mut shipper = spec(System, 1);
        shipper.groups[0].volumes.push(VolumeRequest::new("logs", "logs"));
        writes_as(Access::MultiNodeMultiWriter)(&mut shipper.groups[0]);
        cluster.register("shipper", shipper);
        let shipper = cluster.active("shipper").into_iter().find(|alloc| alloc.node == old).unwrap();
        cluster.mount(&shipper, "logs");
        cluster.start("plugin", plugin_job(System, PluginKind::Node));

        cluster.run(drain(old, deadline));
        for (job, alloc) in [("db", writer.id), ("shipper", shipper.id)] {
            assert_eq!(told(&cluster, old), [job]);
            cluster.finish_stopping();
            assert_eq!(cluster.call(Code::Ok), (Unmount(alloc), old));
            assert!(told(&cluster, old).is_empty());
            assert_eq!(cluster.call(Code::Ok), (Unpublish, old));
        }
        assert_eq!(told(&cluster, old), ["plugin"]);
        cluster.finish_stopping();
        assert_eq!(last_drain(&cluster, old), DrainStatus::Complete);
    }
}

#[test]
fn a_controller_that_runs_as_a_service_moves_as_soon_as_only_plugins_are_left() {
    let Db { mut cluster, old, spare, .. } = db(&[Attach], |_| {});
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: false });
    cluster.start("controller", plugin_job(Service, PluginKind::Controller));
    cluster.run(NodeCommand::SetEligibility { node: spare, eligible: true });
    cluster.run(drain(old, Deadline::After(HOUR)));
    cluster.finish_stopping();
    assert_eq!(
        cluster.wait_of(&cluster.active("controller")[0]),
        Some(Wait::EarlierStage(Stage::WorkClaims))
    );
    cluster.serve_calls();
    assert_eq!(cluster.active("controller")[0].node, spare);
    cluster.finish_stopping();
    assert_eq!(last_drain(&cluster, old), DrainStatus::Complete);
}

#[test]
fn an_unmount_that_outlasts_the_deadline_fails_the_drain_and_keeps_its_plugin() {
    let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
    cluster.start("plugin", plugin_job(System, PluginKind::Node));
    cluster.start("shipper", spec(System, 1));
    cluster.run(drain(old, Deadline::After(secs(60))));
    cluster.finish_stopping();
    cluster.call(Code::Internal);
    cluster.pass(secs(60) + cluster.policy.stage_grace - NANO);
    assert!(told(&cluster, old).is_empty());
    cluster.pass(NANO);
    assert_eq!(told(&cluster, old), ["shipper"]);
    cluster.finish_stopping();
    cluster.pass(cluster.policy.stage_grace);
    let Some(NodeEventKind::DrainGaveUp { left, count: 2 }) = cluster.events(old).pop() else {
        panic!("{:?}", cluster.events(old))
    };
    assert!(left[0] == "the claim of db.main[0] on volume data" && left[1].starts_with("plugin.main[0]"));
    assert_eq!((last_drain(&cluster, old), cluster.active_on(old)), (DrainStatus::Canceled, 1));
    assert_eq!(cluster.serve_calls().len(), 2, "the release goes on");
}

#[test]
fn ignoring_system_jobs_leaves_the_plugins_but_waits_for_the_works_claims() {
    let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
    cluster.start("plugin", plugin_job(System, PluginKind::Node));
    let spec = DrainSpec { deadline: Deadline::Never, ignore_system_jobs: true };
    cluster.run(DrainCommand::Start { node: old, spec, meta: Labels::new(), by: None });
    cluster.finish_stopping();
    assert_eq!(last_drain(&cluster, old), DrainStatus::Draining);
    cluster.serve_calls();
    assert_eq!((last_drain(&cluster, old), cluster.active_on(old)), (DrainStatus::Complete, 1));
}

#[test]
fn the_drain_of_a_dead_node_waits_only_for_its_claims() {
    let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
    cluster.run(drain(old, Deadline::Never));
    cluster.run(silent(old));
    assert_eq!(last_drain(&cluster, old), DrainStatus::Draining);
    assert_eq!(
        (cluster.serve_calls(), last_drain(&cluster, old)),
        (vec![(Unpublish, old)], DrainStatus::Complete)
    );
}

#[test]
fn a_writer_is_not_moved_while_no_controller_could_move_its_disk() {
    let Db { mut cluster, old, controller, writer, .. } = db(&[Attach], |_| {});
    cluster.run(silent(controller));
    cluster.run(drain(old, Deadline::Never));
    let wait = cluster.wait_of(&writer).unwrap();
    let Wait::NoRoom(failure) = &wait else { panic!("{wait:?}") };
    assert!(failure.to_string().contains("plugin disks has no healthy controller"), "{wait:?}");
    cluster.run(NodeCommand::Heartbeat { node: controller });
    assert_eq!(told(&cluster, old), ["db"]);
}

#[test]
fn a_node_that_returns_while_its_drain_waits_for_claims_must_first_stop_its_work() {
    let Db { mut cluster, old, writer, .. } = db(&[Attach], |_| {});
    cluster.start("web", spec(Service, 2));
    cluster.run(drain(old, Deadline::Never));
    cluster.run(silent(old));
    cluster.run(NodeCommand::Heartbeat { node: old });
    cluster.report(&writer, Complete, None);
    cluster.serve_calls();
    assert_eq!((told(&cluster, old), last_drain(&cluster, old)), (vec!["web".into()], DrainStatus::Draining));
    cluster.finish_stopping();
    assert_eq!(last_drain(&cluster, old), DrainStatus::Complete);
}

#[test]
fn the_last_controller_stays_while_another_draining_node_needs_it() {
    let Db { mut cluster, old, controller, .. } = db(&[Attach], |_| {});
    let last = cluster
        .add_node_with(1, |profile| profile.plugins.push(unmoor_state::testing::controller(&[Attach])));
    cluster.run(silent(controller));
    let mut job = plugin_job(System, PluginKind::Controller);
    job.constraints.push(Constraint::new("${node.unique.id}", Operator::Equal, &last.to_string()));
    cluster.start("controller", job);
    for node in [old, last] {
        cluster.run(drain(node, Deadline::Never));
    }
    cluster.finish_stopping();
    assert_eq!(cluster.wait_of(&cluster.active("controller")[0]), Some(Wait::NeededByClaim));
    cluster.serve_calls();
    cluster.finish_stopping();
    assert_eq!([old, last].map(|node| last_drain(&cluster, node)), [DrainStatus::Complete; 2]);
}
