//! Clients that are too many, too fast or too slow.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering},
};

use crate::support::*;

const NODE: &str = "11111111-0000-0000-0000-000000000000";

fn connect(cluster: &Cluster, text: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&cluster.address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream.write_all(text.as_bytes()).unwrap();
    stream
}

/// All that the server says before it closes the connection.
fn rest(mut stream: TcpStream) -> String {
    let mut bytes = Vec::new();
    let end = stream.read_to_end(&mut bytes);
    assert!(
        !end.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
        "the server never closed it"
    );
    String::from_utf8_lossy(&bytes).into_owned()
}

fn gauge(cluster: &Cluster, name: &str) -> Option<usize> {
    let (_, page) = cluster.send(cluster.request("GET", "/v1/metrics"));
    page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

#[test]
fn past_the_limit_of_connections_operators_get_429_and_nodes_get_in() {
    let cluster = Cluster::start("[http]\nmax_connections = 4");
    cluster.fake_node(NODE, "a");
    let idle: Vec<TcpStream> = (0..8).map(|_| connect(&cluster, "")).collect();
    let ask =
        |line: &str| rest(connect(&cluster, &format!("{line} HTTP/1.0\r\nX-Nomad-Token: secret\r\n\r\n")));
    assert!(ask("GET /v1/nodes").contains("429 Too Many"));
    assert!(ask(&format!("PUT /v1/unmoor/node/{NODE}/heartbeat")).contains("200 OK"));
    drop(idle);
    until("a place", || ask("GET /v1/nodes").contains("200 OK"));
}

#[test]
fn blocking_queries_have_their_own_limit_and_a_hang_up_frees_a_place() {
    let cluster = Cluster::start("[http]\nmax_blocking_queries = 2");
    cluster.fake_node(NODE, "a");
    let waiting = ["/v1/nodes?index=99", "/v1/event/stream"]
        .map(|path| connect(&cluster, &format!("GET {path} HTTP/1.1\r\n\r\n")));
    until("both to block", || gauge(&cluster, "unmoor_http_blocking_queries") == Some(2));
    assert_eq!(cluster.send(cluster.request("GET", "/v1/nodes?index=99")).0, 429);
    cluster.get("/v1/nodes?index=1");
    cluster.ok(cluster.as_node("GET", NODE, "allocations?index=99&wait=1ms"));
    drop(waiting);
    until("the places to be free", || gauge(&cluster, "unmoor_http_blocking_queries") == Some(0));
}

#[test]
fn slow_senders_slow_readers_and_oversized_requests_are_cut_off() {
    let cluster = Cluster::start("[http]\nread_timeout = '300ms'\nwrite_timeout = '300ms'");
    let put = |length: usize| format!("PUT /v1/jobs HTTP/1.1\r\nContent-Length: {length}\r\n\r\n{{");
    assert!(!rest(connect(&cluster, "GET /v1/no")).contains("200"));
    assert!(rest(connect(&cluster, &put(9))).contains("did not arrive within"));
    assert!(rest(connect(&cluster, &put(5 << 20))).starts_with("HTTP/1.1 413"));
    assert!(
        !rest(connect(&cluster, &format!("GET /v1/nodes HTTP/1.1\r\nA: {}\r\n\r\n", "a".repeat(200 << 10))))
            .contains("200")
    );
    let (status, text) = cluster.send(cluster.request("PUT", "/v1/jobs").body("[".repeat(9999)));
    assert!(status == 400 && text.contains("recursion limit"), "{text}");

    cluster.run(sleeper("large", json!({ "Meta": { "a": "a".repeat(100 << 10) } })));
    let deaf = connect(&cluster, &"GET /v1/job/large HTTP/1.1\r\n\r\n".repeat(500));
    // Once a reply has begun, the connection is among those counted.
    deaf.peek(&mut [0]).unwrap();
    until("the reader to be dropped", || gauge(&cluster, "unmoor_http_connections") == Some(1));
    assert!(rest(deaf).matches("200 OK").count() < 500);
}

#[test]
fn a_flood_gets_429s_and_costs_no_node_its_life() {
    let mut cluster =
        Cluster::start("[heartbeat]\nmin_ttl = '3s'\ngrace = '2s'\n[http]\nrequests_per_second = 200");
    let node = cluster.agent("a", "");
    cluster.run(sleeper("large", json!({ "Count": 30, "Meta": { "a": "a".repeat(100 << 10) } })));
    // It falls silent now, so once it is down the flood has lasted as long as it takes to lose a node.
    cluster.fake_node(NODE, "witness");
    let is_over = AtomicBool::new(false);
    let was_refused = AtomicBool::new(false);
    let paths = [format!("/v1/node/{node}/allocations"), "/v1/unmoor/node/nobody/allocations".into()];
    std::thread::scope(|scope| {
        for path in paths.iter().cycle().take(16) {
            let cluster = &cluster;
            let is_over = &is_over;
            let was_refused = &was_refused;
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    was_refused
                        .fetch_or(cluster.send(cluster.request("GET", path)).0 == 429, Ordering::Relaxed);
                }
            });
        }
        let began = std::time::Instant::now();
        while !(cluster.log("server").contains("node=\"witness\"") && was_refused.load(Ordering::Relaxed))
            && began.elapsed().as_secs() < 60
        {
            std::thread::sleep(Duration::from_millis(50));
        }
        is_over.store(true, Ordering::Relaxed);
    });
    assert!(
        was_refused.into_inner() && cluster.log("server").matches("missed its heartbeat").count() == 1,
        "{}",
        cluster.log("server")
    );
}
