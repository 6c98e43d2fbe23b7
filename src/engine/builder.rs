//! Starting an engine.

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use tokio::{runtime::Handle, sync::oneshot};
use unmoor_actors::SystemClock;
use uuid::Uuid;

use super::{
    Engine, Shared,
    assembly::assemble,
    inline,
    lifecycle::{Lifecycle, StopOnDrop, Threads},
};
use crate::{
    api::{
        Error, ErrorKind, Execution, HookCall, HostPlacer, Nodes, Placer,
        attach::{BoxError, HostFactory, Orchestrator, Store, host_factory},
    },
    config::{Config, StoreKind},
    hooks::{self, HostHook},
    leader::{
        state::{LeaderState, Role},
        term::{HostPorts, Leadership},
    },
    store::{host::DynStore, no_thread},
};

/// How often, and how many times, `open` looks whether the actors have started.
const START_POLL: Duration = Duration::from_millis(1);
const START_POLLS: u32 = 1000;

/// Sets up an [`Engine`].
#[must_use]
pub struct Builder {
    pub(super) config: Config,
    pub(super) ports: HostPorts,
    pub(super) data_dir: Option<PathBuf>,
    pub(super) host_store: Option<Box<dyn DynStore>>,
    pub(super) term: Option<u64>,
    pub(super) host: Option<HostFactory>,
}

impl Builder {
    pub(super) fn new(config: Config) -> Self {
        Self { config, ports: HostPorts::default(), data_dir: None, host_store: None, term: None, host: None }
    }

    /// Attaches the engine to the host's own scheduler. It then learns of the cluster through [`Engine::sync`] and
    /// [`Engine::observe`], and acts through `orchestrator`. It needs [`Self::open`] or [`Self::test`].
    pub fn attach(mut self, orchestrator: impl Orchestrator) -> Self {
        self.host = Some(host_factory(orchestrator));
        self
    }

    /// Has `nodes` carry calls to storage plugins. If there are several, the first to accept a call makes it.
    pub fn nodes(mut self, nodes: impl Nodes) -> Self {
        self.ports.nodes.push(Arc::new(nodes));
        self
    }

    /// Has `placer` pick the nodes. Give each of several servers the same one.
    pub fn placer(mut self, placer: impl Placer) -> Self {
        self.ports.placer = Arc::new(HostPlacer(Arc::new(placer)));
        self
    }

