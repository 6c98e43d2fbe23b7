//! Volumes as an operator meets them: the real CLI, real agents and a gRPC plugin.

use std::collections::BTreeSet;

use crate::{disks::*, nomad_cli::Nomad, support::*};

fn run_plugin_job(cluster: &Cluster, nomad: &Nomad, nodes: usize) {
    nomad.expect(
        &format!(
            "job run -detach -var unmoor={UNMOOR} -var root={} disks.nomad.hcl",
            cluster.path("disks").display()
        ),
        0,
        "",
    );
    until("the plugins", || cluster.get("/v1/plugins")[0]["NodesHealthy"] == nodes);
}

#[test]
fn nomad_cli_ten_databases_keep_their_data_while_every_node_is_killed_and_replaced() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let doomed = ["a", "b", "c", "d"].map(|name| (name, cluster.agent(name, "")));
    run_plugin_job(&cluster, &nomad, 4);
    let file =
        fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs/ledger.volume.hcl")).unwrap();
    for index in 0..10 {
        fs::write(cluster.path("volume.hcl"), file.replace('0', &index.to_string())).unwrap();
        nomad.expect(
            &format!("volume create {}", cluster.path("volume.hcl").display()),
            0,
            &format!("ledger-{index}"),
        );
    }
    nomad.expect("job run -detach -var count=10 ledger.nomad.hcl", 0, "");

    let mut histories = vec![Vec::<String>::new(); 10];
    let mut check_journals = |cluster: &Cluster| {
        cluster.until_healthy("ledger", 10);
        for alloc in cluster.allocs("ledger").iter().filter(|alloc| alloc["DesiredStatus"] == "run") {
            let index: usize =
                alloc["Name"].as_str().unwrap().trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap();
            histories[index].push(alloc["NodeName"].as_str().unwrap().into());
            histories[index].dedup();
            until("the journal", || {
                cluster.journal(&format!("ledger-{index}")).len() >= histories[index].len()
            });
            assert_eq!(cluster.journal(&format!("ledger-{index}")), histories[index]);
        }
        assert_eq!(cluster.processes("ledger").len(), 10);
    };
    check_journals(&cluster);
    for (round, (name, id)) in doomed.iter().enumerate() {
        cluster.power_off(name);
        cluster.agent(&format!("new-{name}"), "");
        if round % 2 == 0 {
            cluster.put(&format!("/v1/node/{id}/purge"), json!({}));
        } else {
            cluster.until_status(id, "down");
        }
        check_journals(&cluster);
    }
    assert!(histories.iter().all(|history| history.last().unwrap().starts_with("new-")));
    let refused: BTreeSet<String> =
        cluster.calls().into_iter().filter(|call| !call.ends_with(" OK")).collect();
    assert_eq!(refused, [].into(), "the plugin got calls out of order");
    let plugin = nomad.expect("plugin status -verbose disks", 0, "dir.unmoor");
    assert!(
        plugin.contains("Nodes Healthy        = 4") && plugin.contains("Nodes Expected       = 4"),
        "{plugin}"
    );
}

#[test]
fn nomad_cli_detach_works_on_a_live_a_down_a_purged_and_an_unknown_node() {
    let mut cluster =
        Cluster::start(&format!("{QUICK_HEARTBEATS}[volumes.plugin.disks]\nrelease = 'manual'"));
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let first = cluster.storage_node("a", &[]);
    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    cluster.until_healthy("db", 1);
    nomad.expect(&format!("volume detach data {first}"), 1, "it is in use on a; stop its allocation");
    nomad.expect("volume detach data 00000000-0000-0000-0000-000000000000", 0, "");
    nomad.expect("volume deregister data", 1, "volume in use");
    nomad.expect("volume delete data", 1, "volume in use");

    let mut holder = ("a", first);
    for (name, purge) in [("b", false), ("c", true)] {
        let next = cluster.storage_node(name, &[]);
        nomad.expect(&format!("volume detach data {next}"), 0, "");
        cluster.power_off(holder.0);
        cluster.until_status(&holder.1, "down");
        purge.then(|| cluster.put(&format!("/v1/node/{}/purge", holder.1), json!({})));
        let waiting = cluster.alloc_where("db", |alloc| alloc["NodeName"] == name);
        let command = format!("volume detach data {}", &holder.1[..8]);
        cluster.until_explained("alloc", waiting["ID"].as_str().unwrap(), &format!("run `nomad {command}`"));
        nomad.expect("volume status data", 0, &holder.1[..8]);
        nomad.expect(&command, 0, "");
        until("the next writer", || cluster.journal("data").last().unwrap() == name);
        holder = (name, next);
    }

    cluster.fault("NodeUnpublishVolume", "PERMISSION_DENIED");
    nomad.expect("job stop db", 0, "");
    cluster.until_explained("volume", "data", "its unmount on c failed once: PERMISSION_DENIED");
    nomad.expect(&format!("volume detach data {}", holder.1), 1, "failed 2 times");
    cluster.fault("NodeUnpublishVolume", "");
    nomad.expect(&format!("volume detach data {}", holder.1), 0, "");
    nomad.expect("volume delete data", 0, "");
    assert!(!cluster.path("disks/volumes/data").exists() && cluster.get("/v1/volumes") == json!([]));
}

