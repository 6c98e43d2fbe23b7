//! The engine as a host sees it. Its calls are in one file for each subject.

mod builder;
mod drains;
mod events;
mod explain;
mod fleet_drains;
mod jobs;
mod leading;
mod nodes;
#[cfg(feature = "server")]
mod serve;
mod volumes;

use std::{fmt, path::Path, sync::Arc};

#[cfg(feature = "server")]
use arc_swap::ArcSwap;
pub use builder::Builder;
use tokio::sync::watch;

#[cfg(feature = "server")]
use crate::server::ServerSettings;
use crate::{api::Error, config::Config, leader::state::LeaderState};

/// The store, its writer and the supervised actors, on threads of their own.
///
/// Dropping it stops the actors, finishes the writes that are queued, and closes the store.
pub struct Engine {
    pub(crate) leader_state: Arc<LeaderState>,
    /// The configuration at the start, which a reload is compared with.
    config: Config,
    #[cfg(feature = "server")]
    server_settings: Arc<ArcSwap<ServerSettings>>,
    /// Ends the blocking queries of mounted routers.
    #[cfg(feature = "server")]
    closing: tokio_util::sync::DropGuard,
    _threads: Threads,
    /// Dropped last, so that readers of events get the final commits.
    alive: watch::Sender<()>,
}

/// A guard that stops the engine's threads when it is dropped.
type Threads = Box<dyn Send + Sync>;

impl Engine {
    /// Opens the store in `data_dir`, creating it if need be, and carries on with whatever was under way.
    ///
    /// This blocks while the stored records are read. Only the `redb` store uses `data_dir`.
    pub fn start(config: Config, data_dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder(config).start(data_dir)
    }

    /// For an engine with the host's own [`Placer`](crate::api::Placer) or [`Nodes`](crate::api::Nodes).
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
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
        self.server_settings.store(Arc::new(ServerSettings::new(config)?));
        // The borrow blocks a change of role, whose new context would copy the old settings.
        self.leader_state.role_context.borrow().context.retune(config.settings.clone());
        Ok(())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = self.leader_state.context().store.snapshot().index();
        f.debug_struct("Engine").field("index", &index).finish_non_exhaustive()
    }
}
