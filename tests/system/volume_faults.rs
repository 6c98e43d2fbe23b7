//! Agents and plugins that die, hang or fail, with volumes mounted.

use crate::{disks::*, support::*};

const ONE_WRITER: &str = "single-node-writer";

fn with_writer(config: &str, flags: &[&str]) -> (Cluster, String) {
    let mut cluster = Cluster::start(config);
    let node = cluster.storage_node("a", flags);
    cluster.create_volume("data", ONE_WRITER, json!({}));
    cluster.run(writer("db", ONE_WRITER, json!({})));
    until("the writer", || cluster.journal("data") == ["a"]);
    (cluster, node)
}

fn until_free(cluster: &Cluster) {
    until("the claim to be free", || cluster.get("/v1/volume/csi/data")["Claims"] == json!([]));
}

#[test]
fn a_node_that_returns_is_cut_off_from_the_disk_and_unmounts_it() {
    // This writer keeps no file open, so for it the plugin's default detach is a fence.
    let config = format!("{QUICK_HEARTBEATS}[volumes.plugin.disks]\ndetach_fences = true");
    let (mut cluster, _) = with_writer(&config, &[]);
    cluster.storage_node("b", &[]);
    cluster.agents["a"].signal(Signal::STOP);
    until("the next writer", || cluster.journal("data") == ["a", "b"]);
    let stale = fs::read_dir(cluster.path("a/csi/mounts")).unwrap().next().unwrap().unwrap().path();
    assert!(cluster.nodes_running("db") == ["a", "b"] && fs::write(stale.join("journal"), "stale").is_err());
    cluster.agents["a"].signal(Signal::CONT);
    until("the unmount", || cluster.mounts_on("a") == 0);
    assert_eq!(cluster.nodes_running("db"), ["b"]);
}

#[test]
fn an_agent_that_is_killed_at_any_step_leaks_no_mount() {
    for slow in ["NodeStageVolume", "NodePublishVolume", "NodeUnpublishVolume", "NodeUnstageVolume"] {
        let mut cluster = Cluster::start("");
        cluster.storage_node("a", &["--strict"]);
        cluster.create_volume("data", ONE_WRITER, json!({}));
        cluster.fault(slow, "then UNAVAILABLE");
        cluster.run(writer("db", ONE_WRITER, json!({})));
        until("the step or the writer", || {
            cluster.count_calls(slow) > 0 || !cluster.journal("data").is_empty()
        });
        if slow.contains("Un") {
            cluster.ok(cluster.request("DELETE", "/v1/job/db"));
            until("the step", || cluster.count_calls(slow) > 0);
        }
        cluster.agents.remove("a");
        cluster.ok(cluster.request("DELETE", "/v1/job/db"));
        cluster.fault(slow, "");
        cluster.spawn_agent("a", &cluster.plugin_config("a", "monolith"));
        until_free(&cluster);
        assert_eq!(
            (cluster.mounts_on("a"), fs::read_to_string(cluster.path("disks/state/data")).unwrap()),
            (0, "{}".into()),
            "{slow}"
        );
        assert_eq!(cluster.count_calls("FAILED_PRECONDITION"), 0, "{slow}");
    }
}

#[test]
fn two_users_share_a_staged_volume_across_an_agents_restart() {
    let mut cluster = Cluster::start("");
    let shared = "multi-node-multi-writer";
    cluster.storage_node("a", &["--strict"]);
    cluster.create_volume("data", shared, json!({}));
    for job in ["one", "two"] {
        cluster.run(writer(job, shared, json!({})));
    }
    until("both writers", || cluster.journal("data").len() == 2);
    cluster.spawn_agent("a", &cluster.plugin_config("a", "monolith"));
    cluster.ok(cluster.request("DELETE", "/v1/job/one"));
    until("one claim to go", || cluster.get("/v1/volume/csi/data")["CurrentWriters"] == 1);
    let counts = |cluster: &Cluster| {
        ["NodePublish", "NodeUnpublish", "NodeUnstage", "ControllerUnpublish"]
            .map(|call| cluster.count_calls(call))
    };
    assert_eq!((counts(&cluster), cluster.journal("data").len()), ([2, 1, 0, 0], 2));
    cluster.ok(cluster.request("DELETE", "/v1/job/two"));
    until_free(&cluster);
    assert_eq!(counts(&cluster), [2, 2, 1, 1]);
}

