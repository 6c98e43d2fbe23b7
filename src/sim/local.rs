//! The simulator's own server: the real writer and actors, as tasks on the one thread.

use std::{rc::Rc, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::time::timeout;
use unmoor_actors::{
    ActorGroup, ActorSet, Contact, EngineContext, OnConflict, SubmitError, Writer, supervise_group, watchers,
};
use unmoor_state::{
    command::Command,
    drain::{DrainCommand, NewFleetDrain, StepStatus},
    liveness::{AllocUpdate, NodeCommand},
    model::{
        AllocId, Answer, CallId, Deadline, DrainSpec, DrainStatus, IdSource, Index, Labels, NodeId, Profile,
        SecretHash, Topic, VolumeKey,
    },
    scheduler::{JobCommand, Submission},
    volume::VolumeCommand,
};

use super::{
    Scenario,
    clock::{SimClock, SlowPlacer},
    disk::Disk,
    maintenance::{Ports, engine_policy, fleet_options},
    server_api::{
        Assignment, FleetRequest, PluginCall, Reply, Request, RequestError, STEP_RUNNER, ServerApi,
        ServerMetrics,
    },
    tasks::Tasks,
};
use crate::api::FleetDrain;

const QUEUE_SIZE: usize = 8192;
const CLAIM_WAIT: Duration = Duration::from_secs(5);

/// Dropping the server stops it at once, like `kill -9`.
pub struct Server {
    pub context: Arc<EngineContext>,
    pub actors: Arc<ActorSet>,
    pub injected_faults: u64,
    _tasks: Tasks,
}

impl Server {
    pub fn start(
        scenario: &Scenario,
        disk: &Disk,
        ports: Option<&Ports>,
        clock: Arc<SimClock>,
        placer: Arc<SlowPlacer>,
        mut ids: IdSource,
    ) -> Self {
        let Ok((writer, store)) =
            Writer::open(disk.open(ports.cloned()), clock.clone(), ids.fork(), QUEUE_SIZE)
        else {
            unreachable!("memory can always be read");
        };
        let mut settings = scenario.engine.clone();
        if let Some(maintenance) = &scenario.maintenance {
            settings.maintenance = Arc::new(engine_policy(maintenance));
        }
        let context = EngineContext::new(store, clock.clone(), placer, settings, ids, watchers::STANDALONE);
        if let Some(ports) = ports {
            context.hooks.set_hooks(Arc::new(ports.clone()));
            context.hooks.set_notifier(Arc::new(ports.clone()));
        }
        let actors = ActorSet::new(context.clone());
        let tasks = Tasks::default();
        tasks.spawn(writer.run_as_task(disk.delay(scenario.commit_time)));
        for group in ActorGroup::ALL {
            tasks.spawn(clock.clone().run_as_thread(supervise_group(actors.clone(), group)));
        }
        Self { context, actors, injected_faults: 0, _tasks: tasks }
    }

    pub fn api(&self) -> Rc<dyn ServerApi> {
        Rc::new(LocalApi(self.context.clone()))
    }

    /// What is wrong by the server's own account, apart from the faults that were injected.
    pub fn internal_problem(&self) -> Option<String> {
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
        if let Some(cause) = self.context.store.why_given_up() {
            return Some(format!("the engine gave up: {cause}"));
        }
        if server_metrics(&self.context).actor_restarts > self.injected_faults {
            return Some("an actor failed with no fault injected".into());
        }
        None
    }
}

pub fn server_metrics(context: &EngineContext) -> ServerMetrics {
    let state = context.store.snapshot();
    let actors = context.health().actors;
    ServerMetrics {
        records: state.counts().iter().map(|(_, count)| *count as u64).sum(),
        braked: state.braked_nodes().count() as u64,
        disconnected: state.disconnected_count() as u64,
        passes: actors.values().map(|actor| actor.passes).sum(),
        actor_restarts: actors.values().map(|actor| actor.restarts).sum(),
        peak_queue: actors.values().map(|actor| actor.peak_queue).max().unwrap_or(0),
    }
}

struct LocalApi(Arc<EngineContext>);

impl From<SubmitError> for RequestError {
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
        options: fleet.roll.map(fleet_options).unwrap_or_default(),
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
        Request::ControlFleetDrain(fleet_drain, control) => {
            Command::Drain(DrainCommand::ControlFleet { fleet_drain, control })
        }
        Request::BeginStep(fleet_drain, node) => Command::Drain(DrainCommand::ReportStep {
            fleet_drain,
            node,
            status: StepStatus::Begun { runner: STEP_RUNNER },
        }),
        Request::FinishStep(fleet_drain, node) => {
            Command::Drain(DrainCommand::ReportStep { fleet_drain, node, status: StepStatus::Done })
        }
    }
}

impl ServerApi for LocalApi {
    fn register(&self, node: NodeId, profile: Profile) -> Reply<'_, Contact> {
        Box::pin(async move { Ok(self.0.nodes.register(node, SecretHash::of(""), profile).await?) })
    }

    fn heartbeat(&self, node: NodeId) -> Reply<'_, Contact> {
        Box::pin(async move { Ok(self.0.nodes.heartbeat(node).await?) })
    }

    fn report(&self, node: NodeId, updates: Vec<AllocUpdate>) -> Reply<'_, ()> {
        Box::pin(async move { Ok(self.0.nodes.report(node, updates).await.map(drop)?) })
    }

    fn assignments(&self, node: NodeId, index: Index) -> Reply<'_, (Vec<Assignment>, Index)> {
        Box::pin(async move {
            let topic = Topic::Assignments(node);
            let state = self.0.store.changed(&topic, index).await;
            let assignments = state.assigned_to(node).map(|alloc| Assignment {
                id: alloc.id,
                job: alloc.job.id.clone(),
                index: alloc.index,
                stop: alloc.desired.stop,
                after: alloc.previous(),
            });
            Ok((assignments.collect(), state.index_of(&topic)))
        })
    }

    fn claim(&self, node: NodeId, alloc: AllocId, volume: VolumeKey) -> Reply<'_, ()> {
        Box::pin(async move {
            timeout(CLAIM_WAIT, self.0.nodes.claim(node, alloc, &volume.id, OnConflict::Wait))
                .await
                .or(Err(RequestError::Refused))??;
            Ok(())
        })
    }

    fn calls(&self, node: NodeId) -> Reply<'_, Vec<PluginCall>> {
        Box::pin(self.0.csi.fetch_calls(node).map(|calls| {
            let calls = calls.into_iter().map(|call| PluginCall {
                id: call.id,
                kind: call.kind,
                external_id: call.spec.external_id.clone(),
                external_node: call
                    .attachment
                    .map(|attachment| attachment.site.external_id.clone())
                    .unwrap_or_default(),
                deadline: call.deadline,
            });
            Ok(calls.collect())
        }))
    }

    fn answer(&self, node: NodeId, call: CallId, answer: Answer) -> Reply<'_, ()> {
        self.0.csi.answer_call(node, call, answer);
        Box::pin(std::future::ready(Ok(())))
    }

    fn submit(&self, request: Request) -> Reply<'_, ()> {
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
        Box::pin(std::future::ready(Ok(FleetDrain::all(
            &self.0,
            &self.0.store.snapshot(),
            crate::api::wording::Audience::Operator,
        ))))
    }

    fn server_metrics(&self) -> Reply<'_, ServerMetrics> {
        Box::pin(std::future::ready(Ok(server_metrics(&self.0))))
    }
}
