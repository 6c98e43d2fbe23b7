//! Snapshots, reloads, and what survives a crash.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::*;

fn names(cluster: &Cluster, kind: &str) -> Vec<String> {
    cluster
        .get(&format!("/v1/{kind}"))
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["Name"].as_str().unwrap().into())
        .collect()
}

#[test]
fn a_snapshot_takes_a_running_cluster_back_and_loads_into_another_store() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "");
    cluster.run(sleeper("kept", json!({})));
    cluster.until_healthy("kept", 1);
    let kept = cluster.processes("kept");
    let file = cluster.path("backup").display().to_string();
    assert!(printed(&cluster.unmoor(&["snapshot", "save", &file])).starts_with("Saved"));
    cluster.run(sleeper("later", json!({})));
    cluster.until_healthy("later", 1);

    let bytes = fs::read(&file).unwrap();
    let index = cluster.index_of("/v1/nodes");
    let flipped = |at: usize| [&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat();
    let damaged = [
        bytes[..bytes.len() - 1].to_vec(),
        bytes[..20].to_vec(),
        flipped(bytes.len() / 2),
        flipped(0),
        [&bytes[..], b"\n"].concat(),
        Vec::new(),
    ];
    for bytes in damaged {
        fs::write(cluster.path("bad"), bytes).unwrap();
        let output = cluster.unmoor(&["snapshot", "restore", "bad"]);
        assert!(
            output.status.code() == Some(1) && printed(&output).contains("nothing was changed"),
            "{output:?}"
        );
    }
    assert_eq!(names(&cluster, "jobs"), ["kept", "later"]);

    assert!(printed(&cluster.unmoor(&["snapshot", "restore", &file])).starts_with("Restored"));
    until("the later work to stop", || cluster.processes("later").is_empty());
    assert!(cluster.index_of("/v1/nodes") > index && cluster.processes("kept") == kept);
    cluster.restart_server();
    assert_eq!(names(&cluster, "jobs"), ["kept"]);

    let other = Cluster::start("[store]\nkind = 'memory'");
    assert!(other.unmoor(&["snapshot", "restore", &file]).status.success());
    // The agent may report again at any time, which moves only these.
    let content = |cluster: &Cluster| {
        let mut allocs = cluster.allocs("kept");
        for alloc in &mut allocs {
            alloc["ModifyIndex"].take();
            alloc["ModifyTime"].take();
        }
        allocs
    };
    assert_eq!(content(&other), content(&cluster));
    cluster.server = None;
    assert!(
        !cluster.unmoor(&["snapshot", "save", &file]).status.success() && fs::read(&file).unwrap() == bytes
    );
}

#[test]
fn sighup_puts_a_good_file_in_force_and_leaves_the_old_one_after_a_bad_one() {
    let cluster = Cluster::start("");
    let node = "11111111-0000-0000-0000-000000000000";
    cluster.fake_node(node, "a");
    let cases = [
        ("[heartbeat]\nmin_ttl = '40s'", "reloaded"),
        ("[heartbeat]\nmin_tll = '50s'", "stays in force: server.toml:2: unknown key"),
        ("[heartbeat]\nmin_ttl = '50s'\n[acl]\nenabled = true", "acl.enabled cannot change"),
    ];
    for (config, expected) in cases {
        let logged = cluster.reload(config);
        assert!(logged.contains(expected), "{logged}");
        assert_eq!(cluster.ok(cluster.as_node("PUT", node, "heartbeat"))["HeartbeatTTL"], 40 * SECOND);
    }
}

/// `UNMOOR_KILL_ROUNDS` asks for a longer run.
#[test]
fn no_acknowledged_write_is_lost_to_kill_9() {
    let rounds = std::env::var("UNMOOR_KILL_ROUNDS").map_or(5, |rounds| rounds.parse().unwrap());
    let mut cluster = Cluster::start("");
    let mut acknowledged = std::collections::BTreeSet::new();
    for round in 0..rounds {
        let has_enough = AtomicBool::new(false);
        let write = |writer: u32| {
            let is_stored = |name: &String| {
                cluster
                    .request("PUT", &format!("/v1/namespace/{name}"))
                    .send()
                    .is_ok_and(|reply| reply.status() == 200)
            };
            let names =
                (0..).map(|number| format!("r{round}-w{writer}-{number}")).take_while(is_stored).enumerate();
            names
                .map(|(count, name)| (has_enough.fetch_or(count > round % 7, Ordering::Relaxed), name).1)
                .collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            let writers = [0, 1, 2, 3].map(|writer| scope.spawn(move || write(writer)));
            until("some writes", || has_enough.load(Ordering::Relaxed));
            cluster.server.as_ref().unwrap().signal(Signal::KILL);
            acknowledged.extend(writers.into_iter().flat_map(|writer| writer.join().unwrap()));
        });
        cluster.restart_server();
        assert!(
            acknowledged.is_subset(&names(&cluster, "namespaces").into_iter().collect()),
            "round {round}"
        );
    }
    println!("{} acknowledged writes survived {rounds} kills", acknowledged.len());
}
