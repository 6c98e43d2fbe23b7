//! What the engine is told of Nomad's objects.

use std::sync::Arc;

use serde_json::{Value, from_value, json};
use unmoor_state::model::{JobKey, VolumeKey};

use super::{Job, View, job::group_id, volume_id};
use crate::api::attach::{Allocation, Attachment, Group, Observation, Phase};

fn job(kind: &str, group: Value) -> Arc<Job> {
    let json = json!({ "ID": "web", "Namespace": "default", "Type": kind, "TaskGroups": [group] });
    Arc::new(Job::parse(json).unwrap())
}

fn web() -> String {
    group_id(&JobKey::new("default", "web"), "main")
}

#[test]
fn only_a_sole_writer_that_may_still_run_calls_for_a_fence() {
    let cases = [
        ("single-node-writer", "WriteAllocs", "lost", false),
        ("single-node-writer", "WriteAllocs", "unknown", false),
        ("single-node-writer", "WriteAllocs", "complete", true),
        ("multi-node-multi-writer", "WriteAllocs", "lost", true),
        ("multi-node-single-writer", "ReadAllocs", "lost", true),
    ];
    let key = VolumeKey::new("default", "data");
    for case @ (mode, claims, status, is_shared) in cases {
        let alloc = json!({ "ID": "x", "NodeID": "a", "ClientStatus": status });
        let volume = json!({ "AccessMode": mode, claims: { "x": null }, "Allocations": [alloc] });
        let mut view = View::default();
        view.volumes.insert(key.clone(), from_value(volume).unwrap());
        let expected = Attachment::new(volume_id(&key), "a", "x").shared(is_shared);
        assert_eq!(view.observe_attachments(&key)["a"], expected.into(), "{case:?}");
    }
}

#[test]
fn only_what_surely_serves_is_healthy_and_only_what_surely_ended_is_gone() {
    let restarting = json!({ "main": { "State": "pending", "Restarts": 1 } });
    let awaits_the_stop = json!({ "cleanup": { "State": "pending" }, "setup": { "State": "dead" } });
    let cases = [
        ("ready", json!({}), Some((Phase::Running, Some(true)))),
        ("ready", json!({ "TaskStates": awaits_the_stop }), Some((Phase::Running, Some(true)))),
        ("ready", json!({ "TaskStates": restarting }), Some((Phase::Running, None))),
        (
            "ready",
            json!({ "TaskStates": { "main": { "State": "hibernating" } } }),
            Some((Phase::Running, None)),
        ),
        ("ready", json!({ "DeploymentStatus": null }), Some((Phase::Running, None))),
        ("ready", json!({ "DeploymentStatus": { "Healthy": false } }), Some((Phase::Running, Some(false)))),
        (
            "ready",
            json!({ "DeploymentStatus": { "Healthy": true, "Canary": true } }),
            Some((Phase::Running, None)),
        ),
        ("ready", json!({ "ClientStatus": "pending" }), Some((Phase::Starting, None))),
        ("ready", json!({ "ClientStatus": "hibernating" }), Some((Phase::Running, None))),
        ("ready", json!({ "DesiredStatus": "hibernate" }), Some((Phase::Running, None))),
        ("ready", json!({ "DesiredStatus": "evict" }), Some((Phase::Stopping, None))),
        ("ready", json!({ "DesiredTransition": { "Migrate": true } }), Some((Phase::Stopping, Some(true)))),
        ("disconnected", json!({}), Some((Phase::Running, None))),
        ("hibernating", json!({}), Some((Phase::Running, None))),
        ("ready", json!({ "ClientStatus": "failed" }), None),
    ];
    for (node_status, changes, expected) in cases {
        let mut alloc = json!({
            "ID": "a", "Namespace": "default", "JobID": "web", "TaskGroup": "main", "NodeID": "n",
            "DesiredStatus": "run", "ClientStatus": "running", "DeploymentStatus": { "Healthy": true }, "New": 1,
        });
        alloc.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let mut view = View::default();
        view.nodes.insert("n".into(), from_value(json!({ "ID": "n", "Status": node_status })).unwrap());
        view.put_job(job("service", json!({ "Name": "main" })));
        view.put_alloc(from_value(alloc).unwrap());
        let expected = match expected {
            Some((phase, healthy)) => Allocation::new("a", web(), "n").phase(phase).healthy(healthy).into(),
            None => Observation::allocation_gone("a"),
        };
        assert_eq!(view.observe_alloc("a"), expected, "{node_status} {changes}");
    }
}

#[test]
fn a_group_gets_its_budget_its_order_and_its_way_of_moving() {
    let start_first = json!({ "unmoor.migrate": "start-first" });
    let disk = json!({ "data": { "Type": "csi", "AccessMode": "single-node-writer" } });
    let plugin = json!([{ "CSIPluginConfig": { "ID": "disks" } }]);
    let service = || Group::service(web(), 3);
    let cases = [
        ("service", json!({ "Migrate": { "MaxParallel": 2 } }), service().max_parallel(2)),
        ("service", json!({ "Meta": start_first }), service().start_first()),
        ("service", json!({ "Meta": start_first, "Volumes": disk }), service()),
        ("service", json!({ "Meta": { "unmoor.drain_order": "2" } }), service().drain_order(2)),
        ("system", json!({ "Tasks": plugin }), Group::system(web()).drain_order(254)),
        ("sysbatch", json!({}), Group::system(web())),
        ("batch", json!({}), Group::batch(web()).drain_order(255)),
    ];
    for (kind, mut group, expected) in cases {
        group["Name"] = "main".into();
        let job = job(kind, group);
        assert_eq!(job.engine_group(job.group("main").unwrap(), 3), expected);
    }
}
