//! What limits the clients: how many of something there are at once, and how fast they ask.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    num::NonZeroU32,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use governor::{DefaultKeyedRateLimiter, Quota};
use unmoor_state::model::NodeId;

/// Past this many connections of one node, the rest count as an operator's.
const NODE_CONNECTIONS: usize = 256;

#[derive(Default)]
pub struct Tally(AtomicUsize);

/// A part of a [`Tally`], until it is dropped.
pub struct Share(Arc<Tally>, usize);

impl Tally {
    pub fn take(self: &Arc<Self>, amount: usize, limit: usize) -> Option<Share> {
        let add = |held: usize| held.checked_add(amount).filter(|sum| *sum <= limit);
        self.0
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
            .ok()
            .map(|_| Share(self.clone(), amount))
    }

    pub fn get(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.0.0.fetch_sub(self.1, Ordering::Relaxed);
    }
}

#[derive(Default)]
pub struct Tallies {
    pub connections: Arc<Tally>,
    pub blocking: Arc<Tally>,
    pub body_bytes: Arc<Tally>,
    pub forecasts: Arc<Tally>,
    by_node: Mutex<BTreeMap<NodeId, Weak<Tally>>>,
}

impl Tallies {
    pub fn node_connection(&self, node: NodeId) -> Option<Share> {
        let mut by_node = self.by_node.lock().unwrap_or_else(PoisonError::into_inner);
        let tally = by_node.get(&node).and_then(Weak::upgrade).unwrap_or_default();
        by_node.insert(node, Arc::downgrade(&tally));
        tally.take(1, NODE_CONNECTIONS)
    }

    pub fn tidy(&self) {
        self.by_node
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|_, tally| tally.strong_count() > 0);
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Asker {
    Address(IpAddr),
    Node(NodeId),
}

pub struct Rates(DefaultKeyedRateLimiter<Asker>);

impl Rates {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self(DefaultKeyedRateLimiter::keyed(Quota::per_second(per_second)))
    }

    pub fn admits(&self, asker: Asker) -> bool {
        self.0.check_key(&asker).is_ok()
    }

    pub fn tidy(&self) {
        self.0.retain_recent();
        self.0.shrink_to_fit();
    }
}
