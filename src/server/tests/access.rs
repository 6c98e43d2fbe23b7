use std::collections::BTreeMap;

use Least::*;
use unmoor_state::{
    acl::AclCommand,
    model::{SecretHash, Token, TokenId, TokenKind, Topic},
};

use super::*;
use crate::server::routes::table;

/// The least caller that a route lets in.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Least {
    Anyone,
    AnyToken,
    Reader,
    Writer,
    Manager,
    TheNode,
    Joiner,
}

const EXPECTED: &[(&str, Least)] = &[
    ("GET /v1/jobs", Reader),
    ("PUT /v1/jobs", Writer),
    ("PUT /v1/validate/job", Reader),
    ("GET /v1/job/{id}", Reader),
    ("PUT /v1/job/{id}", Writer),
    ("DELETE /v1/job/{id}", Writer),
    ("GET /v1/job/{id}/allocations", Reader),
    ("GET /v1/job/{id}/evaluations", Reader),
    ("GET /v1/job/{id}/summary", Reader),
    ("GET /v1/job/{id}/versions", Reader),
    ("GET /v1/job/{id}/submission", Reader),
    ("GET /v1/job/{id}/deployment", Reader),
    ("GET /v1/job/{id}/deployments", Reader),
    ("PUT /v1/job/{id}/evaluate", Writer),
    ("GET /v1/nodes", Reader),
    ("GET /v1/node/{id}", Reader),
    ("GET /v1/node/{id}/allocations", Reader),
    ("PUT /v1/node/{id}/drain", Writer),
    ("PUT /v1/node/{id}/eligibility", Writer),
    ("PUT /v1/node/{id}/evaluate", Writer),
    ("PUT /v1/node/{id}/purge", Writer),
    ("GET /v1/allocations", Reader),
    ("GET /v1/allocation/{id}", Reader),
    ("PUT /v1/allocation/{id}/stop", Writer),
    ("GET /v1/evaluations", Reader),
    ("GET /v1/evaluation/{id}", Reader),
    ("GET /v1/evaluation/{id}/allocations", Reader),
    ("GET /v1/deployments", Reader),
    ("GET /v1/deployment/{id}", Reader),
    ("GET /v1/deployment/allocations/{id}", Reader),
    ("PUT /v1/deployment/fail/{id}", Writer),
    ("GET /v1/namespaces", AnyToken),
    ("PUT /v1/namespace", Manager),
    ("GET /v1/namespace/{name}", Reader),
    ("PUT /v1/namespace/{name}", Manager),
    ("DELETE /v1/namespace/{name}", Manager),
    ("GET /v1/volumes", Reader),
    ("GET /v1/volume/csi/{id}", Reader),
    ("PUT /v1/volume/csi/{id}", Writer),
    ("DELETE /v1/volume/csi/{id}", Writer),
    ("PUT /v1/volume/csi/{id}/create", Writer),
    ("DELETE /v1/volume/csi/{id}/delete", Writer),
    ("DELETE /v1/volume/csi/{id}/detach", Writer),
    ("GET /v1/plugins", Reader),
    ("GET /v1/plugin/csi/{id}", Reader),
    ("DELETE /v1/plugin/csi/{id}", Manager),
    ("PUT /v1/acl/bootstrap", Anyone),
    ("GET /v1/acl/tokens", Manager),
    ("PUT /v1/acl/token", Manager),
    ("GET /v1/acl/token/self", AnyToken),
    ("GET /v1/acl/token/{id}", Reader),
    ("PUT /v1/acl/token/{id}", Manager),
    ("DELETE /v1/acl/token/{id}", Manager),
    ("GET /v1/acl/policies", AnyToken),
    ("GET /v1/acl/policy/{name}", Reader),
    ("PUT /v1/acl/policy/{name}", Manager),
    ("DELETE /v1/acl/policy/{name}", Manager),
    ("PUT /v1/system/gc", Manager),
    ("GET /v1/status/leader", Anyone),
    ("GET /v1/agent/health", Anyone),
    ("GET /v1/agent/members", Reader),
    ("GET /v1/metrics", Reader),
    ("GET /v1/event/stream", AnyToken),
    ("GET /v1/unmoor/snapshot", Manager),
    ("PUT /v1/unmoor/snapshot", Manager),
    ("GET /v1/unmoor/brake", Reader),
    ("PUT /v1/unmoor/brake/release", Writer),
    ("PUT /v1/unmoor/fence/{node}", Writer),
    ("PUT /v1/unmoor/volume/{id}/release", Writer),
    ("GET /v1/unmoor/status", Reader),
    ("GET /v1/unmoor/changes", AnyToken),
    ("GET /v1/unmoor/nodes", Reader),
    ("GET /v1/unmoor/work", AnyToken),
    ("GET /ui", Anyone),
    ("GET /ui/", Anyone),
    ("GET /ui/{file}", Anyone),
    ("PUT /v1/unmoor/drain", Writer),
    ("DELETE /v1/unmoor/drain", Writer),
    ("GET /v1/unmoor/drain", Reader),
    ("GET /v1/unmoor/drain/forecast", Reader),
    ("GET /v1/unmoor/history", Reader),
    ("GET /v1/unmoor/fleet", Reader),
    ("GET /v1/unmoor/fleet/{id}", Reader),
    ("PUT /v1/unmoor/fleet/{id}/pause", Writer),
    ("PUT /v1/unmoor/fleet/{id}/resume", Writer),
    ("PUT /v1/unmoor/fleet/{id}/cancel", Writer),
    ("PUT /v1/unmoor/fleet/{id}/step/{node}", Writer),
    ("PUT /v1/unmoor/node/{id}/drain", TheNode),
    ("GET /v1/unmoor/node/{id}/drain", TheNode),
    ("DELETE /v1/unmoor/node/{id}/drain", TheNode),
    ("GET /v1/unmoor/explain/node/{id}", Reader),
    ("GET /v1/unmoor/explain/alloc/{id}", Reader),
    ("GET /v1/unmoor/explain/job/{id}", Reader),
    ("GET /v1/unmoor/explain/volume/{id}", Reader),
    ("PUT /v1/unmoor/node/{id}", Joiner),
    ("PUT /v1/unmoor/node/{id}/heartbeat", TheNode),
    ("GET /v1/unmoor/node/{id}/allocations", TheNode),
    ("PUT /v1/unmoor/node/{id}/allocations", TheNode),
    ("PUT /v1/unmoor/node/{id}/claims", TheNode),
    ("GET /v1/unmoor/node/{id}/calls", TheNode),
    ("PUT /v1/unmoor/node/{id}/calls/{call}", TheNode),
];

