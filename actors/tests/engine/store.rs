//! The writer: group commit, and what happens when the back end fails.

use tokio::task::JoinSet;

use crate::test_engine::*;

fn namespace(name: &str) -> Command {
    Command::Acl(AclCommand::PutNamespace {
        name: name.into(),
        description: String::new(),
        meta: Labels::new(),
    })
}

#[test]
fn waiting_commands_share_a_commit_and_a_full_queue_refuses() {
    paused(async {
        let disk = Disk::default();
        let clock = Arc::new(SystemClock);
        let (writer, store) = Writer::open(Box::new(disk.clone()), clock, IdSource::new(0), 3).unwrap();
        let mut callers = JoinSet::new();
        for name in ["a", "not valid", "c"] {
            let store = store.clone();
            callers.spawn_local(async move { store.try_submit(namespace(name)).await.is_ok() });
        }
        advance(MS).await;
        assert_eq!(store.try_submit(namespace("d")).await, Err(SubmitError::Busy));
        tokio::task::spawn_local(writer.run_as_task(async || advance(MS).await));
        assert_eq!(callers.join_all().await, [true, false, true]);
        assert_eq!((disk.commits.load(SeqCst), store.snapshot().namespaces().count()), (1, 3));
    });
}

#[test]
fn a_failed_commit_shows_nothing_and_the_engine_recovers_with_the_store() {
    paused(async {
        let mut engine = TestEngine::new();
        let node = engine.add_node(1).await;
        engine.start("report", spec(Batch, 1)).await;
        engine.run(drain(node, Deadline::After(secs(5)))).await;
        *engine.disk.fault.lock().unwrap() = DiskFault::RefusesWrites;
        let before = engine.state();
        assert_eq!(
            engine.context.store.submit(namespace("a")).await,
            Err(SubmitError::Unavailable("no space left".into()))
        );
        advance(secs(60)).await;
        assert_eq!(engine.state(), before);
        assert_eq!(engine.context.health().outages(), ["the store cannot take writes: no space left"]);
        assert!(engine.context.nodes.heartbeat(node).await.is_ok(), "running work is left alone");

        *engine.disk.fault.lock().unwrap() = DiskFault::None;
        advance(300 * MS).await;
        assert_eq!((engine.context.health().outages().len(), engine.active("report").len()), (0, 0));
        assert!(engine.state().namespace("a").is_none());
    });
}

#[test]
fn a_doubtful_commit_that_landed_is_found_and_acted_on() {
    paused(async {
        let mut engine = TestEngine::new();
        engine.add_node(1).await;
        *engine.disk.fault.lock().unwrap() = DiskFault::FailsAfterWrite;
        let register = Command::Job(JobCommand::Register(Submission::new(key("web"), spec(Service, 1))));
        assert!(engine.context.store.submit(register).await.is_err());
        assert!(engine.state().job(&key("web")).is_none());
        *engine.disk.fault.lock().unwrap() = DiskFault::None;
        engine.context.store.changed(&Topic::Allocs, engine.state().index() + 1).await;
        assert_eq!(engine.active("web").len(), 1);
    });
}

#[test]
fn a_command_that_panics_fails_alone() {
    /// Panics when it is read for the second command. The writer reads it once as it opens, and once for each step.
    struct PanickingClock(AtomicUsize);
    impl Clock for PanickingClock {
        fn monotonic(&self) -> Duration {
            assert_ne!(self.0.fetch_add(1, SeqCst), 3, "cracked");
            Duration::ZERO
        }

        fn time_of_day(&self) -> TimeOfDay {
            TimeOfDay::UNIX_EPOCH
        }
    }
    paused(async {
        let clock = Arc::new(PanickingClock(AtomicUsize::new(0)));
        let (writer, store) = Writer::open(Box::new(Memory::default()), clock, IdSource::new(0), 3).unwrap();
        tokio::task::spawn_local(writer.run_as_task(async || advance(MS).await));
        let outcomes = store.submit_all(["a", "b", "c"].map(namespace).into()).await.unwrap();
        assert!(matches!(outcomes[..], [Ok(_), Err(SubmitError::Panicked(_)), Ok(_)]), "{outcomes:?}");
        assert_eq!(
            ["a", "b", "c"].map(|name| store.snapshot().namespace(name).is_some()),
            [true, false, true]
        );
    });
}

#[test]
fn a_nodes_own_health_report_does_not_wake_its_watch() {
    paused(async {
        let mut engine = TestEngine::new();
        let node = engine.add_node(1).await;
        engine.register("web", spec(Service, 1)).await;
        let topic = Topic::Assignments(node);
        let index = engine.state().index_of(&topic);
        engine.sync_nodes().await;
        assert!(tokio::time::timeout(HOUR, engine.context.store.changed(&topic, index)).await.is_err());
        engine.run(drain(node, Deadline::Now)).await;
        assert!(engine.context.store.changed(&topic, index).await.index_of(&topic) > index);
    });
}

#[test]
fn a_follower_takes_over_on_the_leaders_time_whatever_its_own_time_of_day() {
    paused(async {
        let mut leader = Cluster::default();
        let two_hours_fast = Arc::new(VirtualClock::starting_at(leader.now + 2 * HOUR));
        let replica = Replica::default();
        replica.follow_leaders_clock(&*two_hours_fast);
        leader.add_node(1);
        let writes = leader.state.records().map(|record| (record.key(), Some(record))).collect();
        replica.repeat(leader.state.index(), writes);
        replica.follow_leaders_clock(&*two_hours_fast);
        advance(secs(9)).await;
        replica.follow_leaders_clock(&*two_hours_fast);

        let (_writer, store) =
            replica.lead(Box::new(Memory::default()), two_hours_fast.clone(), IdSource::new(0), 1);
        let context = EngineContext::new(
            store,
            two_hours_fast,
            Arc::new(Spread),
            Settings::default(),
            IdSource::new(1),
            watchers::STANDALONE,
        );
        assert_eq!(context.clock.now(), leader.now + secs(9));
    });
}
