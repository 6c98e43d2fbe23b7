//! Opening, cloning and stopping an engine that runs on threads.

use std::sync::{Arc, Mutex, mpsc};

use unmoor::{Candidate, Drain, Engine, ErrorKind, Event, JobKind, Placement, Placer};

use crate::support::{
    Fault, FaultyStore, MINUTE, builder, eventually, in_memory, job, node, node_names, start_machine,
    until_healthy,
};

async fn shutdown_ends_all_clones_and_frees_the_store() {
    let dir = tempfile::tempdir().unwrap();
    let engine = builder().data_dir(&dir).open().await.unwrap();
    let clone = engine.clone();
    let mut events = engine.events();
    clone.register_node(node("a")).await.unwrap();
    assert_eq!(builder().data_dir(&dir).open().await.unwrap_err().kind(), ErrorKind::Conflict);

    let (waited, stopped, stopped_too) =
        tokio::join!(biased; clone.assignments("a", u64::MAX), engine.shutdown(), clone.shutdown());
    stopped.and(stopped_too).unwrap();
    let errors = [
        waited.unwrap_err(),
        clone.nodes().unwrap_err(),
        clone.snapshot().unwrap_err(),
        clone.register_node(node("b")).await.unwrap_err(),
        clone.fence("a", "off").await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("has been shut down"), "{error}");
    }
    assert!(matches!(events.next().await, Some(Event::NodeReady { .. })));
    assert_eq!(events.next().await, None);

    let reopened = tokio::spawn(builder().data_dir(&dir).open()).await.unwrap().unwrap();
    assert_eq!(node_names(&reopened), ["a"]);
    tokio::spawn(async move { reopened.shutdown().await }).await.unwrap().unwrap();
}

#[tokio::test]
async fn shutdown_on_a_current_thread_runtime() {
    shutdown_ends_all_clones_and_frees_the_store().await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn shutdown_on_a_multi_thread_runtime() {
    shutdown_ends_all_clones_and_frees_the_store().await;
}

#[tokio::test]
async fn only_dropping_the_last_clone_closes_the_store() {
    let dir = tempfile::tempdir().unwrap();
    let engine = builder().data_dir(&dir).open().await.unwrap();
    let clone = engine.clone();
    drop(engine);
    clone.register_node(node("a")).await.unwrap();
    drop(clone);
    assert_eq!(node_names(&builder().data_dir(&dir).open().await.unwrap()), ["a"]);
}

#[tokio::test]
async fn a_builder_that_cannot_work_says_what_to_change() {
    let store = || FaultyStore::new(Fault::None);
    let etcd =
        || Engine::builder("[store]\nkind = 'etcd'\nendpoints = ['http://127.0.0.1:1']".parse().unwrap());
    let cases = [
        (builder().open().await, "call `Builder::data_dir`"),
        (builder().store(store()).start("unused"), "use `Builder::open`"),
        (etcd().store(store()).open().await, "an election of its own"),
        (etcd().term(1).open().await, "an election of its own"),
    ];
    for (outcome, expected) in cases {
        let error = outcome.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains(expected), "{error}");
    }
}

/// The store's calls can only finish while the test's one thread is free.
#[tokio::test]
async fn open_shutdown_and_drop_leave_the_runtime_free() {
    let store = FaultyStore::new(Fault::Sleeps);
    for name in ["shut-down", "dropped"] {
        let engine = builder().store(store.clone()).open().await.unwrap();
        let mut events = engine.events();
        store.set(Fault::Hangs);
        tokio::select! {
            outcome = engine.register_node(node(name)) => panic!("the commit should hang: {outcome:?}"),
            () = eventually(async || store.is_hanging()) => {}
        }
        if name == "dropped" {
            drop(engine);
            store.set(Fault::Sleeps);
        } else {
            let (stopped, ()) = tokio::join!(biased; engine.shutdown(), async { store.set(Fault::Sleeps) });
            stopped.unwrap();
        }
        while events.next().await.is_some() {}
    }
    assert_eq!(node_names(&builder().store(store).open().await.unwrap()), ["dropped", "shut-down"]);
}

#[tokio::test]
async fn shutdown_says_so_when_a_commit_keeps_the_store_open() {
    let store = FaultyStore::new(Fault::None);
    let config = "[supervisor]\nping_interval = '100ms'\nping_timeout = '1s'".parse().unwrap();
    let engine = Engine::builder(config).store(store.clone()).open().await.unwrap();
    store.set(Fault::Hangs);
    assert_eq!(engine.register_node(node("a")).await.unwrap_err().kind(), ErrorKind::Unavailable);
    let error = engine.shutdown().await.unwrap_err();
    assert!(error.to_string().contains("the store stays open"), "{error}");
    store.set(Fault::Fails);
}

/// Drops the engine that it is sent, on the planning thread.
struct DropsEngine {
    engine: Mutex<mpsc::Receiver<Engine>>,
    /// Set if the drop came back while the engine's threads still held the store.
    outcome: Arc<Mutex<Option<bool>>>,
    dir: std::path::PathBuf,
}

impl Placer for DropsEngine {
    fn place<'a>(&self, placement: &Placement<'a>) -> Option<Candidate<'a>> {
        if let Ok(engine) = self.engine.lock().unwrap().recv_timeout(MINUTE) {
            drop(engine);
            *self.outcome.lock().unwrap() = Some(builder().start(&self.dir).is_err());
        }
        placement.candidates().next()
    }
}

#[tokio::test]
async fn a_callback_may_drop_the_last_clone() {
    let dir = tempfile::tempdir().unwrap();
    let (sender, receiver) = mpsc::channel();
    let outcome = Arc::new(Mutex::new(None));
    let placer =
        DropsEngine { engine: Mutex::new(receiver), outcome: outcome.clone(), dir: dir.path().into() };
    let engine = builder().placer(placer).data_dir(&dir).open().await.unwrap();
    let mut events = engine.events();
    engine.register_node(node("a")).await.unwrap();
    engine.run_job(job("web", JobKind::Service, 1)).await.unwrap();
    sender.send(engine).unwrap();
    drop(sender);
    while events.next().await.is_some() {}
    eventually(async || outcome.lock().unwrap().is_some()).await;
    assert_eq!(*outcome.lock().unwrap(), Some(true), "the drop must not wait for its own thread");
    assert_eq!(builder().data_dir(&dir).open().await.unwrap().jobs().unwrap(), ["web"]);
}

#[tokio::test]
async fn the_async_forecast_is_the_blocking_one() {
    let engine = in_memory().open().await.unwrap();
    let mut events = engine.events();
    start_machine(&engine, "a", std::time::Duration::ZERO).await;
    engine.run_job(job("web", JobKind::Service, 2)).await.unwrap();
    until_healthy(&mut events, 2).await;
    engine.register_node(node("b")).await.unwrap();
    let drain = Drain::nodes(["a"]);
    let forecast = engine.forecast_async(&drain).await.unwrap();
    assert_eq!(forecast.moves.len(), 2);
    assert_eq!(forecast.waves, engine.forecast(&drain).unwrap().waves);
    assert_eq!(
        engine.forecast_async(&Drain::nodes(["absent"])).await.unwrap_err().kind(),
        ErrorKind::NotFound
    );
    engine.shutdown().await.unwrap();
}