#[test]
fn nomad_cli_registers_a_volume_and_drains_its_writer_before_its_plugin() {
    let mut cluster = Cluster::start("");
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let old = cluster.agent("a", "");
    nomad.expect("volume register ledger.volume.hcl", 1, "no CSI plugin named: disks");
    run_plugin_job(&cluster, &nomad, 1);
    nomad.expect("volume register ledger.volume.hcl", 1, "NOT_FOUND");
    fs::create_dir(cluster.path("disks/volumes/ledger[0]")).unwrap();
    nomad.expect("volume register ledger.volume.hcl", 0, "");
    nomad.expect("job run ledger.nomad.hcl", 0, "");
    until("the writer", || cluster.journal("ledger[0]") == ["a"]);
    nomad.expect("volume status", 0, "single-node-writer");
    nomad.expect(
        &format!("alloc status -verbose {}", cluster.allocs("ledger")[0]["ID"].as_str().unwrap()),
        0,
        "ledger[0]",
    );
    nomad.expect(&format!("node status -verbose {old}"), 0, "CSI Drivers     = disks");
    for job in ["ledger", "disks"] {
        let shown = cluster.get(&format!("/v1/job/{job}"));
        cluster.run(json!({ "Job": shown }));
        assert_eq!(
            cluster.get(&format!("/v1/job/{job}"))["Version"],
            0,
            "a job that was read is the same job"
        );
    }

    cluster.agent("b", "");
    nomad.expect(&format!("node drain -enable -yes {old}"), 0, "Drain complete");
    assert_eq!(cluster.get(&format!("/v1/node/{old}"))["LastDrain"]["Status"], "complete");
    assert_eq!((cluster.nodes_running("disks").contains(&"a".into()), cluster.mounts_on("a")), (false, 0));
    until("the next writer", || cluster.journal("ledger[0]") == ["a", "b"]);
    nomad.expect("job stop ledger", 0, "");
    until("the claim to be free", || cluster.get("/v1/volume/csi/ledger[0]")["Claims"] == json!([]));
    nomad.expect("volume deregister ledger[0]", 0, "");
    nomad.expect("system gc", 0, "");
}

#[test]
fn a_forced_release_says_the_risk_first_and_leaves_its_trace() {
    let mut cluster = Cluster::start(QUICK_HEARTBEATS);
    let old = cluster.storage_node("a", &[]);
    cluster.create_volume("data", "multi-node-single-writer", json!({}));
    cluster.run(writer("db", "multi-node-single-writer", json!({})));
    cluster.until_healthy("db", 1);
    cluster.storage_node("b", &[]);
    cluster.fault("ControllerUnpublishVolume", "INTERNAL the instance is stuck");
    cluster.power_off("a");
    cluster.put(&format!("/v1/node/{old}/purge"), json!({}));
    cluster.until_explained("node", "a", "the instance is stuck");
    let claim = &cluster.get("/v1/volume/csi/data")["Claims"][0];
    assert_eq!((&claim["NodeID"], &claim["LastError"]["Code"]), (&json!(old), &json!("INTERNAL")));

    let dry = cluster.unmoor(&["volume", "release", "data"]);
    assert!(
        dry.status.code() == Some(1) && printed(&dry).contains("two writers could corrupt its data"),
        "{dry:?}"
    );
    assert_eq!(cluster.unmoor(&["volume", "release", "data", "--force"]).status.code(), Some(2));
    assert_eq!(cluster.journal("data"), ["a"]);
    assert!(
        cluster
            .unmoor(&["volume", "release", "data", "--force", "--reason", "gone for good"])
            .status
            .success()
    );
    until("the next writer", || cluster.journal("data") == ["a", "b"]);
    let text = cluster.until_explained("volume", "data", "detach of data from a");
    assert!(text.contains("released by force on a") && text.contains("gone for good"), "{text}");
    cluster.fault("ControllerUnpublishVolume", "");
    cluster.put("/v1/system/gc", json!({}));
    until("the pending detach", || {
        cluster.get("/v1/volume/csi/data")["Claims"].as_array().unwrap().len() == 1
    });
}

#[test]
fn nomad_cli_a_node_that_returns_unmounts_before_its_lost_plugin_stops() {
    let mut cluster = Cluster::start(&format!("{QUICK_HEARTBEATS}[volumes.lost]\nafter = '1h'"));
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let node = cluster.agent("a", "");
    run_plugin_job(&cluster, &nomad, 1);
    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    cluster.until_healthy("db", 1);
    cluster.agents["a"].signal(Signal::STOP);
    cluster.put(&format!("/v1/node/{node}/drain"), json!({ "DrainSpec": {} }));
    cluster.until_status(&node, "down");
    cluster.agents["a"].signal(Signal::CONT);
    until("the node to be empty", || cluster.mounts_on("a") == 0 && cluster.processes("disks").is_empty());
    cluster.agent("b", "");
    until("the next writer", || cluster.journal("data") == ["a", "b"]);
    until("the drain", || cluster.get(&format!("/v1/node/{node}"))["LastDrain"]["Status"] == "complete");
}
