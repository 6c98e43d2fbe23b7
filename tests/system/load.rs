//! `unmoor load` against a real server.

use std::process::Command;

use crate::support::*;

const NODE: &str = "00000000-0000-4000-8000-000000000001";
const SCENARIO: &str = r#"
duration = "2s"
settle = "40s"
fleet = [{ count = 6 }]
jobs = [
    { name = "web", count = 6, start_time = "20ms", stop_time = "10ms" },
    { name = "db", count = 6, volume = true, start_time = "20ms", stop_time = "10ms" },
]
churn = [
    { kind = "drain", nodes = 2, lasts = "100ms" },
    { kind = "death", at = "1s", lasts = "100ms", fence = true },
    { kind = "disk-full" },
]
storage.call_time = "5ms"
"#;

fn start() -> Cluster {
    let cluster = Cluster::start("");
    fs::write(cluster.path("s.toml"), SCENARIO).unwrap();
    cluster
}

fn holdings(cluster: &Cluster) -> [usize; 5] {
    ["nodes?", "jobs?namespace=*", "volumes?type=csi&namespace=*", "plugins?type=csi", "namespaces?"]
        .map(|path| cluster.get(&format!("/v1/{path}")).as_array().unwrap().len())
}

#[test]
fn a_load_is_checked_keeps_apart_from_real_work_and_cleans_up() {
    let cluster = start();
    let url = cluster.url();
    cluster.fake_node(NODE, "real");
    let refused = cluster.unmoor(&["load", "s.toml", "--server", &url]);
    assert!(refused.status.code() == Some(1) && printed(&refused).contains("--allow-real-nodes"));
    // Ten fit on the real node, and the rest would go to any node that joins.
    cluster.run(sleeper("real", json!({ "Count": 12 })));
    let before = holdings(&cluster);

    let output = cluster.unmoor(&["load", "s.toml", "--server", &url, "--allow-real-nodes", "--json"]);
    assert!(output.status.success() && printed(&output).contains("Left out"), "{}", printed(&output));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((&report["violations"], &report["drains_complete"]["count"]), (&json!(0), &json!(2)));
    assert!(report["disks_attached"].as_u64() > Some(0) && report["drain_steps"]["count"].as_u64() > Some(0));
    assert_eq!(holdings(&cluster), before);
    for alloc in cluster.get("/v1/allocations?namespace=*").as_array().unwrap() {
        assert_eq!(alloc["NodeName"] == "real", alloc["JobID"] == "real", "{alloc}");
    }
}

#[test]
fn a_load_that_is_interrupted_or_killed_can_be_cleaned_up() {
    let cluster = start();
    for (signal, code) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let mut command = Command::new(UNMOOR);
        command.arg("load").arg(cluster.path("s.toml")).args([
            "--duration",
            "1m",
            "--server",
            &cluster.url(),
        ]);
        let mut load = Daemon::spawn(&mut command, &cluster.path("load.log"));
        until("the load's jobs", || holdings(&cluster)[1] == 2);
        load.signal(signal);
        assert_eq!(load.exit_code(), code);
        if code.is_none() {
            assert!(
                printed(&cluster.unmoor(&["load", "--clean", "--server", &cluster.url()]))
                    .contains("removed: 1")
            );
        }
        assert_eq!(holdings(&cluster), [0, 0, 0, 0, 1]);
    }
}
