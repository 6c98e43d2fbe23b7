//! Rolls that an attached server runs by itself, on a real Nomad server.

use std::{
    io::{Read, Write},
    net::TcpListener,
};

use crate::{nomad_fleet::Fleet, support::*};

/// The hook `patch` notes its node, and ends once the file `go` exists. The gate `quiet` needs the file `open`.
const HOOKS: &str = r#"
[hooks.patch]
command = ["sh", "-c", "read plug; echo $UNMOOR_NODE_NAME $UNMOOR_NODE_META_RACK $plug >> DIRran; until [ -e DIRgo ]; do sleep 0.05; done"]
input = { plug = "${name}.${datacenter}" }
timeout = "1m"
[hooks.quiet]
command = ["test", "-e", "DIRopen"]
[maintenance]
max_gate_retry = "200ms"
"#;

const RULE: &str =
    "[rules.reboots]\nselector = 'name=web-*,meta.reboot_required=true'\nhook = 'patch'\ncooldown = '1s'\n";

/// Answers one request, and returns its JSON.
fn receive(listener: &TcpListener) -> Value {
    listener.set_nonblocking(true).unwrap();
    let (mut stream, _) = eventually("the webhook", || listener.accept().ok());
    let mut request = String::new();
    let body = eventually("its body", || {
        let mut chunk = [0; 4096];
        let length = stream.read(&mut chunk).unwrap();
        request += &String::from_utf8_lossy(&chunk[..length]);
        serde_json::from_str(request.split_once("\r\n\r\n")?.1).ok()
    });
    stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    body
}

#[test]
fn a_detached_roll_passes_its_gate_rack_by_rack_on_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    for (name, rack) in [("a", "r2"), ("b", "r1"), ("c", "r3")] {
        fleet.add_node_with(name, 2, json!({ "rack": rack }));
    }
    fleet.run("web", "service", 3, json!({}));
    let server = fleet.start_server(4700, HOOKS);
    let roll = ["a", "b", "c", "--hook", "patch", "--gate", "quiet", "--by", "meta.rack"];
    fleet.cluster.expect(&[&["drain"], &roll[..]].concat(), 1, "point it at an attached server");
    server.expect(&["drain", "a", "--hook", "pach"], 1, "did you mean `patch`?");
    let forecast = server.expect(&[&["drain", "--dry-run", "--json"], &roll[..]].concat(), 0, "Starts");
    let forecast: Value = serde_json::from_str(&forecast).unwrap();
    let order: Vec<&Value> =
        forecast["Starts"].as_array().unwrap().iter().map(|start| &start["Node"]).collect();
    assert_eq!(order, ["b", "a", "c"]);

    let id = server.start_roll(&[&roll[..], &["--reason", "kernel 6.12"]].concat());
    server.until_said(&["status"], "node b: gate quiet is closed");
    fleet.until_said(&["fleet", "status", &id], "b is next: gate quiet is closed");
    fleet.until_said(&["explain", "node", "b"], "gate quiet is closed");
    assert_eq!(fleet.lines("ran"), [""; 0]);
    fleet.touch("go");
    fleet.touch("open");
    until("the hooks", || fleet.lines("ran").len() == 3);
    server.until_said(&["fleet", "status", &id], "is complete");
    assert_eq!(fleet.lines("ran"), ["b r1 plug=b.dc1", "a r2 plug=a.dc1", "c r3 plug=c.dc1"]);
    assert_eq!(fleet.machines().fewest_healthy["web"], 2);

    let history = fleet.cluster.expect(&["history", "--fleet", &id], 0, "hook patch succeeded for node c");
    assert!(history.contains("(Bootstrap Token)") && history.contains("kernel 6.12"), "{history}");
    assert!(!history.contains("-0000-4000-"), "{history}");
    let of_a = server.expect(&["history", "--node", "a"], 0, "Hook patch for a succeeded");
    assert!(!of_a.contains("node b"), "{of_a}");
}

