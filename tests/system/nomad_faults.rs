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
