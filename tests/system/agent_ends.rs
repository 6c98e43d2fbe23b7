//! An end is reported only once every process and mount is gone.

use std::{path::PathBuf, process::Command};

use crate::{agent_support::*, disks::writer, support::*};

fn one_node() -> Cluster {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    cluster.agent("a", "");
    cluster
}

fn service(script: &str, task_changes: Value, group_changes: Value) -> Value {
    job("web", "service", vec![task("main", script, task_changes)], group_changes)
}

fn until_complete(cluster: &Cluster, job: &str) -> Value {
    cluster.alloc_where(job, |alloc| alloc["ClientStatus"] == "complete")
}

#[test]
fn a_daemon_with_its_own_session_and_no_environment_dies_after_its_keeper_is_killed() {
    for is_agent_down in [false, true] {
        let mut cluster = Cluster::start("");
        cluster.agent("a", "");
        let file = cluster.path("daemon");
        let script = format!("(setsid env -i sh -c 'echo $$ > {file:?}; exec sleep 90' &); exec sleep 600");
        cluster.run(service(&script, json!({}), json!({ "RestartPolicy": { "Delay": 600 * SECOND } })));
        let daemon: u32 = eventually("the daemon", || fs::read_to_string(&file).ok()?.trim().parse().ok());
        let keeper = cluster.keeper("web");
        if is_agent_down {
            cluster.agents.clear();
        }
        signal(keeper, Signal::KILL);
        if is_agent_down {
            cluster.agent("a", "");
        }
        cluster.alloc_where("web", |alloc| has_event(alloc, "Terminated", "no exit status"));
        assert!(!is_running(daemon));
    }
}

#[test]
fn a_frozen_keeper_does_not_keep_its_task_from_stopping() {
    let cluster = one_node();
    cluster.run(service("exec sleep 600", json!({ "KillTimeout": SECOND / 10 }), json!({})));
    signal(cluster.keeper("web"), Signal::STOP);
    cluster.stop_job("web");
    until_complete(&cluster, "web");
    assert_eq!(cluster.processes("web"), []);
}

#[test]
fn a_record_that_cannot_be_read_keeps_the_task_open_with_a_reason() {
    let cluster = one_node();
    cluster.run(sleeper("web", json!({})));
    let exit = cluster.task_state("web").join("exit.json");
    fs::create_dir(&exit).unwrap();
    cluster.stop_job("web");
    let alloc = cluster.alloc_where("web", |alloc| has_event(alloc, "Stop Unverified", "directory"));
    assert_eq!(alloc["ClientStatus"], "running");
    fs::remove_dir(exit).unwrap();
    until_complete(&cluster, "web");
}

#[test]
fn a_task_whose_directory_or_identity_is_deleted_stops_with_no_agent() {
    for deleted in ["a", "a/identity.json", "a/state", "a/alloc"] {
        let mut cluster = one_node();
        cluster.run(sleeper("web", json!({})));
        cluster.task_state("web");
        cluster.agents.clear();
        let path = cluster.path(deleted);
        fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).unwrap();
        until(deleted, || cluster.processes("web").is_empty());
    }
}

#[test]
fn an_agent_whose_directory_is_deleted_stops_its_tasks_and_exits_with_the_cause() {
    let mut cluster = one_node();
    cluster.run(sleeper("web", json!({ "RestartPolicy": { "Delay": 0 } })));
    cluster.task_state("web");
    until("the deletion", || fs::remove_dir_all(cluster.path("a")).is_ok());
    assert_eq!(cluster.agents.get_mut("a").unwrap().exit_code(), Some(1));
    assert_eq!(cluster.processes("web"), []);
    assert!(cluster.log("a").contains("was deleted, so the tasks were stopped"));
}

#[test]
fn an_agent_on_a_wiped_directory_joins_only_once_the_old_processes_are_gone() {
    for reconcile_action in [Signal::STOP, Signal::KILL] {
        let mut cluster = one_node();
        cluster.run(service(
            "setsid sleep 600 & exec sleep 600",
            json!({ "KillTimeout": SECOND / 10 }),
            json!({}),
        ));
        let keeper = cluster.keeper("web");
        until("the daemon", || cluster.processes("web").len() == 2);
        let old = cluster.processes("web");
        cluster.agents.clear();
        signal(keeper, reconcile_action);
        fs::remove_dir_all(cluster.path("a")).unwrap();
        cluster.spawn_agent("a", "");
        until("the new node", || cluster.get("/v1/nodes").as_array().unwrap().len() == 2);
        assert!(!old.iter().any(|process| is_running(process.pid)));
    }
}

