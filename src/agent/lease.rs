//! When the server last vouched for this node. Work with `stop_on_client_after` runs only so long after that.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use unmoor_state::model::{AllocId, NodeId};

use super::{
    clock::{BOOT_ID, Uptime},
    disk,
};

/// A lapse that is noticed later than this was slept through, and the volume may be another node's by now.
const NOTICE_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Stored {
    boot_id: String,
    renewed_at: Uptime,
    /// Missing if release 0.2.0 wrote the file.
    #[serde(default)]
    node: Option<NodeId>,
}

/// When that node's last good heartbeat was sent, if it was since the machine started.
pub fn read(path: &Path, node: NodeId) -> Option<Uptime> {
    let stored: Stored = disk::read(path)?;
    let is_ours = stored.boot_id == *BOOT_ID && stored.node.is_none_or(|owner| owner == node);
    is_ours.then_some(stored.renewed_at)
}

/// One allocation's hold on the lease. Once it has lapsed, no renewal brings it back.
#[derive(Clone, Copy, Debug)]
pub struct Hold {
    ends_at: Uptime,
}

impl Hold {
    pub fn new(renewed_at: Option<Uptime>, span: Duration) -> Self {
        Self { ends_at: renewed_at.map_or(Uptime::BOOT, |at| at + span) }
    }

    pub fn extend(&mut self, renewed_at: Option<Uptime>, span: Duration) {
        if let Some(at) = renewed_at
            && at <= self.ends_at
        {
            self.ends_at = at + span;
        }
    }

    pub fn ends_at(self) -> Uptime {
        self.ends_at
    }
}

/// How long a task may take to stop, if its lease lapsed at `lapsed_at`. The server counts from then too.
pub fn time_to_stop(lapsed_at: Uptime, now: Uptime, kill_timeout: Duration) -> Duration {
    let late_by = now.since(lapsed_at);
    if late_by > NOTICE_TIME {
        return Duration::ZERO;
    }
    kill_timeout.saturating_sub(late_by)
}

pub struct Lease {
    path: PathBuf,
    node: NodeId,
    pub renewed_at: watch::Sender<Option<Uptime>>,
    /// The span of each allocation that depends on the lease. Heartbeats must outpace the shortest.
    pub spans: watch::Sender<BTreeMap<AllocId, Duration>>,
}

impl Lease {
    pub fn open(path: PathBuf, node: NodeId) -> Self {
        Self {
            renewed_at: watch::Sender::new(read(&path, node)),
            spans: watch::Sender::default(),
            path,
            node,
        }
    }

    /// `sent_at` is when the heartbeat left: the server may have answered at any moment since.
    pub fn renew(&self, sent_at: Uptime) {
        let stored = Stored { boot_id: BOOT_ID.clone(), renewed_at: sent_at, node: Some(self.node) };
        match disk::write(&self.path, &stored) {
            Ok(()) => drop(self.renewed_at.send_replace(Some(sent_at))),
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
    fn only_a_renewal_from_before_the_lapse_extends_a_hold() {
        for (renewed_at, ends_at) in [(Some(130), 160), (Some(131), 130), (None, 130)] {
            let mut hold = Hold::new(Some(at(100)), secs(30));
            hold.extend(renewed_at.map(at), secs(30));
            assert_eq!(hold.ends_at(), at(ends_at), "{renewed_at:?}");
        }
    }

    #[test]
    fn a_lapse_that_was_slept_through_leaves_no_time_to_stop() {
        assert_eq!(
            [100, 101, 102].map(|now| time_to_stop(at(100), at(now), secs(30))),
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
