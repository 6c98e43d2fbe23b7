//! One process's attachment to a Nomad cluster. Several processes may be attached at once, and one of them leads.
//!
//! | A process | Then |
//! |---|---|
//! | only reads | It runs an engine on a copy of the store, which changes nothing in Nomad |
//! | has a change to make | It takes the lead, from whoever has it, and carries on with every stored drain |
//! | has lost the lead | It reads, and takes the lead again once that is released or its holder has gone silent |
//! | is the maintainer | It alone runs hooks, rules, fences and the webhook, and it takes the lead back at once |
//! | could be the maintainer | It takes the lead for good once the maintainer has ended or gone silent |

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::{Duration, Instant, SystemTime},
};

use arc_swap::ArcSwap;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    configs,
    leading::{self, short_id},
    needed_details, releases,
    succession::{self, Succession},
    wording::history_entry,
};
use crate::{
    api::{
        DrainState, Error,
        attach::{MemoryStore, Store},
    },
    config::Config,
    engine::{Builder, Engine},
    nomad::{
        adapter::Adapter,
        api::Nomad,
        cluster::{Cluster, Described},
        hooks::NomadHooks,
        lost_claims,
        rights::Caller,
        variables::{Lead, Maintainer, Notes, SILENT_LEADER, Stored, Variables},
    },
};

/// A reader's copy of the store is replaced at most this often.
const COPY_LASTS: Duration = Duration::from_millis(300);
const TAKEOVER_TRIES: u32 = 20;
const RETRY: Duration = Duration::from_millis(250);
/// How often a server looks whether another one is still the maintainer.
const WATCH_INTERVAL: Duration = Duration::from_millis(750);
/// How long a reader waits for its engine to reach the reasons that the leader's has.
const TIME_TO_SETTLE: Duration = Duration::from_secs(5);

/// An engine, and the adapter that it calls.
pub struct Running {
    pub engine: Engine,
    pub adapter: Arc<Adapter>,
    pub role: Role,
    /// Whether it leads and also runs hooks, rules, fences and the webhook.
    pub is_maintainer: bool,
    /// The process's configuration when the engine was opened.
    pub config: Arc<Config>,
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
    pub own: Caller,
    config: ArcSwap<Config>,
    hooks: Arc<NomadHooks>,
    succession: Mutex<Succession>,
    /// The head's index just before the cluster was first listed.
    index_at_start: u64,
    current: tokio::sync::Mutex<Current>,
    _following: AbortOnDropHandle<()>,
}

impl Attachment {
    pub async fn open(nomad: Nomad, config: Config) -> Result<Arc<Self>, Error> {
        let own = Caller::of(&nomad).await?;
        own.rights.require_reading()?;
        let index_at_start = Stored::read(&nomad).await?.index;
        let hooks = Arc::new(NomadHooks::new(nomad.clone()));
        let (cluster, following) = Cluster::follow(nomad).await?;
        Ok(Arc::new(Self {
            cluster,
            own,
            config: ArcSwap::from_pointee(config),
            hooks,
            succession: Mutex::new(Succession::new()),
            index_at_start,
            current: tokio::sync::Mutex::default(),
            _following: following,
        }))
    }

