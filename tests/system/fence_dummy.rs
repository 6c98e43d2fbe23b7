//! Automatic fencing with a standard fence agent. `fence_dummy` keeps a machine's power state in a file.

use crate::{disks::*, support::*, webhook::Webhook};

fn power(cluster: &Cluster, node: &str) -> String {
    fs::read_to_string(cluster.path(&format!("{node}.power"))).unwrap()
}

/// The database runs on `a`, and the other nodes are spare.
fn with_database(spares: &[&str], more_config: &str) -> Cluster {
    let mut cluster = Cluster::prepare("");
    let status_file = cluster.path("${name}.power");
    let hook =
        format!("[hooks.power]\ncommand = ['fence_dummy']\ninput = {{ status_file = {status_file:?} }}");
    let fencing = "[fencing]\nhook = 'power'\nmax_retry = '200ms'";
    fs::write(cluster.path("server.toml"), format!("{QUICK_HEARTBEATS}{hook}\n{fencing}\n{more_config}"))
        .unwrap();
    fs::write(cluster.path("a.power"), "on").unwrap();
    cluster.restart_server();
    cluster.storage_node("a", &[]);
    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    until("the writer", || cluster.journal("data") == ["a"]);
    for name in spares {
        cluster.storage_node(name, &[]);
    }
    cluster
}

#[test]
fn a_killed_nodes_database_runs_again_by_itself_and_never_while_the_fence_fails() {
    let webhook = Webhook::start();
    let mut cluster = with_database(&["b"], &webhook.config());
    // The agent fails on a state that is neither on nor off.
    fs::write(cluster.path("a.power"), "unreachable").unwrap();
    cluster.power_off("a");
    let explained = cluster.until_explained("volume", "data", "failures in a row");
    assert!(explained.contains("hook power cannot fence it: exit status 1"), "{explained}");
    cluster.expect(&["status"], 3, "hook power cannot fence it");
    assert_eq!(cluster.journal("data"), ["a"]);

    fs::write(cluster.path("a.power"), "on").unwrap();
    until("the next writer", || cluster.journal("data") == ["a", "b"]);
    assert_eq!(power(&cluster, "a"), "off");
    webhook.until_told("node-fenced");
    assert_eq!(webhook.codes(), ["fence-failed", "node-fenced"]);
    cluster.expect(&["history", "--node", "a"], 0, "Success: Powered OFF");
}

#[test]
fn a_cut_off_majority_is_not_fenced() {
    let cluster = with_database(&["b", "c"], "");
    for node in ["a", "b"] {
        cluster.agents[node].signal(Signal::STOP);
    }
    cluster.until_explained("volume", "data", "most of its datacenter is silent (2 silent, 1 heard)");
    assert_eq!((&*power(&cluster, "a"), cluster.journal("data").len()), ("on", 1));
    cluster.agents["b"].signal(Signal::CONT);
    until("the fence of the minority", || power(&cluster, "a") == "off");
}
