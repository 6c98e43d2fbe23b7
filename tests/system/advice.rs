//! A printed fix ends its wait when it is run as printed.

use std::{env, path::Path, process::Command, sync::atomic::Ordering::SeqCst};

use crate::{
    support::*,
    synthetic_node::{SyntheticNode, writer_job},
};

const HEARTBEATS: &str = "[heartbeat]\nmin_ttl = \"2s\"\ngrace = \"1s\"\n";
const HOUR: u64 = 3600 * SECOND;

/// The wait with that code, at any depth, among the reasons or findings.
fn find(list: &Value, code: &str) -> Option<Value> {
    list.as_array()?
        .iter()
        .find_map(|it| if it["Code"] == code { Some(it.clone()) } else { find(&it["Because"], code) })
}

/// `subject` is such as `job/web`, or `status`.
fn wait_of(cluster: &Cluster, subject: &str, code: &str) -> Option<Value> {
    if subject == "status" {
        return find(&cluster.get("/v1/unmoor/status")["Troubles"], code);
    }
    find(&cluster.get(&format!("/v1/unmoor/explain/{subject}"))["Waits"], code)
}

/// Waits for that reason, and has a shell run its fix. Returns the reason.
#[track_caller]
fn run_fix(cluster: &Cluster, subject: &str, code: &str) -> Value {
    let wait = eventually(code, || wait_of(cluster, subject, code));
    let fix = wait["Fix"].as_str().unwrap_or_else(|| panic!("no fix: {wait}"));
    let nomad = env::var("NOMAD_BIN").unwrap_or("nomad".into());
    let script = format!("nomad() {{ command \"$NOMAD\" \"$@\"; }}; {fix}");
    let path = format!("{}:{}", Path::new(UNMOOR).parent().unwrap().display(), env::var("PATH").unwrap());
    let mut shell = Command::new("sh");
    shell.args(["-c", &script]).env("PATH", path).env("NOMAD", nomad).env("NOMAD_ADDR", cluster.url());
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{fix}: {}", printed(&output));
    wait
}

#[track_caller]
fn fix_ends(cluster: &Cluster, subject: &str, code: &str) {
    run_fix(cluster, subject, code);
    until("the wait to end", || wait_of(cluster, subject, code).is_none());
}

/// A cluster that runs the job on the returned node, with a spare node beside it.
fn running(config: &str, job: Value) -> (Cluster, SyntheticNode, SyntheticNode) {
    let cluster = Cluster::start(config);
    let node = SyntheticNode::start(&cluster, "old", json!({}));
    cluster.run(job);
    cluster.alloc_where("web", |alloc| alloc["ClientStatus"] == "running");
    let spare = SyntheticNode::start(&cluster, "spare", json!({}));
    (cluster, node, spare)
}

#[test]
fn work_that_a_drain_leaves_running_is_stopped_with_the_nomad_cli() {
    let batch = job("web", "batch", vec![task("main", "sleep 600", json!({}))], json!({}));
    let pinned = sleeper("web", json!({ "Migrate": { "MaxParallel": 0 } }));
    for (code, job) in [("batch-running", batch), ("may-not-migrate", pinned)] {
        let (cluster, _old, _spare) = running("", job);
        cluster.expect(&["drain", "old", "--detach"], 0, "Draining");
        fix_ends(&cluster, "node/old", code);
    }
}

#[test]
fn failed_work_is_tried_again_with_the_nomad_cli() {
    let later = json!({ "Unlimited": true, "Delay": HOUR, "DelayFunction": "constant" });
    let never = json!({ "Unlimited": false, "Attempts": 0 });
    for (code, policy) in [("reschedule-delay", later), ("no-attempts-left", never)] {
        let (cluster, old, _spare) = running("", sleeper("web", json!({ "ReschedulePolicy": policy })));
        let failure = json!([{ "ID": cluster.allocs("web")[0]["ID"], "ClientStatus": "failed" }]);
        cluster.ok(cluster.as_node("PUT", &old.id, "allocations").json(&failure));
        fix_ends(&cluster, "job/web", code);
        cluster.until_healthy("web", 1);
    }
}

/// Runs each case on a thread of its own, since each waits for a heartbeat to expire.
fn side_by_side<Case: Send>(cases: impl IntoIterator<Item = Case>, test: impl Fn(Case) + Sync) {
    std::thread::scope(|scope| {
        for case in cases {
            scope.spawn(|| test(case));
        }
    });
}

