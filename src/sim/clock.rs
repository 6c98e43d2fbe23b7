//! The simulated server's clocks, and a placer that takes time on them.
//!
//! Tokio's paused clock is the true time, which nodes and the checker use.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::Poll,
    time::Duration,
};

use futures_util::FutureExt;
use tokio::{
    task::LocalSet,
    time::{Instant, sleep},
};
use unmoor_actors::Clock;
use unmoor_state::{
    model::{PlacementFailure, State, TimeOfDay, nanos},
    scheduler::{Choice, PlacementRequest, Placer, Spread},
};

use super::event::ClockStep;

/// The time of day starts at 2030-01-01.
const ORIGIN: TimeOfDay = TimeOfDay(1_893_456_000_000_000_000);

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct SimClock {
    started: Instant,
    /// The time of day at `started`, as it seems after all steps so far.
    origin: Mutex<TimeOfDay>,
    /// The time that the placer has taken in the present poll, during which the true time stands still.
    debt: Mutex<Duration>,
}

impl SimClock {
    pub fn start() -> Self {
        Self { started: Instant::now(), origin: Mutex::new(ORIGIN), debt: Mutex::default() }
    }

    pub fn step(&self, step: ClockStep) {
        let mut origin = lock(&self.origin);
        origin.0 = match step {
            ClockStep::Forward(span) => origin.0.saturating_add(nanos(span)),
            ClockStep::Back(span) => origin.0.saturating_sub(nanos(span)),
        };
    }

    /// Runs actors as if on a thread of their own: while their placer works, none of them does anything else.
    pub async fn run_as_thread(self: Arc<Self>, actors: impl Future<Output = ()>) {
        let thread = LocalSet::new();
        let mut actors = pin!(thread.run_until(actors).fuse());
        loop {
            let debt = poll_fn(|context| {
                let _ = actors.as_mut().poll(context);
                let debt = std::mem::take(&mut *lock(&self.debt));
                if debt.is_zero() { Poll::Pending } else { Poll::Ready(debt) }
            });
            sleep(debt.await).await;
        }
    }
}

impl Clock for SimClock {
    fn monotonic(&self) -> Duration {
        self.started.elapsed() + *lock(&self.debt)
    }

    fn time_of_day(&self) -> TimeOfDay {
        TimeOfDay(lock(&self.origin).0.saturating_add(nanos(self.monotonic())))
    }
}

/// The engine's own placer, which is slow at times.
pub struct SlowPlacer {
    clock: Arc<SimClock>,
    slowness: Mutex<Option<Slowness>>,
}

struct Slowness {
    until: Instant,
    share: f64,
    delay: Duration,
    rng: fastrand::Rng,
}

impl SlowPlacer {
    pub fn new(clock: Arc<SimClock>) -> Self {
        Self { clock, slowness: Mutex::default() }
    }

    pub fn is_slow(&self) -> bool {
        lock(&self.slowness).as_ref().is_some_and(|slowness| Instant::now() < slowness.until)
    }

    /// For that long, that share of placements take `delay` each.
    pub fn slow_down(&self, lasts: Duration, share: f64, delay: Duration, rng: fastrand::Rng) {
        *lock(&self.slowness) = Some(Slowness { until: Instant::now() + lasts, share, delay, rng });
    }
}

impl Placer for SlowPlacer {
    fn place(&self, state: &State, request: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        if let Some(slowness) = &mut *lock(&self.slowness)
            && Instant::now() < slowness.until
            && slowness.rng.f64() < slowness.share
        {
            *lock(&self.clock.debt) += slowness.delay;
        }
        Spread.place(state, request)
    }
}
