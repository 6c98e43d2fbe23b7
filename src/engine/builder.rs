//! Starting an engine.

use std::{fmt, path::Path, sync::Arc};

use unmoor_actors::{EngineContext, SystemClock, Writer, watchers};
use unmoor_state::model::IdSource;
use uuid::Uuid;

use super::{Engine, Threads};
use crate::{
    api::{Error, HostPlacer, Nodes, Placer},
    config::Config,
    leader::{
        state::{LeaderState, Role},
        term::{HostPorts, Leadership},
    },
    store,
};

/// Sets up an [`Engine`].
#[must_use]
pub struct Builder {
    config: Config,
    ports: HostPorts,
}

impl Builder {
    pub(super) fn new(config: Config) -> Self {
        Self { config, ports: HostPorts::default() }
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

    /// As [`Engine::start`].
    pub fn start(self, data_dir: impl AsRef<Path>) -> Result<Engine, Error> {
        let Self { config, ports } = self;
        #[cfg(feature = "server")]
        let server_settings =
            Arc::new(arc_swap::ArcSwap::from_pointee(crate::server::ServerSettings::new(&config)?));
        let (leader_state, threads) = match config.store.kind {
            #[cfg(feature = "etcd")]
            crate::config::StoreKind::Etcd => {
                let (leader_state, membership) = crate::leader::etcd::join(&config, ports)?;
                (leader_state, Box::new(membership) as Threads)
            }
            _ => start_alone(&config, data_dir.as_ref(), ports)?,
        };
        Ok(Engine {
            leader_state,
            config,
            #[cfg(feature = "server")]
            server_settings,
            #[cfg(feature = "server")]
            closing: tokio_util::sync::CancellationToken::new().drop_guard(),
            _threads: threads,
            alive: Default::default(),
        })
    }
}

/// Starts a server that has the store to itself, and so needs no election.
fn start_alone(
    config: &Config,
    data_dir: &Path,
    ports: HostPorts,
) -> Result<(Arc<LeaderState>, Threads), Error> {
    let clock = Arc::new(SystemClock);
    let mut ids = IdSource::new(Uuid::new_v4().as_u128());
    let backend = store::open(&config.store, data_dir)?;
    let queue_size = config.store.queue_size.get() as usize;
    let (writer, store) = Writer::open(backend, clock.clone(), ids.fork(), queue_size)
        .map_err(|error| Error::unavailable(error.0))?;
    let context =
        EngineContext::new(store, clock, ports.placer, config.settings.clone(), ids, watchers::STANDALONE);
    let leadership = Leadership::begin(writer, context, &ports.nodes, || true)?;
    Ok((LeaderState::new(Role::Alone, leadership.context.clone()), Box::new(leadership)))
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").finish_non_exhaustive()
    }
}