    /// The next engine gets this configuration. A leader opens one at once.
    pub fn reconfigure(&self, config: Config) {
        if config.settings != self.config.load().settings {
            self.config.store(config.into());
        }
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
        let is_current = |copy: &Arc<Running>| self.has_latest_config(copy) && copy.is_copy_of(&stored);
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
        let config = self.config.load_full();
        let builder = Engine::builder(configs::for_bystander(self.nomad(), &config, stored.notes()).await?);
        let engine = builder.attach(adapter.clone()).store(store).open().await?;
        self.cluster.describe(engine.inspect(|_, state| needed_details::of_reader(state))?).await?;
        self.end_engine(current);
        let handovers = stored.notes().handovers.clone();
        let running =
            Arc::new(Running { engine, adapter, role: Role::Reader(stored), is_maintainer: false, config });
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
        let config = self.config.load_full();
        let is_maintainer = config.settings.maintenance.is_in_use() && self.may_maintain(&stored);
        let process = self.succession().process;
        let maintainer = if is_maintainer {
            // This can take long, so it comes before the others begin to wait.
            self.cluster.describe(Described::All).await?;
            Some(Maintainer { process, alive_at: SystemTime::now() })
        } else {
            stored.notes().maintainer.filter(|other| other.process != process)
        };
        let Some(variables) = Variables::take_over(self.nomad(), stored, maintainer).await? else {
            return Ok(None);
        };
        // That leader may have seen an allocation stop, and so dropped its intent, while this process still sees it
        // running. With neither the intent nor the stop, the budget would be spent twice.
        if has_had_a_leader_since_the_listing {
            self.cluster.list_again().await?;
        }
        let variables = Arc::new(variables);
        let notes = variables.notes().clone();
        let adapter = Arc::new(Adapter::new(self.cluster.clone(), Some(variables.clone())));
        let opened = async {
            let builder = if is_maintainer {
                self.maintainers_builder(&config).await?
            } else {
                Engine::builder(configs::for_bystander(self.nomad(), &config, &notes).await?)
            };
            let engine = builder
                .attach(adapter.clone())
                .store(variables.clone())
                .term(variables.term())
                .open()
                .await?;
            self.end_engine(current);
            self.cluster.describe(engine.inspect(|_, state| needed_details::of_leader(state))?).await?;
            self.cancel_overruled_drains(&engine, &notes.cordoned).await?;
            self.cluster.feed(&engine, notes.handovers.clone()).await?;
            Ok::<_, Error>(engine)
        };
        let engine = match opened.await {
            Ok(engine) => engine,
            Err(_) if variables.is_deposed().await? => return Ok(None),
            Err(error) => return Err(error),
        };
        let running =
            Arc::new(Running { engine, adapter, role: Role::Leader(variables), is_maintainer, config });
        current.running = Some(running.clone());
        Ok(Some(running))
    }

    async fn maintainers_builder(&self, config: &Config) -> Result<Builder, Error> {
        if let Err(error) = configs::publish_outline(self.nomad(), config).await {
            tracing::warn!("commands that run alone cannot show what this server's hooks wait for: {error}");
        }
        let cluster = self.cluster.clone();
        let reword = Arc::new(move |entry| cluster.read(|view| history_entry(view, entry)));
        Ok(Engine::builder(configs::for_engine(config.clone())).with_hooks(self.hooks.clone(), reword))
    }

    fn succession(&self) -> std::sync::MutexGuard<'_, Succession> {
        self.succession.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn could_maintain(&self) -> bool {
        self.config.load().settings.maintenance.is_in_use()
    }

    /// `stored` must have been read just now.
    fn may_maintain(&self, stored: &Stored) -> bool {
        self.succession().may_maintain(stored.notes().maintainer, stored.lead(), Instant::now())
    }

    fn has_latest_config(&self, running: &Running) -> bool {
        Arc::ptr_eq(&running.config, &self.config.load())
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
            let releases = releases::free_fenced_claims(self.cluster.clone(), running.clone());
            let both = async { tokio::join!(upkeep, releases).0 };
            current.upkeep = Some(AbortOnDropHandle::new(tokio::spawn(both)));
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
        if let Some(running) = &leader {
            if self.end_if_deposed(running).await? {
                return Ok(());
            }
            if !self.has_latest_config(running) {
                return self.lead_anew(leader, Stored::read(self.nomad()).await?).await;
            }
        }
        let could_maintain = self.could_maintain();
        match leader {
            Some(running) if running.is_maintainer || !could_maintain => Ok(()),
            _ if could_maintain => self.lead_if_maintainer(leader).await,
            _ => self.lead_once_free().await,
        }
    }

    async fn lead_if_maintainer(self: &Arc<Self>, borrowed_lead: Option<Arc<Running>>) -> Result<(), Error> {
        let mut stored = Stored::read(self.nomad()).await?;
        if !self.may_maintain(&stored) {
            sleep(WATCH_INTERVAL).await;
            return Ok(());
        }
        let process = self.succession().process;
        let is_succeeding = stored.notes().maintainer.is_some_and(|other| other.process != process);
        if stored.lead() == Lead::Starting && !is_succeeding {
            stored = self.wait_for_turn().await?;
        }
        if !self.may_maintain(&stored) {
            return Ok(());
        }
        self.lead_anew(borrowed_lead, stored).await
    }

