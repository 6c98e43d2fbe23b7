//! The engine as a host sees it.

use std::{
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
};

use unmoor_actors::{Hub, SystemClock, Watchdog, Writer};
use unmoor_state::{Command, IdSource, Name, NodeId, plan::Spread};
use uuid::Uuid;

use crate::{Config, Controller, Error, Nodes, lookup, nodes::Hosted, store};

/// The store, its writer and the supervised actors, on threads of their own.
///
/// Dropping it stops the actors, finishes the writes that are queued, and closes the store.
pub struct Engine {
    pub(crate) hub: Arc<Hub>,
    /// As it was at the start.
    config: Config,
    #[cfg(feature = "server")]
    tuning: Arc<arc_swap::ArcSwap<crate::http::Tuning>>,
    actors: Option<Watchdog>,
    writer: Option<JoinHandle<()>>,
}

/// Sets up an [`Engine`].
#[must_use]
pub struct Builder {
    config: Config,
    nodes: Vec<Arc<dyn Nodes>>,
}

impl Builder {
    /// Has `nodes` carry calls to storage plugins. Of several, the first that takes a call has it.
    pub fn nodes(mut self, nodes: impl Nodes) -> Self {
        self.nodes.push(Arc::new(nodes));
        self
    }

    /// As [`Engine::start`].
    pub fn start(self, data_dir: impl AsRef<Path>) -> Result<Engine, Error> {
        let Self { config, nodes } = self;
        let no_thread = |error: std::io::Error| Error::unavailable(format!("cannot start a thread: {error}"));
        let (clock, mut ids) = (Arc::new(SystemClock), IdSource::new(Uuid::new_v4().as_u128()));
        #[cfg(feature = "server")]
        let tuning = Arc::new(arc_swap::ArcSwap::from_pointee(crate::http::Tuning::new(&config)?));
        let backend = store::open(&config.store, data_dir.as_ref())?;
        let (mut writer, store) =
            Writer::open(backend, clock.clone(), ids.fork(), config.store.queue_size.get() as usize)
                .map_err(|error| Error::unavailable(error.0))?;
        let controllers =
            nodes.iter().flat_map(|nodes| nodes.controllers()).map(Controller::instance).collect();
        writer.apply_now(&Command::HostControllers(controllers)).map_err(Error::unsubmitted)?;
        let writer =
            thread::Builder::new().name("unmoor-writer".into()).spawn(|| writer.run()).map_err(no_thread)?;
        let hub = Hub::new(store, clock, Arc::new(Spread), config.settings.clone(), ids);
        hub.set_nodes(Arc::new(Hosted(nodes)));
        let mut engine = Engine {
            hub,
            config,
            #[cfg(feature = "server")]
            tuning,
            actors: None,
            writer: Some(writer),
        };
        engine.actors = Some(Watchdog::start(engine.hub.clone()).map_err(no_thread)?);
        Ok(engine)
    }
}

impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}

impl Engine {
    /// Opens the store in `data_dir`, creating it if need be, and carries on with whatever was under way.
    ///
    /// This blocks while the stored records are read. The `memory` store leaves `data_dir` alone.
    pub fn start(config: Config, data_dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder(config).start(data_dir)
    }

    /// For an engine with parts of the host's own.
    pub fn builder(config: Config) -> Builder {
        Builder { config, nodes: Vec::new() }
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
        self.tuning.store(Arc::new(crate::http::Tuning::new(config)?));
        self.hub.retune(config.settings.clone());
        Ok(())
    }

    /// Declares that a machine is powered off, as a cloud's termination hook would.
    ///
    /// The node is down at once and its work is replaced, past any disconnect window, self-fencing
    /// countdown or brake. If the machine is in fact running, its work then runs twice. `node` is
    /// a name, an ID or the first eight digits of one; `reason` goes into the node's events.
    pub async fn fence(&self, node: &str, reason: &str) -> Result<(), Error> {
        fence(&self.hub, node, reason).await.map(drop)
    }

    /// Serves the HTTP API on `listener` until `shutdown` resolves and the open requests are answered.
    ///
    /// An address other than loopback is refused unless access control is on or [`Config::insecure`] allows it.
    #[cfg(feature = "server")]
    pub async fn serve(
        &self,
        listener: tokio::net::TcpListener,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        crate::http::serve(self.hub.clone(), self.tuning.clone(), listener, shutdown).await
    }
}

/// Returns the node that was meant.
pub(crate) async fn fence(hub: &Hub, node: &str, reason: &str) -> Result<(NodeId, Name), Error> {
    let (node, name) = lookup::machine(&hub.store.snapshot(), node, lookup::CAREFUL_PREFIX)?;
    hub.store.submit(Command::Fence { node, reason: reason.into() }).await.map_err(Error::unsubmitted)?;
    tracing::warn!(node = &*name, reason, "a node was declared powered off");
    Ok((node, name))
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.actors = None;
        self.hub.store.close();
        if self.writer.take().is_some_and(|writer| writer.join().is_err()) {
            tracing::error!("the store's writer had panicked");
        }
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("index", &self.hub.store.snapshot().index()).finish_non_exhaustive()
    }
}
