//! One process's attachment to a Nomad cluster. Several processes may be attached at once, and one of them leads.
//!
//! | A process | Then |
//! |---|---|
//! | only reads | It runs an engine on a copy of the store, which changes nothing in Nomad |
//! | has a change to make | It takes the lead, from whoever has it, and carries on with every stored drain |
//! | has lost the lead | It reads, and takes the lead again once that is released or its holder has gone silent |

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;
use unmoor_state::volume::Release;

use super::leading::{self, short_id};
use crate::{
    api::{
        DrainState, Error,
        attach::{MemoryStore, Store},
    },
    config::Config,
    engine::Engine,
    nomad::{
        adapter::Adapter,
        api::Nomad,
        cluster::Cluster,
        lost_claims,
        rights::Rights,
        variables::{Lead, SILENT_LEADER, Stored, Variables},
    },
};

/// A reader's copy of the store is replaced at most this often.
const COPY_LASTS: Duration = Duration::from_millis(300);
const TAKEOVER_TRIES: u32 = 20;
const RETRY: Duration = Duration::from_millis(250);
/// How long a reader waits for its engine to reach the reasons that the leader's has.
const TIME_TO_SETTLE: Duration = Duration::from_secs(5);

/// An engine, and the adapter that it calls.
pub struct Running {
    pub engine: Engine,
    pub adapter: Arc<Adapter>,
    pub role: Role,
}

pub enum Role {
    Leader(Arc<Variables>),
    /// With the head that it has copied.
    Reader(Stored),
}

#[derive(Default)]
struct Current {
    running: Option<Arc<Running>>,
    checked_at: Option<Instant>,
    upkeep: Option<AbortOnDropHandle<()>>,
    standby: Option<AbortOnDropHandle<()>>,
    is_closed: bool,
}

pub struct Attachment {
    pub cluster: Arc<Cluster>,
    /// Of this process's own token.
    pub rights: Rights,
    config: Config,
    /// The head's index just before the cluster was first listed.
    index_at_start: u64,
    current: tokio::sync::Mutex<Current>,
    _following: AbortOnDropHandle<()>,
}

/// Nomad has already decided which nodes are lost, and only an operator's fence frees their claims.
fn engine_config(mut config: Config) -> Config {
    let settings = &mut config.settings;
    settings.heartbeat.grace = Duration::ZERO;
    settings.brake.enabled = false;
    settings.volumes.lost.release = Release::Manual;
    settings.attach = settings.attach.for_nomad();
    config
}

impl Attachment {
    pub async fn open(nomad: Nomad, config: Config) -> Result<Arc<Self>, Error> {
        let rights = Rights::of(&nomad).await?;
        rights.require_reading()?;
        let index_at_start = Stored::read(&nomad).await?.index;
        let (cluster, following) = Cluster::follow(nomad).await?;
        Ok(Arc::new(Self {
            cluster,
            rights,
            config: engine_config(config),
            index_at_start,
            current: tokio::sync::Mutex::default(),
            _following: following,
        }))
    }

    pub fn nomad(&self) -> &Nomad {
        &self.cluster.nomad
    }

    /// The engine of this process if it leads, and otherwise one on a recent copy of the store.
    pub async fn reader(&self) -> Result<Arc<Running>, Error> {
        let mut current = self.current.lock().await;
        if let Some(running) = current.leader() {
            return Ok(running);
        }
        let copy = current.running.clone().filter(|running| matches!(running.role, Role::Reader(_)));
        if let Some(copy) = &copy
            && current.checked_at.is_some_and(|at| at.elapsed() < COPY_LASTS)
        {
            return Ok(copy.clone());
        }
        if let Some(copy) = &copy
            && self.cluster.outage().is_some()
        {
            return Ok(copy.clone());
        }
        let stored = Stored::read(self.nomad()).await?;
        let is_current =
            |copy: &Arc<Running>| matches!(&copy.role, Role::Reader(it) if it.index == stored.index);
        let running = match copy.filter(is_current) {
            Some(copy) => copy,
            None => self.open_copy(&mut current, stored).await?,
        };
        current.checked_at = Some(Instant::now());
        Ok(running)
    }

    async fn open_copy(&self, current: &mut Current, stored: Stored) -> Result<Arc<Running>, Error> {
        let (stored, values) = stored.values(self.nomad()).await?;
        let store = MemoryStore::new();
        let writes = values.into_iter().map(|(key, value)| (key, Some(value))).collect();
        store.commit(0, writes).await.map_err(|error| Error::unavailable(error.to_string()))?;
        let adapter = Arc::new(Adapter::new(self.cluster.clone(), None));
        let engine = Engine::builder(self.config.clone()).attach(adapter.clone()).store(store).open().await?;
        self.end_engine(current);
        let handovers = stored.notes().handovers.clone();
        let running = Arc::new(Running { engine, adapter, role: Role::Reader(stored) });
        current.running = Some(running.clone());
        self.cluster.feed(&running.engine, handovers).await?;
        // A copy that is still settling only lacks some reasons.
        let _ = timeout(TIME_TO_SETTLE, running.until_settled()).await;
        Ok(running)
    }

