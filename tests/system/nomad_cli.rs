//! The unmodified `nomad` CLI against a server with three agents.

use std::process::{Command, Output};

use crate::support::*;

pub struct Nomad {
    binary: String,
    address: String,
    pub env: Vec<(&'static str, String)>,
}

impl Nomad {
    /// `None` if the CLI is missing and the test may be skipped.
    pub fn find(cluster: &Cluster) -> Option<Self> {
        let nomad = Self {
            binary: std::env::var("NOMAD_BIN").unwrap_or("nomad".into()),
            address: cluster.url(),
            env: cluster.env.clone(),
        };
        if nomad.command("version").output().is_ok() {
            return Some(nomad);
        }
        let advice = "this test needs the nomad CLI; put it on the PATH or in NOMAD_BIN, or run scripts/test";
        assert!(std::env::var_os("CI").is_none(), "{advice}");
        eprintln!("skipped: {advice}");
        None
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(line.split(' ')).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/jobs"));
        command
            .env_clear()
            .envs(std::env::var("PATH").map(|path| ("PATH", path)))
            .env("NOMAD_ADDR", &self.address)
            .envs(self.env.clone());
        command
    }

    pub fn output(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    /// Runs a command, which must exit with `code` and print `expected`.
    #[track_caller]
    pub fn expect(&self, line: &str, code: i32, expected: &str) -> String {
        let output = self.output(line);
        let text = printed(&output);
        assert!(
            output.status.code() == Some(code) && text.contains(expected),
            "nomad {line}: {}\n{text}",
            output.status
        );
        text
    }
}

#[test]
fn the_cli_runs_jobs_and_follows_a_drain_of_real_processes() {
    let mut cluster = Cluster::start("");
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let nodes = [("a", "r1"), ("b", "r2"), ("c", "r3")]
        .map(|(name, rack)| cluster.agent(name, &format!("meta.rack = {rack:?}")));
    for file in ["shop", "shipper", "pinned"] {
        nomad.expect(&format!("job run {file}.nomad.hcl"), 0, "finished with status \"complete\"");
    }
    nomad.expect(
        &format!("job run -var release={} export.nomad.hcl", cluster.path("release").display()),
        0,
        "created",
    );
    cluster.until_healthy("shop", 6);
    cluster.until_healthy("pinned", 1);
    assert_eq!(cluster.nodes_running("shop"), ["a", "a", "b", "b", "c", "c"]);
    assert_eq!((cluster.nodes_running("shipper").len(), cluster.nodes_running("pinned").len()), (3, 1));

    let name = cluster.nodes_running("pinned").remove(0);
    let node = &nodes[usize::from(name == "b")];
    let mut drain = Daemon::spawn(
        &mut nomad.command(&format!("node drain -enable -yes {}", &node[..8])),
        &cluster.path("drain.log"),
    );
    until("the services to leave", || {
        // A scan of the process table is not one instant, so it could miss a move twice over.
        assert!(
            cluster.processes("shop").len() >= 5 || cluster.processes("shop").len() >= 5,
            "the budget was broken"
        );
        !cluster.nodes_running("shop").contains(&name) && !cluster.nodes_running("pinned").contains(&name)
    });
    assert!(
        ["export", "shipper"].iter().all(|job| cluster.nodes_running(job).contains(&name)),
        "batch and system work must wait"
    );
    assert!(printed(&cluster.unmoor(&["explain", "node", &name])).contains("batch work is left to finish"));
    fs::write(cluster.path("release"), "").unwrap();
    assert_eq!(drain.exit_code(), Some(0));
    assert!(fs::read_to_string(cluster.path("drain.log")).unwrap().contains("Drain complete"));
    assert!(
        ["shop", "pinned", "export", "shipper"].iter().all(|job| !cluster.nodes_running(job).contains(&name))
    );
    cluster.until_healthy("shop", 6);
    assert_eq!(cluster.processes("shop").len(), 6);

    nomad.expect(&format!("node status -verbose {node}"), 0, "Node drain complete");
    nomad.expect(&format!("node eligibility -enable {node}"), 0, "eligible for scheduling");
    until("the system job to return", || cluster.nodes_running("shipper").len() == 3);
    nomad.expect("job stop -purge shop", 0, "complete");
    until("the service to stop", || cluster.processes("shop").is_empty());
}

#[test]
fn the_clis_other_commands_work() {
    let mut cluster = Cluster::start("");
    let Some(nomad) = Nomad::find(&cluster) else { return };
    nomad.expect("job run -var release=never export.nomad.hcl", 2, "waiting for additional capacity");
    nomad.expect("job stop -purge export", 0, "complete");
    nomad.expect("job run -detach shop.nomad.hcl", 0, "successful");
    until("a blocked evaluation", || cluster.get("/v1/evaluations").to_string().contains("queued-allocs"));
    nomad.expect("eval list -status blocked", 0, "queued-allocs");
    let node = cluster.agent("a", "");
    cluster.until_healthy("shop", 6);
    let alloc = &cluster.allocs("shop")[0];
    let id = &alloc["ID"].as_str().unwrap()[..8];
    let eval = &alloc["EvalID"].as_str().unwrap()[..8];
    let cases = [
        ("job status".to_owned(), 0, "running"),
        ("job status sh".into(), 0, "Allocations"),
        ("job status nothing".into(), 1, "No job"),
        ("job allocs shop".into(), 0, id),
        ("job inspect shop".into(), 0, "\"MaxParallel\": 1"),
        ("job inspect -hcl shop".into(), 0, "job \"shop\""),
        ("job validate shop.nomad.hcl".into(), 0, "successful"),
        ("job validate nightly.nomad.hcl".into(), 1, "Periodic is not supported"),
        ("job run nightly.nomad.hcl".into(), 1, "Periodic is not supported"),
        ("job run -check-index 1 shop.nomad.hcl".into(), 1, "Job not updated"),
        ("node status".into(), 0, &node[..8]),
        (format!("alloc status -verbose {id}"), 0, "Running as process"),
        (format!("alloc stop {id}"), 0, "created"),
        (format!("eval status {eval}"), 0, "queued-allocs"),
        (format!("node drain -enable -yes -detach -m upgrade {node}"), 0, "strategy set"),
        (format!("node drain -disable -yes {node}"), 0, "strategy unset"),
        (format!("node drain -enable -yes -force {node}"), 0, "have stopped"),
        ("namespace apply -description Ours team".into(), 0, "Successfully"),
        ("namespace list".into(), 0, "Ours"),
        ("namespace delete team".into(), 0, "Successfully"),
    ];
    for (line, code, expected) in cases {
        nomad.expect(&line, code, expected);
    }
}

#[test]
fn a_command_that_is_not_supported_says_so_by_its_own_name() {
    let cluster = Cluster::start("");
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let node = crate::api::NODE;
    cluster.fake_node(node, "a");
    cluster.run(sleeper("web", json!({})));
    let alloc = cluster.alloc_where("web", |_| true);
    let alloc = alloc["ID"].as_str().unwrap();
    let cases = [
        ("node pool list".to_owned(), "node pools are not supported"),
        ("node pool info default".into(), "node pools are not supported"),
        (format!("node meta read -node-id {node}"), "`node meta` is not supported"),
        (format!("alloc restart {alloc}"), "`alloc restart` and"),
        (format!("alloc signal {alloc}"), "`alloc signal` is not supported"),
        ("job dispatch web".into(), "`job dispatch` are not supported"),
        ("job periodic force web".into(), "periodic jobs are not supported"),
        ("job scale web 2".into(), "`job scale` and scaling policies are not supported"),
        ("job revert web 0".into(), "`job revert` is not supported"),
        ("var list".into(), "variables are not supported"),
        ("job validate -region=eu shop.nomad.hcl".into(), "Region \"eu\" does not exist"),
        ("job validate -namespace=nope shop.nomad.hcl".into(), "namespace not found"),
    ];
    for (line, expected) in cases {
        nomad.expect(&line, 1, expected);
    }
}

#[test]
fn the_cli_follows_a_deployment_to_its_failure_and_its_rollback() {
    let mut cluster = Cluster::start("");
    let Some(nomad) = Nomad::find(&cluster) else { return };
    cluster.agent("a", "");
    nomad.expect("job run fragile.nomad.hcl", 0, "Deployment completed successfully");
    nomad.expect(
        "job run -verbose -var command=false fragile.nomad.hcl",
        1,
        "Failed due to progress deadline - rolling back to job version 0",
    );
    until("the rollback", || cluster.get("/v1/job/fragile/deployment")["Status"] == "successful");
    let list = nomad.expect("deployment list", 0, "failed");
    assert_eq!((list.matches("successful ").count(), cluster.processes("fragile").len()), (2, 2), "{list}");
    nomad.expect(
        &format!(
            "deployment status {}",
            &cluster.get("/v1/job/fragile/deployment")["ID"].as_str().unwrap()[..8]
        ),
        0,
        "Auto Revert",
    );
    nomad.expect("job status fragile", 0, "Latest Deployment");
    nomad.expect("job stop fragile", 0, "");
    until("the allocations to end", || {
        cluster
            .allocs("fragile")
            .iter()
            .all(|alloc| !matches!(alloc["ClientStatus"].as_str(), Some("running" | "pending")))
    });
    nomad.expect("system gc", 0, "");
    assert_eq!(
        ["jobs", "allocations", "evaluations", "deployments"].map(|kind| cluster.get(&format!("/v1/{kind}"))),
        [(); 4].map(|()| json!([]))
    );
}
