//! Metrics, the event stream and the logs.

use std::io::{BufRead, BufReader};

use crate::support::*;

const NODE: &str = "11111111-0000-0000-0000-000000000000";

fn frames(request: reqwest::blocking::RequestBuilder) -> impl Iterator<Item = Value> {
    let lines = BufReader::new(request.send().unwrap().error_for_status().unwrap()).lines();
    lines
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap())
        .filter(|frame| frame["Events"].is_array())
}

fn events(request: reqwest::blocking::RequestBuilder) -> impl Iterator<Item = Value> {
    frames(request).flat_map(|frame| frame["Events"].as_array().unwrap().clone())
}

#[test]
fn a_stuck_drain_shows_in_the_metrics_and_the_log_with_its_reason() {
    let cluster = Cluster::start("[log]\nformat = 'json'");
    cluster.fake_node(NODE, "a");
    cluster.run(sleeper("web", json!({})));
    cluster.alloc_where("web", |_| true);
    cluster.put("/v1/node/a/drain", json!({ "DrainSpec": {} }));
    let (_, page) = cluster.send(cluster.request("GET", "/v1/metrics"));
    for line in [
        "drains{state=\"draining\"} 1",
        "drains_waiting{reason=\"no-room\"} 1",
        "nodes{status=\"down\"} 0",
        "records{kind=\"job\"} 1",
    ] {
        assert!(page.contains(&format!("\nunmoor_{line}\n")), "{line} in {page}");
    }
    let entry = eventually("a warning", || {
        let log = cluster.log("server");
        log.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .find(|entry| entry["level"] == "WARN")
    });
    assert!(
        entry["span"]["job"] == "web" && entry["message"].as_str().unwrap().contains("no node can take"),
        "{entry}"
    );
}

#[test]
fn the_stream_follows_topics_and_resumes_by_index() {
    let cluster = Cluster::start("");
    let mut live = events(cluster.request("GET", "/v1/event/stream?topic=Node&topic=Allocation:web"));
    cluster.fake_node(NODE, "a");
    for job in ["other", "web"] {
        cluster.run(sleeper(job, json!({})));
        cluster.alloc_where(job, |_| true);
    }
    cluster.put("/v1/node/a/drain", json!({ "DrainSpec": {} }));
    let seen: Vec<Value> = live.by_ref().take(3).collect();
    assert_eq!(
        seen.iter().map(|event| &event["Type"]).collect::<Vec<_>>(),
        ["NodeRegistration", "PlanResult", "NodeDrain"]
    );
    assert!(
        seen[1]["Payload"]["Allocation"]["JobID"] == "web" && seen[2]["Payload"]["Node"]["Drain"] == true
    );
    let resumed =
        events(cluster.request("GET", &format!("/v1/event/stream?topic=Node&index={}", seen[1]["Index"])))
            .next();
    assert_eq!(resumed.as_ref(), seen.last());
    let (status, text) = cluster.send(cluster.request("GET", "/v1/event/stream?topic=Nodes"));
    assert!(status == 400 && text.contains("did you mean \"Node\""), "{text}");
}

#[test]
fn the_stream_shows_what_the_token_may_read_and_ends_with_the_token() {
    let cluster = Cluster::start("[acl]\nenabled = true");
    let root = cluster.put("/v1/acl/bootstrap", json!({}));
    let ask = |token: &Value, method: &str, path: &str| {
        cluster.request(method, path).bearer_auth(token["SecretID"].as_str().unwrap())
    };
    let put = |path: &str, body: Value| cluster.ok(ask(&root, "PUT", path).json(&body));
    put("/v1/namespace/team", json!({}));
    put("/v1/acl/policy/team", json!({ "Rules": "namespace \"team\" { policy = \"read\" }" }));
    let member = put("/v1/acl/token", json!({ "Policies": ["team"] }));
    assert_eq!(cluster.send(ask(&member, "GET", "/v1/event/stream?topic=Node")).0, 403);
    let mut stream = events(ask(&member, "GET", "/v1/event/stream?namespace=*&index=1"));
    put(&format!("/v1/unmoor/node/{NODE}"), json!({ "SecretID": "secret" }));
    for namespace in ["default", "team"] {
        put(&format!("/v1/jobs?namespace={namespace}"), sleeper("web", json!({})));
    }
    assert_eq!(stream.next().unwrap()["Namespace"], "team");
    cluster.ok(ask(&root, "DELETE", &format!("/v1/acl/token/{}", member["AccessorID"].as_str().unwrap())));
    assert!(stream.all(|event| event["Namespace"] == "team"));
}
