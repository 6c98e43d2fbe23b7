//! `unmoor server --restore`.

use crate::{etcd_process::Etcd, support::*};

fn server_args<'a>(address: &'a str, flags: &[&'a str]) -> Vec<&'a str> {
    [&["server", "--listen", address, "--data-dir", "server", "--config", "server.toml"], flags].concat()
}

/// Kills the server and starts it with `--restore`. Returns the jobs in the first answer that it gives.
fn restart_with_restore(cluster: &mut Cluster) -> Vec<String> {
    cluster.server = None;
    let args = server_args(&cluster.address, &["--restore", "backup"]);
    cluster.server = Some(cluster.background("server", &args));
    let jobs: Vec<Value> = eventually("the server", || {
        cluster.request("GET", "/v1/jobs").send().ok()?.error_for_status().ok()?.json().ok()
    });
    jobs.iter().map(|job| job["ID"].as_str().unwrap().into()).collect()
}

#[test]
fn a_lost_data_directory_is_restored_under_running_tasks_and_only_once() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "");
    cluster.run(sleeper("kept", json!({})));
    cluster.until_healthy("kept", 1);
    let processes = cluster.processes("kept");
    cluster.expect(&["snapshot", "save", "backup"], 0, "Saved");

    cluster.server = None;
    fs::remove_dir_all(cluster.path("server")).unwrap();
    // As systemd would, before anyone has noticed.
    cluster.restart_server();
    until("the agent to be refused", || cluster.log("a").contains("--new-identity"));
    assert_eq!(restart_with_restore(&mut cluster), ["kept"]);
    cluster.run(sleeper("later", json!({})));
    cluster.until_healthy("later", 1);
    assert_eq!(cluster.processes("kept"), processes);

    assert_eq!(restart_with_restore(&mut cluster), ["kept", "later"]);
    assert!(cluster.log("server").contains("--restore is ignored"));
}

#[test]
fn an_emptied_store_is_refused_and_the_advice_works() {
    let mut cluster = Cluster::start("");
    cluster.run(sleeper("kept", json!({})));
    cluster.expect(&["snapshot", "save", "backup"], 0, "Saved");
    // The second time, a start without the flag has come between.
    for _ in 0..2 {
        cluster.server = None;
        fs::write(cluster.path("server/state.redb"), "").unwrap();
        let advice = "it is damaged (it is empty); start the server with `--restore FILE`";
        cluster.expect(&server_args(&cluster.address, &[]), 1, advice);
        assert_eq!(restart_with_restore(&mut cluster), ["kept"]);
        cluster.restart_server();
    }
}

#[test]
fn an_empty_prefix_in_etcd_is_restored_once_and_a_used_one_is_refused() {
    let mut cluster = Cluster::start("");
    // Enough for several parts.
    let meta = json!({ "Meta": { "a": "a".repeat(100 << 10) } });
    for number in 0..12 {
        cluster.run(sleeper(&format!("job{number}"), meta.clone()));
    }
    cluster.expect(&["snapshot", "save", "backup"], 0, "Saved");

    let etcd = Etcd::start(1, &[]);
    let config = format!("[store]\nkind = 'etcd'\nendpoints = [{:?}]", etcd.url(0));
    fs::write(cluster.path("server.toml"), config).unwrap();
    // Every server may be given the flag.
    let other_address = cluster.address.replace(":4646", ":4651");
    let mut other = cluster.background("other", &server_args(&other_address, &["--restore", "backup"]));
    assert_eq!(restart_with_restore(&mut cluster).len(), 12);
    until("the other server", || cluster.log("other").contains("listening"));
    let logs = cluster.log("server") + &cluster.log("other");
    assert_eq!(logs.matches("a snapshot was restored").count(), 1, "{logs}");
    other.signal(Signal::TERM);
    assert_eq!(other.exit_code(), Some(0));

    let register = || cluster.request("PUT", "/v1/jobs").json(&sleeper("later", json!({})));
    until("a write", || cluster.send(register()).0 == 200);
    assert_eq!(restart_with_restore(&mut cluster).len(), 13);

    fs::copy(cluster.path("backup"), cluster.path("another")).unwrap();
    cluster.expect(&server_args(&other_address, &["--restore", "another"]), 1, "already holds a cluster");
}
