//! Signals that arrive while the server or the agent is starting.

use std::io::Write;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::support::*;

/// Starts a daemon, and sends SIGHUP while it is reading its configuration, which then changes to `edited`.
fn start_with_hangup(cluster: &Cluster, args: &[&str], edited: &str) -> Daemon {
    let config = cluster.path("slow.toml");
    mkfifoat(CWD, &config, Mode::RUSR | Mode::WUSR).unwrap();
    let daemon = cluster.background(args[0], &[args, &["--config", "slow.toml"]].concat());
    // This returns once the daemon has opened the other end.
    let mut pipe = fs::File::options().write(true).open(&config).unwrap();
    fs::remove_file(&config).unwrap();
    fs::write(&config, edited).unwrap();
    daemon.signal(Signal::HUP);
    pipe.write_all(b"# All defaults.\n").unwrap();
    drop(pipe);
    until("the reload", || cluster.log(args[0]).contains("reloaded the configuration"));
    daemon
}

#[test]
fn sighup_while_the_server_starts_becomes_a_reload() {
    let cluster = Cluster::prepare("");
    let args = ["server", "--listen", &cluster.address, "--data-dir", "server"];
    let _server = start_with_hangup(&cluster, &args, "[heartbeat]\nmin_ttl = '40s'");
    let node = "11111111-0000-0000-0000-000000000000";
    cluster.fake_node(node, "a");
    assert_eq!(cluster.ok(cluster.as_node("PUT", node, "heartbeat"))["HeartbeatTTL"], 40 * SECOND);
}

#[test]
fn sighup_while_the_agent_starts_becomes_a_reload() {
    let cluster = Cluster::start("");
    let _agent = start_with_hangup(&cluster, &["agent", "--server", &cluster.url(), "--data-dir", "a"], "");
    until("the node", || cluster.get("/v1/nodes")[0]["Status"] == "ready");
}
