//! Which limit a connection counts against. Each node has its own, so that operators cannot crowd nodes out.

use std::{
    net::SocketAddr,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::sync::OwnedSemaphorePermit;
use unmoor_state::model::NodeId;

use crate::server::{Endpoint, limits::Permit};

/// A connection over the operators' limit may be a node's, so it gets this long to prove that.
pub const PENDING_TIMEOUT: Duration = Duration::from_secs(1);
pub const MAX_PENDING_CONNECTIONS: usize = 4096;

enum CountedAs {
    Operator {
        _permit: Permit,
    },
    Node {
        _permit: Permit,
    },
    /// Over the operators' limit, and not yet known to be a node's.
    Pending {
        _permit: Option<OwnedSemaphorePermit>,
    },
}

pub struct Connection {
    pub peer: SocketAddr,
    counted_as: Mutex<CountedAs>,
}

impl Connection {
    pub(super) fn new(
        endpoint: &Endpoint,
        peer: SocketAddr,
        pending_permit: Option<OwnedSemaphorePermit>,
    ) -> Self {
        let counted_as = match operator_permit(endpoint) {
            Some(permit) => CountedAs::Operator { _permit: permit },
            None => CountedAs::Pending { _permit: pending_permit },
        };
        Self { peer, counted_as: Mutex::new(counted_as) }
    }

    /// Counts the connection as a node's once it has carried that node's request, and otherwise as an
    /// operator's. Returns whether the connection is within a limit.
    pub(in crate::server) fn try_admit(&self, endpoint: &Endpoint, node: Option<NodeId>) -> bool {
        let mut counted_as = self.counted_as.lock().unwrap_or_else(PoisonError::into_inner);
        if matches!(*counted_as, CountedAs::Node { .. }) {
            return true;
        }
        if let Some(permit) = node.and_then(|node| endpoint.usage.try_acquire_node_connection(node)) {
            *counted_as = CountedAs::Node { _permit: permit };
            return true;
        }
        if matches!(*counted_as, CountedAs::Operator { .. }) {
            return true;
        }
        let Some(permit) = operator_permit(endpoint) else { return false };
        *counted_as = CountedAs::Operator { _permit: permit };
        true
    }
}

fn operator_permit(endpoint: &Endpoint) -> Option<Permit> {
    let limit = endpoint.settings.load().config.http.max_connections.get() as usize;
    endpoint.usage.operator_connections.try_acquire(1, limit)
}
