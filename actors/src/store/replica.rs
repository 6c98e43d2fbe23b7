//! A server's copy of a store that several servers share, of which one at a time writes.

use std::sync::Arc;

use parking_lot::Mutex;
use unmoor_state::{
    command::Peer,
    model::{Changes, IdSource, Index, Key, Record, State, Timestamp},
};

use super::{Shared, Store, Writer};
use crate::{Backend, Clock};

/// Readers keep their place in it through every change of leader.
pub struct Replica(Arc<Shared>, Mutex<LeadersClock>);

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
        Self(Shared::new(State::load(0, [])), Mutex::default())
    }
}

impl Replica {
    pub fn index(&self) -> Index {
        self.0.snapshot.load().index()
    }

    /// A store that shows the copy and refuses writes. The last writer must have ended.
    pub fn follow(&self) -> Store {
        self.0.fault.store(None);
        Store { shared: self.0.clone(), queue: crossbeam_channel::bounded(0).0, writer: Arc::default() }
    }

    pub fn replace(&self, index: Index, records: Vec<Record>) {
        self.0.publish_whole(State::load(index, records));
    }

    /// Repeats a commit of the leader's.
    pub fn repeat(&self, index: Index, writes: Vec<(Key, Option<Record>)>) {
        let (mut state, mut changes) = (State::clone(&self.0.snapshot.load()), Changes::default());
        writes.into_iter().for_each(|(key, record)| state.write(index, key, record, &mut changes));
        self.0.publish(state, &changes);
    }

    /// Call this whenever the copy has caught up. A write that is new since the last call has only just been made.
    pub fn follow_leaders_clock(&self, clock: &dyn Clock) {
        let written_at = self.0.snapshot.load().last_written_at();
        let mut known = self.1.lock();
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
        self.0.peers.store(Arc::new(peers));
    }

    /// A writer that carries on from the copy, which must be all that `backend` holds.
    pub fn lead(
        &self,
        backend: Box<dyn Backend>,
        clock: Arc<dyn Clock>,
        ids: IdSource,
        queue_size: usize,
    ) -> (Writer, Store) {
        let mut state = State::clone(&self.0.snapshot.load());
        state.touch_all();
        self.0.publish_whole(state);
        let (writer, store) = Writer::over(self.0.clone(), backend, clock, ids, queue_size);
        let mut origin = store.writer.clock_origin.lock();
        let mut known = self.1.lock();
        *origin = known.origin.or(*origin);
        known.origin = *origin;
        drop(origin);
        (writer, store)
    }
}
