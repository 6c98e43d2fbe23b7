//! Watches, stale reads and logins.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::extract::Request;
use serde_json::json;
use tonic::{body::Body, server::Grpc, transport::Endpoint};
use tonic_prost::ProstCodec;
use tower::{ServiceExt, service_fn};

use super::*;
use crate::store::etcd::messages::{Header, Range, RangeResponse};

fn http() -> reqwest::blocking::Client {
    reqwest::blocking::Client::builder().no_proxy().build().unwrap()
}

#[test]
fn a_watch_that_is_dropped_ends_in_etcd() {
    let bench = Bench::new();
    let has_watches = |count: usize| {
        let metrics = http().get(format!("{}/metrics", bench.etcd.url(0))).send().unwrap().text().unwrap();
        metrics.lines().any(|line| line == format!("etcd_debugging_mvcc_watcher_total {count}"))
    };
    let watch =
        || bench.runtime.block_on(bench.keyspace.client.watch(bench.keyspace.now(), TIMEOUT)).unwrap();
    let mut watches = vec![watch(), watch(), watch()];
    polling::until("three watches", || has_watches(3));
    watches.truncate(1);
    polling::until("one watch", || has_watches(1));

    bench.elect();
    for what in ["its start", "the change"] {
        assert!(bench.runtime.block_on(watches[0].next()).is_some(), "{what}");
    }
}

/// Passes calls on to etcd, but answers the next `stale_reads` reads as a member that has seen no write would.
fn start_stale_member(bench: &Bench, stale_reads: Arc<AtomicUsize>) -> String {
    let _runtime = bench.runtime.enter();
    let etcd = Endpoint::from_shared(bench.etcd.url(0)).unwrap().connect_lazy();
    let answer = move |request: Request| async move {
        let is_stale = request.uri().path().ends_with("KV/Range")
            && stale_reads.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok();
        if !is_stale {
            return etcd.oneshot(request.map(Body::new)).await.unwrap();
        }
        let empty = service_fn(|_: tonic::Request<Range>| async {
            Ok(tonic::Response::new(RangeResponse {
                header: Header { revision: 1 },
                entries: Vec::new(),
                more: false,
            }))
        });
        Grpc::new(ProstCodec::default()).unary(empty, request).await
    };
    let listener = bench.runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    bench.runtime.spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    url
}

#[test]
fn a_leader_keeps_its_term_through_stale_reads() {
    let bench = Bench::new();
    let stale_reads = Arc::new(AtomicUsize::new(0));
    let url = start_stale_member(&bench, stale_reads.clone());
    let config =
        format!("[store]\nkind = 'etcd'\nadvertise = 'b:1'\nlease_ttl = '20s'\nendpoints = [{url:?}]");
    let (leader_state, _membership) = join(&config.parse().unwrap(), Default::default()).unwrap();
    polling::until("a leader", || leader_state.role_context().role == Role::Leader);
    let term = leader_state.context().term;

    for count in [1, 5] {
        stale_reads.store(count, SeqCst);
        // A change under `now/` makes the server look.
        let member = Member { address: format!("c:{count}"), version: "9.0.0".into() };
        bench.write(Op::put(bench.keyspace.key("now/member/1"), json(&member).unwrap(), 0));
        polling::until("the stale reads", || stale_reads.load(SeqCst) == 0);
        let after = Instant::now();
        polling::until("a current read", || {
            leader_state.election.borrow().caught_up.is_some_and(|at| at > after)
        });
        assert_eq!(
            (leader_state.role_context().role.clone(), leader_state.context().term),
            (Role::Leader, term)
        );
    }
}

#[test]
fn credentials_may_be_set_before_authentication_is_turned_on() {
    let bench = Bench::new();
    let password = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&password, "hunter2").unwrap();
    let config = StoreConfig {
        endpoints: vec![bench.etcd.url(0)],
        username: "root".into(),
        password_file: password.path().display().to_string(),
        ..StoreConfig::default()
    };
    let client = bench.runtime.block_on(async { Client::new(&config) }).unwrap();
    let fenced_writer =
        FencedWriter { keyspace: Arc::new(Keyspace::new(client, config.prefix)), ..bench.elect() };
    let mut log = bench.log(&fenced_writer);
    log.commit(2, &puts(&[record("before", 1)])).unwrap();

    let steps = [
        ("user/add", json!({ "name": "root", "password": "hunter2" })),
        ("role/add", json!({ "name": "root" })),
        ("user/grant", json!({ "user": "root", "role": "root" })),
        ("enable", json!({})),
    ];
    for (path, body) in steps {
        let url = format!("{}/v3/auth/{path}", bench.etcd.url(0));
        http().post(url).json(&body).send().unwrap().error_for_status().unwrap();
    }
    log.commit(3, &puts(&[record("after", 1)])).unwrap();
    assert_eq!(log.load().unwrap().1.len(), 2);
}
