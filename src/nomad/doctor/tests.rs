//! Nomad clusters in states that are slow or hard to bring about in a real one.

use serde_json::{Value, from_value, json};

use super::*;

const NOW: Timestamp = Timestamp::from_nanos(1_000_000_000_000_000_000);
const HOUR_AGO: i64 = NOW.as_nanos() - 3_600_000_000_000;

fn id(number: u8) -> String {
    format!("{number:08}-0000-4000-8000-000000000000")
}

fn with(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

fn node(number: u8, changes: Value) -> Value {
    let node = json!({
        "ID": id(number), "Name": format!("n{number}"), "Status": "ready", "Datacenter": "dc1", "NodePool": "default",
        "SchedulingEligibility": "eligible", "Drivers": { "docker": { "Healthy": true } },
        "NodeResources": { "Cpu": { "CpuShares": 1000 }, "Memory": { "MemoryMB": 1000 } },
    });
    with(node, changes)
}

fn draining(status: &str) -> Value {
    node(
        1,
        json!({ "Status": status, "DrainStrategy": { "StartedAt": unmoor_state::model::TimeOfDay(HOUR_AGO).to_string() } }),
    )
}

fn alloc(index: u8, on: u8, changes: Value) -> Value {
    let alloc = json!({
        "ID": id(10 + index), "Name": format!("db.main[{index}]"), "Namespace": "default", "JobID": "db", "JobType": "service",
        "TaskGroup": "main", "NodeID": id(on), "NodeName": format!("n{on}"), "DesiredStatus": "run", "ClientStatus": "running",
        "DeploymentStatus": { "Healthy": true }, "ModifyTime": HOUR_AGO,
    });
    with(alloc, changes)
}

fn survey(nodes: Vec<Value>, allocs: Vec<Value>, group_changes: Value) -> Survey {
    let group =
        json!({ "Name": "main", "Count": allocs.len(), "Tasks": [{ "Name": "main", "Driver": "docker" }] });
    let job = json!({ "ID": "db", "Namespace": "default", "Type": "service", "NodePool": "default", "TaskGroups": [with(group, group_changes)] });
    Survey {
        nodes: Some(
            nodes
                .into_iter()
                .map(|node| (node["ID"].as_str().unwrap().into(), from_value(node).unwrap()))
                .collect(),
        ),
        allocs: from_value(allocs.into()).unwrap(),
        jobs: vec![from_value(job).unwrap()],
        visibility: reader::Visibility::Full,
        ..Survey::default()
    }
}

fn findings(survey: &Survey, drain: Option<&Drain>) -> Vec<String> {
    let (mut findings, forecast) = of_nomad(survey, drain, NOW).unwrap();
    findings.extend(forecast.iter().flat_map(drains::predicted_problems));
    findings
        .iter()
        .map(|it| {
            format!(
                "{:?} {}: {} => {}",
                it.severity,
                it.code,
                it.text,
                it.fix.as_deref().or(it.see.as_deref()).unwrap_or_default()
            )
        })
        .collect()
}

#[track_caller]
fn assert_first(found: &[String], expected: &[&str]) {
    assert_eq!(found.is_empty(), expected.is_empty(), "{found:?}");
    assert!(expected.iter().all(|part| found[0].contains(part)), "{found:?}");
}

#[test]
fn an_open_drain_is_traced_to_its_cause() {
    let ended = |at: i64| json!({ "ClientStatus": "complete", "ModifyTime": at });
    let starting = |at: i64| json!({ "ClientStatus": "pending", "DeploymentStatus": null, "ModifyTime": at });
    let cases: [(&str, Vec<Value>, &[&str]); 6] = [
        ("ready", vec![alloc(0, 1, ended(HOUR_AGO))], &["Stuck drain-hung", "=> nomad node drain -enable"]),
        ("ready", vec![alloc(0, 1, ended(NOW.as_nanos()))], &["Busy drain-hung"]),
        (
            "disconnected",
            vec![alloc(0, 1, json!({ "ClientStatus": "unknown" }))],
            &["Busy drain-node-silent"],
        ),
        (
            "down",
            vec![alloc(0, 1, json!({}))],
            &["Stuck drain-node-silent", "only if the machine is off", "-force"],
        ),
        (
            "ready",
            vec![alloc(0, 1, json!({})), alloc(1, 2, starting(NOW.as_nanos()))],
            &["Busy drain", "db.main[1]"],
        ),
        (
            "ready",
            vec![alloc(0, 1, json!({})), alloc(1, 2, starting(HOUR_AGO))],
            &["Stuck drain", "=> nomad alloc status"],
        ),
    ];
    for (status, allocs, expected) in cases {
        assert_first(
            &findings(&survey(vec![draining(status), node(2, json!({}))], allocs, json!({})), None),
            expected,
        );
    }
    let partial = Survey {
        visibility: reader::Visibility::Partial,
        ..survey(vec![draining("ready")], vec![], json!({}))
    };
    assert_first(&findings(&partial, None), &["Busy drain:", "this token"]);
}

#[test]
fn a_claim_is_stale_only_if_nobody_can_be_using_it() {
    let cases: [(Option<Value>, &[&str]); 5] = [
        (Some(alloc(0, 1, json!({}))), &[]),
        (
            Some(alloc(0, 1, json!({ "ClientStatus": "failed" }))),
            &["Stuck claim-alloc-ended", "=> unmoor doctor --fix"],
        ),
        (Some(alloc(0, 2, json!({}))), &["claim-node-down", "=> unmoor fence 00000002"]),
        (Some(alloc(0, 3, json!({}))), &["claim-node-missing"]),
        (None, &["claim-alloc-missing"]),
    ];
    for (holder, expected) in cases {
        let volume = json!({ "ID": "a b", "Namespace": "default", "WriteAllocs": { id(10): null }, "Allocations": holder.map(|it| [it]) });
        let nodes = vec![node(1, json!({})), node(2, json!({ "Status": "down" }))];
        let mut survey =
            Survey { claimed: vec![from_value(volume).unwrap()], ..survey(nodes, vec![], json!({})) };
        assert_first(&findings(&survey, None), expected);
        survey.nodes = None;
        assert!(
            findings(&survey, None).iter().all(|line| !line.contains("claim-node")),
            "a hidden node is not a missing one"
        );
    }
}

#[test]
fn a_drain_that_waits_for_a_stale_claim_gets_that_claims_fix() {
    let allocs = vec![
        alloc(0, 1, json!({})),
        alloc(1, 2, json!({ "ClientStatus": "pending", "DeploymentStatus": null })),
    ];
    let mounts = json!({ "CSINodePlugins": { "disks": { "Healthy": true } } });
    let group = json!({ "Volumes": { "v": { "Type": "csi", "Source": "data", "PerAlloc": true } } });
    let holder = alloc(9, 1, json!({ "ClientStatus": "complete" }));
    let volume = json!({ "ID": "data[1]", "Namespace": "default", "PluginID": "disks", "WriteAllocs": { id(19): null }, "Allocations": [holder] });
    let survey = Survey {
        volumes: vec![from_value(volume.clone()).unwrap()],
        claimed: vec![from_value(volume).unwrap()],
        plugins: vec![from_value(json!({ "ID": "disks", "NodesHealthy": 1 })).unwrap()],
        ..survey(vec![draining("ready"), node(2, mounts)], allocs, group)
    };
    assert_first(
        &findings(&survey, None),
        &["Stuck drain:", "db.main[1]", "volume data[1] is held", "=> unmoor doctor --fix"],
    );
}

#[test]
fn a_forecast_minds_pools_drivers_and_host_volumes() {
    let host_volume = json!({ "Volumes": { "v": { "Type": "host", "Source": "certs" } } });
    let cases: [(Value, Value, &[&str]); 6] = [
        (json!({}), json!({}), &[]),
        (json!({ "NodePool": "gpu" }), json!({}), &["would-lose", "nomad.pool"]),
        (json!({ "Drivers": null }), json!({}), &["would-lose", "driver.docker"]),
        (json!({}), host_volume.clone(), &["would-lose", "volume.certs"]),
        (json!({ "HostVolumes": { "certs": {} } }), host_volume, &[]),
        (json!({}), json!({ "Migrate": { "MaxParallel": 2 } }), &["would-interrupt"]),
    ];
    for (other, group, expected) in cases {
        let survey = survey(
            vec![node(1, json!({})), node(2, other)],
            vec![alloc(0, 1, json!({})), alloc(1, 1, json!({}))],
            group,
        );
        assert_first(
            &findings(&survey, Some(&Drain { deadline: Some(DEFAULT_DEADLINE), ..Drain::nodes(["n1"]) })),
            expected,
        );
    }
}