const ROOT: &str = "22222222-0000-4000-8000-000000000000";
const AREAS: &str = "node { policy = \"LEVEL\" } plugin { policy = \"read\" } agent { policy = \"read\" } operator { policy = \"read\" }";

impl Server {
    /// Makes a policy, and a token whose secret is the policy's name.
    async fn client(&self, name: &str, rules: &str, expires: bool) -> TokenId {
        self.ok(Method::PUT, &format!("/v1/acl/policy/{name}"), ROOT, json!({ "Rules": rules })).await;
        let context = &self.engine.leader_state.context();
        let accessor = uuid::Uuid::new_v4().into();
        let token = Token {
            accessor,
            secret: SecretHash::of(name),
            kind: TokenKind::Client,
            policies: vec![name.into()],
            expires_at: expires.then(|| context.clock.now()),
            ..Token::clone(context.store.snapshot().tokens(..).next().unwrap())
        };
        context.store.submit(AclCommand::CreateToken(token.into())).await.unwrap();
        accessor
    }

    /// A cluster with one of everything, in the default namespace. Returns the accessor of the token `reader` too.
    async fn guarded() -> (Self, TokenId) {
        let server = Self::start("[acl]\nenabled = true");
        server.ok(Method::PUT, "/v1/acl/bootstrap", "", json!({ "BootstrapSecret": ROOT })).await;
        server.ok(Method::PUT, "/v1/namespace/other", ROOT, json!({})).await;
        let rules =
            |level| format!("namespace \"default\" {{ policy = \"LEVEL\" }} {AREAS}").replace("LEVEL", level);
        server.client("writer", &rules("write"), false).await;
        server.client("expired", &rules("write"), true).await;
        server.client("stranger", "namespace \"other\" { policy = \"write\" }", false).await;
        let reader = server.client("reader", &rules("read"), false).await;
        server.ok(Method::PUT, &format!("/v1/unmoor/node/{NODE}"), ROOT, registration("own-node")).await;
        server.ok(Method::PUT, "/v1/volume/csi/web", ROOT, volumes("web")).await;
        server.ok(Method::PUT, "/v1/jobs", ROOT, job("web")).await;
        while server.engine.leader_state.context().store.snapshot().allocs(..).next().is_none() {
            tokio::task::yield_now().await;
        }
        server
            .ok(
                Method::PUT,
                &format!("/v1/unmoor/node/{}", NODE.replace('1', "3")),
                ROOT,
                registration("other-node"),
            )
            .await;
        (server, reader)
    }

