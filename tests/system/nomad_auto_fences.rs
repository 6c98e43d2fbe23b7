//! The fencing hook of an attached server, on a real Nomad server.

use std::path::Path;

use crate::{nomad_fleet::Fleet, support::*};

const FENCE_DUMMY: &str = "/usr/sbin/fence_dummy";

/// `None` if Nomad or the fence agent is missing, and the test may be skipped.
fn start() -> Option<Fleet> {
    if !Path::new(FENCE_DUMMY).exists() {
        let advice = "this test needs fence_dummy; install the package fence-agents";
        assert!(std::env::var_os("CI").is_none(), "{advice}");
        eprintln!("skipped: {advice}");
        return None;
    }
    Fleet::start()
}

/// Each machine's power is the file `power-NAME`. With the kind `fail`, the agent powers nothing off.
fn fencing(kind: &str, max_per_hour: u32) -> String {
    format!(
        "[heartbeat]\nmin_ttl = '1s'\n\
         [fencing]\nhook = 'power'\nmax_retry = '200ms'\nmax_per_hour = {max_per_hour}\n\
         [hooks.power]\ncommand = ['{FENCE_DUMMY}']\n\
         input = {{ type = '{kind}', status_file = 'DIRpower-${{name}}', power_timeout = 1 }}\n"
    )
}

fn add_machine(fleet: &mut Fleet, name: &str, max_allocs: u64) -> String {
    fs::write(fleet.cluster.path(&format!("power-{name}")), "on").unwrap();
    fleet.add_node(name, max_allocs)
}

fn is_on(fleet: &Fleet, name: &str) -> bool {
    fleet.lines(&format!("power-{name}")) == ["on"]
}

fn never_replaced() -> Value {
    json!({ "Disconnect": { "Replace": false, "LostAfter": 3600 * SECOND } })
}

#[test]
fn a_disconnected_database_moves_only_after_its_fence_on_a_nomad_cli_server() {
    let Some(mut fleet) = start() else { return };
    let a = add_machine(&mut fleet, "a", 1);
    fleet.run_database("db", never_replaced());
    let b = add_machine(&mut fleet, "b", 1);
    let server = fleet.start_server(4700, &fencing("fail", 3));
    fleet.power_off(&a, "disconnected");
    // Not even a deadline stops what the job's `disconnect` block holds.
    server.expect(&["drain", "a", "--force", "--detach"], 0, "Draining");
    let explained = server.until_said(&["explain", "node", "a"], "failures in a row");
    assert!(
        explained.contains("hook power cannot fence it") && explained.contains("unmoor fence 00000001"),
        "{explained}"
    );
    assert!(!explained.contains("Engine::"), "{explained}");
    fleet.until_said(&["status"], "a: hook power cannot fence it");
    fleet.until_said(&["explain", "volume", "db"], "hook power cannot fence it");
    let held = fleet.cluster.allocs("db");
    assert!(
        held.len() == 1 && held[0]["DesiredStatus"] == "run" && held[0]["ClientStatus"] == "unknown",
        "{held:?}"
    );
    assert_eq!(fleet.cluster.get("/v1/volumes?type=csi")[0]["CurrentWriters"], 1);

    server.reload(&fencing("file", 3));
    until("the database", || fleet.machines().on(&b) == ["db"]);
    assert!(!is_on(&fleet, "a") && is_on(&fleet, "b"));
    let history = server.expect(&["history", "--node", "a"], 0, "fenced node a");
    assert!(history.contains("hook power cannot fence node a"), "{history}");
}

#[test]
fn only_a_node_that_was_heard_voids_a_slow_fence_on_a_nomad_cli_server() {
    const SLOW: &str = "[heartbeat]\nmin_ttl = '1s'\n[fencing]\nhook = 'slow'\nmax_retry = '200ms'\n[hooks.slow]\n\
        command = ['sh', '-c', 'echo >> DIRran; until rm DIRgo; do sleep 0.05; done']\n";
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 1);
    fleet.run_database("db", never_replaced());
    let b = fleet.add_node("b", 1);
    let _server = fleet.start_server(4700, SLOW);
    fleet.power_off(&a, "disconnected");
    until("the hook", || fleet.lines("ran").len() == 1);
    fleet.cluster.rpc(&a, "Node.UpdateStatus", json!({ "Status": "ready" }));
    fleet.power_off(&a, "disconnected");
    fleet.touch("go");
    until("its second run", || fleet.lines("ran").len() == 2);

    // Nomad does this by itself each time that a disconnected node misses a heartbeat.
    let missed_again =
        json!({ "Status": "disconnected", "NodeEvent": { "Message": "Node heartbeat missed" } });
    let first_missed_at = fleet.node(&a)["StatusUpdatedAt"].clone();
    until("a later time of its status", || {
        fleet.cluster.rpc(&a, "Node.UpdateStatus", missed_again.clone());
        fleet.node(&a)["StatusUpdatedAt"] != first_missed_at
    });
    fleet.touch("go");
    until("the database", || fleet.machines().on(&b) == ["db"]);
    assert_eq!(fleet.lines("ran").len(), 2);
}

#[test]
fn a_cut_off_majority_is_not_fenced_on_a_nomad_cli_server() {
    let Some(mut fleet) = start() else { return };
    let a = add_machine(&mut fleet, "a", 1);
    fleet.run_database("db", never_replaced());
    let [b, c] = ["b", "c"].map(|name| add_machine(&mut fleet, name, 1));
    fleet.power_off(&a, "disconnected");
    fleet.power_off(&b, "disconnected");
    let server = fleet.start_server(4700, &fencing("file", 3));
    fleet.until_maintained();
    server.until_said(&["status"], "most of its datacenter is silent (2 silent, 1 heard)");
    assert!(is_on(&fleet, "a"));

    add_machine(&mut fleet, "d", 0);
    until("the database", || fleet.machines().on(&c) == ["db"]);
    assert!(!is_on(&fleet, "a") && is_on(&fleet, "b"), "only a node with a claim is fenced");
}

#[test]
fn a_fence_that_another_dead_node_holds_up_is_shown_and_finished_on_a_nomad_cli_server() {
    let Some(mut fleet) = start() else { return };
    let a = add_machine(&mut fleet, "a", 1);
    fleet.run_database("db1", json!({}));
    let b = add_machine(&mut fleet, "b", 1);
    fleet.run_database("db2", json!({}));
    // Nomad goes on looking for claims to free for up to 2 s after a volume's write, and nothing shows when it is done.
    std::thread::sleep(Duration::from_secs(4));
    let c = add_machine(&mut fleet, "c", 2);
    add_machine(&mut fleet, "d", 0);
    let server = fleet.start_server(4700, &fencing("file", 1));
    fleet.power_off(&a, "down");
    fleet.power_off(&b, "down");
    let status = server.until_said(&["status"], "it is fenced, but nothing was released");
    assert!(status.contains("`fencing.max_per_hour` (1) is reached"), "{status}");
    fleet.until_said(&["status"], "it is fenced, but nothing was released");
    assert_ne!(is_on(&fleet, "a"), is_on(&fleet, "b"));
    assert_eq!(fleet.machines().on(&c), [""; 0]);

    server.reload(&fencing("file", 2));
    until("both databases", || fleet.machines().on(&c) == ["db1", "db2"]);
    assert!(!is_on(&fleet, "a") && !is_on(&fleet, "b"));
}
