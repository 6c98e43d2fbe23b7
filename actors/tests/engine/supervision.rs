//! Actors that fail, and keys that make them.

use crate::test_engine::*;

/// Places like the built-in placer, except for the job `bad` while `is_broken`.
struct Faulty {
    is_broken: AtomicBool,
    misbehave: fn(&Self) -> Result<Choice, PlacementFailure>,
}

impl Faulty {
    fn new(misbehave: fn(&Self) -> Result<Choice, PlacementFailure>) -> Arc<Self> {
        Arc::new(Self { is_broken: AtomicBool::new(true), misbehave })
    }
}

impl Placer for Faulty {
    fn place(&self, state: &State, ask: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        if &*ask.job.key.id == "bad" && self.is_broken.load(SeqCst) {
            (self.misbehave)(self)
        } else {
            Spread.place(state, ask)
        }
    }
}

#[test]
fn every_actor_is_restarted_after_every_kind_of_failure_and_misses_nothing() {
    for actor in watchers::STANDALONE.iter().map(|actor| actor.name) {
        for (fault, cause) in
            [(Fault::Panic, "panicked"), (Fault::Exit, "exited"), (Fault::Hang, "answered no ping")]
        {
            paused(async {
                let mut engine = TestEngine::new();
                let old = engine.add_node(3).await;
                engine.start("web", spec(Service, 2)).await;
                engine.start("report", spec(Batch, 1)).await;
                engine.run(drain(old, Deadline::After(secs(60)))).await;
                engine.actors.inject(actor, fault);
                engine.add_node(3).await;
                engine.register("late", spec(Service, 1)).await;
                advance(secs(40)).await;
                engine.sync_nodes().await;
                assert_eq!(
                    (engine.state().assigned_to(old).count(), engine.active("late").len()),
                    (1, 1),
                    "{actor} {fault:?}"
                );
                advance(secs(20)).await;
                engine.sync_nodes().await;
                assert_eq!(engine.state().draining_nodes().count(), 0, "{actor} {fault:?}");
                let status = engine.actor(actor);
                assert!(status.is_running && status.restarts == 1, "{status:?}");
                assert!(status.last_failure.unwrap().starts_with(cause));
            });
        }
    }
}

#[test]
fn restarts_back_off_and_health_shows_the_gap() {
    paused(async {
        let engine = TestEngine::new();
        advance(MS).await;
        for pause in [10, 20, 40, 80] {
            engine.actors.inject(watchers::scheduler::NAME, Fault::Panic);
            advance((pause - 1) * MS).await;
            assert_eq!(
                engine.context.health().outages(),
                ["scheduler is not running: panicked: an injected fault"]
            );
            advance(2 * MS).await;
            assert!(engine.context.health().outages().is_empty());
        }
    });
}

#[test]
fn a_key_that_always_fails_is_set_aside_while_the_others_go_on() {
    let cases: [(fn(&Faulty) -> _, _); 2] = [
        (|_| std::panic::resume_unwind(Box::new("bad luck")), "panicked: bad luck"),
        (|_| Ok(Choice { node: NodeId::MAX, score: 0 }), "node not found"),
    ];
    for (misbehave, error) in cases {
        paused(async {
            let placer = Faulty::new(misbehave);
            let mut engine = TestEngine::with(TestEngine::without_heartbeats(), placer.clone());
            engine.add_node(2).await;
            engine.register("bad", spec(Service, 1)).await;
            engine.register("good", spec(Service, 1)).await;
            advance(100 * MS).await;
            assert_eq!((engine.active("bad").len(), engine.active("good").len()), (0, 1));
            let status = engine.actor(watchers::scheduler::NAME);
            assert!(status.set_aside[&ReconcileKey::Job(key("bad"))].error.starts_with(error), "{status:?}");
            advance(secs(50)).await;
            assert_eq!(engine.actor(watchers::scheduler::NAME).restarts, status.restarts);

            placer.is_broken.store(false, SeqCst);
            advance(secs(11)).await;
            assert_eq!(
                (engine.active("bad").len(), engine.actor(watchers::scheduler::NAME).set_aside.len()),
                (1, 0)
            );
        });
    }
}

#[tokio::test]
async fn an_actor_stuck_in_a_loop_loses_its_thread_and_its_key() {
    let placer = Faulty::new(|placer| {
        while placer.is_broken.load(SeqCst) {
            std::thread::sleep(MS);
        }
        Err(PlacementFailure::default())
    });
    let mut settings = TestEngine::without_heartbeats();
    settings.supervisor.ping_timeout = secs(1);
    let (writer, store) =
        Writer::open(Box::new(Memory::default()), Arc::new(SystemClock), IdSource::new(0), 9).unwrap();
    let context = EngineContext::new(
        store.clone(),
        Arc::new(SystemClock),
        placer.clone(),
        settings,
        IdSource::new(1),
        watchers::STANDALONE,
    );
    let writer = std::thread::spawn(|| writer.run());
    let watchdog = Watchdog::start(context.clone()).unwrap();

    store.submit(registration(NodeId::MAX, profile("node", 2))).await.unwrap();
    let jobs = [("bad", 90), ("good", 10)].map(|(job, priority)| {
        Command::Job(JobCommand::Register(Submission::new(
            key(job),
            JobSpec { priority, ..spec(Service, 1) },
        )))
    });
    store.submit_all(jobs.into()).await.unwrap();
    let state = tokio::time::timeout(secs(60), store.changed(&Topic::Allocs, store.snapshot().index()))
        .await
        .unwrap();

    assert_eq!(state.allocs(..).map(|alloc| &*alloc.job.id).collect::<Vec<_>>(), ["good"]);
    let health = context.health();
    let expected = SetAside { error: "held the actors' thread for 1s".into(), retry_at: None };
    assert_eq!(
        (
            health.abandoned_threads,
            &health.actors[&watchers::scheduler::NAME].set_aside[&ReconcileKey::Job(key("bad"))]
        ),
        (1, &expected)
    );
    placer.is_broken.store(false, SeqCst);
    drop(watchdog);
    store.close();
    writer.join().unwrap();
}
