//! What a real agent finds out and reports: readiness probes, the boot ID, and meta that follows a file.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::{Arc, Mutex},
    time::Instant,
};

use crate::{agent_support::has_event, support::*};

/// Stands in for a task's HTTP server.
struct Endpoint {
    port: u16,
    state: Arc<Mutex<EndpointState>>,
}

struct EndpointState {
    /// `None` leaves requests unanswered.
    status: Option<u16>,
    request_lines: Vec<String>,
}

impl Endpoint {
    fn start(status: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new(EndpointState { status: Some(status), request_lines: Vec::new() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
                let mut state = shared.lock().unwrap();
                state.request_lines.extend(head.into_iter().next());
                match state.status {
                    Some(status) => drop(stream.write_all(format!("HTTP/1.1 {status} X\r\n\r\n").as_bytes())),
                    None => unanswered.push(stream),
                }
            }
        });
        Self { port, state }
    }

    fn answer(&self, status: Option<u16>) {
        self.state.lock().unwrap().status = status;
    }

    fn request_lines(&self) -> Vec<String> {
        self.state.lock().unwrap().request_lines.clone()
    }

    fn until_checked(&self, times: usize) {
        let before = self.request_lines().len();
        until("more checks", || self.request_lines().len() >= before + times);
    }

    fn agent_config(&self) -> String {
        format!("meta = {{ port = \"{}\" }}", self.port)
    }
}

/// A service whose probe goes to the port in its node's meta.
fn probed(changes: Value) -> Value {
    let mut group = json!({ "Meta": {
        "unmoor.probe": "http://127.0.0.1:${meta.port}/health",
        "unmoor.probe_interval": "100ms",
    } });
    merge(&mut group, changes);
    sleeper("web", group)
}

fn health(cluster: &Cluster) -> Value {
    cluster.allocs("web")[0]["DeploymentStatus"]["Healthy"].clone()
}

#[test]
fn an_allocation_is_healthy_only_while_its_probe_passes() {
    let endpoint = Endpoint::start(503);
    let mut cluster = Cluster::start("");
    cluster.agent("a", &endpoint.agent_config());
    cluster.run(probed(json!({
        "Meta": { "unmoor.probe": "http://localhost:${PORT}/${NOMAD_ALLOC_NAME}", "unmoor.probe_timeout": "300ms" },
        "Tasks": [task("main", "exec sleep 600", json!({ "Env": { "PORT": "${meta.port}" } }))],
        "Migrate": { "MinHealthyTime": SECOND / 2 },
        "Update": { "MinHealthyTime": SECOND / 2, "ProgressDeadline": 0 },
    })));
    cluster.alloc_where("web", |alloc| has_event(alloc, "Probe Failed", "status 503"));
    endpoint.until_checked(7);
    assert_eq!(endpoint.request_lines()[0], "GET /web.main%5B0%5D HTTP/1.1");
    assert_eq!(health(&cluster), Value::Null);
    assert_eq!(cluster.get("/v1/job/web/deployment")["Status"], "running");
    let explained = printed(&cluster.unmoor(&["explain", "job", "web"]));
    assert!(explained.contains("fails: status 503"), "{explained}");
    let processes = cluster.processes("web");

    let fixed_at = Instant::now();
    endpoint.answer(Some(200));
    cluster.until_healthy("web", 1);
    assert!(fixed_at.elapsed() >= Duration::from_millis(500));

    endpoint.answer(None);
    cluster.alloc_where("web", |alloc| has_event(alloc, "Probe Failed", "no answer within 300ms"));
    assert_eq!(health(&cluster), Value::Null);

    endpoint.answer(Some(204));
    cluster.until_healthy("web", 1);
    assert_eq!(cluster.processes("web"), processes);
}

#[test]
fn a_drain_moves_the_next_allocation_only_once_the_replacement_passes() {
    let old = Endpoint::start(200);
    let new = Endpoint::start(503);
    let mut cluster = Cluster::start("");
    cluster.agent("a", &old.agent_config());
    cluster.run(probed(json!({ "Count": 2 })));
    cluster.until_healthy("web", 2);
    cluster.agent("b", &new.agent_config());

    let mut drain = cluster.background("drain", &["drain", "a"]);
    new.until_checked(5);
    until("one allocation on each node", || cluster.nodes_running("web") == ["a", "b"]);
    assert_eq!(cluster.allocs("web").len(), 3);

    new.answer(Some(200));
    assert_eq!(drain.exit_code(), Some(0));
    until("both allocations to have moved", || cluster.nodes_running("web") == ["b", "b"]);
}

