//! Nothing stops in silence: not a commit, a placer, a host's call or a wake-up.

use std::pin::Pin;

use tokio::time::timeout;

use crate::rig::*;

fn namespace(name: &str) -> Command {
    Command::PutNamespace { name: name.into(), description: String::new(), meta: Labels::new() }
}

fn register(job: &str, spec: JobSpec) -> Command {
    Command::RegisterJob(Submission::new(key(job), spec))
}

#[test]
fn a_hung_commit_fails_health_and_writes_and_what_was_refused_is_not_applied_later() {
    paused(async {
        let rig = Rig::new();
        pass(MS).await;
        rig.disk.hangs.store(true, SeqCst);
        let refused = timeout(secs(17), rig.hub.store.submit(namespace("refused"))).await.unwrap();
        assert!(matches!(refused, Err(SubmitError::Unavailable(_))), "{refused:?}");
        assert!(rig.hub.health().outages()[0].contains("a commit has not finished in 15s"));
        assert!(timeout(MS, rig.hub.store.submit(namespace("at-once"))).await.unwrap().is_err());

        rig.disk.hangs.store(false, SeqCst);
        pass(secs(1)).await;
        rig.run(namespace("later")).await;
        assert_eq!(rig.hub.health().outages(), [""; 0]);
        assert_eq!(rig.state().namespaces().map(|it| &*it.name).collect::<Vec<_>>(), ["default", "later"]);
    });
}

#[test]
fn a_window_does_not_end_while_the_store_takes_no_writes() {
    paused(async {
        let mut rig = Rig::new();
        let node = rig.add_node(1).await;
        rig.start("web", service(1, |group| group.disconnect.lost_after = Some(secs(10)))).await;
        rig.run(Command::NodeSilent { node, brake: false }).await;
        *rig.disk.trouble.lock().unwrap() = Trouble::Refuses;
        assert!(rig.hub.heartbeat(node).await.is_err());
        pass(secs(30)).await;
        *rig.disk.trouble.lock().unwrap() = Trouble::None;
        pass(secs(5)).await;
        assert_eq!(rig.status(node), NodeStatus::Disconnected);
        pass(secs(60)).await;
        assert_eq!(rig.status(node), NodeStatus::Down);
    });
}

#[test]
fn the_room_of_a_refused_plan_goes_to_the_next_job() {
    paused(async {
        let rig = Rig::new();
        rig.register("first", JobSpec { priority: 90, ..spec(Service, 1) }).await;
        rig.register("second", spec(Service, 1)).await;
        rig.hub.store.submit(registration(NodeId::MAX, profile("node", 1))).await.unwrap();
        // The stop is queued before the scheduler's plan, and stored only after that was made.
        rig.disk.hangs.store(true, SeqCst);
        let stop = Command::StopJob { job: key("first"), purge: false, skip_shutdown_delay: false };
        let release = async {
            pass(50 * MS).await;
            rig.disk.hangs.store(false, SeqCst);
        };
        tokio::join!(rig.run(stop), release);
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
    fn place(&self, state: &State, ask: &Ask<'_>) -> Result<Choice, Shortfall> {
        if self.0.load(SeqCst) {
            Spread.place(state, ask)
        } else {
            Err(Shortfall { copies: 1, ..Shortfall::default() })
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
        assert_eq!((rig.active("web").len(), rig.actor(Role::Scheduler).resync_found), (0, 0));
        placer.0.store(true, SeqCst);
        pass(secs(62)).await;
        assert_eq!((rig.active("web").len(), rig.actor(Role::Scheduler).resync_found), (1, 1));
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
            rig.hub.set_nodes(host.clone());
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
    fn place(&self, state: &State, ask: &Ask<'_>) -> Result<Choice, Shortfall> {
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
    hub: Arc<Hub>,
    placer: Arc<Blocking>,
    _watchdog: Watchdog,
}

impl Threaded {
    fn start(settings: Settings) -> Self {
        let clock = Arc::new(SystemClock);
        let (writer, store) =
            Writer::open(Box::new(Memory::default()), clock.clone(), IdSource::new(0), 9).unwrap();
        let placer = Arc::<Blocking>::default();
        let hub = Hub::new(store, clock, placer.clone(), settings, IdSource::new(1));
        std::thread::spawn(|| writer.run());
        Self { _watchdog: Watchdog::start(hub.clone()).unwrap(), hub, placer }
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) {
        let wait = async {
            while !holds(&self.hub.store.snapshot()) {
                pass(MS).await;
            }
        };
        timeout(secs(60), wait).await.unwrap();
    }
}

impl Drop for Threaded {
    fn drop(&mut self) {
        self.placer.is_released.store(true, SeqCst);
        self.hub.store.close();
    }
}

#[tokio::test]
async fn a_deadline_and_a_lost_node_do_not_wait_for_a_placer() {
    let mut settings = Rig::patient();
    settings.supervisor.ping_timeout = HOUR;
    let engine = Threaded::start(settings.clone());
    let store = &engine.hub.store;
    store.submit(registration(NodeId::MAX, profile("node", 2))).await.unwrap();
    store.submit(register("web", spec(Service, 1))).await.unwrap();
    engine.until(|state| state.allocs(..).count() == 1).await;
    store.submit(register("blocked", spec(Service, 1))).await.unwrap();
    engine.until(|_| engine.placer.calls.load(SeqCst) == 1).await;

    store.submit(drain(NodeId::MAX, Deadline::After(50 * MS))).await.unwrap();
    engine.until(|state| state.allocs(..).all(|alloc| alloc.stop.is_some())).await;
    settings.heartbeat.min_ttl = 100 * MS;
    settings.heartbeat.grace = Duration::ZERO;
    engine.hub.retune(settings);
    engine.hub.register(NodeId::MIN, SecretHash::of(""), profile("brief", 0)).await.unwrap();
    engine.until(|state| state.node(NodeId::MIN).unwrap().status == NodeStatus::Down).await;
    assert_eq!(engine.hub.health().abandoned_threads, 0);
}

#[tokio::test]
async fn an_engine_that_has_given_up_fails_its_calls_and_its_health() {
    let mut settings = Rig::patient();
    settings.supervisor.ping_timeout = 500 * MS;
    let engine = Threaded::start(settings);
    let store = &engine.hub.store;
    let jobs = (0..4).map(|number| register(&format!("blocked-{number}"), spec(Service, 1)));
    store.submit_all(jobs.chain([registration(NodeId::MAX, profile("node", 9))]).collect()).await.unwrap();
    let cause = timeout(secs(60), store.failed()).await.unwrap();
    assert!(cause.starts_with("the engine has given up"), "{cause}");
    assert_eq!(store.submit(namespace("late")).await, Err(SubmitError::Unavailable(cause.clone())));
    assert!(engine.hub.heartbeat(NodeId::MAX).await.is_err());
    assert!(engine.hub.health().outages()[0].contains(&cause));
}

#[test]
fn freed_room_goes_to_the_blocked_job_of_highest_priority_although_another_is_being_planned() {
    paused(async {
        let rig = Rig::new();
        rig.register("urgent", JobSpec { priority: 90, ..spec(Service, 1) }).await;
        let together =
            vec![register("other", spec(Service, 1)), registration(NodeId::MAX, profile("node", 1))];
        rig.hub.store.submit_all(together).await.unwrap();
        pass(MS).await;
        assert_eq!((rig.active("urgent").len(), rig.active("other").len()), (1, 0));
    });
}