    /// Makes a change as the leader. It is repeated if another process takes the lead first.
    pub async fn change<T, F>(self: &Arc<Self>, change: impl Fn(Engine) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.check_may_lead()?;
        let mut current = self.current.lock().await;
        for tries in 1..=TAKEOVER_TRIES {
            let running = match current.leader() {
                Some(running) => Some(running),
                None => self.take_over(&mut current, self.wait_for_turn().await?).await?,
            };
            if let Some(running) = running {
                let outcome = change(running.engine.clone()).await;
                self.begin_leading(&mut current, &running);
                if outcome.is_ok() || !running.engine.health().has_ended {
                    return outcome;
                }
            }
            sleep(Duration::from_millis(fastrand::u64(..20 * u64::from(tries)))).await;
        }
        Err(Error::unavailable("other unmoor processes keep taking the lead; try again"))
    }

    /// Lets another process that has just taken the lead make its change.
    async fn wait_for_turn(&self) -> Result<Stored, Error> {
        let give_up_at = Instant::now() + SILENT_LEADER;
        loop {
            let stored = Stored::read(self.nomad()).await?;
            let time_left = give_up_at.saturating_duration_since(Instant::now());
            if stored.lead() != Lead::Starting || time_left.is_zero() {
                return Ok(stored);
            }
            timeout(time_left, stored.wait_for_change(self.nomad())).await.unwrap_or(Ok(()))?;
        }
    }

    /// Returns `None` if another process was quicker. The new leader changes nothing in Nomad until [`Self::begin_leading`].
    async fn take_over(&self, current: &mut Current, stored: Stored) -> Result<Option<Arc<Running>>, Error> {
        if current.is_closed {
            return Err(Error::unavailable("unmoor is shutting down"));
        }
        let has_had_a_leader_since_the_listing = stored.index != self.index_at_start;
        let Some(variables) = Variables::take_over(self.nomad(), stored).await? else { return Ok(None) };
        // That leader may have seen an allocation stop, and so dropped its intent, while this process still sees it
        // running. With neither the intent nor the stop, the budget would be spent twice.
        if has_had_a_leader_since_the_listing {
            self.cluster.list_again().await?;
        }
        let variables = Arc::new(variables);
        let notes = variables.notes().clone();
        let adapter = Arc::new(Adapter::new(self.cluster.clone(), Some(variables.clone())));
        let builder = Engine::builder(self.config.clone()).attach(adapter.clone());
        let opened = async {
            let engine = builder.store(variables.clone()).term(variables.term()).open().await?;
            self.end_engine(current);
            self.cancel_overruled_drains(&engine, &notes.cordoned).await?;
            self.cluster.feed(&engine, notes.handovers).await?;
            Ok::<_, Error>(engine)
        };
        let engine = match opened.await {
            Ok(engine) => engine,
            Err(_) if variables.is_deposed().await? => return Ok(None),
            Err(error) => return Err(error),
        };
        let running = Arc::new(Running { engine, adapter, role: Role::Leader(variables) });
        current.running = Some(running.clone());
        Ok(Some(running))
    }

    /// A drain that was left behind must not come back to life on a node that someone has made eligible since.
    async fn cancel_overruled_drains(
        &self,
        engine: &Engine,
        cordoned: &BTreeSet<String>,
    ) -> Result<(), Error> {
        for node in engine.nodes()?.into_iter().filter(|node| node.is_draining) {
            let is_eligible =
                self.cluster.read(|view| view.nodes.get(&node.id).is_some_and(|it| !it.is_cordoned()));
            if is_eligible && cordoned.contains(&short_id(&node.id)) {
                engine.cancel_drain(&node.id).await?;
            }
        }
        Ok(())
    }

    /// Lets the new leader act.
    fn begin_leading(self: &Arc<Self>, current: &mut Current, running: &Arc<Running>) {
        running.adapter.start();
        if current.upkeep.is_none() {
            let upkeep = leading::keep_up(self.cluster.clone(), running.clone());
            current.upkeep = Some(AbortOnDropHandle::new(tokio::spawn(upkeep)));
        }
        self.stand_by(current);
    }

