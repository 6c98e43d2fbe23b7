//! `unmoor fence` and `unmoor doctor --fix` on a real Nomad server.

use crate::{disks::modes, nomad_fleet::Fleet, support::*};

fn leave_scratch_volume(fleet: &Fleet) {
    let capabilities = [modes("single-node-writer")];
    let scratch = json!({ "ID": "unmoor-scratch", "Name": "x", "PluginID": "disks", "RequestedCapabilities": capabilities });
    fleet.cluster.put("/v1/volume/csi/unmoor-scratch", json!({ "Volumes": [scratch] }));
}

fn volumes(fleet: &Fleet) -> Vec<(String, u64)> {
    let listed = fleet.cluster.get("/v1/volumes?type=csi");
    let entry = |it: &Value| (it["ID"].as_str().unwrap().into(), it["CurrentWriters"].as_u64().unwrap());
    listed.as_array().unwrap().iter().map(entry).collect()
}

#[test]
fn a_fence_frees_nothing_of_a_node_that_is_not_fenced_with_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 1);
    fleet.run_database("db1", json!({}));
    let b = fleet.add_node("b", 1);
    fleet.run_database("db2", json!({}));
    fleet.cluster.expect(&["doctor"], 0, "Nomad frees volume db1 of db1.main with no fence");
    leave_scratch_volume(&fleet);
    // Nomad goes on looking for claims to free for up to 2 s after a volume's write, and nothing shows when it is done.
    std::thread::sleep(Duration::from_secs(4));
    let c = fleet.add_node("c", 2);
    fleet.power_off(&a, "down");
    fleet.power_off(&b, "down");
    for job in ["db1", "db2"] {
        fleet.cluster.alloc_where(job, |alloc| alloc["ClientStatus"] == "lost");
    }
    fleet.cluster.expect(&["status"], 3, "CRITICAL  db1.main has 0 of 1 allocations healthy");
    fleet.cluster.expect(&["explain", "volume", "db1"], 0, "fix: unmoor fence 00000001");
    let repaired = fleet.cluster.expect(&["doctor", "--fix", "--yes"], 3, "fix: unmoor fence 00000002");
    assert!(
        !repaired.contains("fix: nomad system gc") && repaired.contains("lost nodes first"),
        "{repaired}"
    );
    assert!(repaired.contains("It did NOT work: nothing was released"), "{repaired}");

    fleet.cluster.expect(&["fence", "00000001"], 1, "on node b, which is not fenced");
    assert_eq!(fleet.machines().on(&c), [""; 0]);
    fleet.cluster.expect(&["fence", "00000002"], 0, "is down");
    until("both databases", || fleet.machines().on(&c) == ["db1", "db2"]);
    assert_eq!(volumes(&fleet), [("db1".into(), 1), ("db2".into(), 1)]);
    assert_eq!(fleet.cluster.get("/v1/vars?prefix=unmoor/fenced"), json!([]));
}

#[test]
fn a_fence_frees_the_claim_of_a_job_that_is_never_replaced_by_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 1);
    fleet.run_database("db", json!({ "Disconnect": { "Replace": false, "LostAfter": 3600 * SECOND } }));
    fleet.cluster.expect(&["doctor"], 0, "Nothing is stuck");
    let b = fleet.add_node("b", 1);
    fleet.power_off(&a, "disconnected");
    fleet.cluster.alloc_where("db", |alloc| alloc["ClientStatus"] == "unknown");
    fleet.cluster.expect(&["fence", "a", "--reason", "its power supply burnt"], 0, "is down");
    until("the database", || fleet.machines().on(&b) == ["db"]);
    // The node has been purged, and the history still has its name.
    let history = fleet.cluster.expect(&["history", "--node", "a"], 0, "fenced node a");
    assert!(history.contains("(Bootstrap Token)") && history.contains("its power supply burnt"), "{history}");
}

#[test]
fn doctor_removes_the_scratch_volume_of_a_killed_fence_from_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 1);
    leave_scratch_volume(&fleet);
    fleet.cluster.expect(&["doctor"], 3, "fix: unmoor doctor --fix");
    let answer = |text: &str| {
        fs::write(fleet.cluster.path("answer"), text).unwrap();
        let input = fs::File::open(fleet.cluster.path("answer")).unwrap();
        fleet.cluster.command(&["doctor", "--fix"]).stdin(input).output().unwrap().status.code()
    };
    assert_eq!((answer("\n"), volumes(&fleet).len()), (Some(3), 1));
    assert_eq!((answer("Yes\r\n"), volumes(&fleet).len()), (Some(0), 0));
}
