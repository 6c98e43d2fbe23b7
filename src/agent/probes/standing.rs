//! What a series of checks says about an allocation.

use std::time::Duration;

use crate::agent::os::clock::Uptime;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    /// No check has been made, or the last one failed.
    Unready,
    /// Every check has passed since then, but not yet for `min_healthy_time`.
    Passing { since: Uptime },
    /// It has passed for long enough, and has failed this many checks in a row since.
    Ready { failures: u32 },
    /// It was ready when the last agent stopped, and has passed no check of this agent. One pass makes it ready.
    Unconfirmed { failures: u32 },
}

#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub min_healthy_time: Duration,
    pub failures: u32,
}

impl Standing {
    pub fn is_ready(self) -> bool {
        matches!(self, Self::Ready { .. })
    }

    pub fn after_pass(self, thresholds: Thresholds, now: Uptime) -> Self {
        let since = match self {
            Self::Ready { .. } | Self::Unconfirmed { .. } => return Self::Ready { failures: 0 },
            Self::Passing { since } => since,
            Self::Unready => now,
        };
        if since + thresholds.min_healthy_time <= now {
            return Self::Ready { failures: 0 };
        }
        Self::Passing { since }
    }

    pub fn after_failure(self, thresholds: Thresholds) -> Self {
        let is_tolerated = |failures: u32| failures.saturating_add(1) < thresholds.failures;
        match self {
            Self::Ready { failures } if is_tolerated(failures) => Self::Ready { failures: failures + 1 },
            Self::Unconfirmed { failures } if is_tolerated(failures) => {
                Self::Unconfirmed { failures: failures + 1 }
            }
            _ => Self::Unready,
        }
    }

    /// Only a check makes an allocation ready, so one is due as `min_healthy_time` ends, whatever the interval.
    pub fn next_check(self, thresholds: Thresholds, regular: Uptime) -> Uptime {
        match self {
            Self::Passing { since } => regular.min(since + thresholds.min_healthy_time),
            _ => regular,
        }
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::testing::secs;

    use super::{Standing::*, *};

    const THRESHOLDS: Thresholds = Thresholds { min_healthy_time: Duration::from_secs(2), failures: 3 };

    /// One check a second: `+` passes and `-` fails. In the result, `R` is ready and `?` is unconfirmed.
    fn history(mut standing: Standing, checks: &str) -> String {
        let mut seen = String::new();
        for (second, check) in (0..).zip(checks.chars()) {
            standing = match check {
                '+' => standing.after_pass(THRESHOLDS, Uptime::BOOT + secs(second)),
                _ => standing.after_failure(THRESHOLDS),
            };
            seen.push(match standing {
                Ready { .. } => 'R',
                Unconfirmed { .. } => '?',
                Unready | Passing { .. } => '.',
            });
        }
        seen
    }

    #[test]
    fn readiness_takes_unbroken_passes_and_ends_at_the_failure_count() {
        let cases = [
            ("a slow start", Unready, "--+++", "....R"),
            ("one failure starts the wait again", Unready, "++-+++", ".....R"),
            ("a pass resets the count", Ready { failures: 0 }, "--+--+", "RRRRRR"),
            ("withdrawn, and earned again", Ready { failures: 0 }, "---+++", "RR...R"),
            ("well after a restart", Unconfirmed { failures: 0 }, "-+", "?R"),
            ("broken after a restart", Unconfirmed { failures: 0 }, "---+++", "??...R"),
        ];
        for (name, start, checks, expected) in cases {
            assert_eq!(history(start, checks), expected, "{name}");
        }
    }

    #[test]
    fn a_long_interval_does_not_stretch_the_minimum_time() {
        let regular = Uptime::BOOT + secs(60);
        assert_eq!(Passing { since: Uptime::BOOT }.next_check(THRESHOLDS, regular), Uptime::BOOT + secs(2));
        assert_eq!(Unready.next_check(THRESHOLDS, regular), regular);
    }
}
