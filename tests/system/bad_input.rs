//! Mistakes get a 4xx that names them, and change nothing.

use crate::{
    api::{NODE, TWIN},
    support::*,
};

fn job_with(changes: Value) -> String {
    let mut request = sleeper("web", json!({}));
    merge(&mut request["Job"], changes);
    request.to_string()
}

#[test]
fn each_mistake_is_refused_by_name_and_changes_nothing() {
    let cluster = Cluster::start("");
    cluster.fake_node(NODE, "twin");
    cluster.fake_node(TWIN, "twin");
    let group = |changes| sleeper("web", changes).to_string();
    let in_task = |changes| job("web", "service", vec![task("main", "true", changes)], json!({})).to_string();
    let drain = format!("/v1/node/{NODE}/drain");
    let register = format!("/v1/unmoor/node/{NODE}");
    let cases = [
        ("PUT", "/v1/jobs", "{\"Job\": ".to_owned(), 400, "not valid JSON"),
        ("PUT", "/v1/jobs", "[".repeat(500), 400, "recursion limit"),
        ("PUT", "/v1/jobs", " ".repeat((4 << 20) + 1), 413, "4 MiB"),
        ("PUT", "/v1/jobs", "[]".into(), 400, "must be a JSON object"),
        ("PUT", "/v1/jobs", "{}".into(), 400, "Job is missing"),
        ("PUT", "/v1/jobs", group(json!({ "Count": -1 })), 400, "Count is -1, but cannot be negative"),
        ("PUT", "/v1/jobs", group(json!({ "Count": "two" })), 400, "Count must be a whole number"),
        ("PUT", "/v1/jobs", group(json!({ "Cuont": 2 })), 400, "did you mean Count?"),
        (
            "PUT",
            "/v1/jobs",
            group(json!({ "Update": { "Canary": 1 } })),
            400,
            "Update.Canary is not supported",
        ),
        ("PUT", "/v1/jobs", group(json!({ "Networks": [{}] })), 400, "Networks is not supported"),
        (
            "PUT",
            "/v1/jobs",
            group(json!({ "EphemeralDisk": { "Sticky": true } })),
            400,
            "Sticky is not supported",
        ),
        ("PUT", "/v1/jobs", group(json!({ "Disconnect": { "LostAfter": -1 } })), 400, "LostAfter must be"),
        (
            "PUT",
            "/v1/jobs",
            group(json!({ "Disconnect": { "LostAfter": 1 }, "MaxClientDisconnect": 2 })),
            400,
            "contradicts",
        ),
        ("PUT", "/v1/jobs", group(json!({ "Disconnect": { "Reconcile": "coin" } })), 400, "keep_original"),
        (
            "PUT",
            "/v1/jobs",
            in_task(json!({ "Templates": [{ "DestPath": "x" }] })),
            400,
            "Tasks[main].Templates is not supported",
        ),
        ("PUT", "/v1/jobs", in_task(json!({ "Vault": { "Role": "" } })), 400, "Vault is not supported"),
        (
            "PUT",
            "/v1/jobs",
            in_task(json!({ "Driver": "docker" })),
            400,
            "Driver \"docker\" is not supported",
        ),
        ("PUT", "/v1/jobs", in_task(json!({ "Name": "../../x" })), 400, "slash"),
        (
            "PUT",
            "/v1/jobs",
            job_with(json!({ "Periodic": { "Spec": "@daily" } })),
            400,
            "Job.Periodic is not supported",
        ),
        (
            "PUT",
            "/v1/jobs",
            job_with(json!({ "Type": "batch", "Update": { "MaxParallel": 1 } })),
            400,
            "Job.Update is for service",
        ),
        ("PUT", "/v1/jobs", job_with(json!({ "ID": "a\u{1b}[2J" })), 400, "control character"),
        ("PUT", "/v1/jobs", job_with(json!({ "Namespace": "nowhere" })), 404, "namespace not found"),
        ("PUT", "/v1/job/other", job_with(json!({})), 400, "the path names another"),
        ("GET", "/v1/job/nothing", String::new(), 404, "job not found"),
        ("DELETE", "/v1/job/nothing%1b", String::new(), 404, "nothing\\u{1b}"),
        ("GET", "/v1/allocation/12345678", String::new(), 404, "alloc not found"),
        ("PUT", "/v1/allocation/-/stop", String::new(), 400, "at least 8 digits"),
        ("PUT", "/v1/deployment/fail/a", String::new(), 400, "at least 8 digits"),
        ("GET", "/v1/evaluation/zz", String::new(), 404, "eval not found"),
        ("PUT", "/v1/node/aaaaaaaa/drain", "{\"DrainSpec\":{}}".into(), 400, "ambiguous"),
        ("PUT", "/v1/unmoor/fence/twin", String::new(), 400, "ambiguous"),
        ("PUT", "/v1/node/bbbb/drain", "{\"DrainSpec\":{}}".into(), 404, "node not found"),
        (
            "PUT",
            &drain,
            "{\"DrainSpec\":{\"Deadline\":\"1h\"}}".into(),
            400,
            "Deadline must be a whole number",
        ),
        ("PUT", &drain, "{\"DrainSpek\":{\"Deadline\":1}}".into(), 400, "did you mean DrainSpec?"),
        (
            "PUT",
            &format!("/v1/node/{NODE}/eligibility"),
            "{\"Eligibility\":\"yes\"}".into(),
            400,
            "\"eligible\"",
        ),
        ("PUT", "/v1/namespace", "{\"Name\":\"a b\"}".into(), 400, "letters, digits and hyphens"),
        ("DELETE", "/v1/namespace/default", String::new(), 409, "cannot be deleted"),
        ("GET", "/v1/nodes?index=soon", String::new(), 400, "`index` must be"),
        ("GET", "/v1/nodes?filter=x", String::new(), 400, "`filter` is not supported"),
        ("GET", "/v1/nodes?region=eu", String::new(), 400, "\"global\""),
        ("DELETE", "/v1/nodes", String::new(), 405, "does not take DELETE"),
        ("PUT", &register, "{\"SecretID\":\"other\"}".into(), 403, "another secret"),
        ("PUT", &register, "{\"SecretID\":\"secret\",\"CPU\":-1}".into(), 400, "`CPU`"),
        ("PUT", &format!("{register}/heartbeat"), String::new(), 403, "Permission denied"),
        ("PUT", "/v1/unmoor/node/not-a-uuid", "{}".into(), 400, "must be a UUID"),
    ];
    let index = cluster.index_of("/v1/status/leader");
    for (method, path, body, status, expected) in cases {
        let reply = cluster.send(cluster.request(method, path).body(body));
        assert!(
            reply.0 == status && reply.1.contains(expected),
            "{method} {path}: wanted {status} {expected:?}, got {reply:?}"
        );
    }
    let verdict = cluster.ok(cluster.request("PUT", "/v1/validate/job").body(group(json!({ "Count": -1 }))));
    assert!(verdict["Error"].as_str().unwrap().contains("cannot be negative"));
    assert_eq!(cluster.index_of("/v1/status/leader"), index);
}

