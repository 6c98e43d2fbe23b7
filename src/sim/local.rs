//! The simulator's own server: the real writer and actors, as tasks on the one thread.

use std::{
    cell::Cell,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use unmoor_actors::{
    ActorGroup, ActorSet, Backend, BackendError, Contact, EngineContext, Memory, SubmitError, Writer,
};
use unmoor_state::{
    command::Command,
    drain::{DrainCommand, NewFleetDrain, StepStatus},
    liveness::{AllocUpdate, NodeCommand},
    model::{
        AllocId, Answer, CallId, Deadline, DrainSpec, DrainStatus, IdSource, Index, Key, Labels, NodeId,
        Profile, Record, SecretHash, Topic, VolumeKey,
    },
    scheduler::{JobCommand, Submission},
    volume::VolumeCommand,
};

use super::{
    Scenario,
    clock::{SimClock, SlowPlacer},
    link::{Call, Failed, FleetRequest, Link, Order, Reply, Request, STEP_RUNNER, Vitals},
    scenario::Finding,
    world::Tasks,
};
use crate::api::FleetDrain;

const QUEUE_SIZE: usize = 8192;
const CLAIM_WAIT: Duration = Duration::from_secs(5);

/// Outlives the server. It refuses commits while it is full, and holds them up while it hangs.
pub struct Disk {
    /// `None` in a run in which nothing is ever read back.
    memory: Option<Memory>,
    pub outages: Arc<AtomicU32>,
    hangs_until: Rc<Cell<Instant>>,
}

impl Disk {
    pub fn new(scenario: &Scenario) -> Self {
        let is_read_back = scenario.has(Finding::ServerRestart) || scenario.has(Finding::DiskFull);
        Self {
            memory: is_read_back.then(Memory::default),
            outages: Arc::default(),
            hangs_until: Rc::new(Cell::new(Instant::now())),
        }
    }

    pub fn hang_until(&self, until: Instant) {
        self.hangs_until.update(|earlier| earlier.max(until));
    }

    fn open(&self) -> Box<dyn Backend> {
        Box::new(OpenDisk { memory: self.memory.clone(), outages: self.outages.clone() })
    }

    /// The wait of one commit.
    fn delay(&self, commit_time: Duration) -> impl AsyncFnMut() + use<> {
        let hangs_until = self.hangs_until.clone();
        async move || {
            if !commit_time.is_zero() {
                sleep(commit_time).await;
            }
            while Instant::now() < hangs_until.get() {
                sleep_until(hangs_until.get()).await;
            }
        }
    }
}

struct OpenDisk {
    memory: Option<Memory>,
    outages: Arc<AtomicU32>,
}

impl Backend for OpenDisk {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        self.memory.as_mut().map_or(Ok((0, Vec::new())), Memory::load)
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let is_full = self.outages.load(Ordering::Relaxed) > 0;
        // Some failed commits land all the same, as real ones may.
        if let Some(memory) = self.memory.as_mut().filter(|_| !is_full || index.is_multiple_of(2)) {
            memory.commit(index, writes)?;
        }
        if is_full { Err(BackendError("the disk is full".into())) } else { Ok(()) }
    }
}

/// It stops dead when it is dropped.
pub struct Server {
    pub context: Arc<EngineContext>,
    pub crew: Arc<ActorSet>,
    pub injected_faults: u64,
    _tasks: Tasks,
}

impl Server {
    pub fn start(
        scenario: &Scenario,
        disk: &Disk,
        clock: Arc<SimClock>,
        placer: Arc<SlowPlacer>,
        mut ids: IdSource,
    ) -> Self {
        let Ok((writer, store)) = Writer::open(disk.open(), clock.clone(), ids.fork(), QUEUE_SIZE) else {
            unreachable!("memory can always be read");
        };
        let context = EngineContext::new(store, clock.clone(), placer, scenario.engine.clone(), ids);
        let crew = ActorSet::new(context.clone());
        let tasks = Tasks::default();
        tasks.spawn(writer.run_as_task(disk.delay(scenario.commit_time)));
        for group in ActorGroup::ALL {
            tasks.spawn(clock.clone().run_as_thread(crew.clone().run_group(group)));
        }
        Self { context, crew, injected_faults: 0, _tasks: tasks }
    }

    pub fn link(&self) -> Rc<dyn Link> {
        Rc::new(Direct(self.context.clone()))
    }

    /// What is wrong by the server's own account, apart from the faults that were injected.
    pub fn complaint(&self) -> Option<String> {
        let health = self.context.health();
        if let Some((subject, entry)) = health.actors.values().flat_map(|actor| &actor.set_aside).next() {
            return Some(format!("{subject} was set aside: {}", entry.error));
        }
        if let Some((role, actor)) = health.actors.iter().find(|(_, actor)| actor.resync_found > 0) {
            return Some(format!(
                "the resync found {} keys for which nothing had woken {role}",
                actor.resync_found
            ));
        }
        if let Some(cause) = self.context.store.failure() {
            return Some(format!("the engine gave up: {cause}"));
        }
        (vitals(&self.context).actor_restarts > self.injected_faults)
            .then(|| "an actor failed with no fault injected".into())
    }
}

pub fn vitals(context: &EngineContext) -> Vitals {
    let (state, actors) = (context.store.snapshot(), context.health().actors);
    Vitals {
        records: state.counts().iter().map(|(_, count)| *count as u64).sum(),
        braked: state.braked_nodes().count() as u64,
        disconnected: state.disconnected_count() as u64,
        passes: actors.values().map(|actor| actor.passes).sum(),
        actor_restarts: actors.values().map(|actor| actor.restarts).sum(),
        peak_queue: actors.values().map(|actor| actor.peak_queue).max().unwrap_or(0),
    }
}

