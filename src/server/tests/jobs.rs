//! What is said about a job: where it goes, what is wrong with it, and what it waits for.

use super::*;

impl Server {
    async fn verdict(&self, query: &str, request: Value) -> Value {
        self.ok(Method::PUT, &format!("/v1/validate/job{query}"), "", request).await
    }

    /// Reads the path until the reply holds that text.
    async fn until_shown(&self, path: &str, expected: &str) -> Value {
        let shown = async {
            loop {
                let (_, text) = self.send(&Method::GET, path, "", "").await;
                if text.contains(expected) {
                    return serde_json::from_str(&text).unwrap();
                }
                tokio::task::yield_now().await;
            }
        };
        let limit = std::time::Duration::from_secs(60);
        tokio::time::timeout(limit, shown).await.unwrap_or_else(|_| panic!("{path} never showed {expected}"))
    }
}

fn job_with(pointer: &str, key: &str, value: Value) -> Value {
    let mut request = job("web");
    request.pointer_mut(pointer).unwrap()[key] = value;
    request
}

const GROUP: &str = "/Job/TaskGroups/0";
const TASK: &str = "/Job/TaskGroups/0/Tasks/0";

#[tokio::test]
async fn the_querys_namespace_outranks_the_requests_which_outranks_the_jobs() {
    let server = Server::start("");
    for name in ["query", "request", "job"] {
        server.ok(Method::PUT, &format!("/v1/namespace/{name}"), "", json!({})).await;
    }
    for (id, query, request, expected) in
        [("a", "query", "request", "query"), ("b", "", "request", "request"), ("c", "", "", "job")]
    {
        let mut body = job(id);
        body["Job"]["Namespace"] = json!("job");
        body["Namespace"] = json!(request);
        server.ok(Method::PUT, &format!("/v1/jobs?namespace={query}"), "", body).await;
        let listed =
            server.ok(Method::GET, &format!("/v1/jobs?namespace=*&prefix={id}"), "", json!({})).await;
        assert_eq!(listed[0]["Namespace"], expected);
    }
}

#[tokio::test]
async fn validation_reports_what_a_run_would_be_refused_for() {
    let server = Server::start("");
    server.ok(Method::PUT, "/v1/jobs", "", job("web")).await;
    let cases = [
        ("?region=eu", job("web"), "Region \"eu\" does not exist"),
        ("", job_with("/Job", "Region", json!("eu")), "Region \"eu\" is not supported"),
        ("?namespace=nope", job("web"), "namespace not found: \"nope\""),
        ("?namespace=default", job_with("/Job", "Namespace", json!("nope")), "namespace not found: \"nope\""),
        ("", job_with("/Job", "Type", json!("batch")), "cannot change its type"),
    ];
    for (query, request, expected) in cases {
        let verdict = server.verdict(query, request).await;
        assert!(verdict["Error"].as_str().unwrap().contains(expected), "{query}: {verdict}");
    }
    assert_eq!(server.verdict("?region=global", job("new")).await["Error"], "");
    assert_eq!(server.send(&Method::GET, "/v1/job/new", "", "").await.0, 404);
}

#[tokio::test]
async fn what_is_not_supported_is_named_as_in_the_job_file() {
    let server = Server::start("");
    let cases = [
        ("/Job", "Periodic", json!({ "Specs": ["@daily"] }), "`periodic` block"),
        ("/Job", "ParameterizedJob", json!({ "Payload": "" }), "`parameterized` block"),
        ("/Job", "NodePool", json!("gpu"), "`node_pool`"),
        (GROUP, "Networks", json!([{}]), "`network` block"),
        (GROUP, "Update", json!({ "Canary": 1 }), "`canary`"),
        (TASK, "Templates", json!([{}]), "`template` block"),
        (TASK, "Resources", json!({ "MemoryMaxMB": 9 }), "`memory_max`"),
    ];
    for (pointer, key, value, expected) in cases {
        let verdict = server.verdict("", job_with(pointer, key, value)).await;
        assert!(verdict["Error"].as_str().unwrap().contains(expected), "{verdict}");
    }
}

