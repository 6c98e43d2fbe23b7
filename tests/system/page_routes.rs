//! The routes that the page reads, in each of the three modes. The tests in `ui/` drive the page itself.

use unmoor::{
    Config, Drain, Engine,
    attach::{
        Action, ActionKind, Allocation, Answer, Attachment, BoxError, Group, MemoryStore, Node, NodeState,
        Observation, Orchestrator, Phase,
    },
};

use crate::{nomad_fleet::Fleet, nomad_maintainer::Server, support::*};

/// One field of each row.
fn column(rows: &Value, pointer: &str) -> Vec<Value> {
    rows.as_array().unwrap().iter().map(|row| row.pointer(pointer).cloned().unwrap_or_default()).collect()
}

fn client_of(address: &str) -> Cluster {
    let mut client = Cluster::prepare("");
    client.address = address.into();
    client
}

fn finding_with(server: &Cluster, code: &str) -> Value {
    eventually(code, || {
        let status = server.get("/v1/unmoor/status");
        status["Troubles"].as_array().unwrap().iter().find(|finding| finding["Code"] == code).cloned()
    })
}

/// Reading all that the page reads must not look like a change, or an open page would never rest.
fn assert_rests(server: &Cluster, paths: &[&str]) {
    until("a time with no change", || {
        let seen = server.get("/v1/unmoor/changes")["Index"].clone();
        for path in paths {
            server.get(&format!("/v1/unmoor/{path}"));
        }
        server.get(&format!("/v1/unmoor/changes?index={seen}&wait=100ms"))["Index"] == seen
    });
}

/// The service `web` has one allocation on `a`, and no other node has room until `add_room` is called.
fn follow_a_move(server: &Cluster, a: &str, add_room: impl FnOnce()) {
    let seen = server.get("/v1/unmoor/changes")["Index"].clone();
    server.expect(&["drain", "a", "--deadline", "1h", "--max-nodes", "1", "--detach"], 0, "has begun");
    assert_ne!(server.get(&format!("/v1/unmoor/changes?index={seen}"))["Index"], seen);
    let stuck = eventually("a stuck drain", || {
        Some(finding_with(server, "drain")).filter(|finding| finding["Severity"] == "stuck")
    });
    assert_eq!(stuck["Node"], json!({ "ID": a, "Name": "a" }));
    assert_eq!(stuck["Job"], json!({ "Namespace": "default", "ID": "web" }));
    let drain = server.get("/v1/unmoor/status")["Drains"][0].clone();
    assert!(drain["Deadline"].as_str() > drain["StartedAt"].as_str(), "{drain}");
    assert_eq!(server.get("/v1/unmoor/drain?node=a")[0]["ID"], a);
    let nodes = server.get("/v1/unmoor/nodes?by=class");
    assert_eq!(nodes["Nodes"], json!([{ "ID": a, "Name": "a", "State": "draining", "Group": "" }]));
    let work = server.get("/v1/unmoor/work?node=a");
    assert_eq!(column(&work["Allocs"], "/Status"), ["healthy"]);
    let group = &work["Groups"][0];
    assert_eq!([&group["Count"], &group["Healthy"], &group["Floor"]], [1, 1, 0]);
    assert_rests(server, &["status", "nodes", "work?job=web", "explain/job/web", "explain/node/a", "fleet"]);

    add_room();
    let fleet_drain = format!("fleet={}", drain["FleetDrain"].as_str().unwrap());
    for subject in ["node=a", "job=web", &fleet_drain] {
        let moves = eventually(subject, || {
            let moves = server.get(&format!("/v1/unmoor/work?{subject}"))["Moves"].clone();
            (moves[0]["Status"] == "healthy" && moves[0]["StoppedAt"].is_string()).then_some(moves)
        });
        assert_eq!(column(&moves, "/From/Name"), ["a"]);
        assert_eq!(column(&moves, "/To/Name"), ["b"]);
    }
    let (status, text) = server.send(server.request("GET", "/v1/unmoor/work?node=a&job=web"));
    assert!(status == 400 && text.contains("exactly one"), "{text}");
    let (status, text) = server.send(server.request("GET", "/ui"));
    assert!(status == 200 && text.contains("<title>"), "{text}");
}

#[test]
fn a_move_is_followed_in_standalone_mode() {
    let mut cluster = Cluster::start("");
    let a = cluster.agent("a", "");
    cluster.run(sleeper("web", json!({ "Count": 1 })));
    cluster.until_healthy("web", 1);
    follow_a_move(&client_of(&cluster.address), &a, || drop(cluster.agent("b", "")));
}

#[test]
fn a_move_is_followed_on_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 1);
    fleet.run("web", "service", 1, json!({}));
    let Server { address, daemon: _running, .. } = fleet.start_server(4700, "");
    let mut client = client_of(&address);
    client.use_token(&fleet.cluster.env.iter().find(|(name, _)| *name == "NOMAD_TOKEN").unwrap().1);
    follow_a_move(&client, &a, || drop(fleet.add_node("b", 1)));
}

