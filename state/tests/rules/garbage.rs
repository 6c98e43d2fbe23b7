//! What is collected, and what must stay.

use crate::prelude::*;

fn force(cluster: &mut Cluster) -> usize {
    cluster.collect(GcThresholds::default())
}

fn count(cluster: &Cluster, kind: &str) -> usize {
    cluster.state.counts().into_iter().find(|(name, _)| *name == kind).unwrap().1
}

fn defaults() -> GcThresholds {
    let day = 24 * HOUR;
    GcThresholds {
        job: 4 * HOUR,
        eval: HOUR,
        batch_eval: day,
        deployment: HOUR,
        plugin: HOUR,
        claim: secs(300),
        token: HOUR,
        node: day,
        ..GcThresholds::default()
    }
}

#[test]
fn ended_allocs_go_while_their_evaluation_stays_for_the_live_one() {
    let mut cluster = Cluster::default();
    cluster.add_nodes(3, 1);
    cluster.start("web", spec(Service, 3));
    let [stopped, lost, live] = <[_; 3]>::try_from(cluster.active("web")).unwrap();
    cluster.run(JobCommand::StopAlloc { alloc: stopped.id, skip_shutdown_delay: false });
    cluster.run_nodes();
    cluster.add_node(1);
    cluster.run(silent(lost.node));
    cluster.run_nodes();
    cluster.pass(HOUR - NANO);
    assert_eq!(cluster.collect(defaults()), 0);
    cluster.pass(NANO);
    cluster.collect(defaults());
    assert_eq!(
        [&stopped, &lost, &live].map(|alloc| cluster.state.alloc(alloc.id).is_some()),
        [false, true, true],
        "the lost allocation may still run"
    );
    cluster.run(NodeCommand::Heartbeat { node: lost.node });
    cluster.run_nodes();

    cluster.pass(HOUR);
    cluster.collect(defaults());
    assert_eq!([&lost, &live].map(|alloc| cluster.state.alloc(alloc.id).is_some()), [false, true]);
    assert!(cluster.state.eval(live.eval).is_some());
}

#[test]
fn an_alloc_that_was_only_told_to_stop_survives_any_collection_with_its_job() {
    let mut cluster = Cluster::default();
    cluster.add_node(1);
    cluster.start("web", spec(Service, 1));
    cluster.run(stop_job("web"));
    force(&mut cluster);
    assert_eq!((cluster.allocs("web").len(), count(&cluster, "job")), (1, 1));
    cluster.finish_stopping();
    force(&mut cluster);
    assert_eq!(cluster.state.records().count(), 2, "the namespace and the node are left");
}

#[test]
fn a_failed_alloc_goes_only_once_it_has_a_successor_or_its_job_is_stopped() {
    let policies = [(true, 0), (false, 1), (false, 0)];
    for ((unlimited, attempts), is_stopped) in policies.into_iter().zip([false, false, true]) {
        let mut cluster = Cluster::default();
        cluster.add_node(1);
        let job = service(1, |group| {
            group.reschedule.unlimited = unlimited;
            group.reschedule.attempts = attempts;
            group.reschedule.interval = HOUR;
        });
        cluster.start("web", job);
        let failed = cluster.active("web").remove(0);
        cluster.report(&failed, Failed, None);
        force(&mut cluster);
        cluster.run(JobCommand::Evaluate { job: key("web"), force_reschedule: false });
        assert_eq!(cluster.allocs("web").len(), 1, "a collection must not bring a new try");
        cluster.pass(2 * HOUR);
        is_stopped.then(|| cluster.run(stop_job("web")));
        force(&mut cluster);
        assert!(cluster.state.alloc(failed.id).is_none());
    }
}

#[test]
fn finished_batch_work_stays_until_the_whole_job_goes_at_its_threshold() {
    let mut cluster = Cluster::default();
    let thresholds = GcThresholds { job: 96 * HOUR, ..defaults() };
    cluster.add_node(2);
    cluster.start("report", spec(Batch, 2));
    cluster.report(&cluster.active("report")[0], Complete, None);
    force(&mut cluster);
    assert_eq!(cluster.allocs("report").len(), 2);
    cluster.report(&cluster.active("report")[0], Complete, None);
    for (time, left) in [(95 * HOUR, 1), (HOUR, 0)] {
        cluster.pass(time);
        cluster.collect(thresholds);
        assert_eq!(
            [count(&cluster, "job"), count(&cluster, "allocation") / 2, count(&cluster, "evaluation")],
            [left; 3]
        );
    }
}

#[test]
fn a_job_that_is_run_in_many_versions_keeps_only_the_last_few() {
    let mut cluster = Cluster::default();
    cluster.add_node(2);
    cluster.start("web", spec(Service, 1));
    for version in 0..30 {
        cluster.start("report", changed(spec(Batch, 1), &version.to_string()));
        cluster.report(&cluster.active("report")[0], Complete, None);
        cluster.register("web", changed(spec(Service, 0), &version.to_string()));
    }
    cluster.pass(24 * HOUR);
    cluster.collect(GcThresholds { job: 99 * HOUR, ..defaults() });
    // One version of `web` more, for its allocation that is still stopping.
    assert_eq!(["allocation", "evaluation", "job_version"].map(|kind| count(&cluster, kind)), [2, 2, 11]);
}

#[test]
fn the_version_to_revert_to_is_kept() {
    let mut cluster = Cluster::default();
    cluster.add_node(2);
    cluster.start("web", spec(Service, 1));
    for version in 0..9 {
        cluster.register("web", changed(spec(Service, 1), &version.to_string()));
        cluster.finish_stopping();
    }
    force(&mut cluster);
    assert_eq!(cluster.state.stable_version(&key("web")).unwrap().version, 0);
}