#[test]
fn a_task_that_wakes_after_its_lease_ran_out_gets_no_graceful_stop() {
    let cluster = one_node();
    let flushed = cluster.path("flushed");
    let script = format!("trap 'touch {flushed:?}' INT; while :; do sleep 0.05; done");
    let group = json!({ "Disconnect": { "StopOnClientAfter": 2 * SECOND } });
    cluster.run(service(&script, json!({ "KillTimeout": 25 * SECOND }), group));
    let keeper = cluster.keeper("web");
    cluster.agents["a"].signal(Signal::STOP);
    signal(keeper, Signal::STOP);
    // The suspend is the input here: it outlasts the lease, but not the kill timeout.
    std::thread::sleep(Duration::from_millis(3500));
    signal(keeper, Signal::CONT);
    until("the task to die", || cluster.processes("web").is_empty());
    assert!(!flushed.exists());
}

#[test]
fn more_tasks_than_open_files_all_run_once_and_end() {
    let mut cluster = Cluster::start("");
    let mut launcher = Command::new("sh");
    launcher.args(["-c", "ulimit -S -n 40; ulimit -H -n 64; exec \"$@\"", "sh"]);
    cluster.spawn_agent_with("a", launcher, "", &[]);
    cluster.run(sleeper("web", json!({ "Count": 70 })));
    cluster.until_healthy("web", 70);
    let running = cluster.processes("web");
    let limits = fs::read_to_string(format!("/proc/{}/limits", running[0].pid)).unwrap();
    let open_files = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
    assert_eq!(open_files.split_whitespace().nth(3), Some("40"), "a task keeps the inherited limit");
    assert_eq!((running.len(), cluster.allocs("web").len()), (70, 70));
    cluster.stop_job("web");
    until("the ends", || cluster.allocs("web").iter().all(|alloc| alloc["ClientStatus"] == "complete"));
    assert_eq!(cluster.processes("web"), []);
}

#[test]
fn on_a_full_disk_batch_work_runs_once_the_lease_holds_and_no_new_work_lands() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let Some(namespace) = MountNamespace::new(&cluster) else { return };
    let dir = cluster.path("a");
    assert!(namespace.sh("mkdir $0 && mount -t tmpfs -o size=1m disk $0", &dir));
    cluster.spawn_agent_with("a", namespace.launcher(), "", &[]);
    let [runs, go] = ["runs", "go"].map(|name| cluster.path(name));
    let script = format!("echo run >> {runs:?}; until [ -e {go:?} ]; do sleep 0.05; done");
    cluster.run(job("once", "batch", vec![task("main", &script, json!({}))], json!({})));
    cluster.run(sleeper("web", json!({ "Disconnect": { "StopOnClientAfter": 20 * SECOND } })));
    cluster.task_state("once");
    cluster.until_healthy("web", 1);
    let web = cluster.processes("web");
    let status = |cluster: &Cluster| printed(&cluster.unmoor(&["status"]));
    until("the problem", || {
        namespace.sh("cat /dev/zero >> $0/filler", &dir);
        status(&cluster).contains("No space left")
    });

    cluster.agents.clear();
    namespace.sh("cat /dev/zero >> $0/filler", &dir);
    fs::write(go, "").unwrap();
    until("the batch task to exit", || cluster.processes("once").is_empty());
    cluster.spawn_agent_with("a", namespace.launcher(), "", &[]);
    until_complete(&cluster, "once");
    assert_eq!(fs::read_to_string(runs).unwrap(), "run\n");
    assert!(!cluster.log("a").contains("self-fencing tasks will stop"));

    cluster.run(sleeper("late", json!({})));
    until("a blocked evaluation", || cluster.get("/v1/job/late/evaluations").to_string().contains("blocked"));
    assert_eq!(cluster.allocs("late").len(), 0);
    assert!(namespace.sh("rm $0/filler", &dir));
    cluster.until_healthy("late", 1);
    assert_eq!(cluster.processes("web"), web);
}

/// A writer on node `a`, with a real file system mounted on its staging directory.
fn with_real_mount(cluster: &mut Cluster, namespace: &MountNamespace) -> PathBuf {
    cluster.spawn_plugin("a", &[]);
    cluster.spawn_agent_with("a", namespace.launcher(), &cluster.plugin_config("a", "monolith"), &[]);
    until("the plugin", || cluster.get("/v1/plugins")[0]["NodesHealthy"] == 1);
    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    cluster.until_healthy("db", 1);
    let staging = fs::read_dir(cluster.path("a/csi/staging")).unwrap().next().unwrap().unwrap().path();
    assert!(namespace.sh("mount -t tmpfs volume $0", &staging));
    staging
}

#[test]
fn a_plugins_answer_counts_only_once_the_mount_table_agrees() {
    for (fault, answer) in [("NOT_FOUND", "answered NOT_FOUND"), ("", "answered OK")] {
        let mut cluster = Cluster::start("");
        let Some(namespace) = MountNamespace::new(&cluster) else { return };
        let staging = with_real_mount(&mut cluster, &namespace);
        cluster.fault("NodeUnstageVolume", fault);
        let mut drain = cluster.background("drain", &["drain", "a", "--force"]);
        let alloc = cluster.alloc_where("db", |alloc| has_event(alloc, "Stop Unverified", answer));
        assert_eq!(alloc["ClientStatus"], "pending");
        assert_eq!((drain.0.try_wait().unwrap(), cluster.count_calls("ControllerUnpublish")), (None, 0));
        assert!(namespace.sh("umount $0", &staging));
        assert_eq!(drain.exit_code(), Some(0));
        assert_eq!(cluster.mounts_on("a"), 0);
    }
}

