//! A server's copy of a store that several servers share, of which one at a time writes.

use std::sync::Arc;

use parking_lot::Mutex;
use unmoor_state::{
    command::Peer,
    model::{Changes, IdSource, Index, Key, Record, State, Timestamp},
};

use super::{Backend, Shared, Store, Writer};
use crate::time::Clock;

/// Readers keep their place in it through every change of leader.
pub struct Replica {
    shared: Arc<Shared>,
    leaders_clock: Mutex<LeadersClock>,
}

/// What a follower has learned of the cluster's time from the leader's writes, so that it can take over without
/// trusting either machine's time of day.
#[derive(Default)]
struct LeadersClock {
    /// The time of the latest write at the last look. The outer `None` is before the first look.
    last_seen: Option<Option<Timestamp>>,
    /// The cluster's time when this machine's monotonic clock read zero.
    origin: Option<Timestamp>,
}

impl Default for Replica {
    fn default() -> Self {
        Self { shared: Shared::new(State::load(0, [])), leaders_clock: Mutex::default() }
    }
}

impl Replica {
    pub fn index(&self) -> Index {
        self.shared.snapshot.load().index()
    }

    /// A store that shows the replica and refuses writes. The last writer must have ended.
    pub fn follow(&self) -> Store {
        self.shared.fault.store(None);
        Store { shared: self.shared.clone(), queue: crossbeam_channel::bounded(0).0, writer: Arc::default() }
    }

    pub fn replace(&self, index: Index, records: Vec<Record>) {
        self.shared.publish_reloaded(State::load(index, records));
    }

    /// Repeats a commit of the leader's.
    pub fn repeat(&self, index: Index, writes: Vec<(Key, Option<Record>)>) {
        let mut state = State::clone(&self.shared.snapshot.load());
        let mut changes = Changes::default();
        for (key, record) in writes {
            state.write(index, key, record, &mut changes);
        }
        self.shared.publish(state, &changes);
    }

    /// Call this whenever the replica has caught up. A write that is new since the last call has only just been made.
    pub fn follow_leaders_clock(&self, clock: &dyn Clock) {
        let written_at = self.shared.snapshot.load().last_written_at();
        let mut known = self.leaders_clock.lock();
        let Some(seen_before) = known.last_seen.replace(written_at) else { return };
        if written_at < seen_before {
            // A snapshot was restored, with a time of its own.
            known.origin = None;
        } else if written_at > seen_before {
            // A write that arrives late understates the time, so the highest estimate is the best.
            known.origin = known.origin.max(written_at.map(|at| at - clock.monotonic()));
        }
    }

    /// The live servers, all of which must understand what is written.
    pub fn set_peers(&self, peers: Vec<Peer>) {
        self.shared.peers.store(Arc::new(peers));
    }

    /// A writer that carries on from the replica, which must be all that `backend` holds.
    pub fn lead(
        &self,
        backend: Box<dyn Backend>,
        clock: Arc<dyn Clock>,
        ids: IdSource,
        queue_size: usize,
    ) -> (Writer, Store) {
        let mut state = State::clone(&self.shared.snapshot.load());
        state.touch_all();
        self.shared.publish_reloaded(state);
        let (writer, store) = Writer::with_shared(self.shared.clone(), backend, clock, ids, queue_size);
        let mut origin = store.writer.clock_origin.lock();
        let mut known = self.leaders_clock.lock();
        *origin = known.origin.or(*origin);
        known.origin = *origin;
        drop(origin);
        (writer, store)
    }
}
