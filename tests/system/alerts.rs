//! The metrics that alerts go by, the rules in `config/`, and the dashboard.

use std::{collections::BTreeSet, process::Command};

use regex::Regex;

use crate::{
    nomad_fleet::Fleet,
    support::*,
    synthetic_node::{SyntheticNode, writer_job},
    webhook::Webhook,
};

const ALERTS: &str = include_str!("../../config/alerts.yml");
const ALERT_TESTS: &str = include_str!("../../config/alerts.test.yml");
const DASHBOARD: &str = include_str!("../../config/grafana-dashboard.json");

fn scrape(cluster: &Cluster, address: &str) -> String {
    let (status, page) = cluster.send(cluster.http.get(format!("http://{address}/v1/metrics")));
    assert_eq!(status, 200, "{page}");
    page
}

fn has(page: &str, series: &str) -> bool {
    page.contains(&format!("\nunmoor_{series}\n"))
}

/// Waits for a scrape that has all of these series.
#[track_caller]
fn until_scraped(cluster: &Cluster, address: &str, series: &[&str]) -> String {
    eventually(&format!("{series:?}"), || {
        let page = scrape(cluster, address);
        series.iter().all(|series| has(&page, series)).then_some(page)
    })
}

fn captures<'t>(pattern: &str, text: &'t str) -> BTreeSet<&'t str> {
    Regex::new(pattern).unwrap().captures_iter(text).map(|found| found.get(1).unwrap().as_str()).collect()
}

#[track_caller]
fn check_names_exist(page: &str) {
    let exported = captures(r"# TYPE (\w+)", page);
    for file in [ALERTS, DASHBOARD] {
        let named = captures(r"\b(unmoor_\w+?)(?:_bucket)?\b", file);
        assert!(named.len() > 20, "{named:?}");
        assert_eq!(named.difference(&exported).collect::<Vec<_>>(), [""; 0].each_ref());
    }
}

#[track_caller]
fn passes(command: &mut Command) {
    let output = command.output().expect("promtool is missing; scripts/test installs it");
    assert!(output.status.success(), "{}", printed(&output));
}

#[test]
fn every_alert_fires_once_and_only_when_it_should_by_promtool() {
    assert_eq!(captures(r"alert: (\w+)", ALERTS), captures(r"alertname: (\w+)", ALERT_TESTS));
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/config/alerts.test.yml");
    passes(Command::new("promtool").args(["test", "rules", tests]));
}

#[test]
fn the_dashboards_queries_parse_by_promtool() {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let queries = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten();
    let queries = queries.map(|target| target["expr"].as_str().unwrap().replace("$__rate_interval", "5m"));
    let rules: Vec<Value> =
        queries.enumerate().map(|(n, query)| json!({ "record": format!("q{n}"), "expr": query })).collect();
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({ "groups": [{ "name": "dashboard", "rules": rules }] }).to_string()).unwrap();
    passes(Command::new("promtool").args(["check", "rules"]).arg(file.path()));
}

#[test]
fn a_scrape_with_an_odd_name_is_valid_by_promtool() {
    let cluster = Cluster::start("");
    cluster.run(sleeper("a\"b\\c}", json!({ "Name": "g" })));
    let down = r#"group_healthy{namespace="default",job_id="a\"b\\c}",task_group="g"} 0"#;
    fs::write(cluster.path("scrape"), until_scraped(&cluster, &cluster.address, &[down])).unwrap();
    passes(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(fs::File::open(cluster.path("scrape")).unwrap()),
    );
}

#[test]
fn every_metric_that_the_alerts_and_the_dashboard_name_exists() {
    let cluster = Cluster::start("");
    let well = ["has_leader 1", "view_current 1", "feed_lost 0", "actor_running{actor=\"scheduler\"} 1"];
    check_names_exist(&until_scraped(&cluster, &cluster.address, &well));
}

#[test]
fn a_service_is_counted_for_every_token_and_named_only_to_those_that_may_read_it() {
    let mut cluster = Cluster::start("[acl]\nenabled = true");
    let root = cluster.put("/v1/acl/bootstrap", json!({}));
    cluster.use_token(root["SecretID"].as_str().unwrap());
    cluster.put("/v1/namespace/team", json!({}));
    cluster.put("/v1/jobs", sleeper("hush", json!({})));
    cluster.put("/v1/jobs?namespace=team", sleeper("web", json!({ "Name": "g" })));
    let rules = "agent { policy = \"read\" }\nnamespace \"team\" { policy = \"read\" }";
    cluster.put("/v1/acl/policy/team", json!({ "Rules": rules }));
    let member = cluster.put("/v1/acl/token", json!({ "Policies": ["team"] }));
    assert!(scrape(&cluster, &cluster.address).contains("hush"));

    cluster.use_token(member["SecretID"].as_str().unwrap());
    let page = scrape(&cluster, &cluster.address);
    assert!(has(&page, "service_groups{state=\"down\"} 2"), "{page}");
    assert!(has(&page, "group_healthy{namespace=\"team\",job_id=\"web\",task_group=\"g\"} 0"), "{page}");
    assert!(!page.contains("hush"), "{page}");
}

