//! Nothing stops in silence: not a commit, a placer, a host's call or a wake-up.

use std::pin::Pin;

use tokio::time::timeout;

use crate::test_engine::*;

fn namespace(name: &str) -> Command {
    Command::Acl(AclCommand::PutNamespace {
        name: name.into(),
        description: String::new(),
        meta: Labels::new(),
    })
}

fn register(job: &str, spec: JobSpec) -> Command {
    Command::Job(JobCommand::Register(Submission::new(key(job), spec)))
}

#[test]
fn a_hung_commit_fails_health_and_writes_and_what_was_refused_is_not_applied_later() {
    paused(async {
        let engine = TestEngine::new();
        advance(MS).await;
        engine.disk.hangs.store(true, SeqCst);
        let refused = timeout(secs(17), engine.context.store.submit(namespace("refused"))).await.unwrap();
        assert!(matches!(refused, Err(SubmitError::Unavailable(_))), "{refused:?}");
        assert!(engine.context.health().outages()[0].contains("a commit has not finished in 15s"));
        assert!(timeout(MS, engine.context.store.submit(namespace("at-once"))).await.unwrap().is_err());

        engine.disk.hangs.store(false, SeqCst);
        advance(secs(1)).await;
        engine.run(namespace("later")).await;
        assert_eq!(engine.context.health().outages(), [""; 0]);
        assert_eq!(engine.state().namespaces().map(|it| &*it.name).collect::<Vec<_>>(), ["default", "later"]);
    });
}

#[test]
fn a_window_does_not_end_while_the_store_takes_no_writes() {
    paused(async {
        let mut engine = TestEngine::new();
        let node = engine.add_node(1).await;
        engine.start("web", service(1, |group| group.disconnect.lost_after = Some(secs(10)))).await;
        engine.run(NodeCommand::MissedHeartbeat { node, brake: false }).await;
        *engine.disk.fault.lock().unwrap() = DiskFault::RefusesWrites;
        assert!(engine.context.nodes.heartbeat(node).await.is_err());
        advance(secs(30)).await;
        *engine.disk.fault.lock().unwrap() = DiskFault::None;
        advance(secs(5)).await;
        assert_eq!(engine.status(node), NodeStatus::Disconnected);
        advance(secs(60)).await;
        assert_eq!(engine.status(node), NodeStatus::Down);
    });
}

/// Queues a stop of each job named `first` that it places, so that the stop is stored just before the plan.
#[derive(Default)]
struct StopsWhatItPlaces(std::sync::OnceLock<unmoor_actors::Store>);

impl Placer for StopsWhatItPlaces {
    fn place(&self, state: &State, request: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        let choice = Spread.place(state, request)?;
        if request.job.key == key("first") {
            let stop = JobCommand::Stop { job: key("first"), purge: false, skip_shutdown_delay: false };
            futures_util::FutureExt::now_or_never(self.0.get().unwrap().submit(stop));
        }
        Ok(choice)
    }
}

#[test]
fn the_capacity_of_a_refused_plan_goes_to_the_next_job() {
    paused(async {
        let placer = Arc::new(StopsWhatItPlaces::default());
        let engine = TestEngine::with(Settings::default(), placer.clone());
        placer.0.get_or_init(|| engine.context.store.clone());
        engine.register("first", JobSpec { priority: 90, ..spec(Service, 1) }).await;
        engine.register("second", spec(Service, 1)).await;
        engine.context.store.submit(registration(NodeId::MAX, profile("node", 1))).await.unwrap();
        advance(secs(1)).await;
        assert_eq!((engine.active("first").len(), engine.active("second").len()), (0, 1));
    });
}