#[test]
fn a_detach_that_reports_failure_is_confirmed_by_asking_where_the_volume_is() {
    for (flags, asked) in [(&[][..], "ControllerGetVolume"), (&["--list"], "ListVolumes")] {
        let (mut cluster, node) = with_writer("", flags);
        // These put it on the third page of a listing.
        for number in 0..4 {
            cluster.create_volume(&format!("a{number}"), ONE_WRITER, json!({}));
        }
        cluster.storage_node("b", flags);
        cluster.fault("ControllerUnpublishVolume", "then NOT_FOUND");
        cluster.power_off("a");
        assert!(cluster.unmoor(&["fence", &node]).status.success());
        until("the next writer", || cluster.journal("data") == ["a", "b"]);
        assert!(cluster.count_calls(asked) > 0);
    }
}

#[test]
fn a_publish_that_lands_after_its_timeout_does_not_strand_the_disk() {
    let mut cluster = Cluster::start("[volumes]\ncall_timeout = '500ms'");
    let unlucky = cluster.storage_node("a", &[]);
    cluster.create_volume("data", ONE_WRITER, json!({}));
    cluster.fault("ControllerPublishVolume", "3s");
    cluster.run(writer("db", ONE_WRITER, json!({})));
    until("a timeout", || cluster.get("/v1/volume/csi/data")["Claims"][0]["LastError"].is_object());
    cluster.put(&format!("/v1/node/{unlucky}/drain"), json!({ "DrainSpec": { "Deadline": -1 } }));
    until_free(&cluster);
    cluster.fault("ControllerPublishVolume", "");
    until("the publish to land", || cluster.count_calls("ControllerPublishVolume OK") > 0);
    cluster.storage_node("b", &[]);
    until("the writer", || cluster.journal("data") == ["b"]);
}

#[test]
fn a_plugin_that_dies_turns_unhealthy_and_its_work_waits_for_it() {
    let (mut cluster, _) = with_writer("", &[]);
    cluster.agents.remove("a-plugin");
    cluster.ok(cluster.request("DELETE", "/v1/job/db"));
    cluster.until_explained("volume", "data", "its unmount on a failed");
    until("the plugin to be unhealthy", || cluster.get("/v1/volume/csi/data")["Schedulable"] == false);
    cluster.spawn_plugin("a", &[]);
    until_free(&cluster);
}

#[test]
fn a_task_that_is_no_plugin_or_a_volume_that_cannot_be_mounted_fails_its_allocation() {
    let mut cluster = Cluster::start("");
    cluster.storage_node("a", &[]);
    cluster.create_volume("data", ONE_WRITER, json!({}));
    cluster.fault("NodePublishVolume", "INVALID_ARGUMENT no such file system");
    cluster.run(writer("db", ONE_WRITER, json!({})));
    let plugin = json!({ "CSIPluginConfig": { "ID": "mute", "Type": "node", "HealthTimeout": SECOND / 5 } });
    cluster.run(job("mute", "service", vec![task("main", "exec sleep 600", plugin)], json!({})));
    for (job, expected) in [("db", "no such file system"), ("mute", "must serve the socket in $CSI_ENDPOINT")]
    {
        let failed = cluster.alloc_where(job, |alloc| alloc["ClientStatus"] == "failed");
        assert!(failed["TaskStates"].to_string().contains(expected), "{failed}");
    }
    until_free(&cluster);
    assert_eq!((cluster.mounts_on("a"), cluster.get("/v1/plugins").as_array().unwrap().len()), (0, 1));
}

