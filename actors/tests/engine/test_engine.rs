//! An engine on the test's own thread.

pub use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tokio::task::{JoinSet, LocalSet};
pub use unmoor_actors::*;
pub use unmoor_state::{
    acl::*,
    command::*,
    liveness::*,
    model::{JobKind::*, *},
    scheduler::*,
    testing::*,
};

pub const MS: Duration = Duration::from_millis(1);

pub fn paused(test: impl Future<Output = ()>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    LocalSet::new().block_on(&runtime, test);
}

/// With the clock paused, time moves only once every actor has come to rest.
pub async fn advance(time: Duration) {
    tokio::time::sleep(time).await;
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum DiskFault {
    #[default]
    None,
    RefusesWrites,
    /// The next commit lands but reports an error, and then it refuses.
    FailsAfterWrite,
}

#[derive(Clone, Default)]
pub struct Disk {
    memory: Memory,
    pub fault: Arc<Mutex<DiskFault>>,
    pub commits: Arc<AtomicUsize>,
    /// Commits wait for as long as this is set.
    pub hangs: Arc<AtomicBool>,
}

impl Backend for Disk {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        self.memory.load()
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let mut fault = self.fault.lock().unwrap();
        if *fault != DiskFault::RefusesWrites {
            self.commits.fetch_add(1, SeqCst);
            self.memory.commit(index, writes)?;
        }
        if *fault == DiskFault::None {
            return Ok(());
        }
        *fault = DiskFault::RefusesWrites;
        Err(BackendError("no space left".into()))
    }
}

pub struct TestEngine {
    pub context: Arc<EngineContext>,
    pub actors: Arc<ActorSet>,
    pub disk: Disk,
    ids: IdSource,
    _tasks: JoinSet<()>,
}

impl TestEngine {
    /// Nodes need send no heartbeats.
    pub fn new() -> Self {
        Self::with(Self::without_heartbeats(), Arc::new(Spread))
    }

    pub fn without_heartbeats() -> Settings {
        let mut settings = Settings::default();
        settings.heartbeat.min_ttl = 20 * HOUR;
        settings
    }

    pub fn with(settings: Settings, placer: Arc<dyn Placer>) -> Self {
        let clock = Arc::new(VirtualClock::starting_at(Timestamp::EPOCH + HOUR));
        Self::boot(Disk::default(), clock, placer, settings, IdSource::new(7))
    }

    fn boot(
        disk: Disk,
        clock: Arc<dyn Clock>,
        placer: Arc<dyn Placer>,
        settings: Settings,
        mut ids: IdSource,
    ) -> Self {
        let (writer, store) = Writer::open(Box::new(disk.clone()), clock.clone(), ids.fork(), 64).unwrap();
        let context = EngineContext::new(store, clock, placer, settings, ids.fork(), watchers::STANDALONE);
        let actors = ActorSet::new(context.clone());
        let mut tasks = JoinSet::new();
        let hangs = disk.hangs.clone();
        tasks.spawn_local(writer.run_as_task(async move || {
            while hangs.load(SeqCst) {
                advance(100 * MS).await;
            }
        }));
        tasks.spawn_local(supervise_all(actors.clone()));
        Self { context, actors, disk, ids, _tasks: tasks }
    }

    /// Stops dead, and starts again from what is stored.
    pub fn restart(self) -> Self {
        let Self { context, disk, ids, .. } = self;
        Self::boot(
            disk,
            context.clock.source.clone(),
            context.placer.clone(),
            Settings::clone(&context.settings()),
            ids,
        )
    }

    pub fn state(&self) -> Arc<State> {
        self.context.store.snapshot()
    }

    pub async fn run(&self, command: impl Into<Command>) {
        self.context.store.submit(command).await.unwrap();
        advance(MS).await;
    }

    pub async fn add_node(&mut self, capacity: u64) -> NodeId {
        let node = self.ids.fresh();
        self.context.nodes.register(node, SecretHash::of(""), profile("node", capacity)).await.unwrap();
        advance(MS).await;
        node
    }

    pub async fn register(&self, job: &str, spec: JobSpec) {
        self.run(JobCommand::Register(Submission::new(key(job), spec))).await;
    }

    pub async fn start(&self, job: &str, spec: JobSpec) {
        self.register(job, spec).await;
        self.sync_nodes().await;
    }

    /// The nodes start and stop what they are told to, until they are told nothing more.
    pub async fn sync_nodes(&self) {
        loop {
            let state = self.state();
            let Some(alloc) = state.allocs(..).find(|a| {
                a.observed.status == ClientStatus::Pending || (a.desired.stop.is_some() && !a.has_ended())
            }) else {
                return;
            };
            let status =
                if alloc.desired.stop.is_some() { ClientStatus::Complete } else { ClientStatus::Running };
            self.run(report(alloc, status, Some(true))).await;
        }
    }

    pub fn active(&self, job: &str) -> Vec<Arc<Alloc>> {
        self.state().allocs_of(&key(job)).filter(|alloc| alloc.is_active()).cloned().collect()
    }

    pub fn status(&self, node: NodeId) -> NodeStatus {
        self.state().node(node).unwrap().status
    }

    pub fn actor(&self, actor: ActorName) -> ActorStatus {
        self.context.health().actors[&actor].clone()
    }
}
