//! `Builder::test`, as a host's own tests use it.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use unmoor::{Drain, DrainState, Engine, Event, FleetStatus, JobKind, MaxNodes, attach::MemoryStore};

use crate::support::{
    Fault, FaultyStore, MINUTE, builder, job, node, node_names, start_machine, until_healthy,
};

/// Returns all that a host can see of a drain in which each move takes a quarter of an hour.
async fn slow_fleet_drain(engine: Engine) -> Vec<String> {
    let mut events = engine.events();
    start_machine(&engine, "a", Duration::ZERO).await;
    start_machine(&engine, "b", Duration::ZERO).await;
    engine.run_job(job("web", JobKind::Service, 5)).await.unwrap();
    until_healthy(&mut events, 5).await;
    start_machine(&engine, "c", 15 * MINUTE).await;
    engine.set_eligible("b", false).await.unwrap();

    let began = Instant::now();
    let mut drain = Drain::nodes(["a", "b"]);
    drain.max_nodes = Some(MaxNodes::Count(1));
    let mut seen = vec![format!("{:?}", engine.forecast_async(&drain).await.unwrap())];
    engine.drain(&drain).await.unwrap();
    while engine.fleet_drains().unwrap()[0].status != FleetStatus::Complete {
        let event = events.next().await.unwrap();
        seen.push(format!("{:?} {event:?}", began.elapsed()));
    }
    assert!(began.elapsed() >= 60 * MINUTE, "{seen:#?}");
    seen.push(format!("{:?}", engine.fleet_drains().unwrap()));
    seen
}

#[test]
fn an_hours_drain_is_the_same_for_the_same_seed() {
    let run = |seed| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        runtime.unwrap().block_on(builder().test(seed, slow_fleet_drain)).unwrap()
    };
    let first = run(1);
    assert_eq!(first, run(1));
    assert_eq!(first, run(1));
    assert_ne!(first, run(2));
}

#[tokio::test(start_paused = true)]
async fn a_deadline_carries_on_through_a_kill() {
    let store = MemoryStore::new();
    let first = builder().store(store.clone()).test(1, async |engine| {
        let mut events = engine.events();
        start_machine(&engine, "a", Duration::ZERO).await;
        engine.run_job(job("report", JobKind::Batch, 1)).await.unwrap();
        until_healthy(&mut events, 1).await;
        let mut drain = Drain::nodes(["a"]);
        drain.deadline = Some(60 * MINUTE);
        engine.drain(&drain).await.unwrap();
        std::future::pending::<()>().await;
    });
    let began = Instant::now();
    timeout(10 * MINUTE, first).await.unwrap_err();
    sleep(20 * MINUTE).await;

    let second = builder().store(store).test(1, async |engine| {
        start_machine(&engine, "a", Duration::ZERO).await;
        engine.drain_ended("a").await.unwrap().state
    });
    assert_eq!(second.await.unwrap(), DrainState::Drained);
    assert_eq!(began.elapsed().as_secs() / 60, 60);
}

#[tokio::test(start_paused = true)]
async fn a_restart_with_the_same_seed_draws_new_ids() {
    let store = MemoryStore::new();
    let mut ids = Vec::new();
    for name in ["a", "b"] {
        let run = builder().store(store.clone()).test(1, async |engine| {
            engine.register_node(node(name)).await.unwrap();
            let mut drain = Drain::nodes([name]);
            drain.has_step = true;
            engine.drain(&drain).await.unwrap().fleet_drain.unwrap()
        });
        ids.push(run.await.unwrap());
    }
    assert_ne!(ids[0], ids[1]);
}

#[tokio::test(start_paused = true)]
async fn a_clone_that_outlives_the_body_fails_and_nothing_is_on_disk() {
    let dir = tempfile::tempdir().unwrap();
    let engine = builder().data_dir(&dir).test(1, async |engine| engine).await.unwrap();
    assert!(engine.register_node(node("a")).await.unwrap_err().to_string().contains("shut down"));
    assert_eq!(engine.events().next().await, None);
    engine.shutdown().await.unwrap();
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[tokio::test(start_paused = true)]
async fn shutdown_finishes_the_queued_writes() {
    let run = builder().test(1, async |engine| {
        engine.register_node(node("a")).await.unwrap();
        let mut events = engine.events();
        let drain = Drain::nodes(["a"]);
        let (started, stopped) = tokio::join!(biased; engine.drain(&drain), engine.shutdown());
        started.unwrap();
        stopped.unwrap();
        assert!(matches!(events.next().await, Some(Event::DrainStarted { .. })));
        assert!(engine.health().has_ended);
    });
    run.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_store_may_lock_and_yield_but_not_sleep() {
    let store = FaultyStore::new(Fault::None);
    let run = builder().store(store.clone()).test(1, async |engine| {
        for number in 0..300 {
            engine.register_node(node(&format!("node-{number}"))).await.unwrap();
        }
        node_names(&engine).len()
    });
    assert_eq!(run.await.unwrap(), 300);

    store.set(Fault::Sleeps);
    let error = builder().store(store).test(1, async |_| ()).await.unwrap_err();
    assert!(error.to_string().contains("it waits for a timer"), "{error}");
}
