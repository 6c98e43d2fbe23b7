//! Fleet drains, driven by `unmoor drain` and `unmoor fleet`.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::{nomad_server::node_id, support::*};

const EVERY_NODE: [&str; 4] = ["drain", "--selector", "name=*", "--whole-datacenter"];

fn lines(cluster: &Cluster, file: &str) -> Vec<String> {
    fs::read_to_string(cluster.path(file)).unwrap_or_default().lines().map(String::from).collect()
}

fn list(cluster: &Cluster, path: &str) -> Vec<Value> {
    cluster.get(path).as_array().unwrap().clone()
}

fn latest(cluster: &Cluster) -> String {
    eventually("a fleet drain", || cluster.json(&["fleet", "list"])[0]["ID"].as_str().map(String::from))
}

#[test]
fn twenty_agents_fleet_drain_through_a_server_restart_within_every_budget_and_with_no_needless_move() {
    const JOBS: [(&str, usize, usize); 2] = [("web", 20, 3), ("api", 8, 1)];
    let mut cluster = Cluster::start("");
    for number in 0..20 {
        cluster.spawn_agent(&format!("n{number}"), "");
    }
    until("the agents", || list(&cluster, "/v1/nodes").len() == 20);
    for (job, count, max_parallel) in JOBS {
        cluster.run(sleeper(job, json!({ "Count": count, "Migrate": { "MaxParallel": max_parallel } })));
        cluster.until_healthy(job, count);
    }
    let step = ["--max-nodes", "20%", "--exec", "echo $UNMOOR_NODE_NAME >> steps"];
    let dir = cluster.path("");
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let running =
                |job: &str| processes_under(&dir).iter().filter(|process| process.job == job).count();
            for (job, count, max_parallel) in JOBS.iter().cycle().take(100_000) {
                if is_over.load(SeqCst) {
                    break;
                }
                // A scan of the process table is not one instant, so it can miss both ends of a move.
                assert!((0..2).any(|_| running(job) >= count - max_parallel), "{job} is over its budget");
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let fleet_drain = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut drain = cluster.background("drain", &[&EVERY_NODE[..], &step].concat());
            until("half of the steps", || lines(&cluster, "steps").len() >= 8);
            cluster.restart_server();
            drain.exit_code()
        }));
        is_over.store(true, SeqCst);
        assert_eq!(fleet_drain.unwrap(), Some(0));
    });
    let mut steps = lines(&cluster, "steps");
    let total = steps.len();
    steps.sort();
    steps.dedup();
    assert_eq!((total, steps.len()), (20, 20));

    let mut changes = Vec::new();
    for node in list(&cluster, "/v1/nodes") {
        assert_eq!(node["SchedulingEligibility"], "eligible");
        let events = cluster.get(&format!("/v1/node/{}", node["ID"].as_str().unwrap()))["Events"].clone();
        for (message, change) in
            [("Node drain strategy set", 1), ("Node marked as eligible for scheduling", -1)]
        {
            let event = events.as_array().unwrap().iter().find(|event| event["Message"] == message).unwrap();
            changes.push((event["CreateIndex"].as_u64().unwrap(), change));
        }
    }
    changes.sort();
    let out = changes.iter().scan(0, |out, (_, change)| {
        *out += change;
        Some(*out)
    });
    assert_eq!(out.max(), Some(4));

    // Only while no node was done could an allocation have to land on one that was still to be drained.
    let first_back = changes.iter().find(|(_, change)| *change < 0).unwrap().0;
    let mut moves: BTreeMap<String, usize> = BTreeMap::new();
    for alloc in list(&cluster, "/v1/allocations").iter().filter(|alloc| alloc["DesiredStatus"] == "stop") {
        *moves.entry(alloc["Name"].to_string()).or_default() += 1;
        assert!(alloc["CreateIndex"].as_u64().unwrap() < first_back, "{alloc}");
    }
    assert!(moves.len() == 28 && moves.values().all(|count| *count <= 2), "{moves:?}");
}

