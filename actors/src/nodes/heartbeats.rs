//! When each node was last heard. None of this is stored.

use std::time::Duration;

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::time::Instant;
use unmoor_state::model::{Name, NodeId};

/// Time for which the server was awake to listen, since it started.
pub(crate) type Attended = Duration;

/// A clock that can run only a little past its last tick, so that a stall hardly moves it.
struct Attention {
    ticked_at: Instant,
    at_tick: Attended,
    last_heard: Option<Attended>,
    /// How often the clock must be ticked.
    tick: Duration,
}

/// A stall costs nodes at most two ticks, and they have half a TTL to spare.
fn tick_for(min_ttl: Duration) -> Duration {
    (min_ttl / 8).min(Duration::from_secs(1))
}

#[derive(Clone, Debug)]
pub(crate) struct Beat {
    pub overdue_at: Attended,
    pub expires_at: Attended,
    /// `None` if this server has not heard it yet.
    pub heard_at: Option<Attended>,
    /// The datacenter in whose count of overdue nodes it is.
    counted_in: Option<Name>,
    /// A verdict on the node may be on its way into the store.
    is_on_trial: bool,
}

pub(crate) struct Heartbeats {
    beats: DashMap<NodeId, Beat>,
    overdue: DashMap<Name, usize>,
    attention: Mutex<Attention>,
}

impl Heartbeats {
    pub fn new(min_ttl: Duration) -> Self {
        let tick = tick_for(min_ttl);
        let attention = Mutex::new(Attention {
            ticked_at: Instant::now(),
            at_tick: Duration::ZERO,
            last_heard: None,
            tick,
        });
        Self { beats: DashMap::new(), overdue: DashMap::new(), attention }
    }

    pub fn retune(&self, min_ttl: Duration) {
        self.attend();
        self.attention.lock().tick = tick_for(min_ttl);
    }

    pub fn tick(&self) -> Duration {
        self.attention.lock().tick
    }

    fn read(&self, attention: &Attention) -> Attended {
        attention.at_tick + attention.ticked_at.elapsed().min(attention.tick * 2)
    }

    /// Shows that the server is awake, and returns the time.
    pub fn attend(&self) -> Attended {
        let mut attention = self.attention.lock();
        (attention.at_tick, attention.ticked_at) = (self.read(&attention), Instant::now());
        attention.at_tick
    }

    pub fn now(&self) -> Attended {
        self.read(&self.attention.lock())
    }

    pub fn last_heard(&self) -> Option<Attended> {
        self.attention.lock().last_heard
    }

    /// Records a heartbeat. Returns whether the node is on trial, so that its stored status is in doubt.
    pub fn beat(&self, node: NodeId, ttl: Duration, grace: Duration) -> bool {
        let now = {
            let mut attention = self.attention.lock();
            let now = self.read(&attention);
            *attention.last_heard.insert(now)
        };
        let fresh = Beat {
            overdue_at: now + ttl,
            expires_at: now + ttl + grace,
            heard_at: Some(now),
            counted_in: None,
            is_on_trial: false,
        };
        let mut beat = self.beats.entry(node).or_insert_with(|| fresh.clone());
        self.uncount(beat.counted_in.take());
        *beat = Beat { is_on_trial: beat.is_on_trial, ..fresh };
        beat.is_on_trial
    }

    /// Gives a node that has not been heard until those times.
    pub fn expect(&self, node: NodeId, overdue_at: Attended, expires_at: Attended) {
        self.beats.entry(node).or_insert(Beat {
            overdue_at,
            expires_at,
            heard_at: None,
            counted_in: None,
            is_on_trial: false,
        });
    }

    pub fn last_beat(&self, node: NodeId) -> Option<Beat> {
        self.beats.get(&node).map(|beat| beat.clone())
    }

    pub fn forget(&self, node: NodeId) {
        self.uncount(self.beats.remove(&node).and_then(|(_, beat)| beat.counted_in));
    }

    /// Counts the node as overdue if it is, and returns its record.
    pub fn review(&self, node: NodeId, datacenter: &Name, now: Attended) -> Option<Beat> {
        let mut beat = self.beats.get_mut(&node)?;
        if beat.overdue_at <= now && beat.counted_in.is_none() {
            beat.counted_in = Some(datacenter.clone());
            *self.overdue.entry(datacenter.clone()).or_default() += 1;
        }
        Some(beat.clone())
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

    /// Puts the node on trial, unless a heartbeat has just come in.
    pub fn open_trial(&self, node: NodeId, now: Attended) -> bool {
        self.beats
            .get_mut(&node)
            .filter(|beat| beat.expires_at <= now)
            .map(|mut beat| beat.is_on_trial = true)
            .is_some()
    }

    pub fn close_trial(&self, node: NodeId) {
        self.beats.alter(&node, |_, beat| Beat { is_on_trial: false, ..beat });
    }
}
