//! A drain on a real Nomad server, while the command, the server or the network fails.

use crate::{nomad_fleet::Fleet, support::*};

/// Four allocations on `a`, of which the first has moved to `b` and is not ready.
fn in_mid_drain() -> Option<(Fleet, String, Daemon)> {
    let mut fleet = Fleet::start()?;
    let a = fleet.add_node("a", 4);
    fleet.run("web", "service", 4, json!({}));
    fleet.add_node("b", 4);
    fleet.machines().never_ready.insert("web".into());
    let drain = fleet.cluster.background("drain", &["drain", "a"]);
    until("the first move", || fleet.machines().started == 5);
    Some((fleet, a, drain))
}

#[test]
fn a_drain_outlasts_a_restart_of_a_nomad_cli_server() {
    let Some((mut fleet, a, mut drain)) = in_mid_drain() else { return };
    fleet.cluster.server = None;
    fleet.until_logged("drain", "nothing moves until Nomad can be followed again");
    fleet.machines().never_ready.clear();
    fleet.cluster.restart_nomad();
    assert_eq!(drain.exit_code(), Some(0));
    assert_eq!(fleet.machines().on(&a), [""; 0]);
    assert_eq!(fleet.machines().started, 8);
    assert_eq!(fleet.machines().fewest_healthy["web"], 3);
}

#[test]
fn an_interrupted_drain_says_how_to_go_on_and_does_with_a_nomad_cli_server() {
    let Some((fleet, _, mut drain)) = in_mid_drain() else { return };
    drain.signal(Signal::INT);
    assert_eq!(drain.exit_code(), Some(130));
    let said = fleet.cluster.log("drain");
    assert!(said.contains("Nothing moves") && said.contains("unmoor drain --cancel a"), "{said}");
    fleet.machines().never_ready.clear();
    fleet.cluster.until_healthy("web", 4);
    fleet.cluster.expect(&["status"], 3, "fix: unmoor drain 00000001");
    assert_eq!(fleet.machines().started, 5);
    fleet.cluster.expect(&["drain", "00000001"], 0, "safe to power off a");
    assert_eq!(fleet.machines().fewest_healthy["web"], 3);
}

#[test]
fn an_abandoned_drain_ends_if_its_node_is_made_eligible_on_a_nomad_cli_server() {
    let Some((mut fleet, a, mut drain)) = in_mid_drain() else { return };
    drain.signal(Signal::INT);
    drain.exit_code();
    fleet.machines().never_ready.clear();
    fleet.cluster.put(&format!("/v1/node/{a}/eligibility"), json!({ "Eligibility": "eligible" }));
    fleet.add_node("c", 0);
    fleet.cluster.expect(&["drain", "c"], 0, "safe to power off c");
    assert_eq!(fleet.machines().on(&a).len(), 3);
    fleet.cluster.expect(&["explain", "node", "a"], 0, "ready, eligible");
}

#[test]
fn a_large_state_spans_several_variables_of_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let names: Vec<String> = (0..250).map(|number| format!("n{number}")).collect();
    for name in &names {
        fleet.add_node(name, 0);
    }
    let all = ["drain", "--selector", "name=n*", "--whole-datacenter"];
    fleet.cluster.expect(&all, 0, "safe to power off all 250 nodes");
    assert_ne!(fleet.cluster.get("/v1/vars?prefix=unmoor/chunks/"), json!([]));
    fleet.cluster.expect(&["status"], 0, "250 nodes (250 drained)");
    fleet.cluster.expect(&[&all[..], &["--cancel"]].concat(), 0, "n249 is back in service");
    fleet.cluster.expect(&["status"], 0, "250 nodes (250 ready)");
}

#[test]
fn a_drain_ends_when_its_node_is_purged_from_a_nomad_cli_server() {
    let Some((fleet, a, mut drain)) = in_mid_drain() else { return };
    fleet.power_off(&a, "ready");
    fleet.cluster.put(&format!("/v1/node/{a}/purge"), json!({}));
    assert_eq!(drain.exit_code(), Some(3));
    assert!(fleet.cluster.log("drain").contains("State unknown for 1 node purged"));
}

#[test]
fn an_abandoned_drain_ends_when_its_node_is_purged_from_a_nomad_cli_server() {
    let Some((fleet, a, drain)) = in_mid_drain() else { return };
    drop(drain);
    fleet.power_off(&a, "ready");
    fleet.cluster.put(&format!("/v1/node/{a}/purge"), json!({}));
    fleet.machines().never_ready.clear();
    let said = fleet.until_said(&["status"], "Nothing is stuck");
    assert!(!said.contains("draining"), "{said}");
}

#[test]
fn a_damaged_variable_ends_the_command_and_names_the_way_out_on_a_nomad_cli_server() {
    let Some((fleet, _, mut drain)) = in_mid_drain() else { return };
    fleet.cluster.put("/v1/var/unmoor/state", json!({ "Items": { "head": "{" } }));
    assert_eq!(drain.exit_code(), Some(1));
    assert!(fleet.cluster.log("drain").contains("nomad var purge unmoor/state"));
    fleet.cluster.expect(&["doctor"], 3, "nomad var purge unmoor/state");

    fleet.cluster.send(fleet.cluster.request("DELETE", "/v1/var/unmoor/state"));
    fleet.machines().never_ready.clear();
    fleet.cluster.expect(&["drain", "a"], 0, "safe to power off a");
    assert_eq!(fleet.machines().fewest_healthy["web"], 3);
}

#[test]
fn a_killed_fleet_command_goes_on_when_it_is_run_again_on_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 2);
    fleet.add_node("b", 2);
    fleet.run("web", "service", 4, json!({}));
    let command = ["drain", "a", "b", "--max-nodes", "1"];
    let drain = fleet.cluster.background("drain", &command);
    fleet.until_logged("drain", "fits nowhere");
    drop(drain);
    fleet.add_node("c", 4);
    fleet.cluster.expect(&["drain", "a", "b", "--max-nodes", "2"], 1, "unmoor fleet resume");
    fleet.cluster.expect(&command, 0, "is complete: 2 of 2 nodes done");
    assert_eq!(fleet.cluster.json(&["fleet", "list"]).as_array().unwrap().len(), 1);
}
