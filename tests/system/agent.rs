//! How the agent runs, restarts and stops real processes.

use crate::support::*;

fn one_node() -> Cluster {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "class = \"big\"\nmeta = { rack = \"r1\" }");
    cluster
}

fn ended(cluster: &Cluster, job: &str) -> Value {
    cluster.alloc_where(job, |alloc| alloc["ClientStatus"] == "complete" || alloc["ClientStatus"] == "failed")
}

fn log(cluster: &Cluster, alloc: &Value, name: &str) -> String {
    fs::read_to_string(
        cluster.path(&format!("a/alloc/{}/alloc/logs/{name}.0", alloc["ID"].as_str().unwrap())),
    )
    .unwrap_or_default()
}

fn stop(cluster: &Cluster, job: &str) {
    cluster.ok(cluster.request("DELETE", &format!("/v1/job/{job}")));
}

#[test]
fn a_task_gets_its_environment_and_its_output_is_kept() {
    let cluster = one_node();
    let script =
        "echo $GREETING $NOMAD_ALLOC_NAME $NOMAD_META_owner ${node.class} \"[$NOMAD_TOKEN]\"; echo oops >&2";
    let changes =
        json!({ "Env": { "GREETING": "hi-${meta.rack}-${attr.kernel.name}" }, "Meta": { "owner": "ops" } });
    cluster.run(job("hello", "batch", vec![task("main", script, changes)], json!({})));
    let alloc = ended(&cluster, "hello");
    assert_eq!(alloc["ClientStatus"], "complete");
    assert_eq!(log(&cluster, &alloc, "main.stdout"), "hi-r1-linux hello.main[0] ops big []\n");
    assert_eq!(log(&cluster, &alloc, "main.stderr"), "oops\n");
    assert_eq!(cluster.get("/v1/job/hello")["Status"], "dead");
}

#[test]
fn a_failing_task_is_restarted_by_its_policy_and_takes_its_siblings_down() {
    let cluster = one_node();
    let tasks = vec![task("main", "echo try; exit 3", json!({})), task("side", "exec sleep 600", json!({}))];
    cluster.run(job(
        "flaky",
        "service",
        tasks,
        json!({ "RestartPolicy": { "Attempts": 2, "Delay": SECOND / 20 } }),
    ));
    let alloc = ended(&cluster, "flaky");
    assert_eq!(
        (&alloc["ClientStatus"], &alloc["TaskStates"]["main"]["Restarts"]),
        (&json!("failed"), &json!(2))
    );
    assert_eq!(
        (log(&cluster, &alloc, "main.stdout"), cluster.processes("flaky")),
        ("try\n".repeat(3), vec![])
    );
    assert!(alloc["TaskStates"]["main"]["Events"].to_string().contains("Exit code 3"));
}

#[test]
fn a_command_that_does_not_exist_fails_at_once_by_name() {
    let cluster = one_node();
    cluster.run(job(
        "typo",
        "batch",
        vec![task("main", "", json!({ "Config": { "command": "no-such-program" } }))],
        json!({}),
    ));
    let alloc = ended(&cluster, "typo");
    assert_eq!(alloc["ClientStatus"], "failed");
    assert!(
        alloc["TaskStates"]["main"]["Events"].to_string().contains("Cannot run no-such-program"),
        "{alloc}"
    );
}

#[test]
fn the_leaders_end_stops_the_others() {
    let cluster = one_node();
    let tasks =
        vec![task("main", "true", json!({ "Leader": true })), task("side", "exec sleep 600", json!({}))];
    cluster.run(job("pair", "batch", tasks, json!({})));
    assert_eq!(
        (&ended(&cluster, "pair")["ClientStatus"], cluster.processes("pair")),
        (&json!("complete"), vec![])
    );
}

#[test]
fn a_stop_waits_out_the_delay_sends_the_signal_and_then_kills_all_that_is_left() {
    let cluster = one_node();
    let script = "trap 'echo got USR1' USR1; setsid sleep 600 & echo ready; while :; do sleep 0.05; done";
    let changes = json!({ "KillSignal": "SIGUSR1", "KillTimeout": SECOND / 2, "ShutdownDelay": SECOND / 4 });
    cluster.run(job(
        "stubborn",
        "service",
        vec![task("main", script, changes)],
        json!({ "ShutdownDelay": SECOND / 4 }),
    ));
    cluster.alloc_where("stubborn", |alloc| log(&cluster, alloc, "main.stdout") == "ready\n");
    stop(&cluster, "stubborn");
    let alloc = ended(&cluster, "stubborn");
    assert_eq!(
        (log(&cluster, &alloc, "main.stdout").as_str(), cluster.processes("stubborn")),
        ("ready\ngot USR1\n", vec![])
    );

    let events = alloc["TaskStates"]["main"]["Events"].as_array().unwrap();
    let time =
        |kind: &str| events.iter().find(|event| event["Type"] == kind).unwrap()["Time"].as_u64().unwrap();
    let asked_at = cluster.get("/v1/job/stubborn")["SubmitTime"].as_u64().unwrap();
    assert!(
        time("Killing") >= asked_at + SECOND / 2 && time("Killed") >= time("Killing") + SECOND / 2,
        "{alloc}"
    );
    assert_eq!(events.last().unwrap()["DisplayMessage"], "Ended by signal 9");
}

