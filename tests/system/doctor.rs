//! `unmoor doctor` against a real Nomad server and one of ours, through a relay that keeps what it sends.

use std::sync::Arc;

use crate::{
    disks::{modes, writer},
    nomad_server::node_id,
    relay::{Cut, relay},
    support::*,
};

struct Watched {
    address: String,
    traffic: Arc<Cut>,
}

impl Watched {
    fn new(cluster: &Cluster) -> Self {
        let traffic = Arc::new(Cut { sent: Some(Default::default()), ..Cut::default() });
        Self { address: relay(cluster.host(), cluster.address.clone(), traffic.clone()), traffic }
    }

    /// Waits until the doctor says all of that, and checks its exit status and its requests.
    #[track_caller]
    fn finds(&self, cluster: &Cluster, more: &[&str], code: i32, expected: &[&str]) {
        let output = eventually(&format!("{expected:?}"), || {
            let output = cluster.unmoor(&[&["doctor", "--address", &self.address], more].concat());
            fs::write(cluster.path("doctor.log"), printed(&output)).unwrap();
            expected.iter().all(|part| printed(&output).contains(part)).then_some(output)
        });
        assert_eq!(output.status.code(), Some(code), "{}", printed(&output));
        let sent =
            String::from_utf8(std::mem::take(&mut *self.traffic.sent.as_ref().unwrap().lock().unwrap()))
                .unwrap();
        assert!(
            sent.contains("/v1/")
                && sent.split_terminator("\r\n\r\n").all(|request| request.starts_with("GET /v1/")),
            "{sent}"
        );
    }

    /// The same, with a token that has only these rules.
    #[track_caller]
    fn finds_as(&self, cluster: &mut Cluster, rules: &str, code: i32, expected: &[&str]) {
        cluster.send(
            cluster.request("PUT", "/v1/acl/policy/few").json(&json!({ "Name": "few", "Rules": rules })),
        );
        let token = cluster.put("/v1/acl/token", json!({ "Type": "client", "Policies": ["few"] }));
        let root = std::mem::replace(&mut cluster.env[0].1, token["SecretID"].as_str().unwrap().into());
        self.finds(cluster, &[], code, expected);
        cluster.env[0].1 = root;
    }
}

const READS_JOBS: &str = "namespace \"default\" { capabilities = [\"list-jobs\", \"read-job\"] }";

#[test]
fn it_finds_a_blocked_drain_a_stuck_claim_and_a_wrong_count_with_a_nomad_cli_server() {
    let Some(mut cluster) = Cluster::start_nomad() else { return };
    let doctor = Watched::new(&cluster);
    let [a, b] = [1, 2].map(node_id);
    cluster.nomad_node(&a, "a\u{1b}[2J", 3);
    let volume = json!({ "ID": "data", "Name": "data", "ExternalID": "x", "PluginID": "disks", "RequestedCapabilities": [modes("single-node-writer")] });
    cluster.put("/v1/volume/csi/data", json!({ "Volumes": [volume] }));
    let all_at_once = |count: u8| json!({ "Count": count, "Update": { "MaxParallel": 0 } });
    cluster.run(sleeper("web", all_at_once(2)));
    cluster.run(writer("db", "single-node-writer", all_at_once(1)));
    until("the allocations", || cluster.allocs("web").len() + cluster.allocs("db").len() == 3);
    let db = cluster.allocs("db").remove(0);
    for alloc in cluster.allocs("web").iter().chain([&db]) {
        cluster.nomad_report(alloc, "running");
    }
    let mut claim = modes("single-node-writer");
    merge(&mut claim, json!({ "VolumeID": "data", "AllocationID": db["ID"], "Claim": 1 }));
    cluster.rpc(&a, "CSIVolume.Claim", claim);
    doctor.finds(&cluster, &[], 0, &["warning", "Nomad frees volume data of db.main with no fence"]);
    doctor.finds_as(&mut cluster, READS_JOBS, 4, &["could not see the nodes", "besides default"]);
    doctor.finds(
        &cluster,
        &["--node", &a[..8]],
        3,
        &["CRITICAL", r"draining a\u{1b}[2J would stop 2 of the allocations of web.main"],
    );

    cluster.nomad_node(&b, "b", 0);
    cluster.put(&format!("/v1/node/{a}/drain"), json!({ "DrainSpec": { "Deadline": 0 } }));
    for job in ["web", "db"] {
        cluster.nomad_report(&cluster.alloc_where(job, |alloc| alloc["DesiredStatus"] == "stop"), "complete");
    }
    let blocked = [
        "is draining, and waits for web.main: no node can take 1 of its allocations (too little",
        "see: nomad node status",
    ];
    doctor.finds(&cluster, &[], 3, &blocked);
    doctor.finds(&cluster, &[], 3, &["volume data is held by db.main[0]", "fix: unmoor doctor --fix"]);

    cluster.rpc(&b, "Node.UpdateStatus", json!({ "Status": "down" }));
    doctor.finds(
        &cluster,
        &[],
        3,
        &["plugin disks counts 2 healthy node plugins, and ready nodes report 1", "fix: nomad system gc"],
    );
    cluster.send(cluster.request("PUT", "/v1/system/gc"));
    until("the fix to work", || !printed(&cluster.unmoor(&["doctor"])).contains("plugin disks"));
}

#[test]
fn it_gives_the_planners_reasons_for_one_of_ours() {
    let mut cluster = Cluster::start("[acl]\nenabled = true");
    let root = cluster.put("/v1/acl/bootstrap", json!({}));
    cluster.use_token(root["SecretID"].as_str().unwrap());
    let doctor = Watched::new(&cluster);
    cluster.storage_node("a", &[]);
    cluster.create_volume("data", "single-node-writer", json!({}));
    cluster.run(writer("db", "single-node-writer", json!({})));
    cluster.until_healthy("db", 1);
    doctor.finds(&cluster, &[], 0, &["Nothing is stuck"]);
    doctor.finds_as(&mut cluster, READS_JOBS, 4, &["could not see the nodes"]);
    doctor.finds(
        &cluster,
        &["--node", "a"],
        3,
        &["draining a would stop 1 of the allocations of db.main with no replacement"],
    );

    cluster.expect(&["drain", "a", "--detach"], 0, "");
    doctor.finds(
        &cluster,
        &[],
        3,
        &["node a is draining, and waits for db.main[0]: no node can take its replacement"],
    );
    cluster.fault("ControllerUnpublishVolume", "FAILED_PRECONDITION the disk is busy");
    cluster.storage_node("b", &[]);
    doctor.finds(
        &cluster,
        &[],
        3,
        &["claim of db.main[0] on data", "the disk is busy", "fix: unmoor volume release --node"],
    );
    let replacement = cluster.alloc_where("db", |alloc| alloc["NodeName"] == "b");
    let chain = cluster.until_explained(
        "alloc",
        replacement["ID"].as_str().unwrap(),
        "because of claim of db.main[0] on data",
    );
    assert!(
        chain.contains("it waits for volume data") && chain.contains("fix: unmoor volume release --node"),
        "{chain}"
    );
    cluster.expect(
        &["status"],
        3,
        "2 nodes (1 draining, 1 ready), 1 job\nCRITICAL  db.main has 0 of 1 allocations healthy",
    );
}