#[test]
fn a_new_node_gets_its_system_jobs_before_a_backlog_or_a_move() {
    paused(async {
        let mut engine = TestEngine::new();
        let old = engine.add_node(9).await;
        engine.start("logs", JobSpec { priority: 1, ..spec(System, 1) }).await;
        engine.start("moving", service(8, |group| group.migrate.max_parallel = 8)).await;
        engine.start("backlog", JobSpec { priority: 99, ..spec(Service, 50) }).await;
        engine.run(drain(old, Deadline::Never)).await;
        for _ in 0..5 {
            let node = engine.add_node(2).await;
            let state = engine.state();
            let jobs: Vec<&str> = state.assigned_to(node).map(|alloc| &*alloc.job.id).collect();
            assert!(jobs.len() == 2 && jobs.contains(&"logs"), "{jobs:?}");
        }
    });
}

/// Finds no node until it is told to, which is a change that wakes nobody.
struct Switchable(AtomicBool);

impl Placer for Switchable {
    fn place(&self, state: &State, ask: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        if self.0.load(SeqCst) {
            Spread.place(state, ask)
        } else {
            Err(PlacementFailure { allocs: 1, ..PlacementFailure::default() })
        }
    }
}

#[test]
fn the_resync_does_and_counts_only_work_that_nothing_woke_an_actor_for() {
    paused(async {
        let placer = Arc::new(Switchable(AtomicBool::new(false)));
        let mut engine = TestEngine::with(TestEngine::without_heartbeats(), placer.clone());
        engine.add_node(1).await;
        engine.register("web", spec(Service, 1)).await;
        advance(secs(150)).await;
        assert_eq!(
            (engine.active("web").len(), engine.actor(watchers::scheduler::NAME).resync_found),
            (0, 0)
        );
        placer.0.store(true, SeqCst);
        advance(secs(62)).await;
        assert_eq!(
            (engine.active("web").len(), engine.actor(watchers::scheduler::NAME).resync_found),
            (1, 1)
        );
    });
}

struct Panicking {
    in_the_future: bool,
    calls: AtomicUsize,
}

impl Nodes for Panicking {
    fn deliver(&self, _: &StorageCall) -> Option<Pin<Box<dyn Future<Output = Answer> + Send>>> {
        self.calls.fetch_add(1, SeqCst);
        let panic = || std::panic::resume_unwind(Box::new("no credentials"));
        if self.in_the_future {
            Some(Box::pin(async move { panic() }))
        } else {
            Some(Box::pin(std::future::ready(panic())))
        }
    }
}

#[test]
fn a_hosts_call_that_panics_is_a_failed_call_with_back_off() {
    for in_the_future in [false, true] {
        paused(async {
            let engine = TestEngine::new();
            let host = Arc::new(Panicking { in_the_future, calls: AtomicUsize::new(0) });
            engine.context.csi.set_nodes(host.clone());
            let plugins = vec![controller(&[Capability::Attach]), node_plugin("node")];
            engine.run(registration(NodeId::MAX, Profile { plugins, ..profile("node", 1) })).await;
            engine.run(register_volume("data", disk("data"))).await;
            engine.register("db", database(|_| {})).await;
            engine.run(claim(&engine.active("db")[0], "data")).await;
            advance(secs(10)).await;
            let failure = engine.state().attachments().next().unwrap().failure.clone().unwrap();
            assert_eq!(failure.message, "the host's code panicked: no credentials");
            assert_eq!(host.calls.load(SeqCst), 7, "after 0, 0.1, 0.3, 0.7, 1.5, 3.1 and 6.3 s");
        });
    }
}

/// Blocks its thread until the test is over.
#[derive(Default)]
struct Blocking {
    calls: AtomicUsize,
    is_released: AtomicBool,
}

impl Placer for Blocking {
    fn place(&self, state: &State, ask: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        if ask.job.key.id.starts_with("blocked") {
            self.calls.fetch_add(1, SeqCst);
            while !self.is_released.load(SeqCst) {
                std::thread::sleep(MS);
            }
        }
        Spread.place(state, ask)
    }
}

