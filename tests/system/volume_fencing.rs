//! Which detaches count as a fence, and what an operator is warned of.

use crate::{disks::*, nomad_cli::Nomad, support::*};

const ONE_WRITER: &str = "single-node-writer";
const CONTROLLER: &str = "c0000000-0000-4000-8000-000000000001";

/// A writer that keeps a file open, as a database does, on node `a`, whose agent is then frozen.
fn with_frozen_writer(flags: &[&str]) -> Cluster {
    let mut cluster = Cluster::start(&format!("{QUICK_HEARTBEATS}[volumes]\nmax_retry = '200ms'"));
    cluster.storage_node("a", flags);
    cluster.create_volume("data", ONE_WRITER, json!({}));
    let script = "exec >> $NOMAD_VOLUME_data/journal; echo ${node.unique.name}; exec sleep 600";
    cluster.run(writer("db", ONE_WRITER, json!({ "Tasks": [task("main", script, json!({}))] })));
    until("the writer", || cluster.journal("data") == ["a"]);
    cluster.storage_node("b", flags);
    cluster.agents["a"].signal(Signal::STOP);
    cluster
}

#[test]
fn the_default_directory_plugins_detach_frees_nothing_until_the_node_is_fenced() {
    let mut cluster = with_frozen_writer(&[]);
    until("the detach", || cluster.count_calls("ControllerUnpublishVolume OK") > 0);
    until("the claim to wait", || cluster.get("/v1/volume/csi/data").to_string().contains("claim-unfenced"));
    assert_eq!(cluster.nodes_running("db"), ["a"]);
    cluster.power_off("a");
    cluster.expect(&["fence", "a"], 0, "");
    until("the next writer", || cluster.journal("data") == ["a", "b"]);
}

#[test]
fn a_strict_detach_outlasts_the_nodes_plugin_and_succeeds_once_the_writer_is_gone() {
    let mut cluster = with_frozen_writer(&["--strict"]);
    cluster.until_explained("volume", "data", "a still has the volume mounted");
    cluster.agents.remove("a-plugin");
    cluster.until_explained("volume", "data", "uses it");
    assert_eq!(cluster.nodes_running("db"), ["a"]);
    cluster.power_off("a");
    until("the next writer", || cluster.journal("data") == ["a", "b"]);
}

#[test]
fn one_controller_without_strict_makes_the_directory_plugins_detach_no_fence() {
    let mut cluster = Cluster::start("");
    cluster.storage_node("a", &["--strict"]);
    cluster.create_volume("data", ONE_WRITER, json!({}));
    cluster.run(self_fencing_writer());
    assert_eq!(warnings(&cluster), [""; 0]);
    cluster.storage_node("b", &[]);
    cluster.storage_node("c", &["--strict"]);
    assert_eq!(warnings(&cluster), ["self-fence-only"]);
}

fn self_fencing_writer() -> Value {
    writer("db", ONE_WRITER, json!({ "Disconnect": { "StopOnClientAfter": 30 * SECOND } }))
}

/// The codes of the warnings in the cluster's status.
fn warnings(cluster: &Cluster) -> Vec<String> {
    let status = cluster.get("/v1/unmoor/status");
    let warnings = status["Troubles"].as_array().unwrap().iter().filter(|it| it["Severity"] == "warning");
    warnings.map(|it| it["Code"].as_str().unwrap().into()).collect()
}

/// A server with a controller that the test plays.
fn with_controller(config: &str, driver: &str, capabilities: &[&str]) -> Cluster {
    let cluster = Cluster::start(&format!("[heartbeat]\nmin_ttl = '10m'\n{config}"));
    let plugin = json!({
        "ID": "disks", "Type": "controller", "Healthy": true, "Provider": driver, "Capabilities": capabilities,
    });
    let node =
        json!({ "Name": "controller", "Datacenter": "dc1", "SecretID": "secret", "CSIPlugins": [plugin] });
    cluster.put(&format!("/v1/unmoor/node/{CONTROLLER}"), node);
    cluster
}

/// Runs `request`, and gives `answer` to the one call that it causes.
fn answering<T>(cluster: &Cluster, answer: Value, request: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let calls = cluster.ok(cluster.as_node("GET", CONTROLLER, "calls"));
            let action = format!("calls/{}", calls[0]["ID"].as_str().unwrap());
            cluster.ok(cluster.as_node("PUT", CONTROLLER, &action).json(&answer));
        });
        request()
    })
}

/// Registers the volume `data`, and returns the reply's warnings.
fn register(cluster: &Cluster, validation: Value) -> String {
    let volume = json!({ "ID": "data", "PluginID": "disks", "RequestedCapabilities": [modes(ONE_WRITER)] });
    let reply =
        answering(cluster, validation, || cluster.put("/v1/volume/csi/data", json!({ "Volumes": [volume] })));
    reply["Warnings"].as_str().unwrap().into()
}

