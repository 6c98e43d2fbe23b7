//! Real agents and servers that are killed, frozen or out of disk.

use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::{Pid, Resource, Rlimit, prlimit},
};

use crate::{nomad_server::node_id, support::*};

/// One allocation on node `a`, and an empty node `b`. Returns the ID of `a`.
fn one_allocation(disconnect: Value) -> (Cluster, String) {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let node = cluster.agent("a", "");
    let reschedule = json!({ "Delay": SECOND, "DelayFunction": "constant" });
    cluster.run(sleeper("web", json!({ "Disconnect": disconnect, "ReschedulePolicy": reschedule })));
    cluster.until_healthy("web", 1);
    cluster.agent("b", "");
    (cluster, node)
}

#[test]
fn a_dead_nodes_work_runs_elsewhere() {
    let (mut cluster, node) = one_allocation(json!({}));
    cluster.power_off("a");
    until("the replacement", || cluster.nodes_running("web") == ["b"]);
    assert_eq!(cluster.get(&format!("/v1/node/{node}"))["Status"], "down");
    cluster.expect(&["drain", "a"], 0, "a is down and has not confirmed the end of 1 allocation");
    cluster.expect(&["drain", "a", "--cancel"], 0, "back in service");
    // Back on, it must not start what it used to run.
    cluster.agent("a", "");
    cluster.alloc_where("web", |alloc| {
        alloc["ClientStatus"] == "lost" && alloc["TaskStates"]["main"]["State"] == "dead"
    });
    assert_eq!(cluster.nodes_running("web"), ["b"]);
}

#[test]
fn a_frozen_agent_that_wakes_stops_its_stale_allocation() {
    let (cluster, node) = one_allocation(json!({}));
    cluster.agents["a"].signal(Signal::STOP);
    until("the replacement beside the stale allocation", || cluster.nodes_running("web") == ["a", "b"]);
    cluster.agents["a"].signal(Signal::CONT);
    until("the stale allocation to stop", || cluster.nodes_running("web") == ["b"]);
    cluster.until_status(&node, "ready");
}

#[test]
fn an_allocation_inside_its_window_returns_and_its_replacement_stops() {
    let (cluster, node) = one_allocation(json!({ "LostAfter": 3600 * SECOND, "Reconcile": "keep_original" }));
    let original = cluster.processes("web");
    cluster.agents["a"].signal(Signal::STOP);
    cluster.until_status(&node, "disconnected");
    until("the replacement", || cluster.nodes_running("web") == ["a", "b"]);
    cluster.agents["a"].signal(Signal::CONT);
    until("only the original", || cluster.processes("web") == original);
    cluster.until_healthy("web", 1);
}

#[test]
fn a_task_fences_itself_before_its_replacement_even_if_its_agent_is_dead_or_frozen() {
    for how in [Signal::KILL, Signal::STOP] {
        let (cluster, _) = one_allocation(json!({ "StopOnClientAfter": SECOND }));
        cluster.agents["a"].signal(how);
        until("the replacement", || {
            let running = cluster.nodes_running("web");
            assert!(running.len() <= 1, "two allocations ran at once");
            running == ["b"]
        });
    }
}

#[test]
fn work_that_fenced_itself_during_a_server_outage_runs_again_afterwards() {
    let (mut cluster, _) = one_allocation(json!({ "StopOnClientAfter": SECOND }));
    cluster.server = None;
    until("the task to stop itself", || cluster.processes("web").is_empty());
    cluster.restart_server();
    until("the work to return", || cluster.processes("web").len() == 1);
    assert_eq!(cluster.allocs("web").last().unwrap()["ClientStatus"], "lost");
}

#[test]
fn a_frozen_server_marks_only_the_dead_node_down() {
    let (mut cluster, live) = one_allocation(json!({}));
    cluster.server.as_ref().unwrap().signal(Signal::STOP);
    cluster.power_off("b");
    // The freeze itself is the input here: twice as long as the TTL and the grace together.
    std::thread::sleep(Duration::from_secs(4));
    cluster.server.as_ref().unwrap().signal(Signal::CONT);
    cluster.until_status("b", "down");
    assert_eq!(cluster.get(&format!("/v1/node/{live}"))["Events"].as_array().unwrap().len(), 1);
    assert_eq!(cluster.allocs("web").len(), 1);
}

#[test]
fn an_agent_keeps_its_heartbeats_up_while_a_start_or_a_record_hangs() {
    for (draft, is_stop) in
        [("main.d/launch.new", false), ("main.d/progress.new", false), ("orders.new", true)]
    {
        let mut cluster = Cluster::start(QUICK_HEARTBEATS);
        let node = cluster.agent("a", "");
        cluster.run(sleeper("web", json!({ "RestartPolicy": { "Delay": 0 } })));
        let alloc = cluster.alloc_where("web", |alloc| alloc["ClientStatus"] == "running");
        // The stop or the restart writes to this file, and waits there for a reader.
        let pipe = cluster.path(&format!("a/state/{}/{draft}", alloc["ID"].as_str().unwrap()));
        mkfifoat(CWD, pipe, Mode::RWXU).unwrap();
        if is_stop {
            cluster.ok(cluster.request("DELETE", "/v1/job/web"));
        } else {
            signal(cluster.processes("web")[0].pid, Signal::KILL);
        }
        for witness in [1, 2].map(node_id) {
            cluster.fake_node(&witness, "witness");
            cluster.until_status(&witness, "down");
        }
        assert_eq!(cluster.processes("web").len(), usize::from(is_stop), "{draft} held nothing up");
        assert_eq!(cluster.get(&format!("/v1/node/{node}"))["Status"], "ready", "{draft}");
    }
}

