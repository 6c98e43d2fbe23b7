//! Registering volumes, the plugins' records, and placing work that needs a volume.

use crate::prelude::*;

fn refusal(cluster: &mut Cluster, command: Command) -> String {
    cluster.try_apply(&command).unwrap_err().to_string()
}

fn placement_failure(cluster: &Cluster, job: &str) -> String {
    cluster.state.blocked_eval(&key(job)).unwrap().unplaced["main"].to_string()
}

#[test]
fn a_bad_volume_is_refused_by_name_with_all_that_came_with_it() {
    let Db { mut cluster, .. } = db(&[Attach], |_| {});
    let mount = MountOptions { fs_type: "xfs".into(), ..MountOptions::default() };
    let block = [Modes { access: Access::SingleNodeWriter, medium: AttachmentMode::BlockDevice }].into();
    let cases = [
        ("", disk("x"), "missing volume ID"),
        ("../x", disk("x"), "must not contain a slash"),
        ("x", VolumeSpec { plugin: "other".into(), ..disk("x") }, "no CSI plugin named: other"),
        ("x", VolumeSpec { capabilities: [].into(), ..disk("x") }, "at least one capability"),
        ("x", disk("data"), "the same disk as volume data"),
        ("x", disk("good"), "the same disk as volume good"),
        ("data", disk("moved"), "its external ID cannot be changed"),
        (
            "data",
            VolumeSpec { parameters: labels(&[("tier", "ssd")]), ..disk("data") },
            "parameters cannot be changed",
        ),
        ("data", VolumeSpec { mount, ..disk("data") }, "volume in use: data"),
        (
            "data",
            VolumeSpec { capabilities: block, ..disk("data") },
            "keep its capability for single-node-writer as file-system",
        ),
    ];
    for (id, spec, expected) in cases {
        let text = refusal(
            &mut cluster,
            Command::Volume(VolumeCommand::Register(vec![
                (volume("good"), disk("good").into()),
                (volume(id), spec.into()),
            ])),
        );
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn a_claimed_volume_is_not_deregistered_or_deleted_and_force_needs_its_work_ended() {
    let Db { mut cluster, old, .. } = db(&[Attach], |_| {});
    let deregister = |force| Command::Volume(VolumeCommand::Deregister { volume: volume("data"), force });
    let delete =
        Command::Volume(VolumeCommand::MarkDeleting { volume: volume("data"), span: Some(secs(60)) });
    for command in [deregister(false), deregister(true), delete.clone()] {
        assert!(refusal(&mut cluster, command).starts_with("volume in use: data"));
    }
    cluster.run(silent(old));
    assert!(refusal(&mut cluster, deregister(false)).starts_with("volume in use: data"));
    cluster.run(deregister(true));
    assert!(
        cluster.due().is_none()
            && refusal(&mut cluster, deregister(false)).starts_with("volume not found: data")
    );
    let next = cluster.active("db").remove(0);
    assert!(refusal(&mut cluster, claim(&next, "data")).starts_with("volume not found: data"));

    cluster.run(register_volume("data", disk("data")));
    cluster.run(delete);
    assert!(refusal(&mut cluster, claim(&next, "data")).contains("it is being deleted"));
    cluster.pass(secs(60));
    cluster.mount(&next, "data");
}

#[test]
fn a_plugins_counts_follow_its_nodes_and_only_an_unused_one_is_deleted() {
    let Db { mut cluster, controller, old, spare, .. } = db(&[Attach], |_| {});
    let counts = |cluster: &Cluster| {
        let tally = cluster.state.plugin_tally(PLUGIN);
        [
            tally.healthy_controllers.len(),
            tally.controllers.len(),
            tally.healthy_nodes.len(),
            tally.nodes.len(),
        ]
    };
    assert_eq!(counts(&cluster), [1, 1, 2, 2]);
    let mut sick = Profile::clone(&cluster.node(spare).profile);
    sick.plugins[0].healthy = false;
    cluster.run(registration(spare, sick));
    cluster.run(silent(old));
    assert_eq!(counts(&cluster), [1, 1, 0, 1]);
    for node in [controller, spare] {
        cluster.run(NodeCommand::Purge { node });
    }
    assert!(counts(&cluster) == [0; 4] && cluster.state.indexes_are_sound());
    let delete = Command::Volume(VolumeCommand::DeletePlugin { plugin: PLUGIN.into() });
    assert!(refusal(&mut cluster, delete.clone()).starts_with("plugin in use"));
    cluster.run(VolumeCommand::Deregister { volume: volume("data"), force: true });
    cluster.run(delete);
    assert_eq!(cluster.state.plugins().count(), 0);
}

#[test]
fn work_goes_only_where_its_volume_can_be_mounted() {
    type Change = fn(&mut PluginInstance);
    let cases: [(Change, &str); 4] = [
        (|plugin| plugin.healthy = false, "plugin disks is missing or unhealthy"),
        (|plugin| plugin.id = "other".into(), "plugin disks is missing or unhealthy"),
        (|plugin| plugin.topology = labels(&[("zone", "b")]), "outside the topology of volume data"),
        (|plugin| plugin.external_node.clear(), "has no ID for the node"),
    ];
    for (change, expected) in cases {
        let mut cluster = Cluster::default();
        let good = PluginInstance { topology: labels(&[("zone", "a"), ("rack", "1")]), ..node_plugin("a") };
        cluster.add_controller(&[Attach]);
        let node = cluster.add_node_with(4, |profile| {
            profile.plugins.push(good.clone());
            change(&mut profile.plugins[0]);
        });
        cluster.register("db", database(|_| {}));
        assert!(placement_failure(&cluster, "db").contains("volume data is not registered"));
        cluster.run(register_volume(
            "data",
            VolumeSpec { topologies: vec![labels(&[("zone", "a")])], ..disk("data") },
        ));
        cluster.run(JobCommand::Evaluate { job: key("db"), force_reschedule: false });
        assert!(
            placement_failure(&cluster, "db").contains(expected),
            "{}",
            placement_failure(&cluster, "db")
        );
        cluster.run(registration(node, Profile { plugins: vec![good], ..profile("a", 4) }));
        assert_eq!(cluster.active_on(node), 1);
    }
}

#[test]
fn each_alloc_gets_its_own_volume_within_the_nodes_limit() {
    let mut cluster = Cluster::default();
    cluster.add_node_with(9, |profile| {
        profile.plugins.push(PluginInstance { max_volumes: 2, ..node_plugin("a") })
    });
    for id in ["data[1]", "data[2]", "data[3]"] {
        cluster.run(register_volume(id, disk(id)));
    }
    cluster.register(
        "db",
        database(|group| {
            group.count = 4;
            group.volumes[0].per_alloc = true;
        }),
    );
    let indexes =
        |cluster: &Cluster| cluster.active("db").iter().map(|alloc| alloc.index).collect::<Vec<_>>();
    assert_eq!(indexes(&cluster), [1, 2]);
    cluster.mount(&cluster.active("db")[1], "data[2]");
    cluster.add_storage_node(9);
    assert_eq!(indexes(&cluster), [1, 2, 3]);
}

#[test]
fn another_jobs_writer_blocks_placement_until_its_claim_is_free() {
    let Db { mut cluster, .. } = db(&[Attach], |_| {});
    cluster.register("rival", database(|_| {}));
    assert!(placement_failure(&cluster, "rival").contains("volume data is held by job db"));
    cluster.run(purge_job("db"));
    cluster.finish_stopping();
    assert!(cluster.active("rival").is_empty());
    cluster.serve_calls();
    assert_eq!(cluster.active("rival").len(), 1);
}

#[test]
fn a_system_job_reaches_a_node_that_joined_while_the_controller_was_away() {
    let Db { mut cluster, controller, .. } = db(&[Attach], writes_as(Access::MultiNodeMultiWriter));
    let mut job = spec(System, 1);
    job.groups[0].volumes = cluster.state.job(&key("db")).unwrap().spec.groups[0].volumes.clone();
    cluster.run(silent(controller));
    cluster.register("logs", job);
    let late = cluster.add_storage_node(1);
    cluster.run(NodeCommand::Heartbeat { node: controller });
    assert_eq!(cluster.active_on(late), 1);
}

#[test]
fn a_job_that_could_not_use_its_volume_safely_is_refused() {
    fn mount(destination: &str, read_only: bool) -> VolumeMount {
        VolumeMount { volume: "data".into(), destination: destination.into(), read_only }
    }
    type Change = fn(&mut Group);
    let cases: [(Change, &str); 7] = [
        (|group| group.count = 2, "2 allocations cannot share a single-node-writer volume"),
        (|group| group.volumes[0].modes.access = Access::MultiNodeReader, "needs read_only = true"),
        (|group| group.tasks[0].mounts.push(mount("../../etc", false)), "within the task's directory"),
        (|group| group.tasks[0].mounts.push(mount("/", false)), "within the task's directory"),
        (|group| group.tasks[0].mounts.extend([mount("a", false), mount("/a/b", false)]), "overlaps"),
        (
            |group| group.tasks[0].mounts.extend([mount("a", false), mount("b", true)]),
            "read_only must be the same",
        ),
        (
            |group| group.tasks[0].mounts.push(VolumeMount { volume: "typo".into(), ..mount("a", false) }),
            "no volume of that name",
        ),
    ];
    for (change, expected) in cases {
        let problems = database(change).problems(&key("db")).join("; ");
        assert!(problems.contains(expected), "{problems}");
    }
}

#[test]
fn a_writer_waits_for_the_reader_of_a_single_node_volume() {
    let Db { mut cluster, .. } = db(&[Attach], reads_as(Access::SingleNodeWriter));
    cluster.register("writer", database(|_| {}));
    assert!(placement_failure(&cluster, "writer").contains("volume data is held by job db"));
    cluster.run(purge_job("db"));
    cluster.finish_stopping();
    cluster.serve_calls();
    assert_eq!(cluster.active("writer").len(), 1);
}

type Pairs<'a> = &'a [(&'a str, &'a str)];

/// A volume with the external ID `nfs`, whose context says what to mount.
fn export(context: Pairs) -> VolumeSpec {
    VolumeSpec { context: labels(context), ..disk("nfs") }
}

#[test]
fn volumes_may_share_an_external_id_only_if_they_name_separate_shares() {
    let nfs: Pairs = &[("server", "files"), ("share", "/srv/a")];
    let smb: Pairs = &[("source", "//files/a")];
    let cases: [(&[Capability], Pairs, Pairs, bool); 16] = [
        (&[], nfs, &[("server", "files"), ("share", "/srv/b")], true),
        (&[], nfs, &[("server", "files"), ("share", "/srv/ab")], true),
        (&[], nfs, &[("server", "backup"), ("share", "/srv/a")], true),
        (&[], nfs, &[("server", "files"), ("share", "/srv"), ("subDir", "b")], true),
        (&[], smb, &[("source", "//files/b")], true),
        (&[], nfs, nfs, false),
        (&[], nfs, &[("server", "files"), ("share", "/srv/a"), ("mountPermissions", "0777")], false),
        (&[], nfs, &[("Server", "FILES."), ("Share", "/srv//b/../a/")], false),
        (&[], nfs, &[("server", "files"), ("share", "/srv"), ("subdir", "a")], false),
        (&[], nfs, &[("server", "files"), ("share", "/srv/a/inner")], false),
        (&[], nfs, &[("share", "/srv/a")], false),
        (&[], nfs, &[], false),
        (&[], smb, &[("source", r"\\Files\A")], false),
        (&[], &[("team", "a")], &[("team", "b")], false),
        (&[Attach], &[("team", "a")], &[("team", "b")], false),
        (&[Attach], nfs, &[("server", "files"), ("share", "/srv/b")], false),
    ];
    for (capabilities, first, second, is_accepted) in cases {
        let mut cluster = Cluster::default();
        cluster.add_controller(capabilities);
        cluster.run(register_volume("first", export(first)));
        match cluster.try_apply(&register_volume("second", export(second))) {
            Ok(_) => assert!(is_accepted, "{second:?}"),
            Err(refusal) => {
                assert!(!is_accepted, "{second:?}: {refusal}");
                assert!(refusal.to_string().contains("the same disk as volume first"), "{refusal}");
            }
        }
    }
}

#[test]
fn shares_of_one_external_id_cannot_be_made_aliases_or_delete_each_other() {
    let mut cluster = Cluster::default();
    cluster.add_controller(&[]);
    cluster.add_storage_node(4);
    let register = |id, share| register_volume(id, export(&[("share", share)]));
    cluster.run(register("data", "/a"));
    cluster.run(register("other", "/b"));
    assert!(refusal(&mut cluster, register("other", "/a")).contains("the same disk as volume data"));
    cluster.run(register("other", "/c"));

    cluster.register("db", database(|_| {}));
    cluster.mount(&cluster.active("db")[0], "data");
    assert!(refusal(&mut cluster, register("data", "/d")).contains("cannot change until it is free"));
    cluster.run(register("data", "/a/"));

    let delete =
        Command::Volume(VolumeCommand::MarkDeleting { volume: volume("other"), span: Some(secs(60)) });
    assert!(refusal(&mut cluster, delete).contains("the same external ID as volume data"));
}

#[test]
fn the_letter_case_of_a_topology_key_does_not_matter_but_that_of_its_value_does() {
    for (segment, placed) in [(("example.com/zone", "a"), 1), (("example.com/Zone", "A"), 0)] {
        let mut cluster = Cluster::default();
        cluster.add_node_with(4, |profile| {
            profile.plugins.push(PluginInstance { topology: labels(&[segment]), ..node_plugin("a") })
        });
        let topologies = vec![labels(&[("example.com/Zone", "a")])];
        cluster.run(register_volume("data", VolumeSpec { topologies, ..disk("data") }));
        cluster.register("db", database(|_| {}));
        assert_eq!(cluster.active("db").len(), placed, "{segment:?}");
    }
    let mut ambiguous = disk("data");
    ambiguous.request.required = vec![labels(&[("Zone", "a"), ("zone", "b")])];
    assert!(ambiguous.problems(&volume("data"))[0].contains("differ only in letter case"));
}
