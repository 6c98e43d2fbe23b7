//! The cluster's ID, and the conversions between its monotonic time and the time of day.

use crate::model::{ClockOffset, ClusterId, State, TimeOfDay, Timestamp};

impl State {
    /// `None` until a server of 0.3 or later has led with no older one beside it.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.cluster.map(|cluster| cluster.id)
    }

    pub fn clock_offset(&self) -> ClockOffset {
        self.cluster.map_or(ClockOffset::ZERO, |cluster| cluster.clock_offset)
    }

    pub fn time_of_day(&self, timestamp: Timestamp) -> TimeOfDay {
        self.clock_offset().time_of_day(timestamp)
    }

    /// When the latest write was made, as far as the records tell.
    pub fn last_written_at(&self) -> Option<Timestamp> {
        self.last_write.map(|(_, at)| at)
    }

    /// The cluster's time, for a server that has only the time of day to go by, as after a restart.
    ///
    /// It is never before the last write, so a clock that was set back does not postpone a deadline by that step.
    pub fn time_at(&self, time_of_day: TimeOfDay) -> Timestamp {
        let by_the_clock = self.clock_offset().timestamp(time_of_day);
        match self.last_write {
            Some((_, written_at)) => by_the_clock.max(written_at),
            None => by_the_clock,
        }
    }
}
