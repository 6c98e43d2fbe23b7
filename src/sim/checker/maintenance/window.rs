//! Whether the window is open by the server's wall clock. This counts seconds, and uses no calendar library.

use std::time::Duration;

use crate::sim::{
    checker::{Checker, clock::COMPARE_INTERVAL},
    event::ClockStep,
    scenario::{DAYS, Window},
};

const DAY: f64 = 86_400.0;
/// A run starts at midnight UTC on a Tuesday.
const FIRST_DAY: f64 = 1.0;

/// How far the server's wall clock is ahead of the true time, in seconds.
#[derive(Default)]
pub(super) struct WallClock {
    lead: f64,
    /// Each earlier lead, with the time of the step that ended it.
    earlier: Vec<(f64, Duration)>,
}

impl WallClock {
    pub fn step(&mut self, now: Duration, step: ClockStep) {
        self.earlier.push((self.lead, now));
        match step {
            ClockStep::Forward(span) => self.lead += span.as_secs_f64(),
            ClockStep::Back(span) => self.lead -= span.as_secs_f64(),
        }
    }
}

impl Checker {
    pub(super) fn may_window_be_open(&self, now: Duration) -> bool {
        let Some(window) = &self.maintenance.settings.window else { return false };
        let clock = &self.maintenance.wall_clock;
        let unnoticed =
            clock.earlier.iter().rev().take_while(|(_, at)| self.is_recent(now, *at + COMPARE_INTERVAL));
        let mut leads = unnoticed.map(|(lead, _)| *lead).chain([clock.lead]);
        // The decision came a moment before the commit.
        let times = [now, now.saturating_sub(self.timing.delivery)];
        leads.any(|lead| times.iter().any(|time| is_open(window, time.as_secs_f64() + lead)))
    }
}

/// `time` is in seconds since the start of the run.
pub(super) fn is_open(window: &Window, time: f64) -> bool {
    let Some((from, to)) = seconds_of_day(&window.from).zip(seconds_of_day(&window.to)) else { return false };
    let length = if from < to { to - from } else { to + DAY - from };
    let since_first_opening = time + f64::from(window.utc_offset) * 3600.0 - from;
    if since_first_opening.rem_euclid(DAY) >= length {
        return false;
    }
    let opened_on = (since_first_opening.div_euclid(DAY) + FIRST_DAY).rem_euclid(7.0) as usize;
    window.days.as_ref().is_none_or(|days| days.iter().any(|day| DAYS.get(opened_on) == Some(&day.as_str())))
}

fn seconds_of_day(text: &str) -> Option<f64> {
    let (hour, minute) = text.trim().split_once(':')?;
    Some(hour.parse::<f64>().ok()? * 3600.0 + minute.parse::<f64>().ok()? * 60.0)
}