#[test]
fn the_work_of_a_silent_node_is_replaced() {
    let brake = format!("{HEARTBEATS}[brake]\nmin_nodes = 1\nshare = 0.4\n");
    let slow_policy = json!({ "Unlimited": true, "Delay": HOUR, "DelayFunction": "constant" });
    let cases = [
        ("node-silent", HEARTBEATS, json!({ "Disconnect": { "LostAfter": HOUR, "Replace": false } })),
        ("self-fencing", HEARTBEATS, json!({ "Disconnect": { "StopOnClientAfter": HOUR } })),
        (
            "reschedule-delay",
            HEARTBEATS,
            json!({ "Disconnect": { "LostAfter": HOUR }, "ReschedulePolicy": slow_policy }),
        ),
        ("brake", &brake, json!({})),
    ];
    side_by_side(cases, |(code, config, group)| {
        let (cluster, old, _spare) = running(config, sleeper("web", group));
        drop(old);
        fix_ends(&cluster, "job/web", code);
        cluster.alloc_where("web", |alloc| alloc["NodeName"] == "spare");
    });
}

#[test]
fn work_whose_end_nobody_can_confirm_is_replaced() {
    let (cluster, old, _spare) =
        running(HEARTBEATS, sleeper("web", json!({ "Disconnect": { "Replace": false } })));
    let id = old.id.clone();
    drop(old);
    cluster.until_status(&id, "down");
    cluster.expect(&["drain", "old", "--detach"], 0, "Draining");
    fix_ends(&cluster, "job/web", "end-unconfirmed");
}

#[test]
fn the_countdown_of_a_purged_node_is_ended() {
    let (cluster, old, _spare) =
        running("", sleeper("web", json!({ "Disconnect": { "StopOnClientAfter": HOUR } })));
    let id = old.id.clone();
    drop(old);
    cluster.put(&format!("/v1/node/{id}/purge"), json!({}));
    fix_ends(&cluster, "job/web", "self-fencing");
}

struct Database {
    cluster: Cluster,
    controller: SyntheticNode,
    old: SyntheticNode,
}

fn database(config: &str, group_changes: Value) -> Database {
    let cluster = Cluster::start(&format!("{HEARTBEATS}{config}"));
    let controller = SyntheticNode::controller(&cluster);
    let old = SyntheticNode::with_disks(&cluster, "old", "machine-1");
    cluster.run(writer_job(group_changes));
    cluster.until_healthy("db", 1);
    Database { cluster, controller, old }
}

fn until_it_runs_on_the_spare(cluster: &Cluster) {
    cluster.alloc_where("db", |alloc| alloc["NodeName"] == "spare" && alloc["ClientStatus"] == "running");
}

#[test]
fn the_claim_of_a_silent_node_is_freed_with_unmoor_or_the_nomad_cli() {
    let cases = [
        ("claim-node-silent", "", json!({ "Disconnect": { "LostAfter": HOUR } })),
        ("claim-brake", "[brake]\nmin_nodes = 1\nshare = 0.3\n", json!({})),
        ("claim-delay", "[volumes.lost]\nafter = \"1h\"\n", json!({})),
        ("claim-manual", "[volumes.lost]\nrelease = \"manual\"\n", json!({})),
        ("claim-unfenced", "[volumes.lost]\ndetach_fences = false\n", json!({})),
    ];
    side_by_side(cases, |(code, config, group)| {
        let Database { cluster, controller: _controller, old } = database(config, group);
        let _spare = SyntheticNode::with_disks(&cluster, "spare", "machine-2");
        drop(old);
        fix_ends(&cluster, "volume/data", code);
        until_it_runs_on_the_spare(&cluster);
    });
}

#[test]
fn a_lost_node_whose_detach_keeps_failing_is_fenced_first_and_only_then_forced() {
    let Database { cluster, controller, old } = database("", json!({}));
    let _spare = SyntheticNode::with_disks(&cluster, "spare", "machine-2");
    controller.fails_to_detach.store(true, SeqCst);
    let fence = format!("unmoor fence {}", &old.id[..8]);
    drop(old);

    let claim = run_fix(&cluster, "volume/data", "call-failed");
    assert_eq!(claim["Fix"], fence);
    assert!(
        claim["Reason"].as_str().unwrap().contains("old is down and may still write, so power it off"),
        "{claim}"
    );
    until("the claim to be free", || {
        wait_of(&cluster, "volume/data", "call-failed").is_some_and(|wait| wait["ID"] != claim["ID"])
    });
    run_fix(&cluster, "volume/data", "call-failed");
    until_it_runs_on_the_spare(&cluster);
}

