//! The machine's two clocks.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use unmoor_state::model::{ClockOffset, TimeOfDay, Timestamp};

/// The port to the machine's clocks.
pub trait Clock: Send + Sync {
    /// The time since some fixed moment, including time in which the machine was suspended. It never jumps.
    fn monotonic(&self) -> Duration;

    /// It may jump either way at any moment.
    fn time_of_day(&self) -> TimeOfDay;
}

#[derive(Clone, Copy, Debug)]
pub struct SystemClock;

impl Clock for SystemClock {
    /// `Instant` stands still while a Linux machine is suspended.
    #[cfg(target_os = "linux")]
    fn monotonic(&self) -> Duration {
        let since_boot = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
        since_boot.try_into().unwrap_or_default()
    }

    #[cfg(not(target_os = "linux"))]
    fn monotonic(&self) -> Duration {
        static START: std::sync::LazyLock<std::time::Instant> =
            std::sync::LazyLock::new(std::time::Instant::now);
        START.elapsed()
    }

    fn time_of_day(&self) -> TimeOfDay {
        SystemTime::now().into()
    }
}

/// Follows tokio's clock, so it stands still and jumps ahead when that is paused.
#[derive(Clone, Copy, Debug)]
pub struct VirtualClock {
    origin: Timestamp,
    started: Instant,
}

impl VirtualClock {
    pub fn starting_at(origin: Timestamp) -> Self {
        Self { origin, started: Instant::now() }
    }
}

impl Clock for VirtualClock {
    fn monotonic(&self) -> Duration {
        self.started.elapsed()
    }

    fn time_of_day(&self) -> TimeOfDay {
        ClockOffset::ZERO.time_of_day(self.origin + self.monotonic())
    }
}
