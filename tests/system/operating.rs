//! `unmoor drain`, its forecast, and an agent that drains itself.

use crate::{nomad_server::node_id, support::*};

fn pinned(id: &str, node: &str) -> Value {
    sleeper(
        id,
        json!({ "Constraints": [{ "LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node }] }),
    )
}

#[test]
fn a_forecast_holds_against_the_real_drain() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "");
    cluster.run(sleeper("web", json!({ "Count": 5, "Migrate": { "MaxParallel": 5 } })));
    cluster.run(sleeper("api", json!({ "Count": 2, "Constraints": [{ "LTarget": "${node.unique.name}", "Operand": "!=", "RTarget": "b" }] })));
    cluster.run(pinned("cache", "a"));
    cluster.run(job("logs", "system", vec![task("main", "exec sleep 600", json!({}))], json!({})));
    for (job, count) in [("web", 5), ("api", 2), ("cache", 1)] {
        cluster.until_healthy(job, count);
    }
    let waiting =
        cluster.expect(&["drain", "a", "--dry-run", "--no-deadline"], 3, "It would never be complete");
    assert!(waiting.contains("STUCK: no node can take its replacement"), "{waiting}");

    // With ballast on `c`, `b` wins every tie, however the jobs' moves interleave.
    cluster.agent("b", "");
    cluster.agent("c", "");
    cluster.run(job(
        "ballast",
        "batch",
        vec![task("main", "exec sleep 600", json!({ "Resources": { "MemoryMB": 2000 } }))],
        json!({ "Constraints": [{ "LTarget": "${node.unique.name}", "Operand": "=", "RTarget": "c" }] }),
    ));
    until("the ballast", || {
        cluster.nodes_running("ballast") == ["c"] && cluster.nodes_running("logs").len() == 3
    });
    let index = cluster.index_of("/v1/nodes");
    let forecast = cluster.json(&["drain", "a", "--dry-run", "--deadline", "6s"]);
    assert_eq!(
        (cluster.index_of("/v1/nodes"), &forecast["Waves"], &forecast["Takes"]),
        (index, &json!(2), &json!("6s"))
    );

    cluster.expect(&["drain", "a", "--deadline", "6s"], 0, "It is safe to power off a.");
    let all = cluster.get("/v1/allocations");
    let left: Vec<&Value> = all.as_array().unwrap().iter().filter(|alloc| alloc["NodeName"] == "a").collect();
    let happened = |alloc: &&Value| {
        let next = all.as_array().unwrap().iter().find(|next| next["ID"] == alloc["NextAllocation"]);
        let outcome = if next.is_some() {
            "moved"
        } else if alloc["JobType"] == "system" {
            "stopped"
        } else {
            "killed"
        };
        json!([alloc["JobID"], outcome, next.map(|next| &next["NodeName"])]).to_string()
    };
    let mut real: Vec<String> = left.iter().map(happened).collect();
    let mut foretold: Vec<String> = forecast["Moves"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["Job"], it["Outcome"], it["To"]]).to_string())
        .collect();
    real.sort();
    foretold.sort();
    assert_eq!((real.len(), &foretold), (9, &real));
}

#[test]
fn ctrl_c_leaves_the_drain_running_and_only_an_empty_node_exits_with_0() {
    let mut cluster = Cluster::start("");
    let node = cluster.agent("a", "");
    cluster.run(pinned("cache", "a"));
    cluster.until_healthy("cache", 1);
    let follow = |name: &str| {
        let drain = cluster.background(name, &["drain", "a"]);
        until("the reason", || {
            cluster.log(name).contains("a: 1 allocation and 0 claims left; cache.main[0]: no node can take")
        });
        drain
    };
    let mut drain = follow("first");
    drain.signal(Signal::INT);
    assert_eq!(drain.exit_code(), Some(130));
    assert!(cluster.log("first").ends_with("To cancel it: unmoor drain --cancel a\n"));
    assert_eq!(cluster.get(&format!("/v1/node/{node}"))["Drain"], true);

    let mut drain = follow("second");
    cluster.expect(&["drain", "--cancel", "a"], 0, "a is back in service.");
    assert_eq!(drain.exit_code(), Some(3));
    assert!(
        cluster.log("second").contains("Do NOT power off a") && !cluster.log("second").contains('\u{1b}')
    );
    assert_eq!(cluster.json(&["drain", "a", "--force"])["Safe"], true);
    assert_eq!(cluster.processes("cache"), []);
}