#[test]
fn a_restart_of_the_agent_neither_takes_health_away_nor_makes_it_up() {
    let endpoint = Endpoint::start(200);
    let unused = Endpoint::start(503);
    let mut cluster = Cluster::start("");
    cluster.agent("a", &endpoint.agent_config());
    let slow = json!({ "MinHealthyTime": SECOND });
    cluster.run(probed(json!({ "Migrate": slow, "Update": slow })));
    cluster.until_healthy("web", 1);

    // The task still has the old port, whatever the node's meta says now.
    cluster.spawn_agent("a", &unused.agent_config());
    let checks = endpoint.request_lines().len();
    until("the new agent's checks", || {
        assert_eq!(health(&cluster), true);
        endpoint.request_lines().len() >= checks + 15
    });
    assert!(unused.request_lines().is_empty());

    cluster.agents.remove("a");
    endpoint.answer(Some(500));
    cluster.spawn_agent("a", &endpoint.agent_config());
    cluster.until_healthy("web", 0);

    cluster.spawn_agent("a", &endpoint.agent_config());
    let checks = endpoint.request_lines().len();
    until("the new agent's checks", || {
        assert_eq!(health(&cluster), Value::Null);
        endpoint.request_lines().len() >= checks + 5
    });
}

#[test]
fn a_probe_that_cannot_run_says_why_and_is_unhealthy_at_the_deadline() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "");
    let hasty = json!({ "HealthyDeadline": SECOND / 2 });
    cluster.run(probed(json!({ "Migrate": hasty, "Update": hasty })));
    cluster.alloc_where("web", |alloc| has_event(alloc, "Probe Failed", "${meta.port}, which has no value"));
    until("the deadline", || health(&cluster) == false);

    let typo = probed(json!({ "Meta": { "unmoor.probe_intervall": "1s" } }));
    let (status, text) = cluster.send(cluster.request("PUT", "/v1/jobs").json(&typo));
    assert!(status == 400 && text.contains("did you mean unmoor.probe_interval?"), "{text}");
}

#[test]
fn node_meta_follows_a_file_and_leaves_tasks_alone() {
    let mut cluster = Cluster::start("");
    let flag = cluster.path("reboot-required");
    fs::write(&flag, "").unwrap();
    let id =
        cluster.agent("a", &format!("meta = {{ rack = \"r1\" }}\n[agent.meta_if_exists]\nreboot = {flag:?}"));
    let node = || cluster.get(&format!("/v1/node/{id}"));
    assert_eq!(node()["Meta"], json!({ "rack": "r1", "reboot": "true" }));
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    assert_eq!(node()["Attributes"]["unique.boot_id"], boot_id.trim());
    cluster.run(sleeper("web", json!({})));
    cluster.until_healthy("web", 1);
    let allocs = cluster.allocs("web");
    let processes = cluster.processes("web");

    fs::remove_file(&flag).unwrap();
    until("the key to go", || node()["Meta"] == json!({ "rack": "r1" }));
    fs::write(&flag, "").unwrap();
    until("the key to come back", || node()["Meta"]["reboot"] == "true");
    assert_eq!(cluster.allocs("web"), allocs);
    assert_eq!(cluster.processes("web"), processes);
}

#[test]
fn a_bad_entry_of_meta_if_exists_is_refused_with_its_line() {
    let cluster = Cluster::prepare("");
    let cases = [
        ("\"unique.a\" = \"run/a\"", "\"unique.a\" in `agent.meta_if_exists` needs an absolute path"),
        ("rack = \"/run/a\"", "\"rack\" in `agent.meta_if_exists` must not repeat a key of `agent.meta`"),
        ("\"a b\" = \"/run/a\"", "\"a b\" in `agent.meta_if_exists` needs a key of"),
    ];
    for (entry, expected) in cases {
        let text = format!("[agent.meta]\nrack = \"r1\"\n[agent.meta_if_exists]\ngood = \"/run/b\"\n{entry}");
        fs::write(cluster.path("bad.toml"), text).unwrap();
        let output = cluster.unmoor(&["config", "check", "bad.toml"]);
        assert!(!output.status.success());
        assert!(printed(&output).contains(&format!("bad.toml:5: {expected}")), "{}", printed(&output));
    }
}