    /// The engine ends in the background. A request that still holds it fails, and its caller asks again.
    fn end_engine(&self, current: &mut Current) {
        self.cluster.stop_feeding();
        current.upkeep = None;
        if let Some(old) = current.running.take() {
            tokio::spawn(async move {
                if matches!(old.role, Role::Reader(_)) {
                    sleep(COPY_LASTS).await;
                }
                old.engine.shutdown().await
            });
        }
    }

    /// From now on, this process takes the lead whenever nobody has it.
    pub async fn lead_when_free(self: &Arc<Self>) {
        self.stand_by(&mut *self.current.lock().await);
    }

    fn stand_by(self: &Arc<Self>, current: &mut Current) {
        if current.standby.is_none() && !current.is_closed {
            current.standby =
                Some(AbortOnDropHandle::new(tokio::spawn(watch_the_lead(Arc::downgrade(self)))));
        }
    }

    /// Returns after a change of the head, or once its holder counts as gone.
    async fn check_the_lead(self: &Arc<Self>) -> Result<(), Error> {
        let leader = self.current.lock().await.leader();
        if let Some(running) = leader {
            return self.end_if_deposed(&running).await;
        }
        let stored = Stored::read(self.nomad()).await?;
        if stored.lead() != Lead::Released {
            let has_changed = async {
                while Stored::read(self.nomad()).await?.index == stored.index {
                    stored.wait_for_change(self.nomad()).await?;
                }
                Ok(())
            };
            // An idle leader writes nothing, and leaves nothing undone if it is killed.
            let patience = if stored.lead() == Lead::Idle { Duration::MAX } else { SILENT_LEADER };
            if let Ok(outcome) = timeout(patience, has_changed).await {
                return outcome;
            }
        }
        let mut current = self.current.lock().await;
        if current.leader().is_none()
            && let Some(running) = self.take_over(&mut current, stored).await?
        {
            self.begin_leading(&mut current, &running);
        }
        Ok(())
    }

    async fn end_if_deposed(&self, leader: &Arc<Running>) -> Result<(), Error> {
        let Role::Leader(variables) = &leader.role else { return Ok(()) };
        if !variables.is_deposed().await? {
            return Ok(());
        }
        let mut current = self.current.lock().await;
        // This process may have taken the lead anew meanwhile.
        if current.running.as_ref().is_some_and(|running| Arc::ptr_eq(running, leader)) {
            self.end_engine(&mut current);
        }
        Ok(())
    }

    /// Takes the lead, and cancels the node's drain if it has one.
    pub async fn cancel_drain_of(self: &Arc<Self>, node: &str) -> Result<(), Error> {
        let cancel = |engine: Engine| async move {
            match engine.drain_progress(node) {
                Ok(progress) if progress.state == DrainState::Draining => engine.cancel_drain(node).await,
                _ => Ok(()),
            }
        };
        self.change(cancel).await
    }

    /// Finishes what takes only a moment, and hands the lead on. Returns what the user must know of the rest.
    pub async fn close(&self) -> Vec<String> {
        lost_claims::until_scratch_is_removed().await;
        let mut current = self.current.lock().await;
        current.is_closed = true;
        current.standby = None;
        let leader = current.leader();
        if let Some(running) = &leader {
            leading::finish(&self.cluster, running).await;
        }
        current.upkeep = None;
        self.cluster.stop_feeding();
        if let Some(running) = current.running.take() {
            // The process is about to end anyway.
            let _ = running.engine.shutdown().await;
        }
        match leader {
            Some(running) => leading::release(&running).await,
            None => Vec::new(),
        }
    }
}

async fn watch_the_lead(attachment: Weak<Attachment>) {
    while let Some(attachment) = attachment.upgrade() {
        if let Err(error) = attachment.check_the_lead().await {
            tracing::debug!("cannot check who leads: {error}");
        }
        let is_leader = attachment.current.lock().await.leader().is_some();
        drop(attachment);
        sleep(if is_leader { RETRY * 2 } else { RETRY }).await;
    }
}

impl Current {
    fn leader(&self) -> Option<Arc<Running>> {
        let running = self.running.as_ref()?;
        let leads = matches!(running.role, Role::Leader(_)) && !running.engine.health().has_ended;
        leads.then(|| running.clone())
    }
}

impl Running {
    /// Whether no process leads.
    pub fn is_unattended(&self) -> bool {
        matches!(&self.role, Role::Reader(stored) if stored.is_unattended())
    }

    /// Waits until the watchers have nothing left to plan, and no call is under way.
    pub async fn until_settled(&self) {
        const QUIET: Duration = Duration::from_millis(15);
        let passes = || self.engine.health().actors.iter().map(|actor| actor.passes).sum::<u64>();
        loop {
            let before = passes();
            self.adapter.until_idle().await;
            sleep(QUIET).await;
            if passes() == before {
                return self.adapter.until_idle().await;
            }
        }
    }
}
