//! Several servers in fair weather, and the mistakes of setting them up.

use std::sync::atomic::Ordering::SeqCst;

use crate::{etcd_process::Etcd, nomad_cli::Nomad, several::Several, support::*, tls};

/// So that a busy machine does not change the leader.
const LONG_LEASE: &str = "lease_ttl = '90s'\n";

fn three(flags: &[&str], config: &str) -> Several {
    Several::start(Cluster::prepare(""), Etcd::start(1, flags), config)
}

fn namespace(all: &Several, at: usize, name: &str) -> (u16, String) {
    all.cluster.send(all.request(at, "PUT", "/v1/namespace").json(&json!({ "Name": name })))
}

#[test]
fn nomad_cli_works_through_a_follower_and_lists_the_servers() {
    let mut all = three(&[], LONG_LEASE);
    let Some(nomad) = Nomad::find(&all.cluster) else { return };
    all.cluster.agent("a", "");
    nomad.expect("job run fragile.nomad.hcl", 0, "Deployment completed successfully");
    let members = nomad.expect("server members", 0, env!("CARGO_PKG_VERSION"));
    assert_eq!((members.matches("alive").count(), members.matches("true").count()), (3, 1), "{members}");

    // With this lease, only a handover can bring a new leader before the test gives up.

    let leader = all.settle();
    all.servers[leader].as_ref().unwrap().signal(Signal::TERM);
    assert_eq!(all.servers[leader].as_mut().unwrap().exit_code(), Some(0));
    let members =
        || all.retry_until_ok("GET", "/v1/agent/members", json!({}))["Members"].as_array().unwrap().len();
    until("the server to be gone", || members() == 2);
    all.until_replaced(leader);
    let addresses = format!("{},{}", all.addresses[leader], all.cluster.address);
    let output = all.cluster.unmoor(&["fence", "a", "--address", &addresses]);
    assert!(output.status.success(), "{}", printed(&output));
}

#[test]
fn a_follower_passes_on_tokens_errors_and_streams_and_answers_stale_reads() {
    let mut all = three(&[], &format!("{LONG_LEASE}[acl]\nenabled = true"));
    let leader = all.settle();
    let cluster = &all.cluster;
    let follower = (leader + 1) % 3;
    let root = cluster.put("/v1/acl/bootstrap", json!({}));
    let ask = |at, method, path| {
        all.request(at, method, path).header("X-Nomad-Token", root["SecretID"].as_str().unwrap())
    };
    let cases = [
        ("GET", "/v1/job/no%2Fne", 404),
        ("DELETE", "/v1/namespace/default", 409),
        ("GET", "/v1/nodes?index=x", 400),
    ];
    for (method, path, status) in cases {
        let [direct, relayed] = [leader, follower].map(|at| cluster.send(ask(at, method, path)));
        assert_eq!((direct.0, &direct.1), (status, &relayed.1));
        assert_eq!(relayed.0, status);
    }
    for path in ["/v1/nodes", "/v1/nodes?stale"] {
        assert_eq!(cluster.send(cluster.request("GET", path)).0, 403);
    }
    let stream = ask(follower, "GET", "/v1/event/stream?topic=Job").send().unwrap();
    cluster.ok(ask(follower, "PUT", "/v1/jobs").json(&sleeper("web", json!({}))));
    assert!(
        std::io::BufRead::lines(std::io::BufReader::new(stream)).any(|line| line.unwrap().contains("web"))
    );

    until("the replica", || cluster.send(ask(follower, "GET", "/v1/job/web?stale")).0 == 200);
    all.servers[leader].as_ref().unwrap().signal(Signal::STOP);
    let stale = ask(follower, "GET", "/v1/job/web?stale=").send().unwrap();
    assert!(stale.status() == 200 && stale.headers()["x-nomad-knownleader"] == "true");
    all.servers[leader] = None;
    for path in ["/v1/acl/tokens?stale", "/v1/unmoor/snapshot?stale"] {
        assert_eq!(all.cluster.send(all.request(follower, "GET", path)).0, 503, "only the leader may answer");
    }
}

