//! The HTTP API, with nodes that the test speaks for.

use crate::support::*;

pub const NODE: &str = "aaaaaaaa-0000-4000-8000-000000000001";
pub const TWIN: &str = "aaaaaaaa-0000-4000-8000-000000000002";

fn ids(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["ID"].as_str().unwrap()).collect()
}

#[test]
fn a_node_is_told_what_to_run_until_it_reports_the_end() {
    let cluster = Cluster::start("");
    cluster.fake_node(NODE, "a");
    assert_eq!(cluster.ok(cluster.as_node("PUT", NODE, "heartbeat"))["HeartbeatTTL"], 10 * SECOND);
    let index = cluster.as_node("GET", NODE, "allocations").send().unwrap().headers()["x-nomad-index"]
        .to_str()
        .unwrap()
        .to_owned();
    let list = std::thread::scope(|scope| {
        let waiting =
            scope.spawn(|| cluster.ok(cluster.as_node("GET", NODE, &format!("allocations?index={index}"))));
        cluster.run(sleeper("web", json!({})));
        waiting.join().unwrap()
    });
    assert_eq!(
        (&list[0]["JobID"], &list[0]["DesiredStatus"], &list[0]["Volumes"]),
        (&json!("web"), &json!("run"), &json!([]))
    );

    cluster.fake_node(TWIN, "b");
    let report = json!([{ "ID": list[0]["ID"], "ClientStatus": "failed", "Healthy": null, "Extra": 1 }]);
    assert_eq!(
        cluster.ok(cluster.as_node("PUT", TWIN, "allocations").json(&report))["Ignored"],
        json!([list[0]["ID"]])
    );
    assert_eq!(cluster.ok(cluster.as_node("GET", NODE, "allocations")), list);
    cluster.ok(cluster.as_node("PUT", NODE, "allocations").json(&report));
    assert_eq!(cluster.ok(cluster.as_node("GET", NODE, "allocations")), json!([]));
}

#[test]
fn a_blocking_query_is_woken_only_by_its_own_key() {
    let cluster = Cluster::start("");
    cluster.fake_node(NODE, "a");
    let path = format!("/v1/node/{NODE}");
    let index = cluster.index_of(&path);
    cluster.fake_node(TWIN, "b");
    assert_eq!(cluster.index_of(&format!("{path}?index={index}&wait=50ms")), index);
    // An empty node's drain ends after the reply's index, so the CLI's monitor sees it end.
    let started = cluster
        .put(&format!("{path}/drain"), json!({ "DrainSpec": { "Deadline": -1 }, "MarkEligible": true }));
    let node = cluster.get(&format!("{path}?index={}", started["Index"]));
    assert_eq!(
        (&node["DrainStrategy"], &node["SchedulingEligibility"]),
        (&Value::Null, &json!("ineligible"))
    );
    assert_eq!(
        (&node["LastDrain"]["Status"], &node["Events"][2]["Message"]),
        (&json!("complete"), &json!("Node drain complete"))
    );
    assert!(!node.to_string().contains("secret"));
}

#[test]
fn listings_go_by_namespace_prefix_and_page() {
    let cluster = Cluster::start("");
    cluster.put("/v1/namespace", json!({ "Name": "team" }));
    for (namespace, id) in
        [("default", "api"), ("default", "web"), ("default", "web.2"), ("default", "zoo"), ("team", "web")]
    {
        cluster.put(&format!("/v1/jobs?namespace={namespace}"), sleeper(id, json!({})));
    }
    assert_eq!(ids(&cluster.get("/v1/jobs?prefix=web")), ["web", "web.2"]);
    assert_eq!(ids(&cluster.get("/v1/jobs?namespace=team")), ["web"]);
    let mut pages = Vec::new();
    let mut token = Some(String::new());
    while let Some(from) = token {
        let reply = cluster
            .request("GET", &format!("/v1/jobs?namespace=*&prefix=w&per_page=1&next_token={from}"))
            .send()
            .unwrap();
        token = reply.headers().get("x-nomad-nexttoken").map(|token| token.to_str().unwrap().to_owned());
        pages.push(ids(&reply.json().unwrap()).join(","));
    }
    assert_eq!(pages, ["web", "web.2", "web"]);

    cluster.fake_node(NODE, "a");
    cluster.fake_node(TWIN, "b");
    assert_eq!(ids(&cluster.get("/v1/nodes?prefix=aaaaaaaa-00")), [NODE, TWIN]);
    assert_eq!(ids(&cluster.get(&format!("/v1/nodes?next_token={TWIN}"))), [TWIN]);
    assert_eq!(cluster.get("/v1/nodes?prefix=zz"), json!([]));
}

