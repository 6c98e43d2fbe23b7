//! The two kinds of time. Every decision uses a [`Timestamp`], which no step of the system clock moves.
//! A [`TimeOfDay`] is for people and for other machines. Only a [`ClockOffset`] converts between them.

use std::{
    fmt,
    num::NonZeroU64,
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
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "i64", into = "i64")]
pub struct Timestamp(
    /// Counted from `i64::MIN`, which is left out so that an `Option` of it takes no more memory.
    NonZeroU64,
);

impl Timestamp {
    pub const MIN: Self = Self(NonZeroU64::MIN);
    pub const EPOCH: Self = Self::from_nanos(0);
    pub const MAX: Self = Self(NonZeroU64::MAX);

    pub const fn from_nanos(nanos: i64) -> Self {
        match NonZeroU64::new(nanos.abs_diff(i64::MIN)) {
            Some(count) => Self(count),
            None => Self::MIN,
        }
    }

    pub const fn as_nanos(self) -> i64 {
        i64::MIN.wrapping_add_unsigned(self.0.get())
    }

    /// How long after `earlier` this is; zero if it is not later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.as_nanos().saturating_sub(earlier.as_nanos()).try_into().unwrap_or(0))
    }
}

impl Default for Timestamp {
    fn default() -> Self {
        Self::EPOCH
    }
}

impl From<i64> for Timestamp {
    fn from(nanos: i64) -> Self {
        Self::from_nanos(nanos)
    }
}

impl From<Timestamp> for i64 {
    fn from(timestamp: Timestamp) -> Self {
        timestamp.as_nanos()
    }
}

impl fmt::Debug for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timestamp({})", self.as_nanos())
    }
}

/// A duration in nanoseconds, capped at what a timestamp can hold.
pub fn nanos(span: Duration) -> i64 {
    span.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self::from_nanos(self.as_nanos().saturating_add(nanos(span)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self::from_nanos(self.as_nanos().saturating_sub(nanos(span)))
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
        Self(time_of_day.0.saturating_sub(timestamp.as_nanos()))
    }

    pub fn time_of_day(self, timestamp: Timestamp) -> TimeOfDay {
        TimeOfDay(timestamp.as_nanos().saturating_add(self.0))
    }

    pub fn timestamp(self, time_of_day: TimeOfDay) -> Timestamp {
        Timestamp::from_nanos(time_of_day.0.saturating_sub(self.0))
    }

    pub fn distance_from(self, other: Self) -> Duration {
        Duration::from_nanos(self.0.abs_diff(other.0))
    }
}