#[test]
fn health_comes_after_the_minimum_time_is_withdrawn_at_an_exit_and_fails_at_the_deadline() {
    let cluster = one_node();
    let pace = json!({ "MinHealthyTime": SECOND / 2, "HealthyDeadline": 2 * SECOND });
    cluster.run(sleeper("web", json!({ "Update": pace, "RestartPolicy": { "Delay": 600 * SECOND } })));
    let healthy = cluster.alloc_where("web", |alloc| alloc["DeploymentStatus"]["Healthy"] == true);
    let started_at =
        humantime::parse_rfc3339(healthy["TaskStates"]["main"]["StartedAt"].as_str().unwrap()).unwrap();
    let started_at = started_at.duration_since(std::time::UNIX_EPOCH).unwrap().as_nanos() as u64;
    assert!(healthy["ModifyTime"].as_u64().unwrap() >= started_at + SECOND / 2);
    signal(cluster.processes("web")[0].pid, Signal::KILL);
    cluster.alloc_where("web", |alloc| {
        alloc["DeploymentStatus"].is_null() && alloc["ClientStatus"] == "pending"
    });
    cluster.alloc_where("web", |alloc| alloc["DeploymentStatus"]["Healthy"] == false);
}

#[test]
fn a_restarted_agent_is_the_same_node_and_takes_its_tasks_back() {
    let mut cluster = one_node();
    cluster.run(sleeper("web", json!({ "Count": 2 })));
    cluster.run(job(
        "report",
        "batch",
        vec![task("main", "echo ran; until [ -e go ]; do sleep 0.02; done", json!({}))],
        json!({}),
    ));
    cluster.until_healthy("web", 2);
    let report = cluster.alloc_where("report", |alloc| alloc["ClientStatus"] == "running");
    let before = cluster.processes("web");

    cluster.agents.clear();
    fs::write(cluster.path(&format!("a/alloc/{}/main/go", report["ID"].as_str().unwrap())), "").unwrap();
    until("the batch task to end with no agent", || cluster.processes("report").is_empty());
    cluster.agent("a", "");
    assert_eq!(ended(&cluster, "report")["ClientStatus"], "complete");
    assert_eq!((log(&cluster, &report, "main.stdout").as_str(), cluster.processes("web")), ("ran\n", before));
    assert_eq!(cluster.get("/v1/nodes").as_array().unwrap().len(), 1);
    stop(&cluster, "web");
    until("the adopted tasks to stop", || cluster.processes("web").is_empty());
}

#[test]
fn a_killed_keeper_takes_its_task_along_and_the_task_is_restarted() {
    let cluster = one_node();
    let tasks = vec![task("main", "sleep 600 & echo $PPID; wait", json!({}))];
    cluster.run(job("web", "service", tasks, json!({ "RestartPolicy": { "Delay": 0 } })));
    let alloc = cluster.alloc_where("web", |alloc| log(&cluster, alloc, "main.stdout").ends_with('\n'));
    let before = cluster.processes("web");
    signal(log(&cluster, &alloc, "main.stdout").trim().parse().unwrap(), Signal::KILL);
    until("two new processes and no old one", || {
        let now = cluster.processes("web");
        now.len() == 2 && now.iter().all(|process| !before.contains(process))
    });
}

#[test]
fn a_drain_goes_on_through_a_killed_server_and_keeps_the_budget() {
    let mut cluster = Cluster::start("");
    let old = cluster.agent("a", "");
    cluster.run(sleeper("web", json!({ "Count": 4, "Migrate": { "MinHealthyTime": SECOND / 4 } })));
    cluster.until_healthy("web", 4);
    cluster.agent("b", "");
    cluster.put(&format!("/v1/node/{old}/drain"), json!({ "DrainSpec": {} }));
    until("the second move", || cluster.nodes_running("web").iter().filter(|node| *node == "b").count() >= 2);
    cluster.restart_server();
    until("the drain's end", || {
        // A scan of the process table is not one instant, so it could miss a move twice over.
        assert!(cluster.processes("web").len() >= 3 || cluster.processes("web").len() >= 3);
        cluster.get(&format!("/v1/node/{old}"))["LastDrain"]["Status"] == "complete"
    });
    cluster.until_healthy("web", 4);
    assert_eq!((cluster.nodes_running("web"), cluster.allocs("web").len()), (vec!["b".to_owned(); 4], 8));
}

#[test]
fn an_update_on_the_same_node_starts_only_after_the_old_allocation_has_ended() {
    let cluster = one_node();
    let version = |label: &str| {
        let file = cluster.path("order").display().to_string();
        let script = format!(
            "trap 'sleep 0.3; echo {label} ends >> {file}; exit' INT; echo {label} starts >> {file}; while :; do sleep 0.05; done"
        );
        job("web", "service", vec![task("main", &script, json!({}))], json!({}))
    };
    for (label, expected) in [("old", "old starts\n"), ("new", "old starts\nold ends\nnew starts\n")] {
        cluster.run(version(label));
        until(expected, || fs::read_to_string(cluster.path("order")).unwrap_or_default() == expected);
    }
}

#[test]
fn only_the_newest_ended_allocations_keep_their_directories() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "keep_ended_allocs = 2");
    cluster.run(job("many", "batch", vec![task("main", "true", json!({}))], json!({ "Count": 5 })));
    until("the job's end", || cluster.get("/v1/job/many")["Status"] == "dead");
    let count = |dir: &str| fs::read_dir(cluster.path(dir)).unwrap().count();
    until("the clean-up", || (count("a/alloc"), count("a/state")) == (2, 0));
}