    async fn lead_once_free(self: &Arc<Self>) -> Result<(), Error> {
        let stored = Stored::read(self.nomad()).await?;
        if stored.lead() != Lead::Released {
            let has_changed = async {
                // A reload may make this process the maintainer, which waits for nobody.
                while Stored::read(self.nomad()).await?.index == stored.index && !self.could_maintain() {
                    stored.wait_for_change(self.nomad()).await?;
                }
                Ok(())
            };
            // An idle leader writes nothing, and leaves nothing undone if it is killed.
            let patience = match stored.lead() {
                Lead::Idle => Duration::MAX,
                lead if stored.notes().maintainer.is_some() => succession::patience(lead),
                _ => SILENT_LEADER,
            };
            if let Ok(outcome) = timeout(patience, has_changed).await {
                return outcome;
            }
        }
        self.lead_anew(None, stored).await
    }

    /// Takes the lead with a new engine, unless another of this process's than `old` has begun to lead meanwhile.
    async fn lead_anew(self: &Arc<Self>, old: Option<Arc<Running>>, stored: Stored) -> Result<(), Error> {
        let mut current = self.current.lock().await;
        let is_old = |leader: Arc<Running>| old.is_some_and(|old| Arc::ptr_eq(&old, &leader));
        if current.leader().is_none_or(is_old)
            && let Some(running) = self.take_over(&mut current, stored).await?
        {
            self.begin_leading(&mut current, &running);
        }
        Ok(())
    }

    /// Returns whether it has been deposed.
    async fn end_if_deposed(&self, leader: &Arc<Running>) -> Result<bool, Error> {
        let Role::Leader(variables) = &leader.role else { return Ok(false) };
        if !variables.is_deposed().await? {
            return Ok(false);
        }
        let mut current = self.current.lock().await;
        // This process may have taken the lead anew meanwhile.
        if current.running.as_ref().is_some_and(|running| Arc::ptr_eq(running, leader)) {
            self.end_engine(&mut current);
        }
        Ok(true)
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
        let mut current = self.current.lock().await;
        current.is_closed = true;
        current.standby = None;
        let leader = current.leader();
        if let Some(running) = &leader {
            leading::finish(&self.cluster, running).await;
        }
        current.upkeep = None;
        lost_claims::until_scratch_is_removed().await;
        self.cluster.stop_feeding();
        if let Some(running) = current.running.take() {
            // The process is about to end anyway.
            let _ = running.engine.shutdown().await;
        }
        // Before the lead is released, so that no successor repeats a hook that is still running.
        self.hooks.stop().await;
        match leader {
            Some(running) => leading::release(&running).await,
            None => Vec::new(),
        }
    }
}

async fn watch_the_lead(attachment: Weak<Attachment>) {
    let mut last_error = None;
    while let Some(attachment) = attachment.upgrade() {
        let error = attachment.check_the_lead().await.err().map(|error| error.to_string());
        if error != last_error
            && let Some(error) = &error
        {
            tracing::warn!("cannot check who leads, or take the lead: {error}");
        }
        last_error = error;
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

    fn is_copy_of(&self, stored: &Stored) -> bool {
        matches!(&self.role, Role::Reader(copied) if copied.index == stored.index)
            && !self.has_outlived_outline()
    }

    /// Whether it explains the policy of a maintainer that has gone silent since.
    pub fn has_outlived_outline(&self) -> bool {
        let has_policy = self.engine.inspect(|context, _| context.settings().maintenance.is_in_use());
        let has_outline = has_policy.unwrap_or(false) && !self.config.settings.maintenance.is_in_use();
        has_outline && !self.notes().has_live_maintainer()
    }

    pub fn notes(&self) -> Notes {
        match &self.role {
            Role::Leader(variables) => variables.notes().clone(),
            Role::Reader(stored) => stored.notes().clone(),
        }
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
