//! Real threads, and a host whose calls block them.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, mpsc},
};

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use unmoor::Reason;

use crate::host::*;

/// Blocks its thread in each call about `db-a`, until the test is over.
struct BlockingHost {
    inner: Host,
    calls: UnboundedSender<String>,
    test_is_over: Mutex<mpsc::Receiver<()>>,
}

impl Orchestrator for BlockingHost {
    async fn perform(&self, action: Action) -> Result<Answer, BoxError> {
        self.calls.send(text(&action))?;
        if text(&action).contains("db-a") {
            self.test_is_over.lock().unwrap().recv()?;
        }
        self.inner.perform(action).await
    }

    async fn inspect(&self, node: &str) -> Result<Vec<Observation>, BoxError> {
        self.inner.inspect(node).await
    }
}

#[tokio::test]
async fn a_call_that_blocks_delays_no_other_action_no_deadline_and_no_shutdown() {
    let inner = Host::with_database();
    inner.reply("cordon d", Reply::Panic);
    let (calls, mut asked) = unbounded_channel();
    let (_test_is_running, test_is_over) = mpsc::channel();
    let host = Arc::new(BlockingHost { inner: inner.clone(), calls, test_is_over: Mutex::new(test_is_over) });
    let config = "[store]\nkind = 'memory'\n[attach]\ncall_timeout = '24h'".parse().unwrap();
    let engine = Engine::builder(config).attach(host.clone()).open().await.unwrap();
    inner.connect(Some(engine.clone()));
    engine.sync(inner.everything()).await.unwrap();
    let mut until_asked = async |expected: &str| while asked.recv().await.unwrap() != expected {};

    engine.drain(&Drain::nodes(["a", "d"])).await.unwrap();
    until_asked("move db-a").await;
    engine.drain(&Drain::nodes(["e"])).await.unwrap();
    assert_eq!(engine.drain_ended("e").await.unwrap().state, DrainState::Drained);
    engine.drain(&within(0, "a")).await.unwrap();
    until_asked("move db-a!").await;
    engine.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_stopped_engine_lets_go_of_its_host() {
    let host = Arc::new(Host::with_nodes());
    let dir = tempfile::tempdir().unwrap();
    let engine =
        Engine::builder(Default::default()).data_dir(dir.path()).attach(host.clone()).open().await.unwrap();
    engine.shutdown().await.unwrap();
    assert_eq!(Arc::strong_count(&host), 1);
    let error = Engine::start(Default::default(), dir.path()).unwrap_err();
    assert!(error.to_string().contains("made in attached mode"), "{error}");
}

#[tokio::test]
async fn blocked_moves_are_not_repeated_and_leave_threads_for_what_is_urgent() {
    const GRACEFUL_THREADS: usize = 512;
    let inner = Host::with_nodes();
    let nodes: Vec<String> = (0..GRACEFUL_THREADS).map(|index| format!("a{index}")).collect();
    for node in &nodes {
        let group = format!("db-{node}");
        inner.put(node, Node::new(node).schedulable(false));
        inner.put(&group, Group::service(&group, 1));
        inner.start(&group, node);
    }
    inner.put("disk", Attachment::new("disk", "e", "x"));
    let (calls, mut asked) = unbounded_channel();
    let (_test_is_running, test_is_over) = mpsc::channel();
    let host = BlockingHost { inner: inner.clone(), calls, test_is_over: Mutex::new(test_is_over) };
    let config = "store.kind = 'memory'\nheartbeat.grace = '1s'\n\
        attach = { call_timeout = '1s',  calls_per_second = 10000 }";
    let engine = Engine::builder(config.parse().unwrap()).attach(host).open().await.unwrap();
    inner.connect(Some(engine.clone()));
    engine.sync(inner.everything()).await.unwrap();

    engine.drain(&Drain::nodes(&nodes)).await.unwrap();
    let mut blocked = BTreeSet::new();
    while blocked.len() < GRACEFUL_THREADS {
        assert!(blocked.insert(asked.recv().await.unwrap()), "a blocked call was repeated");
    }
    let is_held_back =
        |reason: &Reason| reason.text.ends_with("an earlier call for it still blocks its thread");
    while !engine.explain_node("a0").unwrap().iter().any(is_held_back) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    engine.set_eligible("d", false).await.unwrap();
    assert_eq!(asked.recv().await.unwrap(), "cordon d");
    inner.put("e", Node::new("e").state(NodeState::Down));
    assert_eq!(asked.recv().await.unwrap(), "fence e");
    engine.drain(&within(0, "a0")).await.unwrap();
    assert_eq!(asked.recv().await.unwrap(), "move db-a0-a0!");
    engine.shutdown().await.unwrap();
}

#[tokio::test]
async fn a_call_that_blocks_past_its_time_out_is_a_problem_until_it_ends() {
    let inner = Host::with_database();
    let (calls, _asked) = unbounded_channel();
    let (blocks, test_is_over) = mpsc::channel();
    let host = BlockingHost { inner: inner.clone(), calls, test_is_over: Mutex::new(test_is_over) };
    let config = "store.kind = 'memory'\nattach.call_timeout = '1s'";
    let engine = Engine::builder(config.parse().unwrap()).attach(host).open().await.unwrap();
    inner.connect(Some(engine.clone()));
    engine.sync(inner.everything()).await.unwrap();
    let until_problems_are = async |expected: &[&str]| {
        while engine.health().problems != expected {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };

    engine.drain(&Drain::nodes(["a"])).await.unwrap();
    let problem =
        "calls to the host that still block after their time-out: 1; the oldest is the move of db-a";
    tokio::time::timeout(Duration::from_secs(60), until_problems_are(&[problem])).await.unwrap();
    assert!(engine.health().is_ok);
    drop(blocks);
    tokio::time::timeout(Duration::from_secs(60), until_problems_are(&[])).await.unwrap();
    engine.shutdown().await.unwrap();
}
