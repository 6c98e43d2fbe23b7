//! A request acts only on the node that was meant, and a detach that is refused leaves nothing behind.

use crate::{disks::*, nomad_cli::Nomad, support::*};

const ONE_WRITER: &str = "single-node-writer";
const OTHER: &str = "db000000-0000-4000-8000-000000000001";
const THIRD: &str = "cccccccc-0000-4000-8000-000000000001";

/// The node `web-1` is down and holds a claim that only an operator may release. Returns its ID too.
fn with_lost_holder() -> (Cluster, String) {
    let volumes = "[volumes]\ncall_timeout = '3s'\n[volumes.lost]\nrelease = 'manual'";
    let mut cluster = Cluster::start(&format!("{QUICK_HEARTBEATS}{volumes}"));
    let holder = cluster.storage_node("web-1", &[]);
    cluster.create_volume("data", ONE_WRITER, json!({}));
    cluster.run(writer("db", ONE_WRITER, json!({})));
    until("the writer", || cluster.journal("data") == ["web-1"]);
    cluster.power_off("web-1");
    cluster.until_status(&holder, "down");
    (cluster, holder)
}

fn detach(cluster: &Cluster, node: &str) -> (u16, String) {
    cluster.send(cluster.request("DELETE", &format!("/v1/volume/csi/data/detach?node={node}")))
}

/// The code of what the lost node's claim waits for.
fn claim_wait(cluster: &Cluster, holder: &str) -> Value {
    let explained = cluster.get(&format!("/v1/unmoor/explain/node/{holder}"));
    let claim = explained["Waits"].as_array().unwrap().iter().find(|wait| wait["Kind"] == "claim");
    claim.map_or(Value::Null, |claim| claim["Code"].clone())
}

