//! When each node last sent a heartbeat. None of this is stored.

use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::time::Instant;
use unmoor_state::model::{Name, NodeId};

/// Time since the server started, less any time for which it was frozen.
pub(crate) type Uptime = Duration;

/// A clock that can run only a little past its last tick, so that a stall hardly moves it.
struct UptimeClock {
    ticked_at: Instant,
    at_tick: Uptime,
    last_received_at: Option<Uptime>,
    /// How often the clock must be ticked.
    interval: Duration,
}

impl UptimeClock {
    fn read(&self) -> Uptime {
        self.at_tick + self.ticked_at.elapsed().min(self.interval * 2)
    }
}

/// A stall costs nodes at most two ticks, and they have half a TTL to spare.
fn tick_interval_for(min_ttl: Duration) -> Duration {
    (min_ttl / 8).min(Duration::from_secs(1))
}

#[derive(Clone, Debug)]
pub(crate) struct Heartbeat {
    pub overdue_at: Uptime,
    pub expires_at: Uptime,
    /// `None` if this server has had no heartbeat from the node yet.
    pub received_at: Option<Uptime>,
    /// The datacenter in whose count of overdue nodes this node is.
    counted_in: Option<Name>,
    /// A `MissedHeartbeat` for the node may be on its way into the store.
    expiry_pending: bool,
}

pub(crate) struct Heartbeats {
    by_node: DashMap<NodeId, Heartbeat>,
    overdue: DashMap<Name, usize>,
    clock: Mutex<UptimeClock>,
}

impl Heartbeats {
    pub fn new(min_ttl: Duration) -> Self {
        let clock = Mutex::new(UptimeClock {
            ticked_at: Instant::now(),
            at_tick: Duration::ZERO,
            last_received_at: None,
            interval: tick_interval_for(min_ttl),
        });
        Self { by_node: DashMap::new(), overdue: DashMap::new(), clock }
    }

    pub fn set_min_ttl(&self, min_ttl: Duration) {
        self.tick();
        self.clock.lock().interval = tick_interval_for(min_ttl);
    }

    pub fn tick_interval(&self) -> Duration {
        self.clock.lock().interval
    }

    /// Shows that the server is awake, and returns the time.
    pub fn tick(&self) -> Uptime {
        let mut clock = self.clock.lock();
        clock.at_tick = clock.read();
        clock.ticked_at = Instant::now();
        clock.at_tick
    }

    pub fn now(&self) -> Uptime {
        self.clock.lock().read()
    }

    pub fn last_received_at(&self) -> Option<Uptime> {
        self.clock.lock().last_received_at
    }

    /// Records a heartbeat. Returns whether an expiry is pending, so that the node's stored status is in doubt.
    pub fn record(&self, node: NodeId, ttl: Duration, grace: Duration) -> bool {
        let now = {
            let mut clock = self.clock.lock();
            let now = clock.read();
            clock.last_received_at = Some(now);
            now
        };
        let fresh = Heartbeat {
            overdue_at: now + ttl,
            expires_at: now + ttl + grace,
            received_at: Some(now),
            counted_in: None,
            expiry_pending: false,
        };
        let mut heartbeat = self.by_node.entry(node).or_insert_with(|| fresh.clone());
        self.uncount(heartbeat.counted_in.take());
        *heartbeat = Heartbeat { expiry_pending: heartbeat.expiry_pending, ..fresh };
        heartbeat.expiry_pending
    }

    /// Gives a node that has sent no heartbeat yet until those times.
    pub fn expect(&self, node: NodeId, overdue_at: Uptime, expires_at: Uptime) {
        self.by_node.entry(node).or_insert(Heartbeat {
            overdue_at,
            expires_at,
            received_at: None,
            counted_in: None,
            expiry_pending: false,
        });
    }

    pub fn get(&self, node: NodeId) -> Option<Heartbeat> {
        self.by_node.get(&node).map(|heartbeat| heartbeat.clone())
    }

    pub fn forget(&self, node: NodeId) {
        self.uncount(self.by_node.remove(&node).and_then(|(_, heartbeat)| heartbeat.counted_in));
    }

    /// Counts the node as overdue if it is, and returns its record.
    pub fn count_if_overdue(&self, node: NodeId, datacenter: &Name, now: Uptime) -> Option<Heartbeat> {
        let mut heartbeat = self.by_node.get_mut(&node)?;
        if heartbeat.overdue_at <= now && heartbeat.counted_in.is_none() {
            heartbeat.counted_in = Some(datacenter.clone());
            *self.overdue.entry(datacenter.clone()).or_default() += 1;
        }
        Some(heartbeat.clone())
    }

    fn uncount(&self, datacenter: Option<Name>) {
        if let Some(datacenter) = datacenter {
            self.overdue.remove_if_mut(&datacenter, |_, count| {
                *count -= 1;
                *count == 0
            });
        }
    }

    pub fn overdue_in(&self, datacenter: &str) -> usize {
        self.overdue.get(datacenter).map_or(0, |count| *count)
    }

    /// Marks the node's expiry as pending, unless a heartbeat has just come in. Returns whether it did.
    pub fn begin_expiry(&self, node: NodeId, now: Uptime) -> bool {
        let Some(mut heartbeat) = self.by_node.get_mut(&node) else { return false };
        if now < heartbeat.expires_at {
            return false;
        }
        heartbeat.expiry_pending = true;
        true
    }

    pub fn finish_expiry(&self, node: NodeId) {
        self.by_node.alter(&node, |_, heartbeat| Heartbeat { expiry_pending: false, ..heartbeat });
    }
}
