//! A whole night's roll: three servers, twelve agents in three racks, real HTTP servers, and constant requests.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
};

use crate::{
    etcd_process::Etcd,
    several::Several,
    support::*,
    unattended::{hook, runs},
};

const ALLOCS: usize = 4;
const FIRST_PORT: usize = 21_000;

/// The racks do not follow the order of the names.
fn rack_of(node: usize) -> usize {
    node % 3
}

/// Each task is one more unmoor server, which listens only a second after it has started.
fn web_job(cluster: &Cluster, host: &str) -> Value {
    let config = cluster.path("web.toml");
    fs::write(&config, "[store]\nkind = 'memory'").unwrap();
    let address = format!("{host}:${{meta.port}}");
    let script =
        format!("sleep 1; exec {UNMOOR} server --listen {address} --data-dir unused --config {config:?}");
    let group = json!({
        "Count": ALLOCS,
        "Constraints": [{ "Operand": "distinct_hosts" }],
        "ShutdownDelay": 2 * SECOND,
        "Meta": { "unmoor.probe": format!("http://{address}/v1/agent/health"), "unmoor.probe_interval": "200ms" },
    });
    job("web", "service", vec![task("main", &script, json!({}))], group)
}

/// As a load balancer would, it sends each request to an allocation that the servers list as healthy.
struct Balancer {
    http: reqwest::blocking::Client,
    servers: Vec<String>,
    host: String,
    requests: AtomicUsize,
    failures: Mutex<Vec<String>>,
    must_stop: AtomicBool,
}

impl Balancer {
    fn healthy_nodes(&self) -> Option<Vec<usize>> {
        let list =
            |server| self.http.get(format!("http://{server}/v1/job/web/allocations?stale")).send().ok();
        let allocs: Vec<Value> = self.servers.iter().find_map(|server| list(server)?.json().ok())?;
        let serves =
            |alloc: &&Value| alloc["DesiredStatus"] == "run" && alloc["DeploymentStatus"]["Healthy"] == true;
        allocs.iter().filter(serves).map(|alloc| alloc["NodeName"].as_str()?[1..].parse().ok()).collect()
    }

    fn run(&self) {
        while !self.must_stop.load(SeqCst) {
            let nodes = self.healthy_nodes().unwrap_or_default();
            if nodes.len() < ALLOCS - 1 {
                self.failures.lock().unwrap().push(format!("only {nodes:?} are healthy"));
            }
            for node in nodes {
                self.requests.fetch_add(1, SeqCst);
                let request =
                    self.http.get(format!("http://{}:{}/v1/agent/health", self.host, FIRST_PORT + node));
                if let Err(error) = request.send().and_then(|reply| reply.error_for_status()) {
                    self.failures.lock().unwrap().push(format!("{error:?}"));
                }
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Ends the balancer's thread even if the test fails.
struct StopOnDrop<'a>(&'a Balancer);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.must_stop.store(true, SeqCst);
    }
}

fn fleet(all: &Several) -> Value {
    all.retry_until_ok("GET", "/v1/unmoor/fleet", json!({}))[0].clone()
}

#[test]
fn no_request_fails_and_no_hook_runs_twice_though_the_leader_is_killed() {
    let config = format!("lease_ttl = '5s'\n{}", hook("reboot", "true"));
    let mut all = Several::start(Cluster::prepare(""), Etcd::start(1, &[]), &config);
    for node in 0..12 {
        let meta = format!("meta = {{ rack = 'r{}', port = '{}' }}", rack_of(node), FIRST_PORT + node);
        all.cluster.spawn_agent(&format!("n{node:02}"), &meta);
    }
    until("the nodes", || all.cluster.get("/v1/nodes").as_array().unwrap().len() == 12);
    let host = all.cluster.address.split(':').next().unwrap().to_owned();
    all.cluster.run(web_job(&all.cluster, &host));
    all.cluster.until_healthy("web", ALLOCS);
    let balancer = Balancer {
        http: reqwest::blocking::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap(),
        servers: all.addresses.to_vec(),
        host,
        requests: AtomicUsize::new(0),
        failures: Mutex::default(),
        must_stop: AtomicBool::new(false),
    };

    std::thread::scope(|scope| {
        scope.spawn(|| balancer.run());
        let _stop = StopOnDrop(&balancer);
        let leader = all.settle();
        let roll = "drain --selector meta.rack=* --whole-datacenter --by meta.rack --hook reboot --detach";
        all.cluster.expect(&roll.split(' ').collect::<Vec<_>>(), 0, "has begun, with 12 nodes");
        // A hook that the kill cut off would rightly pause the roll. This node's is a shutdown delay away.
        let mut was_moving = true;
        until("a later node to begin to move its work", || {
            let fleet = fleet(&all);
            let is_moving = fleet["Out"][0]["State"] == "draining" && fleet["Out"][0]["Allocs"] == 1;
            let has_just_begun = is_moving && !std::mem::replace(&mut was_moving, is_moving);
            was_moving = is_moving;
            has_just_begun && fleet["Done"].as_u64() >= Some(2)
        });
        all.servers[leader] = None;
        for done in 3..=12 {
            until("the next node", || fleet(&all)["Done"].as_u64() >= Some(done));
        }
        until("the end", || fleet(&all)["Status"] == "complete");
    });

    assert_eq!(*balancer.failures.lock().unwrap(), [""; 0]);
    assert!(balancer.requests.load(SeqCst) > 100);
    let mut order: Vec<usize> = (0..12).collect();
    order.sort_by_key(|node| rack_of(*node));
    assert_eq!(runs(&all.cluster), order.iter().map(|node| format!("reboot n{node:02}")).collect::<Vec<_>>());
}