#[test]
fn a_detach_acts_only_on_the_node_that_was_meant() {
    let (mut cluster, holder) = with_lost_holder();
    let Some(nomad) = Nomad::find(&cluster) else { return };
    cluster.storage_node("b", &[]);
    let manual = claim_wait(&cluster, &holder);

    // The server gets "web-1" each time.
    nomad.expect("volume detach data web-12", 1, "404 (node not found");
    cluster.fake_node(THIRD, "web-12");
    let refusal = nomad.expect("volume detach data web-12", 1, "ambiguous");
    assert!(refusal.contains(&format!("{holder} (web-1, down)")) && refusal.contains(THIRD), "{refusal}");

    assert_eq!(detach(&cluster, "nowhere").0, 404);
    assert_eq!(detach(&cluster, &holder[..4]).0, 400);
    for idle in ["b", "web-12", THIRD, OTHER] {
        assert_eq!(detach(&cluster, idle), (200, r#"{"Detached":false}"#.into()), "{idle}");
    }
    assert_eq!(claim_wait(&cluster, &holder), manual);
    assert_eq!(cluster.count_calls("ControllerUnpublish"), 0);

    nomad.expect(&format!("volume detach data {}", &holder[..8]), 0, "");
    until("the next writer", || cluster.journal("data") == ["web-1", "b"]);
}

#[test]
fn a_detach_that_gets_a_409_leaves_no_approval_behind() {
    let (mut cluster, holder) = with_lost_holder();
    let manual = claim_wait(&cluster, &holder);
    let (status, text) = detach(&cluster, &holder);
    assert!(status == 409 && text.contains("controller"), "{status} {text}");
    cluster.storage_node("b", &[]);
    assert_eq!(claim_wait(&cluster, &holder), manual);

    cluster.fault("ControllerUnpublishVolume", "PERMISSION_DENIED not now");
    let (status, text) = detach(&cluster, &holder);
    assert!(status == 409 && text.contains("not now"), "{status} {text}");
    cluster.fault("ControllerUnpublishVolume", "");
    cluster.put("/v1/system/gc", json!({}));
    assert_eq!(claim_wait(&cluster, &holder), manual);
    assert_eq!(cluster.journal("data"), ["web-1"]);

    assert_eq!(detach(&cluster, &holder).0, 200);
    until("the next writer", || cluster.journal("data") == ["web-1", "b"]);
}

#[test]
fn a_detach_that_times_out_is_withdrawn_unless_it_says_that_it_goes_on() {
    let (mut cluster, holder) = with_lost_holder();
    cluster.storage_node("b", &[]);
    cluster.fault("ControllerUnpublishVolume", "60s");
    // Which answer comes depends on whether a retry is out when the request's time is up.
    let (status, text) = detach(&cluster, &holder);
    let is_withdrawn = claim_wait(&cluster, &holder) == "claim-manual";
    assert_eq!(status, if is_withdrawn { 409 } else { 503 }, "{text}");
    assert_eq!(text.contains("goes on, but has not finished"), !is_withdrawn, "{text}");
}

#[test]
fn a_name_is_not_taken_for_the_start_of_another_nodes_id() {
    let cluster = Cluster::start("");
    cluster.fake_node(OTHER, "cache");
    cluster.fake_node(THIRD, "db1");
    for action in ["drain", "eligibility", "evaluate", "purge"] {
        let (status, text) = cluster.send(cluster.request("PUT", &format!("/v1/node/db-0/{action}")));
        assert!(status == 400 && text.contains("at least 8 digits"), "{action}: {text}");
    }
    let Some(nomad) = Nomad::find(&cluster) else { return };
    nomad.expect("node drain -enable -yes -detach db1", 1, &format!("{THIRD} (db1, "));
    assert_eq!(cluster.get(&format!("/v1/node/{OTHER}"))["SchedulingEligibility"], "eligible");
    nomad.expect("node drain -enable -yes -detach db00", 0, "strategy set");
}

#[test]
fn a_name_shared_with_a_down_node_gives_each_ones_id_and_state() {
    let cluster = Cluster::start("");
    cluster.fake_node(OTHER, "twin");
    cluster.expect(&["fence", OTHER], 0, "");
    cluster.fake_node(THIRD, "twin");
    cluster.ok(cluster.as_node("PUT", THIRD, "heartbeat"));
    for command in [&["fence", "twin"][..], &["drain", "twin"], &["explain", "node", "twin"]] {
        let text = printed(&cluster.unmoor(command));
        assert!(text.contains(&format!("{THIRD} (twin, ready), {OTHER} (twin, down)")), "{text}");
    }
}

#[test]
fn a_printed_command_keeps_a_name_that_starts_with_a_dash_as_an_argument() {
    let mut cluster = Cluster::start(&format!("{QUICK_HEARTBEATS}[volumes.lost]\nrelease = 'manual'"));
    let Some(nomad) = Nomad::find(&cluster) else { return };
    let holder = cluster.storage_node("a", &[]);
    cluster.put("/v1/namespace/-team", json!({}));
    cluster.create_volume("--force", ONE_WRITER, json!({ "Namespace": "-team" }));
    let mut request = writer("-db", ONE_WRITER, json!({ "Volumes": { "data": { "Source": "--force" } } }));
    request["Job"]["Namespace"] = json!("-team");
    cluster.run(request);
    let path = "/v1/unmoor/explain/volume/--force?namespace=-team";
    until("the writer", || !cluster.processes("-db").is_empty());
    cluster.power_off("a");
    cluster.until_status(&holder, "down");
    cluster.storage_node("b", &[]);

    cluster.expect(&["explain", "job", "--namespace=-team", "--", "-db"], 0, "-db.main[0]");
    cluster.expect(&["volume", "release", "--namespace=-team", "--", "--force"], 1, "-db.main[0]");
    let fix = eventually("the fix", || cluster.get(path)["Waits"][0]["Fix"].as_str().map(String::from));
    assert_eq!(fix, format!("nomad volume detach -namespace=-team -- --force {}", &holder[..8]));
    nomad.expect(fix.trim_start_matches("nomad "), 0, "");
    until("the next writer", || cluster.nodes_running("-db") == ["b"]);
}