    fn fill(&self, pattern: &str, reader: TokenId) -> String {
        let state = self.engine.leader_state.context().store.snapshot();
        let id = match pattern {
            _ if pattern.contains("/deployment/") => state.deployments(..).next().unwrap().id.to_string(),
            _ if pattern.contains("/allocation/") || pattern.contains("/alloc/") => {
                state.allocs(..).next().unwrap().id.to_string()
            }
            _ if pattern.contains("/evaluation/") => state.evals(..).next().unwrap().id.to_string(),
            _ if pattern.contains("/token/") => reader.to_string(),
            _ if pattern.contains("/node/") || pattern.contains("{node}") => NODE.into(),
            _ if pattern.contains("/plugin/") => "disks".into(),
            _ if pattern.contains("/policy/") => "reader".into(),
            _ if pattern.contains("/namespace/") => "default".into(),
            _ => "web".into(),
        };
        ["{id}", "{name}", "{node}", "{call}"]
            .iter()
            .fold(pattern.to_owned(), |path, hole| path.replace(hole, &id))
            + "?wait=1ms"
    }
}

#[tokio::test]
async fn every_route_lets_in_exactly_the_callers_that_it_should() {
    let mut expected: BTreeMap<&str, Least> = EXPECTED.iter().copied().collect();
    for route in table::routes() {
        let name = format!("{} {}", route.method, route.path);
        let least =
            expected.remove(&*name).unwrap_or_else(|| panic!("{name} is missing from this test's table"));
        // A token may see itself and its own policy, but not another's.
        let is_readers_own = name.starts_with("GET /v1/acl/") && least == Reader;
        let callers: [(&str, &[Least]); 9] = [
            ("", &[Anyone]),
            ("wrong", &[Anyone]),
            ("expired", &[Anyone]),
            ("other-node", &[Anyone]),
            ("stranger", &[Anyone, AnyToken]),
            ("reader", &[Anyone, AnyToken, Reader]),
            ("own-node", &[Anyone, TheNode, Joiner]),
            ("writer", if is_readers_own { &[] } else { &[Anyone, AnyToken, Reader, Writer, Joiner] }),
            (ROOT, &[Anyone, AnyToken, Reader, Writer, Manager, Joiner]),
        ];
        let (server, reader) = Server::guarded().await;
        let path = server.fill(route.path, reader);
        let body = match route.path {
            "/v1/jobs" | "/v1/job/{id}" | "/v1/validate/job" => job("web"),
            "/v1/volume/csi/{id}" | "/v1/volume/csi/{id}/create" => volumes("web"),
            "/v1/unmoor/node/{id}" => registration("own-node"),
            _ => json!({}),
        };
        for (token, admitted) in callers {
            let before = server.engine.leader_state.context().store.snapshot();
            let (status, text) = server.send(&route.method, &path, token, body.to_string()).await;
            assert!(
                (status != 403) == admitted.contains(&least) && status < 500,
                "{name} as {token:?}: {status} {text}"
            );
            assert!(!text.contains("hunter2") || route.path.ends_with("snapshot"), "{name} shows a secret");
            let after = server.engine.leader_state.context().store.snapshot();
            assert!(
                status != 403
                    || [Topic::Nodes, Topic::Volumes, Topic::Access]
                        .iter()
                        .all(|it| before.index_of(it) == after.index_of(it))
            );
        }
    }
    assert_eq!(expected, [].into(), "these are no routes");
}

