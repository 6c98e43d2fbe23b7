//! Health and metrics with no HTTP.

use std::time::Duration;

use unmoor::{Candidate, Drain, JobKind, Placement, Placer};

use crate::support::{MINUTE, builder, eventually, in_memory, job, start_machine, until_healthy};

#[tokio::test]
async fn an_engine_is_healthy_from_open_until_shutdown() {
    let engine = in_memory().open().await.unwrap();
    let health = engine.health();
    assert!(health.is_ok && health.is_leader && !health.has_ended, "{health:?}");
    assert_eq!(health.problems, [""; 0]);
    assert!(!health.actors.is_empty());
    assert!(health.actors.iter().all(|actor| actor.is_running), "{health:?}");

    engine.shutdown().await.unwrap();
    let health = engine.health();
    assert!(!health.is_ok && !health.is_leader && health.has_ended, "{health:?}");
    assert!(health.actors.iter().all(|actor| !actor.is_running), "{health:?}");
}

struct Panics;

impl Placer for Panics {
    fn place<'a>(&self, _: &Placement<'a>) -> Option<Candidate<'a>> {
        std::panic::resume_unwind(Box::new("a bug in the placer"))
    }
}

#[tokio::test(start_paused = true)]
async fn health_names_the_actor_and_the_key_that_keep_failing() {
    let run = builder().placer(Panics).test(1, async |engine| {
        assert!(engine.health().is_ok);
        start_machine(&engine, "a", Duration::ZERO).await;
        engine.run_job(job("web", JobKind::Service, 1)).await.unwrap();
        eventually(async || engine.health().problems == ["keys set aside: 1"]).await;
        engine.health()
    });
    let health = run.await.unwrap();
    assert!(health.is_ok);
    let actor = health.actors.iter().find(|actor| actor.restarts > 0).unwrap();
    assert!(actor.set_aside[0].key.contains("web"), "{actor:?}");
    assert!(actor.set_aside[0].error.contains("a bug in the placer"), "{actor:?}");
    assert!(actor.set_aside[0].retry_at.is_some());
}

#[tokio::test(start_paused = true)]
async fn metrics_show_a_drain_that_waits() {
    let run = builder().test(1, async |engine| {
        let mut events = engine.events();
        start_machine(&engine, "a", Duration::ZERO).await;
        engine.run_job(job("web", JobKind::Service, 1)).await.unwrap();
        until_healthy(&mut events, 1).await;
        engine.drain(&Drain::nodes(["a"])).await.unwrap();
        tokio::time::sleep(5 * MINUTE).await;

        let metrics = engine.metrics();
        assert_eq!(metrics.nodes_by_status["ready"], 1);
        assert_eq!(metrics.drains.by_state["draining"], 1);
        assert_eq!(metrics.drains.oldest_age.as_secs(), 300);
        let reason = engine.drain_progress("a").unwrap().reason.unwrap();
        assert_eq!(metrics.drains.waiting_by_reason[&*reason.code], 1);
        assert!(metrics.commit_times.count > 0);
        assert!(metrics.actors.iter().any(|actor| actor.passes > 0));
    });
    run.await.unwrap();
}