#[test]
fn a_hook_runs_once_while_others_borrow_the_lead_of_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let [a, b] = ["a", "b"].map(|name| fleet.add_node_with(name, 2, json!({ "rack": name, "boot_id": "1" })));
    let server = fleet.start_server(4700, HOOKS);
    fleet.until_maintained();
    let standby = fleet.start_server(4701, HOOKS);
    let id = server.start_roll(&["a", "b", "--hook", "patch", "--by", "name", "--expect-reboot"]);
    until("the hook", || fleet.lines("ran").len() == 1);

    fleet.cluster.expect(&["fleet", "status", &id], 0, "a: hook patch is being run");
    fleet.cluster.expect(&["fleet", "pause", &id, "--reason", "a look"], 0, "an operator paused it");
    standby.expect(&["fleet", "resume", &id, "--detach"], 0, "");
    fleet.cluster.expect(&["fleet", "pause", &id], 0, "an operator paused it");
    fleet.cluster.expect(&["fleet", "resume", &id, "--detach"], 0, "");
    fleet.touch("go");
    fleet.until_said(&["fleet", "status", &id], "a: its step is done, and it has not reported a new boot");
    fleet.cluster.nomad_node_with(&a, "a", 2, json!({ "boot_id": "2" }));
    server.until_said(&["explain", "node", "b"], "has not reported a new boot");
    fleet.cluster.nomad_node_with(&b, "b", 2, json!({ "boot_id": "2" }));
    server.until_said(&["fleet", "status", &id], "is complete");
    assert_eq!(fleet.lines("ran"), ["a a plug=a.dc1", "b b plug=b.dc1"]);
    let history = server.expect(&["history"], 0, "a look");
    assert!(!history.contains("unknown"), "{history}");
}

#[test]
fn a_rule_follows_dynamic_meta_and_outlives_its_server_on_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let wants_reboot = json!({ "reboot_required": "true" });
    let first = fleet.add_node_with("web-1", 2, wants_reboot.clone());
    let second = fleet.add_node("web-2", 2);
    fleet.add_node_with("other", 2, wants_reboot.clone());
    fleet.touch("go");
    let sections = format!("{HOOKS}{RULE}");
    let server = fleet.start_server(4700, &sections);
    fleet.until_said(&["status"], "rule reboots has node web-1: it has matched rule reboots ever since");
    fleet.cluster.expect(&["fleet", "list"], 0, "rule reboots");

    let standby = fleet.start_server(4701, &sections);
    let before = fleet.head();
    until("a sign of life", || fleet.head()["notes"]["maintainer"] != before["notes"]["maintainer"]);
    assert_eq!(fleet.head()["term"], before["term"], "the servers fight over the lead");
    server.daemon.signal(Signal::KILL);
    fleet.cluster.nomad_node_with(&second, "web-2", 2, wants_reboot.clone());
    standby.until_said(&["status"], "rule reboots has 2 nodes, such as web-");
    until("the second node", || fleet.lines("ran").len() == 2);
    assert_eq!(fleet.lines("ran"), ["web-1 plug=web-1.dc1", "web-2 plug=web-2.dc1"]);

    fleet.cluster.nomad_node_with(&first, "web-1", 2, json!({}));
    standby.until_said(&["status"], "rule reboots has node web-2: it has matched");
    fleet.cluster.nomad_node_with(&first, "web-1", 2, wants_reboot);
    until("the first node again", || fleet.lines("ran").len() == 3);
}

#[test]
fn a_failed_hook_is_told_to_the_webhook_in_the_names_of_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 2);
    fleet.configure("wrong", "[hooks.patch]\ncommand = ['no-such-program']");
    let address = format!("{}:4700", fleet.cluster.host());
    fleet.cluster.expect(
        &["server", "--listen", &address, "--config", "wrong.toml"],
        1,
        "no executable program",
    );

    let receiver = TcpListener::bind((fleet.cluster.host(), 0)).unwrap();
    let url = format!("http://{}", receiver.local_addr().unwrap());
    let hook = "[hooks.patch]\ncommand = ['sh', '-c', 'echo no mirror; exit 7']";
    let mut server = fleet.start_server(4700, &format!("{hook}\n[notify]\nurl = '{url}'"));
    let id = server.start_roll(&["a", "--hook", "patch"]);
    let text = receive(&receiver)["text"].to_string();
    assert!(text.contains("is paused: node a: hook patch failed"), "{text}");
    fleet.cluster.expect(&["fleet", "status", &id], 0, "| no mirror");

    server.daemon.signal(Signal::TERM);
    assert_eq!(server.daemon.exit_code(), Some(0));
    fleet.cluster.expect(&["fleet", "resume", &id, "--detach"], 0, "");
    fleet.cluster.expect(&["status"], 3, "start the attached server");
    fleet.cluster.expect(&["fleet", "cancel", &id], 0, "canceled");
}

#[test]
fn a_command_alone_drains_by_rack_on_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    for (name, rack) in [("a", "r2"), ("b", "r1")] {
        fleet.add_node_with(name, 2, json!({ "rack": rack }));
    }
    fleet.cluster.expect(&["drain", "a", "b", "--by", "meta.row"], 1, "has no meta.row");
    fleet.cluster.expect(
        &["drain", "a", "b", "--by", "meta.rack", "--exec", "echo $UNMOOR_NODE_NAME >> ran"],
        0,
        "complete",
    );
    assert_eq!(fleet.lines("ran"), ["b", "a"]);
}
