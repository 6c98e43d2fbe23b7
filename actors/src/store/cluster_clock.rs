//! The cluster's time, made from the machine's clocks and the stored offset.

use std::sync::Arc;

use unmoor_state::model::Timestamp;

use super::Store;
use crate::time::Clock;

/// The cluster's time. A leader reads the time of day once, when it begins to lead, and from then on only the
/// monotonic clock.
#[derive(Clone)]
pub struct ClusterClock {
    pub source: Arc<dyn Clock>,
    store: Store,
}

impl ClusterClock {
    pub(crate) fn new(source: Arc<dyn Clock>, store: Store) -> Self {
        Self { source, store }
    }

    pub fn now(&self) -> Timestamp {
        match self.store.clock_origin() {
            Some(origin) => origin + self.source.monotonic(),
            // A follower decides nothing.
            None => self.store.snapshot().time_at(self.source.time_of_day()),
        }
    }
}