#[test]
fn secrets_reach_no_reply_log_or_event_even_if_the_plugin_repeats_them() {
    let mut cluster = Cluster::start("[log]\nlevel = 'debug'");
    let node = cluster.storage_node("a", &[]);
    let secrets =
        json!({ "Secrets": { "key": "hunter2" }, "MountOptions": { "MountFlags": ["password=swordfish"] } });
    let mut seen = cluster.create_volume("data", ONE_WRITER, secrets).to_string();
    for method in ["ControllerPublishVolume", "NodeStageVolume"] {
        cluster.fault(method, "INTERNAL bad key hunter2 or password=swordfish");
    }
    cluster.run(writer("db", ONE_WRITER, json!({})));
    seen += &cluster.until_explained("volume", "data", "bad key [REDACTED] or [REDACTED]");
    cluster.fault("ControllerPublishVolume", "");
    cluster.alloc_where("db", |alloc| {
        alloc["TaskStates"].to_string().contains("cannot mount volume data: INTERNAL: bad key [REDACTED]")
    });
    for path in ["volumes", "volume/csi/data", "plugin/csi/disks", "allocations", &format!("node/{node}")] {
        seen += &cluster.get(&format!("/v1/{path}")).to_string();
    }
    let mut files = vec![cluster.path("server.log"), cluster.path("a.log")];
    files.extend(fs::read_dir(cluster.path("a/csi/records")).unwrap().map(|entry| entry.unwrap().path()));
    seen.extend(files.iter().map(|file| fs::read_to_string(file).unwrap()));
    assert!(!seen.contains("hunter2") && !seen.contains("swordfish"), "{seen}");
}

#[test]
fn a_bad_request_about_a_volume_is_a_4xx_that_names_it() {
    let (cluster, node) = with_writer("", &[]);
    let register = |id: &str, changes: Value| {
        let mut volume =
            json!({ "ID": id, "PluginID": "disks", "RequestedCapabilities": [modes(ONE_WRITER)] });
        merge(&mut volume, changes);
        cluster
            .request("PUT", &format!("/v1/volume/csi/{}", id.replace('/', "%2F")))
            .json(&json!({ "Volumes": [volume] }))
    };
    let host_volume = writer("x", ONE_WRITER, json!({ "Volumes": { "data": { "Type": "host" } } }));
    let cases = [
        (register("../x", json!({})), 400, "must not contain a slash"),
        (register("x", json!({ "PluginID": "nope" })), 400, "no CSI plugin named: nope"),
        (
            register("x", json!({ "RequestedCapabilities": [modes("anything")] })),
            400,
            "\"anything\" is not supported",
        ),
        (register("x", json!({ "ExternalID": "data" })), 409, "the same disk as volume data"),
        (register("data", json!({ "MountOptions": { "FSType": "xfs" } })), 409, "volume in use"),
        (cluster.request("PUT", "/v1/volume/csi/x"), 400, "missing volume definition"),
        (cluster.request("GET", "/v1/volume/csi/x"), 404, "volume not found: x"),
        (cluster.request("DELETE", "/v1/volume/csi/data/detach"), 400, "`node` is missing"),
        (cluster.request("DELETE", "/v1/plugin/csi/disks"), 409, "plugin in use"),
        (
            cluster.request("PUT", "/v1/unmoor/volume/data/release").json(&json!({ "Force": true })),
            400,
            "needs a reason",
        ),
        (cluster.request("PUT", "/v1/jobs").json(&host_volume), 400, "is not of type \"csi\""),
        (cluster.as_node("GET", &node, "calls"), 403, "Permission denied"),
    ];
    for (request, status, expected) in cases {
        let reply = cluster.send(request);
        assert!(reply.0 == status && reply.1.contains(expected), "{reply:?}");
    }
    let listed = |query: &str| cluster.get(&format!("/v1/volumes?{query}")).as_array().unwrap().len();
    assert_eq!(
        ["plugin_id=disks", "plugin_id=x", "prefix=da", "prefix=x", "node_id=a", "type=host"].map(listed),
        [1, 0, 1, 0, 1, 0]
    );
    assert_eq!(cluster.get("/v1/volume/csi/data")["CurrentWriters"], 1);
}

#[test]
fn a_creation_that_fails_halfway_names_the_volumes_that_it_made() {
    let mut cluster = Cluster::start("");
    cluster.storage_node("a", &[]);
    let volume = |id: &str, name: &str| json!({ "ID": id, "Name": name, "PluginID": "disks", "RequestedCapabilities": [modes(ONE_WRITER)] });
    let body = json!({ "Volumes": [volume("good", "good"), volume("bad", "a/b")] });
    let (status, text) = cluster.send(cluster.request("PUT", "/v1/volume/csi/good/create").json(&body));
    assert!(status == 400 && text.contains("stay registered: good"), "{text}");
    assert_eq!(cluster.get("/v1/volumes").as_array().unwrap().len(), 1);
}
