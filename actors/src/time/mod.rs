//! Clocks, timers and the rate limiter. All of them can follow a paused clock.

mod clock;
mod rate_limiter;
mod timer;

pub use clock::{Clock, SystemClock, VirtualClock};
pub(crate) use rate_limiter::RateLimiter;
pub(crate) use timer::Timer;