#[test]
fn a_down_node_goes_unless_work_a_countdown_or_a_claim_still_hangs_on_it() {
    type Change = fn(&mut Group);
    let cases: [(Change, bool); 3] = [
        (|_| {}, true),
        (|group| group.disconnect.replace = false, false),
        (|group| group.disconnect.stop_on_client_after = Some(48 * HOUR), false),
    ];
    for (change, goes) in cases {
        let mut cluster = Cluster::default();
        let node = cluster.add_node(1);
        cluster.start("web", service(1, change));
        cluster.run(silent(node));
        cluster.pass(24 * HOUR - NANO);
        cluster.collect(defaults());
        assert_eq!(count(&cluster, "node"), 1);
        force(&mut cluster);
        assert_eq!(cluster.state.node(node).is_none(), goes);
    }
    let Db { mut cluster, old, writer, .. } = db(&[Attach], |_| {});
    cluster.run(silent(old));
    force(&mut cluster);
    assert!(cluster.state.node(old).is_some() && cluster.state.alloc(writer.id).is_some());
    cluster.serve_calls();
    force(&mut cluster);
    assert!(cluster.state.node(old).is_none() && cluster.state.alloc(writer.id).is_none());
}

#[test]
fn only_a_deployment_that_has_ended_and_has_no_live_alloc_goes() {
    let mut cluster = Cluster::default();
    cluster.add_node(2);
    cluster.start("successful", spec(Service, 1));
    cluster.register("failed", service(1, |group| group.tasks[0].resources.cpu = 9000));
    cluster.pass(HOUR);
    cluster.register("active", spec(Service, 1));
    force(&mut cluster);
    assert_eq!(
        ["failed", "active", "successful"].map(|job| cluster.state.deployments_of(&key(job)).count()),
        [0, 1, 1]
    );
}

#[test]
fn a_plugin_stays_while_an_instance_a_volume_or_a_job_has_it() {
    let mut cluster = Cluster::default();
    let node = cluster.add_storage_node(0);
    let job = |id: &str| {
        service(0, |group| {
            group.tasks[0].plugin =
                Some(PluginTask { id: id.into(), kind: PluginKind::Node, health_timeout: HOUR })
        })
    };
    let steps = [
        (register_volume("data", disk("data")), 1),
        (Command::Node(NodeCommand::Purge { node }), 1),
        (Command::Job(JobCommand::Register(Submission::new(key("plugin"), job(PLUGIN)))), 1),
        (Command::Volume(VolumeCommand::Deregister { volume: volume("data"), force: false }), 1),
        (Command::Job(JobCommand::Register(Submission::new(key("plugin"), job("other")))), 0),
    ];
    for (command, plugins) in steps {
        cluster.run(command);
        let volumes = count(&cluster, "volume");
        force(&mut cluster);
        assert_eq!((count(&cluster, "plugin"), count(&cluster, "volume")), (plugins, volumes));
    }
}

#[test]
fn a_call_that_failed_for_good_is_tried_again_after_the_claim_threshold() {
    for (code, is_retried) in [(Code::PermissionDenied, true), (Code::Unimplemented, false)] {
        let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
        cluster.run(silent(old));
        cluster.call(code);
        for (time, is_due) in [(secs(300) - NANO, false), (NANO, is_retried)] {
            cluster.pass(time);
            cluster.collect(defaults());
            assert_eq!(cluster.due().is_some(), is_due);
        }
    }
}

#[test]
fn apply_spares_what_has_come_back_to_life_since_it_was_picked() {
    let mut cluster = Cluster::default();
    let node = cluster.add_node(1);
    cluster.start("web", spec(Service, 1));
    cluster.run(stop_job("web"));
    cluster.finish_stopping();
    cluster.run(silent(node));
    let thresholds = GcThresholds { now: cluster.now, ..GcThresholds::default() };
    let keys: Vec<Key> =
        GcKind::ALL.into_iter().flat_map(|kind| garbage(&cluster.state, kind, &thresholds)).collect();
    assert!(keys.contains(&Key::Node(node)) && keys.contains(&Key::Job(key("web"))));
    cluster.run(NodeCommand::Heartbeat { node });
    cluster.register("web", spec(Service, 1));
    cluster.run(Command::Collect { keys, thresholds });
    assert_eq!(["node", "job", "allocation"].map(|kind| count(&cluster, kind)), [1; 3]);
}

#[test]
fn a_restore_keeps_the_disks_where_they_are_now() {
    let Db { mut cluster, old, spare, .. } = db(&[Attach], |_| {});
    let saved = cluster.state.clone();
    cluster.run(drain(old, Deadline::Never));
    cluster.finish_stopping();
    cluster.serve_calls();
    let newer = cluster.active("db").remove(0);
    cluster.mount(&newer, "data");
    let index = cluster.state.index();
    cluster.state = cluster.state.restored(saved.index(), saved.records());
    assert!(cluster.state.index_of(&Topic::Node(old)) > index && cluster.state.indexes_are_sound());
    let writer = cluster.active("db").remove(0);
    assert_eq!(
        (writer.node, cluster.admission(&writer, "data")),
        (old, Admission::Denied(ClaimConflict::Held { node: spare, alloc: newer.id }))
    );
    assert_eq!(
        (cluster.due(), cluster.blocker_on(spare)),
        (None, Some(ClaimBlocker::Stopping)),
        "it still runs"
    );
    assert_eq!(cluster.finish_stopping(), 1);
    assert_eq!(cluster.serve_calls(), [(Unmount(newer.id), spare), (Unpublish, spare)]);
}
