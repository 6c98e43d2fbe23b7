//! A rate limiter on tokio's clock, so that it follows a paused one.

use std::{num::NonZeroU32, time::Duration};

use governor::{
    Quota,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use tokio::time::Instant;

struct TokioClock(Instant);

impl Clock for TokioClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

pub(crate) struct RateLimiter {
    bucket: governor::RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Duration>>,
    period: Duration,
    burst: NonZeroU32,
}

impl RateLimiter {
    /// Admits `burst` at once, and then one each `period`.
    pub fn new(period: Duration, burst: NonZeroU32) -> Self {
        let quota =
            Quota::with_period(period).unwrap_or(Quota::per_second(NonZeroU32::MAX)).allow_burst(burst);
        let bucket = governor::RateLimiter::direct_with_clock(quota, TokioClock(Instant::now()));
        Self { bucket, period, burst }
    }

    /// Starts afresh if the rate has changed.
    pub fn set_rate(&mut self, period: Duration, burst: NonZeroU32) {
        if self.period != period || self.burst != burst {
            *self = Self::new(period, burst);
        }
    }

    /// Takes a token, or says how long until there is one.
    pub fn admit(&self) -> Result<(), Duration> {
        self.bucket.check().map_err(|refusal| refusal.wait_time_from(self.bucket.clock().now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let period = Duration::from_millis(100);
        let limiter = RateLimiter::new(period, NonZeroU32::new(2).unwrap());
        assert_eq!([limiter.admit(), limiter.admit(), limiter.admit()], [Ok(()), Ok(()), Err(period)]);
        tokio::time::sleep(period).await;
        assert_eq!([limiter.admit(), limiter.admit()], [Ok(()), Err(period)]);
    }
}
