//! One agent at a time is a node, in one cluster.

use std::process::Command;

use crate::{agent_support::*, disks::writer, support::*};

const DUPLICATE: &str = "another agent is this node";

fn copy_data_dir(cluster: &Cluster, to: &str) {
    // The agent's drafts come and go under the copy.
    until("a whole copy", || {
        let status = Command::new("cp").arg("-aT").args([cluster.path("a"), cluster.path(to)]).status();
        status.unwrap().success()
    });
}

fn with_database(config: &str) -> Cluster {
    let mut cluster = Cluster::start(config);
    cluster.storage_node("a", &[]);
    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    cluster.until_healthy("db", 1);
    until("the first write", || cluster.journal("data") == ["a"]);
    cluster
}

fn node_count(cluster: &Cluster) -> usize {
    cluster.get("/v1/nodes").as_array().unwrap().len()
}

#[test]
fn a_copy_of_a_running_agent_harms_nothing_and_joins_with_a_new_identity() {
    let mut cluster = with_database("[heartbeat]\nmin_ttl = '4s'");
    let original = cluster.processes("db");
    copy_data_dir(&cluster, "copy");
    let config = cluster.plugin_config("a", "monolith");
    cluster.spawn_agent("copy", &config);
    cluster.until_logged("copy", DUPLICATE);
    assert!(cluster.log("copy").contains("--new-identity"));
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    assert_eq!(cluster.nodes_running("web"), ["a"]);

    cluster.spawn_agent_with("copy", Command::new("env"), &config, &["--new-identity"]);
    until("a second node", || node_count(&cluster) == 2);
    assert_eq!((cluster.processes("db"), cluster.count_calls("NodeUn")), (original, 0));
}

#[test]
fn a_copy_that_was_refused_never_takes_over_from_a_silent_original() {
    let mut cluster = Cluster::start("[heartbeat]\nmin_ttl = '3s'\ngrace = '1s'");
    let node = cluster.agent("a", "");
    copy_data_dir(&cluster, "copy");
    cluster.spawn_agent("copy", "");
    cluster.until_logged("copy", DUPLICATE);
    cluster.agents.clear();
    cluster.until_status(&node, "down");
    cluster.spawn_agent("copy", "");
    until("a second refusal", || cluster.log("copy").matches(DUPLICATE).count() == 2);
    assert_eq!(cluster.agent("a", ""), node);
}

#[test]
fn an_agent_that_was_replaced_while_it_was_silent_stops_its_own_tasks() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let node = cluster.agent("a", "");
    copy_data_dir(&cluster, "copy");
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    cluster.agents["a"].signal(Signal::STOP);
    assert_eq!(cluster.agent("copy", ""), node);
    cluster.agents["a"].signal(Signal::CONT);
    cluster.until_logged("a", DUPLICATE);
    until("only the new agent's task", || cluster.nodes_running("web") == ["copy"]);
}

#[test]
fn an_agent_that_meets_another_cluster_keeps_its_tasks_until_it_is_told_to_join() {
    let mut cluster = with_database(QUICK_HEARTBEATS);
    let original = cluster.processes("db");
    until("the cluster's ID", || read_json(&cluster.path("a/identity.json"))["cluster_id"] != "");
    let swap_servers = |cluster: &mut Cluster| {
        cluster.server = None;
        fs::create_dir_all(cluster.path("other")).unwrap();
        for (from, to) in [("server", "spare"), ("other", "server"), ("spare", "other")] {
            fs::rename(cluster.path(from), cluster.path(to)).unwrap();
        }
        cluster.restart_server();
    };
    swap_servers(&mut cluster);
    cluster.until_logged("a", "unmoor server --restore FILE");
    assert_eq!(node_count(&cluster), 0);

    swap_servers(&mut cluster);
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    assert_eq!(cluster.processes("db"), original);

    swap_servers(&mut cluster);
    let config = cluster.plugin_config("a", "monolith");
    cluster.spawn_agent_with("a", Command::new("env"), &config, &["--new-identity"]);
    until("the node to join", || node_count(&cluster) == 1);
    assert_eq!((cluster.processes("db"), cluster.mounts_on("a")), (vec![], 0));
    assert_eq!(cluster.count_calls("NodeUnstageVolume OK"), 1);
}

#[test]
fn an_agent_outlasts_an_empty_server_that_has_access_control_on() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    cluster.agent("a", "");
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    let original = cluster.processes("web");
    until("the cluster's ID", || read_json(&cluster.path("a/identity.json"))["cluster_id"] != "");
    cluster.server = None;
    fs::rename(cluster.path("server"), cluster.path("saved")).unwrap();
    fs::write(cluster.path("server.toml"), "[acl]\nenabled = true").unwrap();
    cluster.restart_server();
    cluster.until_logged("a", "unmoor server --restore FILE");

    cluster.server = None;
    fs::remove_dir_all(cluster.path("server")).unwrap();
    fs::rename(cluster.path("saved"), cluster.path("server")).unwrap();
    fs::write(cluster.path("server.toml"), "").unwrap();
    cluster.restart_server();
    cluster.run(sleeper("later", json!({})));
    cluster.until_healthy("later", 1);
    assert_eq!(cluster.processes("web"), original);
}

#[test]
fn tasks_and_mounts_in_the_layout_of_release_0_2_0_are_taken_over() {
    let mut cluster = with_database("");
    let original = cluster.processes("db");
    let state = cluster.task_state("db");
    cluster.agents.remove("a");
    let keep_only = |path: &std::path::Path, keys: &[&str]| {
        edit_json(path, |file| file.as_object_mut().unwrap().retain(|key, _| keys.contains(&key.as_str())));
    };
    let record = fs::read_dir(cluster.path("a/csi/records")).unwrap().next().unwrap().unwrap().path();
    keep_only(&record, &["plugin", "external_id", "epoch", "stages", "boot_id", "is_complete"]);
    keep_only(&cluster.path("a/lease.json"), &["boot_id", "renewed_at"]);
    keep_only(&state.join("started.json"), &["keeper", "pid", "boot_id", "at"]);
    keep_only(
        &state.join("launch.json"),
        &["command", "args", "env", "work_dir", "logs", "kill", "self_fence"],
    );
    edit_json(&state.join("progress.json"), |file| {
        *file = json!({ "report": file["report"], "is_fenced": false, "restarts": { "since": 0, "count": 0 }, "restart_at": null });
    });

    cluster.spawn_agent("a", &cluster.plugin_config("a", "monolith"));
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    cluster.until_healthy("db", 1);
    assert_eq!((cluster.processes("db"), cluster.count_calls("NodePublish")), (original, 1));
    cluster.stop_job("db");
    until("the unmount", || cluster.mounts_on("a") == 0);
    assert_eq!((cluster.processes("db"), cluster.count_calls("NodeUnstageVolume OK")), (vec![], 1));
}
