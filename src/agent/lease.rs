//! When the server last vouched for this node. Work with `stop_on_client_after` runs only so long after that.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use unmoor_state::AllocId;

use super::{
    clock::{BOOT_ID, Uptime},
    disk,
};

#[derive(Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    renewed_at: Uptime,
}

/// The uptime at which the last good heartbeat was sent, if it was since the machine started.
pub fn read(path: &Path) -> Option<Uptime> {
    disk::read::<Stored>(path).filter(|stored| stored.boot_id == *BOOT_ID).map(|stored| stored.renewed_at)
}

/// How much is left of a lease that lasts `span`; zero if it has run out.
pub fn left(renewed_at: Option<Uptime>, span: Duration) -> Duration {
    renewed_at.map_or(Duration::ZERO, |at| (at + span).since(Uptime::now()))
}

pub struct Lease {
    path: PathBuf,
    pub renewed_at: watch::Sender<Option<Uptime>>,
    /// The span of each allocation that depends on the lease. Heartbeats must outpace the shortest.
    pub spans: watch::Sender<BTreeMap<AllocId, Duration>>,
}

impl Lease {
    pub fn open(path: PathBuf) -> Self {
        Self { renewed_at: watch::Sender::new(read(&path)), spans: watch::Sender::default(), path }
    }

    /// `sent_at` is when the heartbeat left: the server may have answered at any moment since.
    pub fn renew(&self, sent_at: Uptime) {
        match disk::write(&self.path, &Stored { boot_id: BOOT_ID.clone(), renewed_at: sent_at }) {
            Ok(()) => drop(self.renewed_at.send_replace(Some(sent_at))),
            Err(error) => {
                tracing::error!(%error, "cannot write {}; self-fencing tasks will stop", self.path.display())
            }
        }
    }
}
