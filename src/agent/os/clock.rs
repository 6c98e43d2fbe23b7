//! The agent's two clocks. Every duration and every wait uses [`Uptime`]; [`TimeOfDay`] is for display.

use std::{
    fs, io,
    ops::Add,
    os::fd::OwnedFd,
    sync::LazyLock,
    time::{Duration, SystemTime},
};

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use serde::{Deserialize, Serialize};
use tokio::io::{Interest, unix::AsyncFd};

/// Tokio's timers stand still during a suspend, so a long wait reads the uptime again this often.
const RECHECK: Duration = Duration::from_millis(250);

/// Differs after each start of the machine. An [`Uptime`] from another boot means nothing.
pub static BOOT_ID: LazyLock<String> = LazyLock::new(|| {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().to_owned()
});

/// A moment, as the time since the machine started. All processes share this clock, nobody can
/// set it, and it runs on during a suspend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Uptime(Duration);

impl Uptime {
    pub const BOOT: Self = Self(Duration::ZERO);

    pub fn now() -> Self {
        Self(clock_gettime(ClockId::Boottime).try_into().unwrap_or_default())
    }

    /// How long after `earlier` this is; zero if it is not later.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span))
    }
}

/// Nanoseconds since the Unix epoch. It can step either way, so it has no order and no arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TimeOfDay(i64);

impl TimeOfDay {
    pub fn now() -> Self {
        Self(unmoor_state::model::nanos(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()))
    }

    pub fn for_report(self) -> i64 {
        self.0
    }

    /// Carries over a moment that release 0.2.0 stored. It is off by any step of the clock since then.
    pub fn estimate_uptime(self) -> Uptime {
        let ahead = self.0.saturating_sub(Self::now().0);
        let distance = Duration::from_nanos(ahead.unsigned_abs());
        let now = Uptime::now();
        if ahead >= 0 { now + distance } else { Uptime(now.0.saturating_sub(distance)) }
    }
}

pub async fn sleep_until(deadline: Uptime) {
    loop {
        let left = deadline.since(Uptime::now());
        if left.is_zero() {
            return;
        }
        tokio::time::sleep(left.min(RECHECK)).await;
    }
}

/// Like [`sleep_until`], but wakes at the very moment that a suspend ends. That takes a descriptor.
pub async fn sleep_exactly_until(deadline: Uptime) {
    if let Ok(timer) = kernel_timer(deadline) {
        let _ = timer.ready(Interest::READABLE).await;
    }
    sleep_until(deadline).await;
}

#[allow(unsafe_code, reason = "tokio has no safe way to wait on a descriptor of this kind")]
fn kernel_timer(deadline: Uptime) -> io::Result<AsyncFd<OwnedFd>> {
    let timer = timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC)?;
    // A time of zero would switch the timer off.
    let it_value = deadline.0.max(Duration::from_nanos(1)).try_into().map_err(io::Error::other)?;
    timerfd_settime(
        &timer,
        TimerfdTimerFlags::ABSTIME,
        &Itimerspec { it_interval: Timespec::default(), it_value },
    )?;
    // SAFETY: an `OwnedFd` stays open and unchanged for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register(timer) }?)
}

pub async fn sleep(span: Duration) {
    sleep_until(Uptime::now() + span).await;
}

/// Returns `None` at the deadline. From then on `work` is not polled, not even once after a suspend.
pub async fn timeout_at<T>(deadline: Uptime, work: impl Future<Output = T>) -> Option<T> {
    let mut work = std::pin::pin!(work);
    let guarded = std::future::poll_fn(|context| {
        if deadline <= Uptime::now() {
            return std::task::Poll::Ready(None);
        }
        work.as_mut().poll(context).map(Some)
    });
    tokio::select! {
        outcome = guarded => outcome,
        () = sleep_until(deadline) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_that_is_past_its_deadline_is_never_begun() {
        assert_eq!(timeout_at(Uptime::now(), async { "begun" }).await, None);
        assert_eq!(timeout_at(Uptime::now() + Duration::MAX, async { "begun" }).await, Some("begun"));
    }
}