#[test]
fn a_failed_step_and_a_closed_gate_show_until_their_rolls_end() {
    let cluster = Cluster::start("[hooks.bad]\ncommand = ['false']\n[hooks.good]\ncommand = ['true']");
    let _nodes = ["a", "b", "c"].map(|name| SyntheticNode::start(&cluster, name, json!({})));
    let start = |args: &[&str]| {
        let started = cluster.json(&[&["drain", "--detach"], args].concat());
        started["FleetDrain"].as_str().unwrap().to_owned()
    };
    let paused = start(&["a", "--hook", "bad"]);
    let gated = start(&["b", "--hook", "good", "--gate", "bad"]);
    let failing = [
        "hook_failing{hook=\"bad\",purpose=\"step\"} 1",
        "hook_failing{hook=\"bad\",purpose=\"gate\"} 1",
        &format!("fleet_drain_paused{{fleet_drain=\"{paused}\"}} 1"),
    ];
    until_scraped(&cluster, &cluster.address, &failing);
    for roll in [paused, gated] {
        cluster.expect(&["fleet", "cancel", &roll], 0, "");
    }
    let page = until_scraped(&cluster, &cluster.address, &["fleet_drains{state=\"paused\"} 0"]);
    assert!(!page.contains("hook_failing{") && !page.contains("fleet_drain_paused{"), "{page}");
}

#[test]
fn a_rule_shows_as_held_once_its_roll_is_cancelled() {
    let cluster = Cluster::start(
        "[hooks.bad]\ncommand = ['false']\n[rules.patch]\nselector = 'meta.old=yes'\nhook = 'bad'",
    );
    let _old = SyntheticNode::start(&cluster, "a", json!({ "Meta": { "old": "yes" } }));
    let _new = SyntheticNode::start(&cluster, "b", json!({}));
    let page = until_scraped(&cluster, &cluster.address, &["fleet_drains{state=\"paused\"} 1"]);
    let roll = captures("fleet_drain=\"([^\"]+)", &page).pop_first().unwrap();
    cluster.expect(&["fleet", "cancel", roll], 0, "");
    until_scraped(&cluster, &cluster.address, &["rule_held{rule=\"patch\"} 1"]);
}

#[test]
fn a_failing_fence_shows_with_the_service_that_it_keeps_down_and_the_webhook_that_cannot_say_so() {
    let webhook = Webhook::start();
    webhook.answer(500);
    let fencing =
        "[volumes.lost]\ndetach_fences = false\n[hooks.bad]\ncommand = ['false']\n[fencing]\nhook = 'bad'";
    let cluster = Cluster::start(&format!("{QUICK_HEARTBEATS}{fencing}\n{}", webhook.config()));
    let _controller = SyntheticNode::controller(&cluster);
    let first = SyntheticNode::with_disks(&cluster, "a", "i-a");
    cluster.run(writer_job(json!({})));
    until_scraped(&cluster, &cluster.address, &["service_groups{state=\"healthy\"} 1"]);
    let _second = SyntheticNode::with_disks(&cluster, "b", "i-b");
    drop(first);
    let failing = [
        "service_groups{state=\"down\"} 1",
        "hook_failing{hook=\"bad\",purpose=\"fence\"} 1",
        "fences_waiting{reason=\"fence-failed\"} 1",
        "webhook_failing 1",
    ];
    until_scraped(&cluster, &cluster.address, &failing);
}

#[test]
fn attached_servers_name_services_and_report_the_loss_of_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    fleet.add_node("a", 2);
    fleet.run("web", "service", 2, json!({}));
    fleet.cluster.put("/v1/jobs", sleeper("big", json!({ "Name": "g", "Count": 3 })));
    let addresses = [4700, 4701].map(|port| format!("{}:{port}", fleet.cluster.host()));
    fleet.configure("attached", "");
    let _servers = addresses.each_ref().map(|address| {
        let server =
            fleet.cluster.background(address, &["server", "--listen", address, "--config", "attached.toml"]);
        fleet.until_logged(address, "attached to Nomad");
        server
    });
    let down = "group_healthy{namespace=\"default\",job_id=\"big\",task_group=\"g\"} 0";
    let expected =
        [down, "service_groups{state=\"healthy\"} 1", "view_current 1", "has_leader 1", "feed_lost 0"];
    for address in &addresses {
        check_names_exist(&until_scraped(&fleet.cluster, address, &expected));
    }
    until("one leader", || {
        addresses.iter().filter(|address| has(&scrape(&fleet.cluster, address), "leader 1")).count() == 1
    });
    let stranger = reqwest::blocking::Client::builder().no_proxy().build().unwrap();
    let as_stranger =
        |cluster: &Cluster| cluster.send(stranger.get(format!("http://{}/v1/metrics", addresses[0])));
    assert_eq!(as_stranger(&fleet.cluster).0, 403);

    let _watch = fleet.cluster.background("watch", &["status", "--watch"]);
    fleet.until_logged("watch", "big.g has 0 of 3 allocations healthy");

    fleet.cluster.server = None;
    let page = eventually("the lost feed", || {
        Some(as_stranger(&fleet.cluster).1).filter(|page| has(page, "feed_lost 1"))
    });
    assert!(has(&page, "view_current 0") && !page.contains("big"), "{page}");
    fleet.until_logged("watch", "Nomad cannot be followed");
}