#[test]
fn a_commit_whose_answer_is_lost_is_acknowledged_once() {
    let mut all = three(&[], LONG_LEASE);
    let leader = all.settle();
    all.cuts[leader].replies.store(true, SeqCst);
    std::thread::scope(|scope| {
        let write = scope.spawn(|| namespace(&all, leader, "late"));
        until("the replica", || {
            all.cluster.send(all.cluster.request("GET", "/v1/namespace/late?stale")).0 == 200
        });
        // A blocking query that lasts as long as one try of a commit.
        all.cluster.get("/v1/nodes?stale&index=999&wait=2500ms");
        all.cuts[leader].replies.store(false, SeqCst);
        assert_eq!(write.join().unwrap().0, 200);
    });
    assert_eq!(namespace(&all, leader, "next").0, 200);
}

#[test]
fn a_leader_whose_commit_hangs_steps_down_and_may_lead_again() {
    let mut all = three(&[], &format!("{LONG_LEASE}[supervisor]\nping_interval = '1s'\nping_timeout = '4s'"));
    let leader = all.settle();
    all.cuts[leader].requests.store(true, SeqCst);
    assert_eq!(namespace(&all, leader, "hung").0, 503);
    until("the leader to step down", || all.leader_for(leader) != Some(leader));
    assert_eq!(all.cluster.send(all.request(leader, "GET", "/v1/agent/health")).0, 503);

    for other in [(leader + 1) % 3, (leader + 2) % 3] {
        let server = all.servers[other].as_mut().unwrap();
        server.signal(Signal::TERM);
        assert_eq!(server.exit_code(), Some(0));
    }
    all.cuts[leader].requests.store(false, SeqCst);
    until("a write", || namespace(&all, leader, "after").0 == 200);
}

#[test]
fn a_full_quota_refuses_writes_and_loses_nothing() {
    let mut all = three(&["--quota-backend-bytes", "3000000"], LONG_LEASE);
    let leader = all.settle();
    let cluster = &all.cluster;
    let large = |at| sleeper(&format!("job{at}"), json!({ "Meta": { "a": "a".repeat(100 << 10) } }));

    let mut replies =
        (0..999).map(|at| (at, cluster.send(cluster.request("PUT", "/v1/jobs").json(&large(at)))));
    let (count, (status, text)) = replies.find(|(_, (status, _))| *status != 200).unwrap();
    assert!(status == 503 && text.contains("alarm disarm"), "{text}");
    let etcd = &mut all.etcd;

    etcd.kill(0);
    etcd.flags = Vec::new();
    etcd.revive(0);
    let post = |path, body: Value| cluster.http.post(format!("{}/v3/{path}", etcd.url(0))).json(&body).send();
    until("etcd", || post("maintenance/alarm", json!({})).is_ok_and(|it| it.status() == 200));
    let alarm = Several::administer(etcd, cluster, "maintenance/alarm", json!({}))["alarms"][0].clone();
    post(
        "maintenance/alarm",
        json!({ "action": "DEACTIVATE", "memberID": alarm["memberID"], "alarm": "NOSPACE" }),
    )
    .unwrap();
    until("a write", || namespace(&all, leader, "after").0 == 200);
    for at in 0..count {
        cluster.get(&format!("/v1/job/job{at}"));
    }
}

#[test]
fn a_snapshot_moves_from_redb_to_etcd_and_back() {
    let single = Cluster::start("");
    let back = Cluster::start("");
    let meta = json!({ "Meta": { "a": "a".repeat(100 << 10) } });
    for at in 0..60 {
        single.run(sleeper(&format!("job{at}"), meta.clone()));
    }
    let mut all = three(&[], LONG_LEASE);
    for (from, to) in [(&single, &all.cluster), (&all.cluster, &back)] {
        let file = from.path("state.snap").display().to_string();
        for (cluster, verb) in [(from, "save"), (to, "restore")] {
            let output = cluster.unmoor(&["snapshot", verb, &file]);
            assert!(output.status.success(), "{}", printed(&output));
        }
        let [copy, original] = [to, &single].map(|it| it.get("/v1/job/job59"));
        assert!(
            ["TaskGroups", "JobModifyIndex", "SubmitTime"].iter().all(|field| copy[field] == original[field])
        );
    }
    // That was more than enough for a checkpoint, from which a server that starts now must load.
    let base = json!({ "key": data_encoding::BASE64.encode(b"/unmoor/now/base") });
    until("a checkpoint", || {
        Several::administer(&all.etcd, &all.cluster, "kv/range", base.clone())["count"] == "1"
    });
    let follower = (all.settle() + 1) % 3;
    all.revive(follower);
    all.settle();
    assert_eq!(all.cluster.get("/v1/jobs?stale").as_array().unwrap().len(), 60);
}

