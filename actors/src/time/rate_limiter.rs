//! A rate limiter on tokio's clock, so that it follows a paused one.

use std::{num::NonZeroU32, time::Duration};

use governor::{
    Quota, RateLimiter,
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

pub(crate) struct Limiter(
    RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Duration>>,
    (Duration, NonZeroU32),
);

impl Limiter {
    /// Admits `burst` at once, and then one each `period`.
    pub fn new(period: Duration, burst: NonZeroU32) -> Self {
        let quota =
            Quota::with_period(period).unwrap_or(Quota::per_second(NonZeroU32::MAX)).allow_burst(burst);
        Self(RateLimiter::direct_with_clock(quota, TokioClock(Instant::now())), (period, burst))
    }

    /// Starts afresh if the figures have changed.
    pub fn retune(&mut self, period: Duration, burst: NonZeroU32) -> &Self {
        if self.1 != (period, burst) {
            *self = Self::new(period, burst);
        }
        self
    }

    /// Takes a turn, or says how long until there is one.
    pub fn admit(&self) -> Result<(), Duration> {
        self.0.check().map_err(|refusal| refusal.wait_time_from(self.0.clock().now()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_passes_at_once_and_the_rest_at_the_rate() {
        let period = Duration::from_millis(100);
        let limiter = Limiter::new(period, NonZeroU32::new(2).unwrap());
        assert_eq!([limiter.admit(), limiter.admit(), limiter.admit()], [Ok(()), Ok(()), Err(period)]);
        tokio::time::sleep(period).await;
        assert_eq!([limiter.admit(), limiter.admit()], [Ok(()), Err(period)]);
    }
}
