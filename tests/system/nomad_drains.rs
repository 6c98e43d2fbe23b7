//! `unmoor drain` on a real Nomad server, with no server of ours.

use crate::{nomad_fleet::Fleet, support::*};

#[test]
fn two_operators_share_one_budget_and_work_waits_for_room_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 2);
    fleet.add_node("b", 2);
    fleet.run("web", "service", 4, json!({}));
    let forecast = fleet.cluster.expect(&["drain", "a", "--dry-run", "--no-deadline"], 3, "2 stuck");
    assert!(forecast.contains("web.main[") && forecast.contains("exhausted"), "{forecast}");
    assert_eq!(fleet.node(&a)["SchedulingEligibility"], "eligible");
    assert_eq!(fleet.cluster.get("/v1/vars"), json!([]));

    let mut drains = ["a", "b"].map(|node| fleet.cluster.background(node, &["drain", node]));
    fleet.until_logged("a", "fits nowhere");
    fleet.until_logged("b", "fits nowhere");
    fleet.cluster.expect(&["explain", "node", "a", "--json"], 0, "\"no-room\"");
    fleet.cluster.expect(&["status"], 3, "2 nodes (2 draining), 1 job");
    assert_eq!(fleet.machines().healthy("web"), 4);

    let c = fleet.add_node("c", 4);
    assert_eq!(drains.each_mut().map(Daemon::exit_code), [Some(0); 2]);
    fleet.cluster.until_healthy("web", 4);
    assert_eq!(fleet.machines().on(&c).len(), 4);
    assert_eq!(fleet.machines().fewest_healthy["web"], 3);
    assert_eq!(fleet.node(&a)["LastDrain"]["Status"], "complete");
    fleet.cluster.expect(&["status"], 0, "3 nodes (2 drained, 1 ready)");
    fleet.cluster.expect(&["drain", "a", "--cancel"], 0, "a is back in service");
    assert_eq!(fleet.node(&a)["SchedulingEligibility"], "eligible");
}

#[test]
fn a_forced_drain_keeps_its_order_and_waits_for_claims_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 5);
    fleet.run("logs", "system", 1, json!({}));
    fleet.run("report", "batch", 1, json!({}));
    fleet.run("proxy", "service", 1, json!({ "Meta": { "unmoor.drain_order": "1" } }));
    fleet.run_database("db", json!({}));
    fleet.machines().never_unmounting = true;
    let mut drain = fleet.cluster.background("drain", &["drain", "a", "--force"]);
    fleet.until_logged(
        "drain",
        "claim of db.main[0] on db: its allocation has ended, and a has not unmounted it",
    );
    until("only the system job", || fleet.machines().on(&a) == ["logs"]);
    fleet.machines().never_unmounting = false;
    assert_eq!(drain.exit_code(), Some(0));
    assert_eq!(fleet.machines().told_to_stop, ["db", "proxy", "report", "logs"]);
}

#[test]
fn a_start_first_move_always_restores_the_count_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 1);
    fleet.run("gateway", "service", 1, json!({ "Meta": { "unmoor.migrate": "start-first" } }));
    fleet.add_node("b", 3);
    let start_and_kill = |fleet: &Fleet| {
        fleet.machines().never_ready.insert("gateway".into());
        let _drain = fleet.cluster.background("drain", &["drain", "a"]);
        until("the extra allocation", || fleet.count_of("gateway") == 2);
    };
    let until_restored = |fleet: &Fleet| {
        assert_eq!(fleet.count_of("gateway"), 1);
        fleet.machines().never_ready.clear();
        fleet.cluster.until_healthy("gateway", 1);
    };

    start_and_kill(&fleet);
    fleet.cluster.expect(&["drain", "a", "--cancel"], 0, "back in service");
    until_restored(&fleet);

    start_and_kill(&fleet);
    fleet.until_said(&["doctor"], "the count of gateway.main was raised from 1");
    fleet.cluster.expect(&["doctor", "--fix"], 1, "add --yes");
    fleet.cluster.expect(&["doctor", "--fix", "--yes"], 0, "It worked");
    until_restored(&fleet);
    assert_eq!(fleet.machines().on(&a), ["gateway"]);

    start_and_kill(&fleet);
    fleet.machines().never_ready.clear();
    fleet.cluster.expect(&["drain", "a"], 0, "safe to power off a");
    until_restored(&fleet);
    assert_eq!(fleet.machines().fewest_healthy["gateway"], 1);
}

#[test]
fn someone_elses_scaling_stands_with_a_nomad_cli_server() {
    // With 2 they ask for the very count that the move has set.
    for count in [2, 4] {
        let Some(mut fleet) = Fleet::start() else { return };
        fleet.add_node("a", 1);
        fleet.run("gateway", "service", 1, json!({ "Meta": { "unmoor.migrate": "start-first" } }));
        fleet.add_node("b", 9);
        fleet.machines().never_ready.insert("gateway".into());
        let mut drain = fleet.cluster.background("drain", &["drain", "a"]);
        until("the extra allocation", || fleet.count_of("gateway") == 2);
        fleet.cluster.put("/v1/job/gateway/scale", json!({ "Target": { "Group": "main" }, "Count": count }));
        fleet.machines().never_ready.clear();
        assert_eq!(drain.exit_code(), Some(0));
        assert_eq!(fleet.count_of("gateway"), count);
    }
}