#[track_caller]
fn assert_refused(cluster: &Cluster, store: &str, expected: &str) {
    fs::write(cluster.path("wrong.toml"), format!("[store]\nkind = 'etcd'\n{store}")).unwrap();
    let output =
        cluster.unmoor(&["server", "--listen", "127.0.0.1:0", "--data-dir", "x", "--config", "wrong.toml"]);
    let text = printed(&output);
    assert!(!output.status.success() && text.contains(expected) && !text.contains("hunter"), "{text}");
}

#[test]
fn endpoints_that_do_not_answer_are_named() {
    let url = Etcd::prepare(1, &[]).url(0);
    assert_refused(
        &Cluster::prepare(""),
        &format!("endpoints = [{url:?}]"),
        &format!("etcd at {url}: Connection refused"),
    );
}

#[test]
fn servers_speak_tls_to_etcd_and_to_each_other() {
    let mut cluster = Cluster::prepare("");
    let mut other = Cluster::prepare("");
    cluster.scheme = "https";
    tls::issue(&mut cluster);
    tls::issue(&mut other);
    let flags = [("cert", "server.pem"), ("key", "server.key"), ("trusted-ca", "ca.pem")]
        .map(|(flag, file)| format!("--{flag}-file={}", cluster.path(file).display()));
    let etcd = Etcd::start(1, &[&flags[0], &flags[1], &flags[2], "--client-cert-auth"]);
    let files = "ca_file = 'ca.pem'\ncert_file = 'client.pem'\nkey_file = 'client.key'\n";
    assert_refused(&other, &format!("endpoints = [{:?}]\n{files}", etcd.url(0)), "check [store] ca_file");
    let all = Several::start(cluster, etcd, &format!("{LONG_LEASE}{files}{}", tls::CONFIG));
    assert_eq!([0, 1, 2].map(|at| namespace(&all, at, "team").0), [200; 3]);
}

#[test]
fn servers_log_in_to_etcd_and_again_when_it_has_forgotten_them() {
    let cluster = Cluster::prepare("");
    let etcd = Etcd::start(1, &["--bcrypt-cost", "4"]);
    let admin = |path, body| Several::administer(&etcd, &cluster, path, body);
    let [key, range_end] = ["/unmoor/", "/unmoor0"].map(|key| data_encoding::BASE64.encode(key.as_bytes()));
    for name in ["root", "unmoor"] {
        admin("auth/user/add", json!({ "name": name, "password": "hunter2" }));
        admin("auth/role/add", json!({ "name": name }));
        admin("auth/user/grant", json!({ "user": name, "role": name }));
    }
    admin(
        "auth/role/grant",
        json!({ "name": "unmoor", "perm": { "permType": "READWRITE", "key": key, "range_end": range_end } }),
    );
    admin("auth/enable", json!({}));
    let login = "username = 'unmoor'\npassword_file = 'password'\n";
    fs::write(cluster.path("password"), "hunter3").unwrap();
    for given in ["", login] {
        assert_refused(
            &cluster,
            &format!("endpoints = [{:?}]\n{given}", etcd.url(0)),
            "check [store] username",
        );
    }
    fs::write(cluster.path("password"), "\u{feff}hunter2\r\n").unwrap();
    let mut all = Several::start(cluster, etcd, &format!("{LONG_LEASE}{login}"));
    assert_eq!(namespace(&all, 0, "before").0, 200);
    all.etcd.kill(0);
    all.etcd.revive(0);
    all.retry_until_ok("PUT", "/v1/namespace", json!({ "Name": "after" }));
}
