//! When the server last vouched for this node. Work with `stop_on_client_after` runs only so long after that.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use unmoor_state::AllocId;

use super::disk;

/// Differs after each start of the machine.
pub static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
});

/// Time since the machine started. All processes share it, nobody can set it, and it counts a suspend.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

#[derive(Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    renewed_at: Duration,
}

/// The uptime at which the last good heartbeat was sent, if it was since the machine started.
pub fn read(path: &Path) -> Option<Duration> {
    disk::read::<Stored>(path).filter(|stored| stored.boot_id == *BOOT_ID).map(|stored| stored.renewed_at)
}

/// How much is left of a lease that lasts `span`; zero if it has run out.
pub fn left(renewed_at: Option<Duration>, span: Duration) -> Duration {
    renewed_at.map_or(Duration::ZERO, |at| at.saturating_add(span).saturating_sub(uptime()))
}

pub struct Lease {
    path: PathBuf,
    pub renewed_at: watch::Sender<Option<Duration>>,
    /// The span of each allocation that depends on the lease. Heartbeats must outpace the shortest.
    pub spans: watch::Sender<BTreeMap<AllocId, Duration>>,
}

impl Lease {
    pub fn open(path: PathBuf) -> Self {
        Self { renewed_at: watch::Sender::new(read(&path)), spans: watch::Sender::default(), path }
    }

    /// `sent_at` is when the heartbeat left: the server may have answered at any moment since.
    pub fn renew(&self, sent_at: Duration) {
        match disk::write(&self.path, &Stored { boot_id: BOOT_ID.clone(), renewed_at: sent_at }) {
            Ok(()) => drop(self.renewed_at.send_replace(Some(sent_at))),
            Err(error) => {
                tracing::error!(%error, "cannot write {}; self-fencing tasks will stop", self.path.display())
            }
        }
    }
}