#[test]
fn nothing_moves_during_a_deployment_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 3);
    let rolling = |version: &str| {
        let task = task("main", "true", json!({ "Env": { "VERSION": version } }));
        job(
            "web",
            "service",
            vec![task],
            json!({ "Count": 3, "Migrate": { "MaxParallel": 2 }, "Update": { "MaxParallel": 1 } }),
        )
    };
    fleet.cluster.run(rolling("1"));
    until("the deployment", || fleet.cluster.get("/v1/job/web/deployment")["Status"] == "successful");
    fleet.add_node("b", 9);
    fleet.machines().never_ready.insert("web".into());
    fleet.cluster.run(rolling("2"));
    until("the first update", || fleet.machines().started == 4);
    let mut drain = fleet.cluster.background("drain", &["drain", "a"]);
    fleet.until_said(&["explain", "node", "a", "--json"], "deployment-running");
    assert_eq!(fleet.machines().healthy("web"), 2);
    fleet.machines().never_ready.clear();
    assert_eq!(drain.exit_code(), Some(0));
}

#[test]
fn a_fleet_drain_runs_its_step_on_each_node_in_turn_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let nodes = ["web-1", "web-2", "spare"].map(|name| fleet.add_node(name, 2));
    fleet.run("web", "service", 3, json!({}));
    let step = "echo $UNMOOR_NODE_NAME $UNMOOR_NODE_DATACENTER >> steps; test -e go";
    fleet.cluster.expect(&["drain", "--selector", "name=web-*", "--exec", step], 3, "is paused");
    let id = fleet.cluster.json(&["fleet", "list"])[0]["ID"].as_str().unwrap().to_owned();
    fleet.cluster.expect(&["status"], 3, "has done 0 of 2 nodes, and is paused");
    fs::write(fleet.cluster.path("go"), "").unwrap();
    fleet.cluster.expect(&["fleet", "resume", &id, "--exec", step], 0, "is complete: 2 of 2 nodes done");
    let steps = fs::read_to_string(fleet.cluster.path("steps")).unwrap();
    assert_eq!(
        (steps.lines().count(), steps.contains("web-1 dc1"), steps.contains("web-2 dc1")),
        (3, true, true)
    );
    assert!(nodes.iter().all(|node| fleet.node(node)["SchedulingEligibility"] == "eligible"));
    assert_eq!(fleet.machines().fewest_healthy["web"], 2);
}

#[test]
fn a_start_first_group_at_its_maximum_is_held_by_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 1);
    let group = json!({ "Meta": { "unmoor.migrate": "start-first" }, "Scaling": { "Min": 1, "Max": 1 } });
    fleet.run("gateway", "service", 1, group);
    fleet.add_node("b", 9);
    let _drain = fleet.cluster.background("drain", &["drain", "a"]);
    fleet.until_logged("drain", "its count is at its `scaling` maximum");
    assert_eq!(fleet.count_of("gateway"), 1);
}

#[test]
fn a_canary_holds_no_move_and_old_work_needs_room_at_its_own_size_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 6);
    let with_cpu = |megahertz: u32| {
        let task = task("main", "true", json!({ "Resources": { "CPU": megahertz, "MemoryMB": 100 } }));
        job("web", "service", vec![task], json!({ "Count": 2, "Update": { "MaxParallel": 1, "Canary": 1 } }))
    };
    fleet.cluster.run(with_cpu(300));
    until("the deployment", || fleet.cluster.get("/v1/job/web/deployment")["Status"] == "successful");
    fleet.add_node("small", 2);
    fleet.cluster.run(with_cpu(100));
    fleet.cluster.until_healthy("web", 3);

    fleet.cluster.expect(&["drain", "a", "--dry-run", "--no-deadline"], 3, "2 stuck");
    let mut drain = fleet.cluster.background("drain", &["drain", "a"]);
    fleet.until_said(&["explain", "node", "a"], "cpu exhausted");
    assert_eq!(fleet.machines().on(&a), ["web"; 2]);

    fleet.add_node("large", 6);
    assert_eq!(drain.exit_code(), Some(0));
    // One of them is the canary.
    assert_eq!(fleet.machines().fewest_healthy["web"], 2);
}

#[test]
fn a_count_is_left_after_a_submission_and_restored_after_a_stop_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 2);
    for name in ["submitted", "stopped"] {
        fleet.run(name, "service", 1, json!({ "Meta": { "unmoor.migrate": "start-first" } }));
        fleet.machines().never_ready.insert(name.into());
    }
    fleet.add_node("b", 9);
    let mut drain = fleet.cluster.background("drain", &["drain", "a"]);
    until("the extra allocations", || fleet.machines().started == 4);

    let mut submitted = fleet.cluster.get("/v1/job/submitted");
    submitted["Priority"] = 60.into();
    fleet.cluster.run(json!({ "Job": submitted }));
    fleet.cluster.ok(fleet.cluster.request("DELETE", "/v1/job/stopped"));
    until("the count of the stopped job", || fleet.count_of("stopped") == 1);
    fleet.machines().never_ready.clear();

    assert_eq!(drain.exit_code(), Some(0));
    assert_eq!(fleet.count_of("submitted"), 2);
    assert!(fleet.cluster.log("drain").contains("The count of submitted.main is left one above 1"));
    assert_eq!(fleet.cluster.get("/v1/job/stopped")["Stop"], true);
}

#[test]
fn a_job_whose_id_ends_like_a_route_moves_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 2);
    for id in ["ops/plan", "team/summary"] {
        fleet.run(id, "service", 1, json!({}));
    }
    let b = fleet.add_node("b", 2);
    fleet.cluster.expect(&["drain", "a"], 0, "safe to power off a");
    until("the replacements", || fleet.machines().on(&b) == ["ops/plan", "team/summary"]);
}