#[test]
fn a_job_that_is_read_back_can_be_submitted_as_the_same_version() {
    let cluster = Cluster::start("");
    for kind in ["service", "batch", "system", "sysbatch"] {
        let rule = json!([{ "LTarget": "${meta.a}", "Operand": "not", "RTarget": "b" }]);
        let tasks =
            vec![task("main", "true", json!({ "Config": { "work_dir": "/tmp" }, "KillSignal": "sigterm" }))];
        cluster.run(job(
            kind,
            kind,
            tasks,
            json!({ "Constraints": rule, "MaxClientDisconnect": SECOND, "PreventRescheduleOnLost": true }),
        ));
        let shown = cluster.get(&format!("/v1/job/{kind}"));
        let disconnect = &shown["TaskGroups"][0]["Disconnect"];
        assert_eq!((&disconnect["LostAfter"], &disconnect["Replace"]), (&json!(SECOND), &json!(false)));
        cluster.run(json!({ "Job": shown }));
        assert_eq!(cluster.get(&format!("/v1/job/{kind}"))["Version"], 0, "{kind}");
    }
}

#[test]
fn a_group_inherits_the_jobs_blocks_field_by_field() {
    let cluster = Cluster::start("");
    let mut request = sleeper("web", json!({ "Update": { "MaxParallel": 3 }, "Count": null }));
    merge(
        &mut request["Job"],
        json!({ "Update": { "MaxParallel": 2, "HealthyDeadline": 7 * SECOND, "Stagger": SECOND }, "Priority": 0 }),
    );
    assert!(cluster.put("/v1/jobs", request)["Warnings"].as_str().unwrap().contains("stagger has no effect"));
    let shown = cluster.get("/v1/job/web");
    let group = &shown["TaskGroups"][0];
    assert_eq!(
        [
            &group["Update"]["MaxParallel"],
            &group["Update"]["HealthyDeadline"],
            &group["Count"],
            &shown["Priority"]
        ],
        [3, 7 * SECOND, 1, 50]
    );
}

#[test]
fn evaluating_a_job_or_a_node_gives_evaluations_that_complete() {
    let cluster = Cluster::start("");
    cluster.fake_node(NODE, "a");
    cluster.run(sleeper("web", json!({})));
    cluster.alloc_where("web", |_| true);
    let of_job =
        cluster.put("/v1/job/web/evaluate", json!({ "EvalOptions": { "ForceReschedule": true } }))["EvalID"]
            .clone();
    let of_node = cluster.put(&format!("/v1/node/{NODE}/evaluate"), json!({}))["EvalIDs"][0].clone();
    for eval in [of_job, of_node] {
        until("the evaluation", || {
            cluster.get(&format!("/v1/evaluation/{}", eval.as_str().unwrap()))["Status"] == "complete"
        });
    }
    assert_eq!(cluster.allocs("web").len(), 1);
}

#[tokio::test]
async fn a_host_can_embed_the_engine_serve_it_and_fence_a_node() {
    let engine = unmoor::Engine::start("[store]\nkind = \"memory\"".parse().unwrap(), "unused").unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/v1", listener.local_addr().unwrap());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let host = async {
        client
            .put(format!("{url}/unmoor/node/{NODE}"))
            .json(&json!({ "Name": "a", "SecretID": "s" }))
            .send()
            .await
            .unwrap();
        assert_eq!(engine.fence("b", "").await.unwrap_err().kind(), unmoor::ErrorKind::NotFound);
        engine.fence("a", "terminated").await.unwrap();
        let node: Value =
            client.get(format!("{url}/node/{NODE}")).send().await.unwrap().json().await.unwrap();
        assert_eq!(node["Status"], "down");
    };
    engine.serve(listener, host).await.unwrap();
}
