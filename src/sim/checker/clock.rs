//! The one way in which a step of the server's clock may move a deadline.
//!
//! Only the time of day tells a server how long it was down. So a step that it had no chance to store before it went
//! down counts as time that has passed, or has not. Every other step must change nothing.

use std::time::Duration;

use super::Checker;
use crate::sim::event::ClockStep;

/// A running server compares its two clocks this often.
pub(super) const COMPARE_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct RecentStep {
    step: ClockStep,
    stored_by: Duration,
}

impl Checker {
    fn step_stored_by(&self, now: Duration) -> Duration {
        now.max(self.outage_until) + COMPARE_INTERVAL + self.timing.delivery
    }

    pub(super) fn clock_stepped(&mut self, now: Duration, step: ClockStep) {
        self.clock_steps.retain(|earlier| now <= earlier.stored_by);
        self.clock_steps.push(RecentStep { step, stored_by: self.step_stored_by(now) });
    }

    /// The server has begun to be unavailable, and cannot store what it has not stored yet.
    pub(super) fn delay_clock_steps(&mut self, now: Duration) {
        let stored_by = self.step_stored_by(now);
        self.clock_steps.retain(|recent| now <= recent.stored_by);
        for recent in &mut self.clock_steps {
            recent.stored_by = stored_by;
        }
    }

    pub(super) fn server_started(&mut self) {
        for RecentStep { step, .. } in std::mem::take(&mut self.clock_steps) {
            self.maintenance.allow_for(step);
            for node in &self.draining_nodes {
                if let Some(drain) = self.nodes[*node].drains.last_mut() {
                    drain.allow_for(step);
                }
            }
        }
    }
}
