//! The two kinds of time. Every decision uses a [`Timestamp`], which no step of the system clock moves.
//! A [`TimeOfDay`] is for people and for other machines. Only a [`ClockOffset`] converts between them.

use std::{
    fmt,
    ops::{Add, Sub},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// The cluster's monotonic time, in nanoseconds. It starts out equal to the time of day, and then follows the
/// leader's monotonic clock. Arithmetic saturates, so no outside duration can overflow it.
///
/// It cannot be printed, or compared with a time of day:
///
/// ```compile_fail
/// use unmoor_state::model::{TimeOfDay, Timestamp};
/// let is_due = Timestamp::EPOCH <= TimeOfDay::UNIX_EPOCH;
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Timestamp(pub i64);

impl Timestamp {
    pub const EPOCH: Self = Self(0);
    pub const MAX: Self = Self(i64::MAX);

    /// How long after `earlier` this is; zero if it is not later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

/// A duration in nanoseconds, capped at what a timestamp can hold.
pub fn nanos(span: Duration) -> i64 {
    span.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(nanos(span)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(span)))
    }
}

/// What a system clock shows, in nanoseconds since the Unix epoch. It can jump, so it has no arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TimeOfDay(pub i64);

impl TimeOfDay {
    pub const UNIX_EPOCH: Self = Self(0);
}

impl From<SystemTime> for TimeOfDay {
    fn from(time: SystemTime) -> Self {
        Self(nanos(time.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}

impl From<TimeOfDay> for SystemTime {
    fn from(time: TimeOfDay) -> Self {
        UNIX_EPOCH + Duration::from_nanos(time.0.try_into().unwrap_or(0))
    }
}

/// RFC 3339 in UTC, to the second; `{:#}` keeps the nanoseconds.
impl fmt::Display for TimeOfDay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = SystemTime::from(*self);
        if f.alternate() {
            humantime::format_rfc3339_nanos(time).fmt(f)
        } else {
            humantime::format_rfc3339_seconds(time).fmt(f)
        }
    }
}

/// How far the time of day is ahead of the cluster's monotonic time, in nanoseconds: the sum of all clock steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ClockOffset(i64);

impl ClockOffset {
    pub const ZERO: Self = Self(0);

    /// The offset that makes these two the same moment.
    pub fn between(timestamp: Timestamp, time_of_day: TimeOfDay) -> Self {
        Self(time_of_day.0.saturating_sub(timestamp.0))
    }

    pub fn time_of_day(self, timestamp: Timestamp) -> TimeOfDay {
        TimeOfDay(timestamp.0.saturating_add(self.0))
    }

    pub fn timestamp(self, time_of_day: TimeOfDay) -> Timestamp {
        Timestamp(time_of_day.0.saturating_sub(self.0))
    }

    pub fn distance_from(self, other: Self) -> Duration {
        Duration::from_nanos(self.0.abs_diff(other.0))
    }
}