#[test]
fn a_drain_is_stuck_even_for_a_token_that_may_not_read_why() {
    let mut cluster = Cluster::start("[acl]\nenabled = true");
    let root = cluster.put("/v1/acl/bootstrap", json!({}));
    cluster.use_token(root["SecretID"].as_str().unwrap());
    cluster.agent("a", "");
    cluster.run(sleeper("payroll", json!({ "Count": 1 })));
    cluster.until_healthy("payroll", 1);
    cluster.expect(&["drain", "a", "--detach"], 0, "Draining");
    cluster.put("/v1/acl/policy/nodes", json!({ "Rules": "node { policy = \"read\" }" }));
    let token = cluster.put("/v1/acl/token", json!({ "Type": "client", "Policies": ["nodes"] }));
    cluster.use_token(token["SecretID"].as_str().unwrap());
    assert_eq!(finding_with(&cluster, "drain")["Severity"], "stuck");
    for path in ["status", "work?node=a", "explain/node/a", "drain?node=a"] {
        let reply = cluster.get(&format!("/v1/unmoor/{path}")).to_string();
        assert!(!reply.contains("payroll"), "{reply}");
    }
}

#[test]
fn the_page_is_served_under_a_strict_policy_unless_it_is_turned_off() {
    let cluster = Cluster::start("");
    let reply = cluster.request("GET", "/ui/icon.svg").send().unwrap();
    assert_eq!(reply.headers()["content-type"], "image/svg+xml");
    assert!(reply.headers()["content-security-policy"].to_str().unwrap().starts_with("default-src 'none'"));
    for path in ["/ui/nothing.js", "/ui/..%2fpackage.json", "/ui/..%2feslint.config.js"] {
        assert_eq!(cluster.send(cluster.request("GET", path)).0, 404, "{path}");
    }
    let without = Cluster::start("[http]\nui = false");
    assert_eq!(without.send(without.request("GET", "/ui")).0, 404);
}

/// It accepts every action, and carries out none.
struct IdleHost;

impl Orchestrator for IdleHost {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        let is_fence = matches!(action.kind, ActionKind::Fence { .. });
        Ok(if is_fence { Answer::unsupported() } else { Answer::accepted() })
    }

    async fn inspect(&self, _: &str) -> Result<Vec<Observation>, BoxError> {
        Err("it is idle".into())
    }
}

#[test]
fn an_attached_engine_answers_by_its_hosts_own_ids() {
    let server = Cluster::prepare("");
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let config: Config = "[heartbeat]\ngrace = '10ms'".parse().unwrap();
    let builder = Engine::builder(config).attach(IdleHost).store(MemoryStore::new());
    let engine = runtime.block_on(builder.open()).unwrap();
    let running = |id: &str, node: &str| Allocation::new(id, "db", node).phase(Phase::Running);
    let everything: [Observation; 7] = [
        Node::new("eu/1").schedulable(false).into(),
        Node::new("eu/2").into(),
        Node::new("eu/3").into(),
        Group::service("db", 2).into(),
        running("db-1", "eu/1").healthy(true).into(),
        running("db-2", "eu/2").healthy(false).into(),
        Attachment::new("disk", "eu/2", "db-2").into(),
    ];
    runtime.block_on(engine.sync(everything)).unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind(&server.address)).unwrap();
    let serving = engine.clone();
    runtime.spawn(async move { serving.serve(listener, std::future::pending()).await });

    assert_eq!(server.get("/v1/unmoor/changes")["Mode"], "attached");
    assert_eq!(server.get("/v1/unmoor/status")["Jobs"], 1);
    assert_eq!(column(&server.get("/v1/unmoor/nodes")["Nodes"], "/ID"), ["eu/1", "eu/2", "eu/3"]);
    assert_eq!(column(&server.get("/v1/unmoor/work?job=db")["Allocs"], "/Status"), ["healthy", "unhealthy"]);
    assert_eq!(column(&server.get("/v1/unmoor/work?volume=disk")["Allocs"], "/ID"), ["db-2"]);
    assert_eq!(column(&server.get("/v1/unmoor/explain/job/db")["Waits"], "/Code"), ["unhealthy"]);

    runtime.block_on(engine.drain(&Drain::nodes(["eu/1"]))).unwrap();
    assert_eq!(server.get("/v1/unmoor/drain?node=eu/1")[0]["State"], "draining");
    let waits = server.get("/v1/unmoor/explain/node/eu%2F1")["Waits"].clone();
    assert_eq!(column(&waits, "/Because/0/Node/ID"), ["eu/2"], "{waits}");
    assert_eq!(finding_with(&server, "drain")["Job"]["ID"], "db");

    engine.observe(Node::new("eu/2").state(NodeState::Down)).unwrap();
    assert_eq!(finding_with(&server, "claim")["Volume"]["ID"], "disk");

    assert_eq!(server.get("/v1/unmoor/changes")["Outage"], Value::Null);
    engine.feed_broken().unwrap();
    until("the outage", || server.get("/v1/unmoor/changes")["Outage"].is_string());
}
