//! Three servers and three etcd members fail in turn, while nodes drain and die and a volume moves.

use std::{
    collections::BTreeSet,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

use crate::{disks::writer, etcd_process::Etcd, several::Several, support::*};

const WEB_COUNT: usize = 4;
const SINGLE: &str = "single-node-writer";

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillLeader,
    FreezeLeader,
    CutOffLeader,
    KillMember,
    LoseQuorum,
}

/// It may fail or pass the request on, but it must not answer from its old state.
fn assert_old_leader_is_fenced(all: &Several, old: usize, name: &str, wake: impl FnOnce()) {
    let next = (old + 1) % 3;
    let write = || all.request(next, "PUT", "/v1/namespace").json(&json!({ "Name": name })).send();
    until("a write", || write().is_ok_and(|reply| reply.status() == 200));
    // This waits in the socket of a frozen server, and is the first thing that it sees.
    let mut socket = std::net::TcpStream::connect(&all.addresses[old]).unwrap();
    let request = format!("GET /v1/namespace/{name} HTTP/1.1\r\nConnection: close\r\n\r\n");
    std::io::Write::write_all(&mut socket, request.as_bytes()).unwrap();
    wake();
    let reply = std::io::read_to_string(socket).unwrap();
    assert!(reply.starts_with("HTTP/1.1 503") || reply.starts_with("HTTP/1.1 200"), "{reply}");
}

fn inject(all: &mut Several, fault: Fault, leader: usize, round: usize, node: &str) {
    let name = format!("probe{round}");
    let member = round % 3;
    match fault {
        Fault::KillLeader => {
            all.servers[leader] = None;
            all.until_replaced(leader);
            all.revive(leader);
        }
        Fault::FreezeLeader => {
            let server = all.servers[leader].as_ref().unwrap();
            server.signal(Signal::STOP);
            all.until_replaced(leader);
            assert_old_leader_is_fenced(all, leader, &name, || server.signal(Signal::CONT));
        }
        Fault::CutOffLeader => {
            let cut = &all.cuts[leader];
            cut.requests.store(true, SeqCst);
            cut.replies.store(true, SeqCst);
            all.until_replaced(leader);
            assert_old_leader_is_fenced(all, leader, &name, || ());
            let beat = all.request(leader, "PUT", &format!("/v1/unmoor/node/{node}/heartbeat"));
            assert_eq!(all.cluster.send(beat).0, 503);
            let both = format!("{},{}", all.addresses[leader], all.addresses[(leader + 1) % 3]);
            let output = all.cluster.unmoor(&["brake", "release", "--address", &both]);
            assert!(output.status.success(), "{}", printed(&output));
            cut.requests.store(false, SeqCst);
            cut.replies.store(false, SeqCst);
        }
        Fault::KillMember => {
            all.etcd.kill(member);
            all.retry_until_ok("PUT", "/v1/namespace", json!({ "Name": name }));
            all.etcd.revive(member);
        }
        Fault::LoseQuorum => {
            let lost = [member, (member + 1) % 3];
            for at in lost {
                all.etcd.kill(at);
            }
            until("no leader", || (0..3).all(|at| all.leader_for(at).is_none()));
            // This outlasts a node's TTL and grace.
            let stale =
                all.request(leader, "GET", "/v1/namespaces?stale&index=999999&wait=4s").send().unwrap();
            let header = |name: &str| stale.headers()[name].to_str().unwrap();
            assert_eq!(header("x-nomad-knownleader"), "false");
            assert!(header("x-nomad-lastcontact").parse::<u64>().unwrap() >= 4000);
            for at in 0..3 {
                let (status, text) = all.cluster.send(all.request(at, "GET", "/v1/nodes"));
                assert!(status == 503 && text.contains("No cluster leader: etcd at"), "{text}");
            }
            for at in lost {
                all.etcd.revive(at);
            }
        }
    }
}