    /// Supplies the hook that the configuration declares as `[hooks.NAME]` with no `command`. It can then be a fleet drain's
    /// step or gate, a rule's, or the fencing hook. It needs [`Self::open`] or [`Self::test`].
    ///
    /// `Ok` is a success, and its text is kept as the hook's output. An error, a panic or the hook's `timeout` is a failure.
    /// Each run has a thread of its own within the host's runtime, and is dropped at its time-out or when the engine stops.
    pub fn hook<F>(mut self, name: &str, hook: impl Fn(HookCall) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, BoxError>> + Send + 'static,
    {
        self.ports.hooks.host_hooks.insert(name.into(), HostHook::new(hook));
        self
    }

    /// For a process whose hooks outlive its engines, and whose scheduler has names of its own.
    #[cfg(feature = "cli")]
    pub(crate) fn with_hooks(
        mut self,
        commands: Arc<dyn unmoor_actors::Hooks>,
        reword: hooks::webhook::Reword,
    ) -> Self {
        self.ports.hooks.commands = Some(commands);
        self.ports.hooks.reword = reword;
        self
    }

    /// Where the `redb` store keeps its files. The directory is created if need be.
    pub fn data_dir(mut self, path: impl AsRef<Path>) -> Self {
        self.data_dir = Some(path.as_ref().into());
        self
    }

    /// Keeps the state in the host's own store, in place of the one that `[store] kind` names.
    ///
    /// It needs [`Self::open`] or [`Self::test`]. End such an engine with [`Engine::shutdown`]: a drop on a
    /// current-thread runtime cannot wait for the last commit, which needs that thread.
    pub fn store(mut self, store: impl Store) -> Self {
        self.host_store = Some(Box::new(store));
        self
    }

    /// The term in which this process leads, for a host with its own election. It must grow with each new leader.
    ///
    /// The host's store and `redb` remember the highest term, and opening with a lower one fails with
    /// [`ErrorKind::Conflict`]. An engine whose store a higher term has opened gives up at its next write. Without this
    /// call, the host's store is given term 0 and `redb` checks nothing.
    pub fn term(mut self, term: u64) -> Self {
        self.term = Some(term);
        self
    }

    /// As [`Engine::start`].
    pub fn start(self, data_dir: impl AsRef<Path>) -> Result<Engine, Error> {
        if self.host_store.is_some() {
            return Err(Error::invalid(
                "the host's own store needs its runtime; use `Builder::open`, not `start`",
            ));
        }
        if self.host.is_some() {
            return Err(Error::invalid(
                "an attached engine needs the host's runtime; use `Builder::open`, not `start`",
            ));
        }
        if !self.ports.hooks.host_hooks.is_empty() {
            return Err(Error::invalid(
                "the host's own hooks need its runtime; use `Builder::open`, not `start`",
            ));
        }
        self.data_dir(data_dir).start_threads(Execution::Threads { host_runtime: None })
    }

    /// Opens the store and carries on with whatever was under way, without blocking the caller's runtime.
    ///
    /// The host's own [`Store`] is called on that runtime, which must outlive the engine.
    pub async fn open(self) -> Result<Engine, Error> {
        let execution = Execution::Threads { host_runtime: Some(current_runtime()?) };
        let (sender, opened) = oneshot::channel();
        // Not the blocking pool: a runtime that shuts down waits for the pool, while the store may wait for the runtime.
        let open = move || {
            let engine = self.start_threads(execution);
            if let Ok(engine) = &engine {
                wait_for_actors(engine);
            }
            // If the caller has gone, this drops the engine.
            let _ = sender.send(engine);
        };
        thread::Builder::new().name("unmoor-open".into()).spawn(open).map_err(no_thread)?;
        opened
            .await
            .map_err(|_| Error::new(ErrorKind::Internal, "the thread that opens the engine has panicked"))?
    }

    /// Runs `body` with an engine whose writer and actors are tasks on the caller's thread, and on tokio's clock.
    ///
    /// Under `#[tokio::test(start_paused = true)]` an hour's drain takes milliseconds, and the same seed gives the same
    /// run. The state is in memory unless a [store](Self::store) is given, and that store must not wait for a timer,
    /// I/O or another task.
    ///
    /// The end of `body`, or dropping the future, kills the engine. Another call with the same store is a restart. The
    /// time of day starts at 2030-01-01 with a runtime's first call, and follows its clock from then on.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), unmoor::Error> {
    /// use unmoor::{Config, Engine, Event, Node};
    ///
    /// let builder = Engine::builder(Config::default());
    /// builder.test(1, async |engine| {
    ///     engine.register_node(Node::new("silent", 4000, 8192)).await?;
    ///     assert!(matches!(engine.events().next().await, Some(Event::NodeLost { .. })));
    ///     Ok(())
    /// }).await?
    /// # }
    /// ```
    pub async fn test<T>(mut self, seed: u64, body: impl AsyncFnOnce(Engine) -> T) -> Result<T, Error> {
        let clock = Arc::new(inline::clock(&current_runtime()?));
        let lifecycle = Arc::<Lifecycle>::default();
        let shared = self.prepare(Execution::Inline, lifecycle.clone())?;
        let parts = assemble(self, &Execution::Inline, clock, seed.into())?;
        let leader_state = LeaderState::new(Role::Alone, parts.context.clone());
        let engine = Engine { leader_state, shared, audit: None };
        Ok(inline::run(parts, lifecycle, async { body(engine).await }).await)
    }

    fn start_threads(mut self, execution: Execution) -> Result<Engine, Error> {
        let is_etcd = self.config.store.kind == StoreKind::Etcd;
        if is_etcd && (self.host_store.is_some() || self.term.is_some()) {
            return Err(Error::invalid(
                "`store.kind = \"etcd\"` has a store and an election of its own; \
                 remove it, or do not call `Builder::store` and `Builder::term`",
            ));
        }
        if is_etcd && self.host.is_some() {
            return Err(Error::invalid(
                "an attached engine cannot use `store.kind = \"etcd\"`; give it `Builder::store` and `Builder::term`",
            ));
        }
        let shared = self.prepare(execution, Arc::default())?;
        let (leader_state, threads) = match self.config.store.kind {
            #[cfg(feature = "etcd")]
            StoreKind::Etcd => {
                let (leader_state, membership) = crate::leader::etcd::join(&self.config, self.ports)?;
                (leader_state, Threads::Several(membership))
            }
            _ => self.start_alone(&shared.execution)?,
        };
        shared.lifecycle.set_threads(threads);
        Ok(Engine { leader_state, shared, audit: None })
    }

    /// Checks the hooks and the certificates, before anything is opened.
    fn prepare(&mut self, execution: Execution, lifecycle: Arc<Lifecycle>) -> Result<Arc<Shared>, Error> {
        let host_hooks = self.ports.hooks.supplied();
        hooks::check(&self.config.settings.maintenance, &host_hooks)?;
        self.ports.hooks.execution = execution.clone();
        #[cfg(feature = "cli")]
        if self.ports.hooks.commands.is_none() {
            self.ports.hooks.commands = Some(lifecycle.command_hooks.clone());
        }
        Shared::new(self.config.clone(), execution, host_hooks, lifecycle)
    }

    fn start_alone(self, execution: &Execution) -> Result<(Arc<LeaderState>, Threads), Error> {
        let threads = if self.host_store.is_some() { Threads::OnHostStore } else { Threads::Alone };
        let parts = assemble(self, execution, Arc::new(SystemClock), Uuid::new_v4().as_u128())?;
        let leader_state = LeaderState::new(Role::Alone, parts.context.clone());
        Ok((leader_state, threads(Leadership::begin(parts.writer, parts.context)?)))
    }
}

impl Shared {
    fn new(
        config: Config,
        execution: Execution,
        host_hooks: Vec<String>,
        lifecycle: Arc<Lifecycle>,
    ) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            #[cfg(feature = "server")]
            server_settings: Arc::new(arc_swap::ArcSwap::from_pointee(crate::server::ServerSettings::new(
                &config,
            )?)),
            config,
            execution,
            host_hooks,
            event_log: Default::default(),
            _stop_on_drop: StopOnDrop(lifecycle.clone()),
            lifecycle,
        }))
    }
}

fn current_runtime() -> Result<Handle, Error> {
    Handle::try_current().map_err(|_| {
        Error::invalid("this needs a tokio runtime; await it within one, or use `Builder::start`")
    })
}

/// So that an engine that has just opened is healthy.
fn wait_for_actors(engine: &Engine) {
    let role_context = engine.leader_state.role_context();
    if role_context.role != Role::Alone {
        return;
    }
    for _ in 0..START_POLLS {
        if role_context.context.health().outages().is_empty() {
            return;
        }
        thread::sleep(START_POLL);
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
