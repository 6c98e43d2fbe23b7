//! The node's lease: when its last accepted heartbeat was sent.
//!
//! An allocation with `stop_on_client_after` fences itself that long afterwards. The agent and each keeper
//! check the lease independently, so either is enough to stop a task.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use unmoor_state::model::{AllocId, NodeId};

use crate::agent::os::{
    clock::{BOOT_ID, Uptime},
    disk,
};

/// An expiry that is noticed later than this fell into a suspend or a freeze, and the volume may be another node's by now.
const MAX_DETECTION_DELAY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct LeaseFile {
    boot_id: String,
    renewed_at: Uptime,
    /// Missing if release 0.2.0 wrote the file.
    #[serde(default)]
    node: Option<NodeId>,
}

/// When that node's last good heartbeat was sent, if it was since the machine started.
pub fn read(path: &Path, node: NodeId) -> Option<Uptime> {
    let stored: LeaseFile = disk::read(path)?;
    let is_ours = stored.boot_id == *BOOT_ID && stored.node.is_none_or(|owner| owner == node);
    is_ours.then_some(stored.renewed_at)
}

/// When the lease expires for one allocation. A renewal after that time does not extend it.
#[derive(Clone, Copy, Debug)]
pub struct LeaseDeadline {
    expires_at: Uptime,
}

impl LeaseDeadline {
    pub fn new(renewed_at: Option<Uptime>, ttl: Duration) -> Self {
        Self { expires_at: renewed_at.map_or(Uptime::BOOT, |at| at + ttl) }
    }

    pub fn extend(&mut self, renewed_at: Option<Uptime>, ttl: Duration) {
        if let Some(at) = renewed_at
            && at <= self.expires_at
        {
            self.expires_at = at + ttl;
        }
    }

    pub fn expires_at(self) -> Uptime {
        self.expires_at
    }
}

/// How long a task may take to stop, if its lease expired at `expired_at`. The server counts from then too.
pub fn remaining_kill_timeout(expired_at: Uptime, now: Uptime, kill_timeout: Duration) -> Duration {
    let late_by = now.since(expired_at);
    if late_by > MAX_DETECTION_DELAY {
        return Duration::ZERO;
    }
    kill_timeout.saturating_sub(late_by)
}

pub struct Lease {
    path: PathBuf,
    node: NodeId,
    pub renewed_at: watch::Sender<Option<Uptime>>,
    /// The `stop_on_client_after` of each allocation that depends on the lease. Heartbeats must outpace the shortest.
    pub ttls: watch::Sender<BTreeMap<AllocId, Duration>>,
}

impl Lease {
    pub fn open(path: PathBuf, node: NodeId) -> Self {
        Self { renewed_at: watch::Sender::new(read(&path, node)), ttls: watch::Sender::default(), path, node }
    }

    /// `sent_at` is when the heartbeat left: the server may have answered at any moment since.
    pub fn renew(&self, sent_at: Uptime) {
        let stored = LeaseFile { boot_id: BOOT_ID.clone(), renewed_at: sent_at, node: Some(self.node) };
        match disk::write(&self.path, &stored) {
            Ok(()) => {
                self.renewed_at.send_replace(Some(sent_at));
            }
            Err(error) => {
                tracing::error!(%error, "cannot write {}; self-fencing tasks will stop", self.path.display())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::testing::secs;

    use super::*;

    fn at(seconds: u64) -> Uptime {
        Uptime::BOOT + secs(seconds)
    }

    #[test]
    fn only_a_renewal_from_before_the_expiry_extends_the_deadline() {
        for (renewed_at, expires_at) in [(Some(130), 160), (Some(131), 130), (None, 130)] {
            let mut lease_deadline = LeaseDeadline::new(Some(at(100)), secs(30));
            lease_deadline.extend(renewed_at.map(at), secs(30));
            assert_eq!(lease_deadline.expires_at(), at(expires_at), "{renewed_at:?}");
        }
    }

    #[test]
    fn an_expiry_that_is_noticed_late_leaves_no_time_to_stop() {
        assert_eq!(
            [100, 101, 102].map(|now| remaining_kill_timeout(at(100), at(now), secs(30))),
            [30, 29, 0].map(secs)
        );
    }

    #[test]
    fn another_nodes_lease_is_no_lease() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("lease.json");
        let [old, new] = [1, 2].map(|id| NodeId::from(uuid::Uuid::from_u128(id)));
        Lease::open(path.clone(), new).renew(at(5));
        assert_eq!([read(&path, old), read(&path, new)], [None, Some(at(5))]);
    }
}
