//! A server's copy of a store that several servers share, of which one at a time writes.

use std::sync::Arc;

use unmoor_state::{Changes, IdSource, Index, Key, Peer, Record, State};

use super::{Shared, Store, Writer};
use crate::{Backend, Clock};

/// Readers keep their place in it through every change of leader.
pub struct Replica(Arc<Shared>);

impl Default for Replica {
    fn default() -> Self {
        Self(Shared::new(State::load(0, [])))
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
        Writer::over(self.0.clone(), backend, clock, ids, queue_size)
    }
}