#[test]
fn a_lost_nodes_claim_is_freed_with_no_controller() {
    let Database { cluster, controller, old } = database("[brake]\nenabled = false\n", json!({}));
    drop((controller, old));
    until("the claim to wait for a controller", || {
        wait_of(&cluster, "volume/data", "no-controller").is_some()
    });
    let claim = run_fix(&cluster, "volume/data", "no-controller");
    until("the claim to be free", || {
        wait_of(&cluster, "volume/data", "no-controller").is_some_and(|wait| wait["ID"] != claim["ID"])
    });
}

#[test]
fn a_fleet_drain_that_would_break_a_budget_pauses_and_goes_on_once_the_service_is_mended() {
    let (cluster, _old, spare) = running("", sleeper("web", json!({ "Count": 4 })));
    cluster.until_healthy("web", 4);
    spare.is_broken.store(true, SeqCst);
    let arguments = ["drain", "old", "--max-nodes", "1", "--deadline", "2s"];
    cluster.expect(&arguments, 3, "its deadline would take web.main to 0 healthy, below its floor of 3");
    cluster.until_healthy("web", 3);

    spare.is_broken.store(false, SeqCst);
    let broken = cluster.alloc_where("web", |alloc| alloc["DeploymentStatus"]["Healthy"] == false);
    let mended = json!([{ "ID": broken["ID"], "ClientStatus": "running", "Healthy": true }]);
    cluster.ok(cluster.as_node("PUT", &spare.id, "allocations").json(&mended));
    until("the node to be empty", || {
        cluster.allocs("web").iter().filter(|it| it["NodeName"] == "spare").count() == 4
    });
    fix_ends(&cluster, "status", "fleet-paused");
}

#[test]
fn a_deadline_that_overrides_a_budget_says_so() {
    let said = "took web.main to 0 healthy, below its floor of 3";
    for extra in [&[][..], &["--max-nodes", "1", "--override-budgets"]] {
        let (cluster, _old, spare) = running("", sleeper("web", json!({ "Count": 4 })));
        cluster.until_healthy("web", 4);
        spare.is_broken.store(true, SeqCst);
        cluster.expect(&[&["drain", "old", "--deadline", "1s"], extra].concat(), 0, said);
    }
}

#[test]
fn a_fleet_drain_goes_on_without_a_node_that_never_comes_back() {
    let cluster = Cluster::start(HEARTBEATS);
    let node = SyntheticNode::start(&cluster, "old", json!({}));
    let id = node.id.clone();
    let fleet = cluster.put("/v1/unmoor/drain?node=old&step=true", json!({}))["FleetDrain"].clone();
    let step = format!("/v1/unmoor/fleet/{}/step/{id}", fleet.as_str().unwrap());
    until("the step", || {
        cluster.send(cluster.request("PUT", &step).json(&json!({ "Step": "Begun" }))).0 == 200
    });
    drop(node);
    cluster.until_status(&id, "down");
    cluster.put(&step, json!({ "Step": "Done" }));
    fix_ends(&cluster, "status", "fleet-node-away");
}

#[test]
fn a_task_that_exits_at_every_start_is_a_crash_loop_with_its_exit_code() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "");
    let restart = json!({ "Attempts": 1, "Interval": HOUR, "Delay": SECOND / 10, "Mode": "delay" });
    let group = json!({ "RestartPolicy": restart, "Update": { "MinHealthyTime": 10 * SECOND } });
    cluster.run(job("web", "service", vec![task("main", "exit 7", json!({}))], group));
    until("the second restart", || {
        wait_of(&cluster, "job/web", "crash-loop")
            .is_some_and(|wait| wait["Reason"].as_str().unwrap().contains("2 restarts"))
    });
    let status = cluster.expect(&["status"], 3, "CRITICAL");
    assert!(
        status.contains("crash loop")
            && status.contains("code 7")
            && status.contains("see: nomad alloc status"),
        "{status}"
    );
}