#[test]
fn work_that_the_server_has_forgotten_shows_on_the_node_until_it_is_gone() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let node = cluster.agent("a", "");
    let stubborn = task("main", "trap '' INT; exec sleep 600", json!({ "KillTimeout": 25 * SECOND }));
    cluster.run(job("web", "system", vec![stubborn], json!({})));
    let alloc = cluster.alloc_where("web", |alloc| alloc["ClientStatus"] == "running");
    let process = cluster.processes("web").remove(0);
    cluster.agents["a"].signal(Signal::STOP);
    cluster.until_status(&node, "down");
    cluster.put("/v1/system/gc", json!({}));
    cluster.agents["a"].signal(Signal::CONT);
    let unlisted = || {
        let reply: Value = cluster.request("GET", &format!("/v1/node/{node}")).send().ok()?.json().ok()?;
        reply["Attributes"]["unique.unmoor.unlisted"].as_str().map(String::from)
    };
    assert!(alloc["ID"].as_str().unwrap().starts_with(&eventually("the attribute", unlisted)));
    signal(process.pid, Signal::KILL);
    until("the attribute to go", || unlisted().is_none());
}

#[test]
fn a_mount_that_outlived_its_records_is_undone_before_the_new_node_joins() {
    let mut cluster = Cluster::start("");
    let Some(namespace) = MountNamespace::new(&cluster) else { return };
    let staging = with_real_mount(&mut cluster, &namespace);
    cluster.agents.remove("a");
    assert!(namespace.sh("cd $0 && rm -r identity.json state csi/records", &cluster.path("a")));
    cluster.spawn_agent_with("a", namespace.launcher(), "", &[]);
    until("the new node", || cluster.get("/v1/nodes").as_array().unwrap().len() == 2);
    assert!(!namespace.sh("grep -F $0 /proc/self/mountinfo", &staging));
}

#[test]
fn a_lost_plugin_exits_before_its_replacement_starts() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let node = cluster.agent("a", "");
    let trace = cluster.path("trace");
    let script =
        format!("trap 'sleep 1; echo end >> {trace:?}; exit' INT; echo start >> {trace:?}; sleep 600 & wait");
    let plugin = json!({ "CSIPluginConfig": { "ID": "disks", "Type": "node" } });
    cluster.run(job("disks", "system", vec![task("main", &script, plugin)], json!({})));
    let lines = || fs::read_to_string(&trace).unwrap_or_default();
    until("the first plugin", || lines() == "start\n");
    cluster.agents["a"].signal(Signal::STOP);
    cluster.until_status(&node, "down");
    // The replacement is placed before the agent can hear that the old one is lost.
    let identity = read_json(&cluster.path("a/identity.json"));
    until("the replacement", || {
        let beat = cluster.request("PUT", &format!("/v1/unmoor/node/{node}/heartbeat"));
        let beat = beat.header("X-Nomad-Token", identity["secret"].as_str().unwrap());
        cluster.ok(beat.header("X-Unmoor-Session", identity["session"]["ID"].as_str().unwrap()));
        let report = cluster.request("PUT", &format!("/v1/unmoor/node/{node}/allocations")).json(&json!([]));
        let report = report.header("X-Nomad-Token", identity["secret"].as_str().unwrap());
        cluster.ok(report.header("X-Unmoor-Session", identity["session"]["ID"].as_str().unwrap()));
        cluster.allocs("disks").len() == 2
    });
    cluster.agents["a"].signal(Signal::CONT);
    until("the next plugin", || lines().lines().count() == 3);
    assert_eq!(lines(), "start\nend\nstart\n");
}

#[test]
fn the_address_is_filled_in_and_an_unknown_reference_and_an_exit_code_are_reported() {
    let cluster = one_node();
    let file = cluster.path("address");
    let env = json!({ "Env": { "IP": "${attr.unique.network.ip-address}", "ZONE": "${meta.zone}" } });
    let group = json!({ "RestartPolicy": { "Delay": 600 * SECOND } });
    cluster.run(service(&format!("echo $IP > {file:?}; exit 3"), env, group));
    let alloc = cluster.alloc_where("web", |alloc| has_event(alloc, "Terminated", "Exit code 3"));
    assert!(has_event(&alloc, "Unresolved Reference", "no value for ${meta.zone};"), "{alloc}");
    assert!(fs::read_to_string(file).unwrap().trim().parse::<std::net::IpAddr>().is_ok());
}