struct Direct(Arc<EngineContext>);

impl From<SubmitError> for Failed {
    fn from(error: SubmitError) -> Self {
        if matches!(error, SubmitError::Refused(_)) { Self::Refused } else { Self::Unanswered }
    }
}

fn new_fleet_drain(fleet: FleetRequest) -> NewFleetDrain {
    let deadline = fleet.deadline.map_or(Deadline::Never, Deadline::After);
    NewFleetDrain {
        id: fleet.id,
        // As on a real server, the title starts with the first node that was named.
        title: fleet.nodes.first().map(ToString::to_string).unwrap_or_default(),
        nodes: fleet.nodes.into_iter().collect(),
        spec: DrainSpec { deadline, ignore_system_jobs: false },
        max_nodes: fleet.max_nodes,
        has_step: fleet.has_step,
        overrides_budgets: fleet.overrides_budgets,
        by: None,
    }
}

fn command(request: Request) -> Command {
    match request {
        Request::RunJob(key, spec) => Command::Job(JobCommand::Register(Submission::new(key, spec))),
        Request::AddVolumes(volumes) => Command::Volume(VolumeCommand::Register(
            volumes.into_iter().map(|(key, spec)| (key, Arc::new(spec))).collect(),
        )),
        Request::Drain(node, deadline) => {
            let deadline = deadline.map_or(Deadline::Never, Deadline::After);
            Command::Drain(DrainCommand::Start {
                node,
                spec: DrainSpec { deadline, ignore_system_jobs: false },
                meta: Labels::new(),
                by: None,
            })
        }
        Request::MakeEligible(node) => Command::Node(NodeCommand::SetEligibility { node, eligible: true }),
        Request::Fence(node) => Command::Node(NodeCommand::Fence { node, reason: "terminated".into() }),
        Request::Purge(node) => Command::Node(NodeCommand::Purge { node }),
        Request::StartFleetDrain(fleet) => Command::Drain(DrainCommand::StartFleet(new_fleet_drain(fleet))),
        Request::SteerFleetDrain(fleet_drain, steer) => {
            Command::Drain(DrainCommand::ControlFleet { fleet_drain, steer })
        }
        Request::BeginStep(fleet_drain, node) => Command::Drain(DrainCommand::ReportStep {
            fleet_drain,
            node,
            news: StepStatus::Begun { runner: STEP_RUNNER },
        }),
        Request::FinishStep(fleet_drain, node) => {
            Command::Drain(DrainCommand::ReportStep { fleet_drain, node, news: StepStatus::Done })
        }
    }
}

impl Link for Direct {
    fn register(&self, node: NodeId, profile: Profile) -> Reply<'_, Contact> {
        Box::pin(async move { Ok(self.0.register(node, SecretHash::of(""), profile).await?) })
    }

    fn heartbeat(&self, node: NodeId) -> Reply<'_, Contact> {
        Box::pin(async move { Ok(self.0.heartbeat(node).await?) })
    }

    fn report(&self, node: NodeId, updates: Vec<AllocUpdate>) -> Reply<'_, ()> {
        Box::pin(async move { Ok(self.0.report(node, updates).await.map(drop)?) })
    }

    fn orders(&self, node: NodeId, index: Index) -> Reply<'_, (Vec<Order>, Index)> {
        Box::pin(async move {
            let topic = Topic::Assignments(node);
            let state = self.0.store.changed(&topic, index).await;
            let orders = state.assigned_to(node).map(|alloc| Order {
                id: alloc.id,
                job: alloc.job.id.clone(),
                slot: alloc.index,
                stop: alloc.desired.stop,
                after: alloc.previous,
            });
            Ok((orders.collect(), state.index_of(&topic)))
        })
    }

    fn claim(&self, node: NodeId, alloc: AllocId, volume: VolumeKey) -> Reply<'_, ()> {
        Box::pin(async move {
            timeout(CLAIM_WAIT, self.0.claim(node, alloc, &volume.id, true))
                .await
                .or(Err(Failed::Refused))??;
            Ok(())
        })
    }

    fn calls(&self, node: NodeId) -> Reply<'_, Vec<Call>> {
        Box::pin(self.0.fetch_calls(node).map(|calls| {
            let calls = calls.into_iter().map(|call| Call {
                id: call.id,
                kind: call.kind,
                external_id: call.spec.external_id.clone(),
                external_node: call.attachment.map(|it| it.site.external_id.clone()).unwrap_or_default(),
                deadline: call.deadline,
            });
            Ok(calls.collect())
        }))
    }

    fn answer(&self, node: NodeId, call: CallId, answer: Answer) -> Reply<'_, ()> {
        self.0.answer_call(node, call, answer);
        Box::pin(std::future::ready(Ok(())))
    }

    fn ask(&self, request: Request) -> Reply<'_, ()> {
        Box::pin(async move { Ok(self.0.store.submit(command(request)).await.map(drop)?) })
    }

    fn drain_status(&self, node: NodeId, index: Index) -> Reply<'_, (Option<DrainStatus>, Index)> {
        Box::pin(async move {
            let topic = Topic::Node(node);
            let state = self.0.store.changed(&topic, index).await;
            let last = state.node(node).and_then(|node| node.last_drain.as_ref());
            Ok((last.map(|last| last.status), state.index_of(&topic)))
        })
    }

    fn fleet_drains(&self) -> Reply<'_, Vec<FleetDrain>> {
        Box::pin(std::future::ready(Ok(FleetDrain::all(&self.0, &self.0.store.snapshot()))))
    }

    fn vitals(&self) -> Reply<'_, Vitals> {
        Box::pin(std::future::ready(Ok(vitals(&self.0))))
    }
}