#[tokio::test]
async fn asking_for_checks_gives_one_warning_for_each_kind_of_block() {
    let server = Server::start("");
    for (health_check, expected) in [(json!("checks"), 1), (json!("task_states"), 0), (json!(null), 0)] {
        let mut request = job_with(GROUP, "Migrate", json!({ "HealthCheck": health_check }));
        request["Job"]["Migrate"] = json!({ "HealthCheck": health_check });
        let reply = server.ok(Method::PUT, "/v1/jobs", "", request).await;
        let warnings = reply["Warnings"].as_str().unwrap();
        assert_eq!(warnings.matches("only the process is checked").count(), expected, "{warnings}");
    }
}

#[tokio::test]
async fn batch_work_that_a_deadline_stopped_says_that_a_drain_stopped_it() {
    let server = Server::start("");
    server.ok(Method::PUT, &format!("/v1/unmoor/node/{NODE}"), "", registration("a")).await;
    server.ok(Method::PUT, "/v1/jobs", "", job_with("/Job", "Type", json!("batch"))).await;
    let allocs = server.until_shown("/v1/allocations", "pending").await;
    let report = json!([{ "ID": allocs[0]["ID"], "ClientStatus": "running" }]);
    server.ok(Method::PUT, &format!("/v1/unmoor/node/{NODE}/allocations"), "a", report).await;
    let force = json!({ "DrainSpec": { "Deadline": -1 } });
    server.ok(Method::PUT, &format!("/v1/node/{NODE}/drain"), "", force).await;

    let alloc = &server.until_shown("/v1/allocations", "\"stop\"").await[0];
    assert_eq!(alloc["DesiredDescription"], "alloc was stopped by a drain of its node");
    // The CLI's drain monitor goes by this, and not by the description.
    assert_eq!(alloc["DesiredTransition"]["Migrate"], true);
}

#[tokio::test]
async fn an_allocation_is_explained_by_its_name_and_a_job_by_its_id() {
    let server = Server::start("");
    server.ok(Method::PUT, "/v1/namespace/team", "", json!({})).await;
    server.ok(Method::PUT, "/v1/jobs?namespace=team", "", job("web.v2")).await;
    let unplaced = server.until_shown("/v1/unmoor/explain/job/web.v2?namespace=team", "no-room").await;
    assert_eq!(unplaced["Waits"][0]["Name"], "team/web.v2.main");

    server.ok(Method::PUT, &format!("/v1/unmoor/node/{NODE}"), "", registration("a")).await;
    let id = server.until_shown("/v1/allocations?namespace=team", "pending").await[0]["ID"].clone();
    // `status` prints an allocation's name with no namespace, and a job's with one.
    for path in ["alloc/web.v2.main%5B0%5D?namespace=team", "alloc/web.v2.main%5B0%5D", "job/team%2Fweb.v2"] {
        let reply = server.ok(Method::GET, &format!("/v1/unmoor/explain/{path}"), "", json!({})).await;
        assert_eq!(reply["Waits"][0]["ID"], id, "{path}");
    }
    for path in ["alloc/web.v2.main%5B1%5D", "job/web"] {
        assert_eq!(server.send(&Method::GET, &format!("/v1/unmoor/explain/{path}"), "", "").await.0, 404);
    }

    // The name now belongs to an allocation that is stopping, and to its replacement.
    server.ok(Method::PUT, &format!("/v1/allocation/{}/stop", id.as_str().unwrap()), "", json!({})).await;
    let both = server.until_shown("/v1/unmoor/explain/alloc/web.v2.main%5B0%5D", "newest of 2").await;
    assert_ne!(both["ID"], id);
    assert!(both["Waits"].as_array().unwrap().iter().any(|wait| wait["ID"] == id), "{both}");
}
