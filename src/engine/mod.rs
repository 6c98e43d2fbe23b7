//! The engine as a host sees it. Its calls are in one file for each subject.

mod assembly;
mod builder;
mod drains;
mod events;
mod explain;
mod fleet_drains;
mod history;
mod inline;
mod jobs;
mod leading;
mod lifecycle;
mod monitoring;
mod nodes;
mod observations;
#[cfg(feature = "server")]
mod serve;
mod volumes;

use std::{
    fmt,
    path::Path,
    sync::{Arc, OnceLock},
};

#[cfg(feature = "server")]
use arc_swap::ArcSwap;
pub use builder::Builder;
use lifecycle::{Lifecycle, StopOnDrop};
use unmoor_state::model::AuditInfo;

#[cfg(feature = "server")]
use crate::server::ServerSettings;
use crate::{
    api::{Error, EventLog, Execution, Mode},
    config::Config,
    hooks,
    leader::state::LeaderState,
};

/// A handle on the store, its writer and the supervised actors, which run on threads of their own. Clones are cheap, and
/// share one engine.
///
/// Dropping the last clone stops the actors, finishes the writes that are queued, and closes the store. That blocks
/// briefly, so async code should call [`Self::shutdown`] first.
#[derive(Clone)]
pub struct Engine {
    pub(crate) leader_state: Arc<LeaderState>,
    shared: Arc<Shared>,
    /// In whose name this handle acts, unless it is the host's own.
    audit: Option<Arc<AuditInfo>>,
}

struct Shared {
    /// The configuration at the start, which a reload is compared with.
    config: Config,
    execution: Execution,
    /// The names that were given to [`Builder::hook`].
    host_hooks: Vec<String>,
    #[cfg(feature = "server")]
    server_settings: Arc<ArcSwap<ServerSettings>>,
    event_log: OnceLock<Arc<EventLog>>,
    lifecycle: Arc<Lifecycle>,
    _stop_on_drop: StopOnDrop,
}

impl Engine {
    /// Opens the store in `data_dir`, creating it if need be, and carries on with whatever was under way.
    ///
    /// This blocks while the stored records are read. Only the `redb` store uses `data_dir`.
    pub fn start(config: Config, data_dir: impl AsRef<Path>) -> Result<Self, Error> {
        Self::builder(config).start(data_dir)
    }

    /// For an engine that opens without blocking, runs in a test, or has parts of the host's own.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    /// Stops the engine for all clones, without blocking, and returns once the store is closed and can be opened again.
    ///
    /// Queued writes are finished. Calls that wait end, and later ones fail with
    /// [`ErrorKind::Unavailable`](crate::api::ErrorKind::Unavailable). It may be called more than once, and goes on if
    /// the future is dropped. An error means that a commit has hung for 5 s, and still holds the store.
    pub async fn shutdown(&self) -> Result<(), Error> {
        self.shared.lifecycle.stop_in_background();
        self.shared.lifecycle.stopped().await
    }

    /// Puts new tunables in force, and reads the certificates again. After an error, nothing has changed.
    ///
    /// The store, `acl.enabled`, `attach.heartbeats`, `http.ui`, `log.format` and whether TLS is on cannot change.
    pub fn reload(&self, config: &Config) -> Result<(), Error> {
        self.shared.lifecycle.check_running()?;
        if let Some(part) = self.shared.config.fixed_difference(config) {
            return Err(Error::invalid(format!(
                "{part} cannot change while the server runs; undo that, or restart it"
            )));
        }
        let is_attached = self.leader_state.context().store.feed().is_some();
        config.check_for(if is_attached { Mode::Attached } else { Mode::Standalone })?;
        hooks::check(&config.settings.maintenance, &self.shared.host_hooks)?;
        #[cfg(feature = "server")]
        self.shared.server_settings.store(Arc::new(ServerSettings::new(config)?));
        // The borrow blocks a change of role, whose new context would copy the old settings.
        self.leader_state.role_context.borrow().context.apply_settings(config.settings.clone());
        Ok(())
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let index = self.leader_state.context().store.snapshot().index();
        f.debug_struct("Engine").field("index", &index).finish_non_exhaustive()
    }
}
