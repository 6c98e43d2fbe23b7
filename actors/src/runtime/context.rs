//! What the actors share with whoever serves nodes and operators.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use unmoor_state::{
    command::Command,
    liveness::{AllocUpdate, NodeCommand},
    model::{IdSource, NodeId, NodeStatus, Outcome, Refusal},
    scheduler::Placer,
};

use crate::{
    ActorKind, Clock, ClusterClock, Health, Settings, Store, SubmitError, heartbeats::Heartbeats,
    registration::RefusedAgents, status::StatusRegistry, storage::Switchboard, store::TakeoverRules,
};

pub struct EngineContext {
    pub store: Store,
    pub clock: ClusterClock,
    pub placer: Arc<dyn Placer>,
    settings: ArcSwap<Settings>,
    /// Greater for each server that takes over, so that nodes can tell a former one's calls.
    pub term: u64,
    pub(crate) calls: Switchboard,
    pub(crate) heartbeats: Heartbeats,
    pub(crate) refused_agents: RefusedAgents,
    pub(crate) board: StatusRegistry,
    pub(crate) ids: Mutex<IdSource>,
    pub(crate) abandoned_threads: AtomicU32,
}

/// The answer to a node that got in touch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contact {
    pub ttl: Duration,
    pub status: NodeStatus,
}

fn takeover_rules(settings: &Settings) -> TakeoverRules {
    let of_plugins = settings.volumes.plugin.values().filter_map(|plugin| plugin.call_timeout);
    TakeoverRules {
        failover_ttl: settings.heartbeat.failover_ttl,
        call_timeout: of_plugins.fold(settings.volumes.call_timeout, Duration::max),
    }
}

impl EngineContext {
    pub fn new(
        store: Store,
        clock: Arc<dyn Clock>,
        placer: Arc<dyn Placer>,
        settings: Settings,
        ids: IdSource,
    ) -> Arc<Self> {
        Self::in_term(store.snapshot().index(), store, clock, placer, settings, ids)
    }

    /// For a server that has won an election.
    pub fn in_term(
        term: u64,
        store: Store,
        clock: Arc<dyn Clock>,
        placer: Arc<dyn Placer>,
        settings: Settings,
        ids: IdSource,
    ) -> Arc<Self> {
        let heartbeats = Heartbeats::new(settings.heartbeat.min_ttl);
        let (board, ids, abandoned_threads) = (StatusRegistry::default(), Mutex::new(ids), AtomicU32::new(0));
        store.writer.set_takeover_rules(takeover_rules(&settings));
        Arc::new(Self {
            term,
            calls: Switchboard::default(),
            clock: ClusterClock::new(clock, store.clone()),
            store,
            placer,
            settings: ArcSwap::from_pointee(settings),
            heartbeats,
            refused_agents: RefusedAgents::default(),
            board,
            ids,
            abandoned_threads,
        })
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Puts new settings in force, and has every actor look at its whole share by them.
    pub fn retune(&self, settings: Settings) {
        self.heartbeats.retune(settings.heartbeat.min_ttl);
        self.store.writer.set_takeover_rules(takeover_rules(&settings));
        self.settings.store(Arc::new(settings));
        self.store.listener().inspect(|crew| crew.reloaded());
    }

    pub fn dirty_keys(&self, role: ActorKind) -> usize {
        self.store.listener().map_or(0, |crew| crew.dirty_keys(role))
    }

    pub(crate) fn ttl(&self) -> Duration {
        self.settings().heartbeat.ttl(self.store.snapshot().node_count())
    }

    fn status_of(&self, node: NodeId) -> Result<NodeStatus, Refusal> {
        self.store.snapshot().node(node).map(|node| node.status).ok_or(Refusal::NoSuchNode(node))
    }

    /// Touches the store only if the node is, or may be about to be, marked silent.
    ///
    /// A node that gets `Ok` renews its self-fencing lease, so no verdict made before this call
    /// may go unnoticed: hence the beat is recorded first, and the status read after it.
    pub async fn heartbeat(&self, node: NodeId) -> Result<Contact, SubmitError> {
        if let Some(failure) = self.store.failure() {
            return Err(SubmitError::Unavailable(failure));
        }
        self.status_of(node)?;
        let ttl = self.ttl();
        let is_on_trial = self.heartbeats.beat(node, ttl, self.settings().heartbeat.grace);
        let mut status = self.status_of(node)?;
        if is_on_trial || !status.is_connected() {
            self.store.submit(NodeCommand::Heartbeat { node }).await?;
            status = self.status_of(node)?;
        }
        Ok(Contact { ttl, status })
    }

    pub async fn report(&self, node: NodeId, updates: Vec<AllocUpdate>) -> Result<Outcome, SubmitError> {
        // The report may bring the node back, and it then needs time to send a heartbeat.
        if self.status_of(node)? == NodeStatus::Disconnected {
            self.heartbeats.beat(node, self.ttl(), self.settings().heartbeat.grace);
        }
        self.store.submit(NodeCommand::Report { node, updates }).await
    }

    /// Lets go of the nodes that the brake holds, in one datacenter or in all. Returns how many.
    pub async fn release_brake(&self, datacenter: Option<&str>) -> Result<usize, SubmitError> {
        let state = self.store.snapshot();
        let held = state
            .braked_nodes()
            .filter(|node| datacenter.is_none_or(|name| &*node.profile.datacenter == name));
        let commands: Vec<Command> =
            held.map(|node| Command::Node(NodeCommand::LiftBrake { node: node.id })).collect();
        for batch in commands.chunks(self.settings().limiter.keys_per_pass.get() as usize) {
            self.store.submit_all(batch.to_vec()).await?;
        }
        Ok(commands.len())
    }

    pub fn health(&self) -> Health {
        Health {
            store_fault: self.store.fault(),
            abandoned_threads: self.abandoned_threads.load(Ordering::Relaxed),
            actors: ActorKind::ALL.map(|role| (role, self.board.with(role, |status| status.clone()))).into(),
        }
    }
}