#[tokio::test]
async fn listings_show_only_what_the_token_may_read() {
    let (server, _) = Server::guarded().await;
    server
        .client("watcher", "namespace \"oth*\" { policy = \"read\" } node { policy = \"read\" }", false)
        .await;
    server.ok(Method::PUT, "/v1/jobs?namespace=other", "stranger", job("theirs")).await;
    let paths = [
        "jobs",
        "allocations",
        "evaluations",
        "deployments",
        "volumes",
        "namespaces",
        &format!("node/{NODE}/allocations"),
    ];
    for path in paths.map(|path| format!("/v1/{path}?namespace=*")) {
        let shows = async |token| {
            server.ok(Method::GET, &path, token, json!({})).await.to_string().contains("\"default\"")
        };
        let listed = server.ok(Method::GET, &path, "watcher", json!({})).await;
        assert!(
            listed.as_array().unwrap().iter().all(|it| it["Namespace"] == "other" || it["Name"] == "other"),
            "{path}: {listed}"
        );
        assert!(shows("reader").await, "{path}");
    }
    let own = server
        .engine
        .leader_state
        .context()
        .store
        .snapshot()
        .allocs_of(&unmoor_state::testing::key("web"))
        .next()
        .unwrap()
        .id;
    assert_eq!(
        server.send(&Method::GET, &format!("/v1/allocation/{}", own.short()), "stranger", "").await.0,
        404
    );
}

#[tokio::test]
async fn a_right_is_checked_in_the_namespace_that_is_used() {
    let (server, _) = Server::guarded().await;
    for (of_request, of_job, expected) in [("default", "other", 403), ("other", "default", 200)] {
        let mut body = job("theirs");
        body["Namespace"] = json!(of_request);
        body["Job"]["Namespace"] = json!(of_job);
        assert_eq!(server.send(&Method::PUT, "/v1/jobs", "stranger", body.to_string()).await.0, expected);
    }
    assert_eq!(server.send(&Method::GET, "/v1/job/theirs", ROOT, "").await.0, 404);
    for path in ["alloc/web.main%5B0%5D", "job/web", "job/default%2Fweb"] {
        let path = format!("/v1/unmoor/explain/{path}?namespace=other");
        assert_eq!(server.send(&Method::GET, &path, "stranger", "").await.0, 404, "{path}");
    }
}

#[tokio::test]
async fn tokens_are_listed_oldest_first_and_can_be_narrowed_to_global_ones() {
    let (server, _) = Server::guarded().await;
    server.ok(Method::PUT, "/v1/acl/token", ROOT, json!({ "Name": "local", "Type": "management" })).await;
    let newest = async |query: &str| {
        let path = format!("/v1/acl/tokens?reverse=true{query}");
        server.ok(Method::GET, &path, ROOT, json!({})).await[0]["Global"].clone()
    };
    assert_eq!(newest("").await, false);
    assert_eq!(newest("&global=true").await, true);
}

#[tokio::test]
async fn storage_takes_more_than_the_right_to_submit_a_job() {
    let (server, _) = Server::guarded().await;
    server
        .client(
            "submitter",
            "namespace \"default\" { capabilities = [\"submit-job\"] } plugin { policy = \"read\" }",
            false,
        )
        .await;
    let mut user = job("user");
    let mut plugin = job("plugin");
    user["Job"]["TaskGroups"][0]["Volumes"] = json!({ "v": { "Type": "csi", "Source": "web", "AccessMode": "single-node-writer", "AttachmentMode": "file-system" } });
    plugin["Job"]["TaskGroups"][0]["Tasks"][0]["CSIPluginConfig"] = json!({ "ID": "disks", "Type": "node" });
    for (token, body, expected) in [
        ("submitter", job("plain"), 200),
        ("submitter", user.clone(), 403),
        ("writer", user, 200),
        ("writer", plugin, 403),
    ] {
        assert_eq!(
            server.send(&Method::PUT, "/v1/jobs", token, body.to_string()).await.0,
            expected,
            "{token}: {body}"
        );
    }
}

#[tokio::test]
async fn the_anonymous_policy_serves_only_requests_with_no_token() {
    let (server, _) = Server::guarded().await;
    server
        .ok(Method::PUT, "/v1/acl/policy/anonymous", ROOT, json!({ "Rules": "node { policy = \"read\" }" }))
        .await;
    for (path, token, expected) in [
        ("/v1/nodes", "", 200),
        ("/v1/jobs", "", 403),
        ("/v1/nodes", "wrong", 403),
        ("/v1/nodes", "stranger", 403),
    ] {
        assert_eq!(server.send(&Method::GET, path, token, "").await.0, expected, "{path} as {token:?}");
    }
    let stored: Vec<u8> =
        crate::store::snapshot::encode(&server.engine.leader_state.context().store.snapshot()).unwrap();
    assert!(!String::from_utf8_lossy(&stored).contains(ROOT));
}
