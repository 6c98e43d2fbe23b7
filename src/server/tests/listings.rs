//! The parameters of listings, and how truth values are spelled.

use super::*;

impl Server {
    async fn get(&self, path: &str) -> Value {
        self.ok(Method::GET, path, "", json!({})).await
    }

    /// The entries of a listing, read two to a page.
    async fn paged(&self, path: &str) -> Vec<Value> {
        let mut entries = Vec::new();
        let mut token = String::new();
        loop {
            let request = Request::get(format!("{path}&per_page=2&next_token={token}")).body(Body::empty());
            let reply = self.router.clone().oneshot(request.unwrap()).await.unwrap();
            let next = reply.headers().get("x-nomad-nexttoken").cloned();
            let body = axum::body::to_bytes(reply.into_body(), usize::MAX).await.unwrap();
            let page: Vec<Value> = serde_json::from_slice(&body).unwrap();
            assert!(page.len() <= 2, "{path}");
            entries.extend(page);
            let Some(next) = next else { return entries };
            token = next.to_str().unwrap().to_owned();
        }
    }

    /// Three each of nodes, namespaces, jobs with one allocation, and volumes.
    async fn populated() -> Self {
        let server = Self::start("");
        for (digit, name) in [("3", "c"), ("1", "a-b"), ("2", "a")] {
            let mut node = registration(name);
            node["Attributes"]["os.name"] = json!("debian");
            server.ok(Method::PUT, &format!("/v1/unmoor/node/{}", NODE.replace('1', digit)), "", node).await;
            server.ok(Method::PUT, &format!("/v1/namespace/{name}"), "", json!({})).await;
            let volume = format!("/v1/volume/csi/{name}?namespace={name}");
            server.ok(Method::PUT, &volume, "", volumes(name)).await;
            server.ok(Method::PUT, &format!("/v1/jobs?namespace={name}"), "", job("web")).await;
            while server.get(&format!("/v1/allocations?namespace={name}")).await == json!([]) {
                tokio::task::yield_now().await;
            }
        }
        server
    }
}

#[tokio::test]
async fn a_truth_value_takes_every_spelling_that_nomad_takes() {
    let server = Server::start("");
    let purging = ["1", "t", "T", "true", "True", "TRUE"].map(|word| (word, 404));
    let keeping = ["", "0", "f", "F", "false", "False", "FALSE"].map(|word| (word, 200));
    for (word, afterwards) in purging.into_iter().chain(keeping) {
        server.ok(Method::PUT, "/v1/jobs", "", job("web")).await;
        server.ok(Method::DELETE, &format!("/v1/job/web?purge={word}"), "", json!({})).await;
        assert_eq!(server.send(&Method::GET, "/v1/job/web", "", "").await.0, afterwards, "{word}");
    }
    let refusal = server.send(&Method::DELETE, "/v1/job/web?purge=yes", "", "").await;
    assert_eq!(refusal, (400, "`purge` must be true or false, not \"yes\"".into()));
}

#[tokio::test]
async fn a_listing_adds_the_fields_that_are_asked_for() {
    let server = Server::populated().await;
    let cases = [
        ("nodes?", "resources=true", "/NodeResources/Cpu/CpuShares", json!(9000)),
        ("nodes?", "resources=True", "/ReservedResources/Memory/MemoryMB", json!(0)),
        ("nodes?", "os=true", "/Attributes", json!({ "os.name": "debian" })),
        ("allocations?namespace=*&", "resources=1", "/AllocatedResources/Tasks/main/Cpu/CpuShares", json!(1)),
    ];
    for (listing, parameter, field, expected) in cases {
        assert_eq!(server.get(&format!("/v1/{listing}")).await[0].pointer(field), None, "{parameter}");
        let asked = server.get(&format!("/v1/{listing}{parameter}")).await;
        assert_eq!(asked[0].pointer(field), Some(&expected), "{parameter}");
    }
}

#[tokio::test]
async fn a_listing_leaves_out_the_fields_that_are_declined() {
    let server = Server::populated().await;
    let alloc = &server.get("/v1/allocations?namespace=c").await[0];
    let node = alloc["NodeID"].as_str().unwrap();
    let tasks = json!({ "main": { "State": "running" } });
    let report = json!([{ "ID": alloc["ID"], "ClientStatus": "running", "TaskStates": tasks }]);
    let secret = alloc["NodeName"].as_str().unwrap();
    server.ok(Method::PUT, &format!("/v1/unmoor/node/{node}/allocations"), secret, report).await;
    for (listing, parameter, field) in
        [("allocations", "task_states", "TaskStates"), ("jobs", "meta", "Meta")]
    {
        let path = format!("/v1/{listing}?namespace=c");
        assert!(server.get(&path).await[0][field].is_object(), "{field}");
        assert!(server.get(&format!("{path}&{parameter}=false")).await[0][field].is_null(), "{field}");
    }
}

#[tokio::test]
async fn reverse_turns_a_listing_around_page_by_page() {
    let server = Server::populated().await;
    let keys = |entries: &[Value]| -> Vec<String> {
        entries
            .iter()
            .map(|entry| format!("{} {} {}", entry["Namespace"], entry["ID"], entry["Name"]))
            .collect()
    };
    for listing in ["nodes", "namespaces", "jobs", "volumes", "allocations", "evaluations", "deployments"] {
        let path = format!("/v1/{listing}?namespace=*");
        let mut expected = keys(server.get(&path).await.as_array().unwrap());
        assert!(expected.len() >= 3, "{listing}");
        assert_eq!(keys(&server.paged(&path).await), expected, "{listing}");
        expected.reverse();
        assert_eq!(keys(&server.paged(&format!("{path}&reverse=true")).await), expected, "{listing}");
    }
    for listing in ["allocations", "evaluations", "deployments"] {
        let newest = &server.get(&format!("/v1/{listing}?namespace=*&reverse=true&per_page=1")).await[0];
        assert_eq!(newest["Namespace"], "a", "{listing}");
    }
}
