//! The engine as a host sees it.

use std::{path::Path, sync::Arc};

use unmoor_actors::{EngineContext, SystemClock, Writer};
use unmoor_state::{
    liveness::NodeCommand,
    model::{IdSource, Name, NodeId},
    scheduler,
};
use uuid::Uuid;

use crate::{
    api::{Error, HostPlacer, Nodes, Placer, lookup},
    config::Config,
    leader::{
        state::{Post, Role},
        term::Leadership,
    },
    store,
};

/// The store, its writer and the supervised actors, on threads of their own.
///
/// Dropping it stops the actors, finishes the writes that are queued, and closes the store.
pub struct Engine {
    pub(crate) post: Arc<Post>,
    /// As it was at the start.
    config: Config,
    #[cfg(feature = "server")]
    tuning: Arc<arc_swap::ArcSwap<crate::server::Tuning>>,
    #[cfg(feature = "server")]
    /// Ends the blocking queries of mounted routers.
    closing: tokio_util::sync::DropGuard,
    _running: Running,
    /// Last, so that readers of events get the final commits.
    pub(crate) alive: tokio::sync::watch::Sender<()>,
}

/// Threads, which stop when it is dropped.
type Running = Box<dyn Send + Sync>;

/// Sets up an [`Engine`].
#[must_use]
pub struct Builder {
    config: Config,
    parts: Parts,
}

/// What a host may bring of its own.
pub(crate) struct Parts {
    pub nodes: Vec<Arc<dyn Nodes>>,
    pub placer: Arc<dyn scheduler::Placer>,
}

impl Default for Parts {
    fn default() -> Self {
        Self { nodes: Vec::new(), placer: Arc::new(scheduler::Spread) }
    }
}

impl Builder {
    /// Has `nodes` carry calls to storage plugins. Of several, the first that takes a call has it.
    pub fn nodes(mut self, nodes: impl Nodes) -> Self {
        self.parts.nodes.push(Arc::new(nodes));
        self
    }

    /// Has `placer` pick the nodes. Give each of several servers the same one.
    pub fn placer(mut self, placer: impl Placer) -> Self {
        self.parts.placer = Arc::new(HostPlacer(Arc::new(placer)));
        self
    }

    /// As [`Engine::start`].
    pub fn start(self, data_dir: impl AsRef<Path>) -> Result<Engine, Error> {
        let Self { config, parts } = self;
        #[cfg(feature = "server")]
        let tuning = Arc::new(arc_swap::ArcSwap::from_pointee(crate::server::Tuning::new(&config)?));
        let (post, running) = match config.store.kind {
            #[cfg(feature = "etcd")]
            crate::config::StoreKind::Etcd => {
                crate::leader::etcd::join(&config, parts).map(|(post, it)| (post, Box::new(it) as Running))?
            }
            _ => start_alone(&config, data_dir.as_ref(), parts)?,
        };
        Ok(Engine {
            post,
            config,
            #[cfg(feature = "server")]
            tuning,
            #[cfg(feature = "server")]
            closing: tokio_util::sync::CancellationToken::new().drop_guard(),
            _running: running,
            alive: Default::default(),
        })
    }
}

fn start_alone(config: &Config, data_dir: &Path, parts: Parts) -> Result<(Arc<Post>, Running), Error> {
    let (clock, mut ids) = (Arc::new(SystemClock), IdSource::new(Uuid::new_v4().as_u128()));
    let backend = store::open(&config.store, data_dir)?;
    let (writer, store) =
        Writer::open(backend, clock.clone(), ids.fork(), config.store.queue_size.get() as usize)
            .map_err(|error| Error::unavailable(error.0))?;
    let context = EngineContext::new(store, clock, parts.placer, config.settings.clone(), ids);
    let leadership = Leadership::begin(writer, context, &parts.nodes, || true)?;
    Ok((Post::new(Role::Alone, leadership.context.clone()), Box::new(leadership)))
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

impl Engine {
    /// Opens the store in `data_dir`, creating it if need be, and carries on with whatever was under way.
    ///
    /// This blocks while the stored records are read. Only the `redb` store uses `data_dir`.
    pub fn start(config: Config, data_dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder(config).start(data_dir)
    }

    /// For an engine with parts of the host's own.
    pub fn builder(config: Config) -> Builder {
        Builder { config, parts: Parts::default() }
    }

    /// Puts new tunables in force, and reads the certificates again. After an error, nothing has changed.
    ///
    /// The store, `acl.enabled`, `log.format` and whether TLS is on cannot change.
    pub fn reload(&self, config: &Config) -> Result<(), Error> {
        if let Some(part) = self.config.fixed_difference(config) {
            return Err(Error::invalid(format!(
                "{part} cannot change while the server runs; undo that, or restart it"
            )));
        }
        #[cfg(feature = "server")]
        self.tuning.store(Arc::new(crate::server::Tuning::new(config)?));
        // While the seat is borrowed, no new hub can copy the old settings.
        self.post.seat.borrow().context.retune(config.settings.clone());
        Ok(())
    }

    /// Declares that a machine is powered off, as a cloud's termination hook would.
    ///
    /// The node is down at once and its work is replaced, past any disconnect window, self-fencing
    /// countdown or brake. If the machine is in fact running, its work then runs twice. `node` is
    /// a name, an ID or the first eight digits of one; `reason` goes into the node's events.
    ///
    /// Of several servers only the leader can do this; the others give [`crate::api::ErrorKind::Unavailable`].
    pub async fn fence(&self, node: &str, reason: &str) -> Result<(), Error> {
        fence(&self.post.context(), node, reason).await.map(drop)
    }

    /// Serves the HTTP API on `listener` until `shutdown` resolves and the open requests are answered.
    ///
    /// If the engine gives up, as when a placer keeps hanging, this ends with an error, and the process should restart.
    /// An address other than loopback is refused unless access control is on or [`Config::insecure`] allows it.
    #[cfg(feature = "server")]
    pub async fn serve(
        &self,
        listener: tokio::net::TcpListener,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        let mut failure = None;
        let stop = async {
            tokio::select! {
                () = shutdown => {}
                cause = self.post.failed() => failure = Some(cause),
            }
        };
        crate::server::serve(self.post.clone(), self.tuning.clone(), listener, stop).await?;
        failure.map_or(Ok(()), |cause| Err(Error::unavailable(cause)))
    }

    /// The routes under `/v1`, to merge into the host's own axum 0.8 router, which it serves on `address`.
    ///
    /// Access control and the guard against web pages apply, and the address is checked as by [`Self::serve`]. TLS and
    /// the limits on connections and rates are the host's to provide. Call this within a tokio runtime.
    #[cfg(feature = "server")]
    pub fn router(&self, address: std::net::SocketAddr) -> Result<axum::Router, Error> {
        crate::server::router(self.post.clone(), self.tuning.clone(), address, self.closing.token().clone())
    }
}

/// Returns the node that was meant.
pub(crate) async fn fence(
    context: &EngineContext,
    node: &str,
    reason: &str,
) -> Result<(NodeId, Name), Error> {
    let (node, name) = lookup::machine(&context.store.snapshot(), node, lookup::CAREFUL_PREFIX)?;
    context
        .store
        .submit(NodeCommand::Fence { node, reason: reason.into() })
        .await
        .map_err(Error::unsubmitted)?;
    tracing::warn!(node = &*name, reason, "a node was declared powered off");
    Ok((node, name))
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("index", &self.post.context().store.snapshot().index())
            .finish_non_exhaustive()
    }
}
