//! The parts of one engine, which the actors share with whoever serves nodes and operators.

use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use unmoor_state::{
    explain::{HostRules, MaintenanceWaits},
    model::{FeedGap, IdSource, State},
    scheduler::Placer,
    volume::ClaimRules,
};

use super::{
    actor::ActorName,
    actor_spec::ActorSpec,
    status::{Health, StatusRegistry},
    work_queue::{WorkQueue, WorkQueues},
};
use crate::{
    csi::CsiDispatcher,
    hooks::HookDispatcher,
    host::HostDispatcher,
    nodes::NodeRegistry,
    settings::{DetachFencing, Settings, SharedSettings},
    store::{ClusterClock, Store, TakeoverRules},
    time::Clock,
};

pub struct EngineContext {
    pub store: Store,
    pub clock: ClusterClock,
    pub placer: Arc<dyn Placer>,
    pub nodes: NodeRegistry,
    pub csi: CsiDispatcher,
    pub host: HostDispatcher,
    pub hooks: HookDispatcher,
    /// Greater for each server that takes over, so that nodes can tell a former one's calls.
    pub term: u64,
    /// The actors that this engine runs, in the order in which they start.
    pub actors: &'static [ActorSpec],
    pub(crate) statuses: StatusRegistry,
    pub(crate) ids: Arc<Mutex<IdSource>>,
    settings: SharedSettings,
    /// The queues of the current generation of actors.
    queues: Mutex<Weak<WorkQueues>>,
}

fn takeover_rules(settings: &Settings) -> TakeoverRules {
    TakeoverRules {
        failover_ttl: settings.heartbeat.failover_ttl,
        call_timeout: settings.volumes.longest_call_timeout(),
    }
}

impl EngineContext {
    pub fn new(
        store: Store,
        clock: Arc<dyn Clock>,
        placer: Arc<dyn Placer>,
        settings: Settings,
        ids: IdSource,
        actors: &'static [ActorSpec],
    ) -> Arc<Self> {
        Self::in_term(store.snapshot().index(), store, clock, placer, settings, ids, actors)
    }

    /// For a server that has won an election.
    pub fn in_term(
        term: u64,
        store: Store,
        clock: Arc<dyn Clock>,
        placer: Arc<dyn Placer>,
        settings: Settings,
        ids: IdSource,
        actors: &'static [ActorSpec],
    ) -> Arc<Self> {
        store.writer.set_takeover_rules(takeover_rules(&settings));
        let settings = Arc::new(ArcSwap::from_pointee(settings));
        let clock = ClusterClock::new(clock, store.clone());
        let ids = Arc::new(Mutex::new(ids));
        Arc::new(Self {
            nodes: NodeRegistry::new(store.clone(), clock.clone(), settings.clone()),
            csi: CsiDispatcher::new(store.clone(), clock.clone(), settings.clone(), ids.clone(), term),
            host: HostDispatcher::new(store.clone(), clock.clone(), settings.clone(), term),
            hooks: HookDispatcher::new(store.clone(), clock.clone(), settings.clone(), ids.clone()),
            store,
            clock,
            placer,
            term,
            actors,
            statuses: StatusRegistry::default(),
            ids,
            settings,
            queues: Mutex::default(),
        })
    }

    /// IDs that follow from the engine's own, so that a seeded run can be repeated.
    pub fn fork_ids(&self) -> IdSource {
        self.ids.lock().fork()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// Puts new settings in force, and has every actor look at all of its keys again.
    pub fn apply_settings(&self, settings: Settings) {
        self.nodes.heartbeats.set_min_ttl(settings.heartbeat.min_ttl);
        self.store.writer.set_takeover_rules(takeover_rules(&settings));
        self.settings.store(Arc::new(settings));
        if let Some(listener) = self.store.listener() {
            listener.reloaded();
        }
    }

    pub fn claim_rules(&self, plugin: &str) -> ClaimRules {
        self.settings.load().claim_rules(&self.store.snapshot(), plugin)
    }

    /// What explaining this engine takes beyond its state. `None` in standalone mode.
    pub fn host_rules(&self) -> Option<HostRules> {
        let just_started = FeedGap { since: self.clock.now(), follows_a_sync: false };
        let feed_gap = self.store.feed()?.latest_gap().unwrap_or(just_started);
        Some(HostRules {
            intents: self.host.rules(),
            stage_grace: self.settings().drain.stage_grace,
            feed_gap,
        })
    }

    pub fn maintenance_waits<'s>(&self, state: &'s State) -> MaintenanceWaits<'s> {
        MaintenanceWaits { state, rules: self.hooks.fence_rules(), now: self.clock.now() }
    }

    /// Lets go of the host's own code when the engine stops.
    pub fn release_ports(&self) {
        self.host.release_host();
        self.hooks.release_hooks();
    }

    pub fn detach_fencing(&self, plugin: &str) -> DetachFencing {
        self.settings.load().detach_fencing(&self.store.snapshot(), plugin)
    }

    pub fn health(&self) -> Health {
        Health {
            store_fault: self.store.write_error(),
            abandoned_threads: self.statuses.abandoned_threads(),
            actors: self.actors.iter().map(|actor| (actor.name, self.statuses.get(actor.name))).collect(),
        }
    }

    pub fn dirty_keys(&self, actor: ActorName) -> usize {
        let Some(queues) = self.queues.lock().upgrade() else { return 0 };
        queues.get(actor).map_or(0, WorkQueue::len)
    }

    pub(super) fn send_changes_to(&self, queues: &Arc<WorkQueues>) {
        *self.queues.lock() = Arc::downgrade(queues);
        self.store.listen(Arc::<WorkQueues>::downgrade(queues));
    }
}
