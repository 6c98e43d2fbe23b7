//! Nothing stops in silence: not a commit, a placer, a host's call or a wake-up.

use std::pin::Pin;

use tokio::time::timeout;

use crate::rig::*;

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
        let rig = Rig::new();
        pass(MS).await;
        rig.disk.hangs.store(true, SeqCst);
        let refused = timeout(secs(17), rig.context.store.submit(namespace("refused"))).await.unwrap();
        assert!(matches!(refused, Err(SubmitError::Unavailable(_))), "{refused:?}");
        assert!(rig.context.health().outages()[0].contains("a commit has not finished in 15s"));
        assert!(timeout(MS, rig.context.store.submit(namespace("at-once"))).await.unwrap().is_err());

        rig.disk.hangs.store(false, SeqCst);
        pass(secs(1)).await;
        rig.run(namespace("later")).await;
        assert_eq!(rig.context.health().outages(), [""; 0]);
        assert_eq!(rig.state().namespaces().map(|it| &*it.name).collect::<Vec<_>>(), ["default", "later"]);
    });
}

#[test]
fn a_window_does_not_end_while_the_store_takes_no_writes() {
    paused(async {
        let mut rig = Rig::new();
        let node = rig.add_node(1).await;
        rig.start("web", service(1, |group| group.disconnect.lost_after = Some(secs(10)))).await;
        rig.run(NodeCommand::MissedHeartbeat { node, brake: false }).await;
        *rig.disk.trouble.lock().unwrap() = Finding::Refuses;
        assert!(rig.context.heartbeat(node).await.is_err());
        pass(secs(30)).await;
        *rig.disk.trouble.lock().unwrap() = Finding::None;
        pass(secs(5)).await;
        assert_eq!(rig.status(node), NodeStatus::Disconnected);
        pass(secs(60)).await;
        assert_eq!(rig.status(node), NodeStatus::Down);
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
fn the_room_of_a_refused_plan_goes_to_the_next_job() {
    paused(async {
        let placer = Arc::new(StopsWhatItPlaces::default());
        let rig = Rig::with(Settings::default(), placer.clone());
        placer.0.get_or_init(|| rig.context.store.clone());
        rig.register("first", JobSpec { priority: 90, ..spec(Service, 1) }).await;
        rig.register("second", spec(Service, 1)).await;
        rig.context.store.submit(registration(NodeId::MAX, profile("node", 1))).await.unwrap();
        pass(secs(1)).await;
        assert_eq!((rig.active("first").len(), rig.active("second").len()), (0, 1));
    });
}

#[test]
fn a_new_node_gets_its_system_jobs_before_a_backlog_or_a_move() {
    paused(async {
        let mut rig = Rig::new();
        let old = rig.add_node(9).await;
        rig.start("logs", JobSpec { priority: 1, ..spec(System, 1) }).await;
        rig.start("moving", service(8, |group| group.migrate.max_parallel = 8)).await;
        rig.start("backlog", JobSpec { priority: 99, ..spec(Service, 50) }).await;
        rig.run(drain(old, Deadline::Never)).await;
        for _ in 0..5 {
            let node = rig.add_node(2).await;
            let state = rig.state();
            let jobs: Vec<&str> = state.assigned_to(node).map(|alloc| &*alloc.job.id).collect();
            assert!(jobs.len() == 2 && jobs.contains(&"logs"), "{jobs:?}");
        }
    });
}

/// Finds no node until it is told to, which is a change that wakes nobody.
struct Moody(AtomicBool);

impl Placer for Moody {
    fn place(&self, state: &State, ask: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        if self.0.load(SeqCst) {
            Spread.place(state, ask)
        } else {
            Err(PlacementFailure { copies: 1, ..PlacementFailure::default() })
        }
    }
}

#[test]
fn the_resync_does_and_counts_only_work_that_nothing_woke_an_actor_for() {
    paused(async {
        let placer = Arc::new(Moody(AtomicBool::new(false)));
        let mut rig = Rig::with(Rig::patient(), placer.clone());
        rig.add_node(1).await;
        rig.register("web", spec(Service, 1)).await;
        pass(secs(150)).await;
        assert_eq!((rig.active("web").len(), rig.actor(ActorKind::Scheduler).resync_found), (0, 0));
        placer.0.store(true, SeqCst);
        pass(secs(62)).await;
        assert_eq!((rig.active("web").len(), rig.actor(ActorKind::Scheduler).resync_found), (1, 1));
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
            let rig = Rig::new();
            let host = Arc::new(Panicking { in_the_future, calls: AtomicUsize::new(0) });
            rig.context.set_nodes(host.clone());
            let plugins = vec![controller(&[Capability::Attach]), node_plugin("node")];
            rig.run(registration(NodeId::MAX, Profile { plugins, ..profile("node", 1) })).await;
            rig.run(register_volume("data", disk("data"))).await;
            rig.register("db", database(|_| {})).await;
            rig.run(claim(&rig.active("db")[0], "data")).await;
            pass(secs(10)).await;
            let failure = rig.state().attachments().next().unwrap().failure.clone().unwrap();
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
        let context = EngineContext::new(store, clock, placer.clone(), settings, IdSource::new(1));
        std::thread::spawn(|| writer.run());
        Self { _watchdog: Watchdog::start(context.clone()).unwrap(), context, placer }
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        let wait = async {
            while !holds(&self.context.store.snapshot()) {
                pass(MS).await;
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
    let mut settings = Rig::patient();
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
    engine.context.retune(settings);
    engine.context.register(NodeId::MIN, SecretHash::of(""), profile("brief", 0)).await.unwrap();
    engine.until(|state| state.node(NodeId::MIN).unwrap().status == NodeStatus::Down).await;
    assert_eq!(engine.context.health().abandoned_threads, 0);
}

#[tokio::test]
async fn an_engine_that_has_given_up_fails_its_calls_and_its_health() {
    let mut settings = Rig::patient();
    settings.supervisor.ping_timeout = 500 * MS;
    let engine = Threaded::start(settings);
    let store = &engine.context.store;
    let jobs = (0..4).map(|number| register(&format!("blocked-{number}"), spec(Service, 1)));
    store.submit_all(jobs.chain([registration(NodeId::MAX, profile("node", 9))]).collect()).await.unwrap();
    let cause = timeout(secs(60), store.failed()).await.unwrap();
    assert!(cause.starts_with("the engine has given up"), "{cause}");
    assert_eq!(store.submit(namespace("late")).await, Err(SubmitError::Unavailable(cause.clone())));
    assert!(engine.context.heartbeat(NodeId::MAX).await.is_err());
    assert!(engine.context.health().outages()[0].contains(&cause));
}

#[test]
fn freed_room_goes_to_the_blocked_job_of_highest_priority_although_another_is_being_planned() {
    paused(async {
        let rig = Rig::new();
        rig.register("urgent", JobSpec { priority: 90, ..spec(Service, 1) }).await;
        let together =
            vec![register("other", spec(Service, 1)), registration(NodeId::MAX, profile("node", 1))];
        rig.context.store.submit_all(together).await.unwrap();
        pass(MS).await;
        assert_eq!((rig.active("urgent").len(), rig.active("other").len()), (1, 0));
    });
}