#[test]
fn a_head_that_cannot_be_read_gets_a_message() {
    use std::io::{Read, Write};

    let cluster = Cluster::start("");
    let long = "a".repeat(70 << 10);
    let cases = [
        (format!("GET /v1/nodes?prefix={long} HTTP/1.1\r\n\r\n"), "64 KiB"),
        (format!("GET /v1/nodes?prefix={} HTTP/1.1\r\n\r\n", long.repeat(10)), "64 KiB"),
        (format!("GET /v1/nodes HTTP/1.1\r\nx-long: {}\r\n\r\n", long.repeat(3)), "64 KiB"),
        (format!("GET /v1/nodes HTTP/1.1\r\n{}\r\n", "x: y\r\n".repeat(101)), "100 headers"),
        ("GET /v1/job/a b HTTP/1.1\r\n\r\n".into(), "not valid HTTP"),
    ];
    // Each is sent on a new connection, and on one that has served a request before.
    let earlier = format!("GET /v1/nodes HTTP/1.1\r\nhost: {}\r\n\r\n", cluster.address);
    for (head, expected) in cases {
        for before in ["", &earlier] {
            let mut stream = std::net::TcpStream::connect(&cluster.address).unwrap();
            stream.write_all(format!("{before}{head}").as_bytes()).unwrap();
            let mut replies = String::new();
            stream.read_to_string(&mut replies).unwrap();
            let (_, body) = replies.rsplit_once("\r\n\r\n").unwrap();
            assert!(replies.contains("HTTP/1.1 4") && body.contains(expected), "{replies}");
        }
    }
}

#[test]
fn a_web_page_cannot_use_the_api() {
    let cluster = Cluster::start("[http]\nallowed_hosts = [\"unmoor.test\"]");
    let cases = [
        ("Origin", "http://page.test".to_owned(), 403),
        ("Origin", "null".into(), 403),
        ("Origin", "http://localhost:3000".into(), 403),
        ("Origin", cluster.url(), 200),
        ("Host", "page.test:4646".into(), 403),
        ("Host", "localhost.page.test".into(), 403),
        ("Host", "192.0.2.1".into(), 403),
        ("Host", "LOCALHOST:4646".into(), 200),
        ("Host", "[::1]:4646".into(), 200),
        ("Host", "unmoor.test".into(), 200),
    ];
    for (header, value, status) in cases {
        let request =
            cluster.request("POST", "/v1/jobs").header(header, &value).json(&sleeper("web", json!({})));
        assert_eq!(cluster.send(request).0, status, "{header}: {value}");
    }
}