#[test]
fn the_driver_and_the_settings_decide_what_is_warned_of() {
    let own = |fences| format!("[volumes.plugin.disks]\ndetach_fences = {fences}");
    let cases: [(&str, &[&str], &str, &[&str]); 9] = [
        ("ebs.csi.aws.com", &["attach"], "", &[]),
        ("ebs.csi.aws.com", &["attach"], "[volumes.lost]\ndetach_fences = false", &["self-fence-only"]),
        ("rbd.csi.ceph.com", &["attach"], "", &["self-fence-only"]),
        ("rbd.csi.ceph.com", &["create"], "", &["self-fence-only"]),
        ("rbd.csi.ceph.com", &["attach"], "[volumes.lost]\nrelease = 'manual'", &[]),
        ("disks.example.com", &["create"], "", &[]),
        ("disks.example.com", &["attach"], "", &["detach-unverified"]),
        ("disks.example.com", &["attach"], &own(true), &[]),
        ("disks.example.com", &["attach"], &own(false), &["self-fence-only"]),
    ];
    for (driver, capabilities, config, expected) in cases {
        let cluster = with_controller(config, driver, capabilities);
        let at_registration = register(&cluster, json!({ "Code": "OK" }));
        let at_submission = cluster.put("/v1/jobs", self_fencing_writer())["Warnings"].to_string();
        let case = format!("{driver}, {capabilities:?}, {config}");
        assert_eq!(warnings(&cluster), expected, "{case}");
        let is_unverified = expected.contains(&"detach-unverified");
        assert_eq!(at_registration.contains("[volumes.plugin.disks]"), is_unverified, "{case}");
        assert_eq!(cluster.log("server").contains("[volumes.plugin.disks]"), is_unverified, "{case}");
        assert_eq!(at_submission.contains("the only fence"), expected.contains(&"self-fence-only"), "{case}");
    }
}

#[test]
fn nomad_cli_and_status_show_the_warning_about_an_unlisted_driver_and_succeed() {
    let cluster = with_controller("", "disks.example.com", &["attach"]);
    let Some(nomad) = Nomad::find(&cluster) else { return };
    answering(&cluster, json!({ "Code": "OK" }), || {
        nomad.expect("volume register ledger.volume.hcl", 0, "Set detach_fences")
    });
    cluster.expect(&["status"], 0, "Set detach_fences");
}

#[test]
fn a_validation_with_no_verdict_is_accepted_with_a_warning() {
    let cluster = with_controller("", "rbd.csi.ceph.com", &[]);
    let of_this_agent = json!({ "Code": "OK", "Message": "it did not confirm the capabilities" });
    let of_an_older_agent =
        json!({ "Code": "INVALID_ARGUMENT", "Message": "it does not confirm these capabilities: " });
    for answer in [of_this_agent, of_an_older_agent] {
        assert!(register(&cluster, answer).contains("volume data: it did not confirm the capabilities"));
    }
}

#[test]
fn a_source_that_the_plugin_lacks_or_that_comes_too_late_is_refused() {
    let mut cluster = Cluster::start("");
    cluster.storage_node("a", &[]);
    cluster.create_volume("old", ONE_WRITER, json!({}));
    let cases = [
        ("new", "SnapshotID", 400, "CREATE_DELETE_SNAPSHOT"),
        ("new", "CloneID", 400, "CLONE_VOLUME"),
        ("old", "SnapshotID", 409, "already exists"),
    ];
    for (id, field, status, expected) in cases {
        let volume = json!({ "ID": id, "PluginID": "disks", "RequestedCapabilities": [modes(ONE_WRITER)], field: "x" });
        let request = cluster.request("PUT", &format!("/v1/volume/csi/{id}/create"));
        let reply = cluster.send(request.json(&json!({ "Volumes": [volume] })));
        assert!(reply.0 == status && reply.1.contains(expected), "{reply:?}");
    }
    assert_eq!(cluster.count_calls("CreateVolume"), 1);
}

#[test]
fn a_source_that_an_older_agent_did_not_check_is_warned_of() {
    let cluster = with_controller("", "nfs.csi.k8s.io", &["create"]);
    for (id, is_checked) in [("checked", true), ("unchecked", false)] {
        let answer = json!({ "Code": "OK", "ExternalID": id, "SourceSupported": is_checked });
        let reply =
            answering(&cluster, answer, || cluster.create_volume(id, ONE_WRITER, json!({ "CloneID": "x" })));
        assert_eq!(reply["Warnings"].to_string().contains("may be empty"), !is_checked);
    }
}