/// Ends the side threads, even if the test fails.
struct Finish<'a>(&'a AtomicBool);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// Writes through each server in turn. Gives the names that were acknowledged.
fn keep_writing(addresses: &[String], is_over: &AtomicBool) -> Vec<String> {
    let http =
        reqwest::blocking::Client::builder().no_proxy().timeout(Duration::from_secs(1)).build().unwrap();
    let mut names = Vec::new();
    let mut last = 0;
    for (count, address) in addresses.iter().cycle().enumerate() {
        if is_over.load(SeqCst) {
            break;
        }
        let name = format!("n{count}");
        let url = format!("http://{address}/v1/namespace");
        for request in [http.put(&url).json(&json!({ "Name": name })), http.get(format!("{url}s?per_page=1"))]
        {
            let Some(reply) = request.send().ok().filter(|reply| reply.status() == 200) else { break };
            let index: u64 = reply.headers()["x-nomad-index"].to_str().unwrap().parse().unwrap();
            assert!(std::mem::replace(&mut last, index) <= index, "the index went back");
            names.push(name.clone());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    names.dedup();
    names
}

fn run_round(all: &mut Several, round: usize, fault: Fault, dead: &mut BTreeSet<String>) {
    let leader = all.settle();
    let dir = all.cluster.path("");
    let name = all.cluster.nodes_running("db").remove(0);
    let nodes = all.retry_until_ok("GET", "/v1/nodes", json!({}));
    let id = nodes.as_array().unwrap().iter().find(|it| it["Name"] == name).unwrap()["ID"].as_str().unwrap();
    let path = format!("/v1/node/{id}");
    let dies = round % 3 == 2;
    let is_over = AtomicBool::new(false);
    if dies {
        all.cluster.power_off(&name);
        all.cluster.spawn_plugin(&format!("r{round}"), &["--strict"]);
        all.cluster
            .spawn_agent(&format!("r{round}"), &all.cluster.plugin_config(&format!("r{round}"), "monolith"));
        dead.insert(name.clone());
    }
    std::thread::scope(|scope| {
        let _finish = Finish(&is_over);
        scope.spawn(|| {
            // One look at the process table is no instant, so it takes two in a row.
            let is_broken = || {
                let all = processes_under(&dir);
                let on = |job: &'static str| all.iter().filter(move |it| it.job == job);
                on("db").map(|it| &it.node).collect::<BTreeSet<_>>().len() > 1
                    || (!dies && on("web").count() < WEB_COUNT - 1)
            };
            while !is_over.load(SeqCst) {
                assert!(!(is_broken() && is_broken()), "{fault:?}: {:?}", processes_under(&dir));
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        if !dies {
            all.retry_until_ok("PUT", &format!("{path}/drain"), json!({ "DrainSpec": { "Deadline": 0 } }));
        }
        inject(all, fault, leader, round, id);
        if !dies {
            until("the drain", || {
                all.retry_until_ok("GET", &path, json!({}))["LastDrain"]["Status"] == "complete"
            });
            assert!(processes_under(&dir).iter().all(|process| process.node != name));
            all.retry_until_ok("PUT", &format!("{path}/eligibility"), json!({ "Eligibility": "eligible" }));
        }
        let serves = |it: &&Value| {
            it["DesiredStatus"] == "run"
                && it["DeploymentStatus"]["Healthy"] == true
                && it["NodeName"] != name
        };
        let healthy = || {
            all.retry_until_ok("GET", "/v1/allocations", json!({}))
                .as_array()
                .unwrap()
                .iter()
                .filter(serves)
                .count()
        };
        until("all work to be back", || healthy() == WEB_COUNT + 1);
    });
    assert_eq!((all.cluster.processes("web").len(), all.cluster.processes("db").len()), (WEB_COUNT, 1));
}

/// `UNMOOR_ETCD_FAULTS` sets how many.
#[test]
fn every_promise_holds_while_servers_and_etcd_fail() {
    use Fault::*;
    let rounds = std::env::var("UNMOOR_ETCD_FAULTS").map_or(5, |count| count.parse().unwrap());
    let config =
        "[heartbeat]\nmin_ttl = '2s'\ngrace = '3s'\nfailover_ttl = '6s'\n[volumes]\ncall_timeout = '3s'";
    let mut all = Several::start(Cluster::prepare(""), Etcd::start(3, &[]), config);
    for name in ["a", "b", "c"] {
        all.cluster.storage_node(name, &["--strict"]);
    }
    all.cluster.create_volume("data", SINGLE, json!({}));
    all.cluster.run(writer("db", SINGLE, json!({})));
    all.cluster
        .run(sleeper("web", json!({ "Count": WEB_COUNT, "Migrate": { "MinHealthyTime": SECOND / 4 } })));
    all.cluster.until_healthy("db", 1);
    all.cluster.until_healthy("web", WEB_COUNT);

    let addresses = all.addresses.clone();
    let is_over = AtomicBool::new(false);
    let mut dead = BTreeSet::new();
    let acknowledged = std::thread::scope(|scope| {
        let finish = Finish(&is_over);
        let writes = scope.spawn(|| keep_writing(&addresses, &is_over));
        let faults = [KillLeader, FreezeLeader, CutOffLeader, KillMember, LoseQuorum].into_iter().cycle();
        for (round, fault) in faults.take(rounds).enumerate() {
            run_round(&mut all, round, fault, &mut dead);
        }
        drop(finish);
        writes.join().unwrap()
    });
    let list = |path: &str| all.retry_until_ok("GET", path, json!({})).as_array().unwrap().clone();
    let stored: BTreeSet<String> =
        list("/v1/namespaces").iter().map(|it| it["Name"].as_str().unwrap().into()).collect();
    assert!(!acknowledged.is_empty() && acknowledged.iter().all(|name| stored.contains(name)));
    let logs = (0..3).map(|at| all.cluster.log(&format!("s{at}"))).collect::<String>();
    for line in logs.lines().filter(|line| line.contains("missed its heartbeat")) {
        assert!(dead.iter().any(|name| line.contains(&format!("node={name:?}"))), "{line}");
    }
    assert!(
        list("/v1/allocations")
            .iter()
            .all(|it| it["ClientStatus"] != "lost" || dead.contains(it["NodeName"].as_str().unwrap()))
    );
    assert_eq!(all.cluster.journal("data").len(), rounds + 1, "one start for each move");
    println!("{rounds} faults, {} node deaths, {} acknowledged writes", dead.len(), acknowledged.len());
}