/// The writer and the actors on threads of their own, as in a server.
struct Threaded {
    context: Arc<EngineContext>,
    placer: Arc<Blocking>,
    _watchdog: Watchdog,
}

impl Threaded {
    fn start(settings: Settings) -> Self {
        let clock = Arc::new(SystemClock);
        let (writer, store) =
            Writer::open(Box::new(Memory::default()), clock.clone(), IdSource::new(0), 9).unwrap();
        let placer = Arc::<Blocking>::default();
        let context = EngineContext::new(
            store,
            clock,
            placer.clone(),
            settings,
            IdSource::new(1),
            watchers::STANDALONE,
        );
        std::thread::spawn(|| writer.run());
        Self { _watchdog: Watchdog::start(context.clone()).unwrap(), context, placer }
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        let wait = async {
            while !holds(&self.context.store.snapshot()) {
                advance(MS).await;
            }
        };
        timeout(secs(60), wait).await.unwrap();
    }
}

impl Drop for Threaded {
    fn drop(&mut self) {
        self.placer.is_released.store(true, SeqCst);
        self.context.store.close();
    }
}

#[tokio::test]
async fn a_deadline_and_a_lost_node_do_not_wait_for_a_placer() {
    let mut settings = TestEngine::without_heartbeats();
    settings.supervisor.ping_timeout = HOUR;
    let engine = Threaded::start(settings.clone());
    let store = &engine.context.store;
    store.submit(registration(NodeId::MAX, profile("node", 2))).await.unwrap();
    store.submit(register("web", spec(Service, 1))).await.unwrap();
    engine.until(|state| state.allocs(..).count() == 1).await;
    store.submit(register("blocked", spec(Service, 1))).await.unwrap();
    engine.until(|_| engine.placer.calls.load(SeqCst) == 1).await;

    store.submit(drain(NodeId::MAX, Deadline::After(50 * MS))).await.unwrap();
    engine.until(|state| state.allocs(..).all(|alloc| alloc.desired.stop.is_some())).await;
    settings.heartbeat.min_ttl = 100 * MS;
    settings.heartbeat.grace = Duration::ZERO;
    engine.context.apply_settings(settings);
    engine.context.nodes.register(NodeId::MIN, SecretHash::of(""), profile("brief", 0)).await.unwrap();
    engine.until(|state| state.node(NodeId::MIN).unwrap().status == NodeStatus::Down).await;
    assert_eq!(engine.context.health().abandoned_threads, 0);
}

#[tokio::test]
async fn an_engine_that_has_given_up_fails_its_calls_and_its_health() {
    let mut settings = TestEngine::without_heartbeats();
    settings.supervisor.ping_timeout = 500 * MS;
    let engine = Threaded::start(settings);
    let store = &engine.context.store;
    let jobs = (0..4).map(|number| register(&format!("blocked-{number}"), spec(Service, 1)));
    store.submit_all(jobs.chain([registration(NodeId::MAX, profile("node", 9))]).collect()).await.unwrap();
    let cause = timeout(secs(60), store.until_given_up()).await.unwrap();
    assert!(cause.starts_with("the engine has given up"), "{cause}");
    assert_eq!(store.submit(namespace("late")).await, Err(SubmitError::Unavailable(cause.clone())));
    assert!(engine.context.nodes.heartbeat(NodeId::MAX).await.is_err());
    assert!(engine.context.health().outages()[0].contains(&cause));
}

#[test]
fn freed_capacity_goes_to_the_blocked_job_of_highest_priority_although_another_is_being_planned() {
    paused(async {
        let engine = TestEngine::new();
        engine.register("urgent", JobSpec { priority: 90, ..spec(Service, 1) }).await;
        let together =
            vec![register("other", spec(Service, 1)), registration(NodeId::MAX, profile("node", 1))];
        engine.context.store.submit_all(together).await.unwrap();
        advance(MS).await;
        assert_eq!((engine.active("urgent").len(), engine.active("other").len()), (1, 0));
    });
}