#[test]
fn a_purged_live_node_joins_again_and_drops_what_was_lost() {
    let (cluster, node) = one_allocation(json!({}));
    let original = cluster.processes("web");
    cluster.put(&format!("/v1/node/{node}/purge"), json!({}));
    until("only the replacement", || {
        cluster.processes("web").len() == 1 && cluster.processes("web") != original
    });
    until("the node", || cluster.send(cluster.request("GET", &format!("/v1/node/{node}"))).0 == 200);
}

#[test]
fn a_forgotten_node_ends_its_old_work_before_it_starts_new() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let node = cluster.agent("a", "");
    let trace = cluster.path("trace");
    let script = format!(
        "trap 'sleep 1; echo end >> {trace:?}; exit' INT TERM; echo start >> {trace:?}; sleep 600 & wait"
    );
    cluster.run(job("web", "system", vec![task("main", &script, json!({}))], json!({})));
    let lines = || fs::read_to_string(&trace).unwrap_or_default();
    until("the first allocation", || lines() == "start\n");
    cluster.agents["a"].signal(Signal::STOP);
    cluster.until_status(&node, "down");
    cluster.put("/v1/system/gc", json!({}));
    assert_eq!(cluster.get("/v1/allocations"), json!([]));
    cluster.agents["a"].signal(Signal::CONT);
    until("the next allocation", || lines().lines().count() == 3);
    assert_eq!(lines(), "start\nend\nstart\n");
}

#[test]
fn fence_replaces_work_past_its_window() {
    let (mut cluster, node) = one_allocation(json!({ "LostAfter": 3600 * SECOND, "Replace": false }));
    cluster.power_off("a");
    cluster.until_status(&node, "disconnected");
    let advice = printed(&cluster.unmoor(&["explain", "node", "a"]));
    assert!(advice.contains(&format!("run `unmoor fence {}`", &node[..8])), "{advice}");
    assert!(cluster.unmoor(&["fence", &node[..8], "--reason", "terminated"]).status.success());
    until("the replacement", || cluster.nodes_running("web") == ["b"]);
    assert!(cluster.get(&format!("/v1/node/{node}"))["Events"].to_string().contains("terminated"));
}

#[test]
fn the_brake_shows_what_it_holds_and_can_be_released() {
    let cluster = Cluster::start(QUICK_HEARTBEATS);
    assert_eq!(printed(&cluster.unmoor(&["brake"])), "The brake holds no node.\n");
    for number in 0..5 {
        cluster.fake_node(&format!("0000000{number}-0000-4000-8000-000000000000"), &format!("n{number}"));
    }
    until("the brake", || {
        printed(&cluster.unmoor(&["brake"])).starts_with("dc1: the brake holds 5 of 5 nodes")
    });
    assert_eq!(cluster.get("/v1/agent/health")["server"]["message"], "nodes held by the brake: 5");
    assert!(
        printed(&cluster.unmoor(&["brake", "release", "--datacenter", "dc9"]))
            .contains("datacenter not found")
    );
    assert_eq!(printed(&cluster.unmoor(&["brake", "release"])), "Nodes released: 5\n");
    assert!(cluster.get("/v1/nodes").as_array().unwrap().iter().all(|node| node["Status"] == "down"));
}

#[test]
fn a_full_disk_gives_503_loses_nothing_and_passes() {
    let mut cluster = Cluster::start("");
    let pid = Pid::from_child(&cluster.server.as_ref().unwrap().0);
    let limit_files =
        |bytes| prlimit(Some(pid), Resource::Fsize, Rlimit { current: bytes, maximum: None }).unwrap();
    cluster.run(sleeper("before", json!({})));
    limit_files(Some(0));
    let (status, text) = cluster.send(cluster.request("PUT", "/v1/jobs").json(&sleeper("during", json!({}))));
    assert_eq!(status, 503, "{text}");
    let (status, text) = cluster.send(cluster.request("GET", "/v1/agent/health"));
    assert!(status == 503 && text.contains("the store cannot take writes"), "{text}");
    assert_eq!(cluster.get("/v1/jobs").as_array().unwrap().len(), 1, "reads go on");

    limit_files(None);
    until("recovery", || cluster.send(cluster.request("GET", "/v1/agent/health")).0 == 200);
    cluster.run(sleeper("after", json!({})));
    cluster.restart_server();
    let jobs = cluster.get("/v1/jobs");
    assert_eq!(
        jobs.as_array().unwrap().iter().map(|job| &job["ID"]).collect::<Vec<_>>(),
        ["after", "before"]
    );
}

#[test]
fn sigterm_ends_blocking_queries_and_exits_cleanly_with_tasks_left_running() {
    let (mut cluster, _) = one_allocation(json!({}));
    for mut daemon in [cluster.server.take().unwrap(), cluster.agents.remove("a").unwrap()] {
        daemon.signal(Signal::TERM);
        assert_eq!(daemon.exit_code(), Some(0));
    }
    assert_eq!(cluster.nodes_running("web"), ["a"]);
    cluster.restart_server();
    assert_eq!(cluster.allocs("web").len(), 1);
}
