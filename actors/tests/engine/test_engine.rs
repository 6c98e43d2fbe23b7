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
pub async fn pass(time: Duration) {
    tokio::time::sleep(time).await;
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Finding {
    #[default]
    None,
    Refuses,
    /// The next commit lands but reports an error, and then it refuses.
    Doubts,
}

#[derive(Clone, Default)]
pub struct Disk {
    memory: Memory,
    pub trouble: Arc<Mutex<Finding>>,
    pub commits: Arc<AtomicUsize>,
    /// Commits wait for as long as this is set.
    pub hangs: Arc<AtomicBool>,
}

impl Backend for Disk {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        self.memory.load()
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let mut trouble = self.trouble.lock().unwrap();
        if *trouble != Finding::Refuses {
            self.commits.fetch_add(1, SeqCst);
            self.memory.commit(index, writes)?;
        }
        if *trouble == Finding::None {
            return Ok(());
        }
        *trouble = Finding::Refuses;
        Err(BackendError("no space left".into()))
    }
}

pub struct Rig {
    pub context: Arc<EngineContext>,
    pub crew: Arc<ActorSet>,
    pub disk: Disk,
    ids: IdSource,
    _tasks: JoinSet<()>,
}

impl Rig {
    /// Nodes need send no heartbeats.
    pub fn new() -> Self {
        Self::with(Self::patient(), Arc::new(Spread))
    }

    pub fn patient() -> Settings {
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
        let context = EngineContext::new(store, clock, placer, settings, ids.fork());
        let (crew, mut tasks) = (ActorSet::new(context.clone()), JoinSet::new());
        let hangs = disk.hangs.clone();
        tasks.spawn_local(writer.run_as_task(async move || {
            while hangs.load(SeqCst) {
                pass(100 * MS).await;
            }
        }));
        tasks.spawn_local(crew.clone().run());
        Self { context, crew, disk, ids, _tasks: tasks }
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
        pass(MS).await;
    }

    pub async fn add_node(&mut self, slots: u64) -> NodeId {
        let node = self.ids.fresh();
        self.context.register(node, SecretHash::of(""), profile("node", slots)).await.unwrap();
        pass(MS).await;
        node
    }

    pub async fn register(&self, job: &str, spec: JobSpec) {
        self.run(JobCommand::Register(Submission::new(key(job), spec))).await;
    }

    pub async fn start(&self, job: &str, spec: JobSpec) {
        self.register(job, spec).await;
        self.obey().await;
    }

    /// The nodes start and stop what they are told to, until they are told nothing more.
    pub async fn obey(&self) {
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

    pub fn actor(&self, role: ActorKind) -> ActorStatus {
        self.context.health().actors[&role].clone()
    }
}