#[test]
fn a_failed_step_pauses_the_fleet_drain_and_a_name_stays_text() {
    let cluster = Cluster::start("");
    let name = "$(touch hacked);`touch hacked`'";
    let profile = json!({ "Name": name, "SecretID": "secret", "Meta": { "rack.id": "\u{1b}[2J" } });
    cluster.put(&format!("/v1/unmoor/node/{}", node_id(1)), profile);
    cluster.fake_node(&node_id(2), "b");
    let step = r#"echo "$UNMOOR_NODE_NAME" >> steps; echo "rack $UNMOOR_NODE_META_RACK_ID"; test -e works"#;
    let text =
        cluster.expect(&[&EVERY_NODE[..], &["--exec", step]].concat(), 3, "its step failed (exit status: 1)");
    assert!(text.contains(r"| rack \u{1b}[2J") && text.contains("To resume: unmoor fleet resume"), "{text}");
    let id = latest(&cluster);
    cluster.expect(&["status"], 3, "is paused");
    cluster.expect(&["drain", "b", "--max-nodes", "1"], 1, "is part of fleet drain");
    cluster.expect(&["fleet", "resume", &id], 1, "give it again with --exec");
    cluster.expect(
        &["fleet", "resume", &id, "--exec", "sleep 600", "--exec-timeout", "100ms"],
        3,
        "was killed after",
    );

    fs::write(cluster.path("works"), "").unwrap();
    cluster.expect(&["fleet", "resume", &id[..8], "--exec", step], 0, "is complete: 2 of 2 nodes done");
    assert_eq!(
        (lines(&cluster, "steps"), cluster.path("hacked").exists()),
        ([name, name, "b"].map(String::from).into(), false)
    );
    cluster.expect(&["status"], 0, "2 ready");
}

#[test]
fn ctrl_c_lets_a_step_finish_and_a_step_that_was_never_reported_is_repeated_only_on_request() {
    let cluster = Cluster::start("");
    for number in 1..=3 {
        cluster.fake_node(&node_id(number), &format!("n{number}"));
    }
    let step = "echo $UNMOOR_NODE_NAME >> steps; for _ in $(seq 6000); do test -e $UNMOOR_NODE_NAME -o ! -e steps && exit; sleep 0.01; done";
    let release = |name: &str| fs::write(cluster.path(name), "").unwrap();
    let mut drain = cluster.background("first", &[&EVERY_NODE[..], &["--exec", step]].concat());
    until("the first step", || lines(&cluster, "steps") == ["n1"]);
    drain.signal(Signal::INT);
    until("the notice", || cluster.log("first").contains("waiting for the steps"));
    release("n1");
    assert_eq!(drain.exit_code(), Some(130));
    let id = latest(&cluster);
    assert_eq!(
        (&cluster.json(&["fleet", "status", &id])["Done"], lines(&cluster, "steps").len()),
        (&json!(1), 1)
    );

    let resume = ["fleet", "resume", &id, "--exec", step];
    let killed = cluster.background("second", &resume);
    until("the second step", || lines(&cluster, "steps").len() == 2);
    drop(killed);
    release("n2");
    release("n3");
    let waiting = cluster.background("third", &resume);
    until("the advice", || cluster.log("third").contains("--repeat-steps"));
    drop(waiting);
    cluster.expect(&[&resume[..], &["--repeat-steps"]].concat(), 0, "3 of 3");
    assert_eq!(lines(&cluster, "steps"), ["n1", "n2", "n2", "n3"]);
}

#[test]
fn a_fleet_drain_with_no_step_is_listed_paused_and_cancelled_or_leaves_its_nodes_empty() {
    let mut cluster = Cluster::start("");
    for number in 1..=2 {
        cluster.fake_node(&node_id(number), &format!("n{number}"));
    }
    cluster.run(sleeper("web", json!({ "Count": 2 })));
    until("the allocations", || cluster.allocs("web").len() == 2);
    cluster.expect(&["drain", "n1", "n2", "--max-nodes", "1", "--detach"], 0, "has begun, with 2 nodes");
    let id = latest(&cluster);
    cluster.expect(&["fleet", "pause", &id], 0, "an operator paused it");
    cluster.restart_server();
    cluster.expect(&["fleet"], 0, "paused  0/2   1/1");
    cluster.expect(&["fleet", "cancel", &id], 0, "is canceled");
    cluster.expect(&["fleet", "resume", &id], 1, "has ended");
    assert_eq!(cluster.json(&["status"])["Nodes"], json!({ "ready": 2 }));

    for number in 3..=4 {
        cluster.fake_node(&node_id(number), &format!("n{number}"));
    }
    cluster.expect(&["drain", "n3", "n4", "--max-nodes", "1"], 0, "It is safe to power them off.");
    assert_eq!(cluster.json(&["status"])["Nodes"], json!({ "ready": 2, "drained": 2 }));
}