#[test]
fn a_doubtful_selection_stops_and_starts_nothing() {
    let cluster = Cluster::start("");
    for (number, name) in [(1, "twin"), (2, "twin"), (3, "other")] {
        cluster.fake_node(&node_id(number), name);
    }
    let cases = [
        ("other twin", 1, "\"twin\" is ambiguous"),
        ("other nobody", 1, "node not found"),
        ("--selector name=nobody", 1, "matches no node"),
        ("--selector name=*", 1, "every node of datacenter dc1 (3)"),
        ("--selector name=* --max-nodes 1", 1, "--whole-datacenter"),
        ("--selector rack=r1", 1, "is not a selector"),
        ("other --max-nodes 0%", 2, "from 1% to 100%"),
        ("other --deadline 0s", 1, "--no-deadline"),
        ("other --exec=", 1, "--exec is empty"),
    ];
    for (line, code, expected) in cases {
        cluster.expect(&["drain"].into_iter().chain(line.split(' ')).collect::<Vec<_>>(), code, expected);
    }
    cluster.expect(&["status"], 0, "3 nodes (3 ready), 0 jobs\nNothing is stuck.");
    cluster.expect(&["drain", "--selector", "name=twin"], 0, "It is safe to power off all 2 nodes.");
}

#[test]
fn an_agent_drains_its_node_on_sigterm_and_brings_it_back_at_its_next_start() {
    let mut cluster = Cluster::start("");
    let node = cluster.agent("spot", "drain_on_shutdown = '3s'");
    cluster.run(sleeper("web", json!({ "Meta": { "unmoor.migrate": "start-first" } })));
    cluster.run(pinned("cache", "spot"));
    cluster.until_healthy("web", 1);
    cluster.until_healthy("cache", 1);
    cluster.agent("b", "");
    cluster.agents["spot"].signal(Signal::TERM);
    assert_eq!(cluster.agents.get_mut("spot").unwrap().exit_code(), Some(0));
    cluster.until_healthy("web", 1);
    assert_eq!((cluster.nodes_running("web"), cluster.processes("cache")), (vec!["b".into()], vec![]));
    assert_eq!(cluster.get(&format!("/v1/node/{node}"))["LastDrain"]["Status"], "complete");
    cluster.agent("spot", "drain_on_shutdown = '3s'");
    until("the pinned work to return", || cluster.nodes_running("cache") == ["spot"]);
}

#[test]
fn a_file_is_checked_and_completions_are_printed_with_no_server() {
    let cluster = Cluster::prepare("\u{feff}[drain]\r\nstage_grace = '1s'\r\n");
    cluster.expect(&["config", "check", "server.toml"], 0, "server.toml is valid.");
    for (text, expected) in [
        ("[drian]", "bad.toml:1: unknown key `drian`"),
        ("[tls]\ncert_file = 'no.pem'\nkey_file = 'no.pem'", "no.pem"),
    ] {
        fs::write(cluster.path("bad.toml"), text).unwrap();
        cluster.expect(&["config", "check", "bad.toml"], 1, expected);
        assert_eq!(cluster.json(&["config", "check", "bad.toml"])["Valid"], false);
    }
    for shell in ["bash", "zsh", "fish"] {
        cluster.expect(&["completions", shell], 0, "max-nodes");
    }
}
