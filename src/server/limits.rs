//! Limits on clients: how much of something is in use at once, and how fast requests come.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    num::NonZeroU32,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use governor::{DefaultKeyedRateLimiter, Quota};
use unmoor_state::model::NodeId;

use crate::api::{Error, ErrorKind};

/// Past this many connections of one node, the rest count as an operator's.
const MAX_NODE_CONNECTIONS: usize = 256;

/// The 429 for a request that is over a limit.
pub fn too_many(what: &str) -> Error {
    Error::new(
        ErrorKind::Busy,
        format!("too many {what}; try again in a moment, or raise the limit in [http]"),
    )
}

/// Counts what is in use. Unlike a semaphore, it takes its limit with each call, since a reload can change that.
#[derive(Default)]
pub struct UsageCounter(AtomicUsize);

/// Counts towards a [`UsageCounter`] until it is dropped.
pub struct Permit {
    counter: Arc<UsageCounter>,
    amount: usize,
}

impl UsageCounter {
    /// `None` if that amount would take the count over the limit.
    pub fn try_acquire(self: &Arc<Self>, amount: usize, limit: usize) -> Option<Permit> {
        let add = |in_use: usize| in_use.checked_add(amount).filter(|sum| *sum <= limit);
        self.0.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).ok()?;
        Some(Permit { counter: self.clone(), amount })
    }

    pub fn in_use(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.counter.0.fetch_sub(self.amount, Ordering::Relaxed);
    }
}

/// What the clients of one server have in use.
#[derive(Default)]
pub struct Usage {
    pub operator_connections: Arc<UsageCounter>,
    pub blocking_queries: Arc<UsageCounter>,
    /// Each is among the blocking queries too.
    pub event_streams: Arc<UsageCounter>,
    pub body_bytes: Arc<UsageCounter>,
    pub forecasts: Arc<UsageCounter>,
    node_connections: Mutex<BTreeMap<NodeId, Weak<UsageCounter>>>,
}

impl Usage {
    fn node_connections(&self) -> MutexGuard<'_, BTreeMap<NodeId, Weak<UsageCounter>>> {
        self.node_connections.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn try_acquire_node_connection(&self, node: NodeId) -> Option<Permit> {
        let mut by_node = self.node_connections();
        let counter = by_node.get(&node).and_then(Weak::upgrade).unwrap_or_default();
        by_node.insert(node, Arc::downgrade(&counter));
        counter.try_acquire(1, MAX_NODE_CONNECTIONS)
    }

    pub fn forget_idle_nodes(&self) {
        self.node_connections().retain(|_, counter| counter.strong_count() > 0);
    }
}

/// Whose rate a request counts against.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ClientKey {
    Address(IpAddr),
    Node(NodeId),
}

pub struct RateLimiter(DefaultKeyedRateLimiter<ClientKey>);

impl RateLimiter {
    pub fn new(per_second: NonZeroU32) -> Self {
        Self(DefaultKeyedRateLimiter::keyed(Quota::per_second(per_second)))
    }

    /// Counts one request. Returns whether the client is within its rate.
    pub fn try_acquire(&self, client: ClientKey) -> bool {
        self.0.check_key(&client).is_ok()
    }

    pub fn forget_idle_clients(&self) {
        self.0.retain_recent();
        self.0.shrink_to_fit();
    }
}
