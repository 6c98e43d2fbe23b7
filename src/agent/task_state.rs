//! The agent's decisions, as pure functions.

use serde::{Deserialize, Serialize};

use super::clock::{BOOT_ID, TimeOfDay, Uptime};
use crate::wire::protocol::{HealthRule, ReportedStatus, RestartRule, TaskReport, TaskStatus};

/// How far one task has come. It is saved at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    pub report: TaskReport,
    /// It was stopped because the node was out of contact.
    pub is_fenced: bool,
    pub timers: RestartTimers,
    /// When the present run began.
    #[serde(skip)]
    pub running_since: Option<Uptime>,
    /// Release 0.2.0 stored these two in place of `timers`.
    #[serde(rename = "restarts", skip_serializing)]
    old_restarts: Option<OldRestarts>,
    #[serde(rename = "restart_at", skip_serializing)]
    old_restart_at: Option<TimeOfDay>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RestartTimers {
    boot_id: String,
    pub restarts: Restarts,
    pub restart_at: Option<Uptime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
struct OldRestarts {
    since: TimeOfDay,
    count: u32,
}

impl Progress {
    pub fn is(&self, status: TaskStatus) -> bool {
        self.report.state == status
    }

    /// Puts timers that were read from disk on this boot's clock.
    pub fn resume_timers(&mut self) {
        if self.timers.boot_id != *BOOT_ID {
            // The attempts still count after a reboot, in an interval that begins with the boot.
            self.timers.restarts.since = Uptime::BOOT;
            self.timers.restart_at = self.old_restart_at.take().map(TimeOfDay::estimate_uptime);
            self.timers.boot_id = BOOT_ID.clone();
        }
        if let Some(OldRestarts { since, count }) = self.old_restarts.take() {
            self.timers.restarts = Restarts { since: since.estimate_uptime().min(Uptime::now()), count };
        }
    }
}

/// The restarts made in the current interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Restarts {
    since: Uptime,
    count: u32,
}

impl Restarts {
    /// Counts an exit. Returns when to start the task again, or `None` if it has failed for good.
    pub fn after_exit(&mut self, rule: &RestartRule, now: Uptime) -> Option<Uptime> {
        if self.count == 0 || self.since + rule.interval.get() <= now {
            *self = Self { since: now, count: 0 };
        }
        self.count = self.count.saturating_add(1);
        let after_delay = now + rule.delay.get();
        match (self.count <= rule.attempts, rule.fail_when_spent) {
            (true, _) => Some(after_delay),
            (false, true) => None,
            (false, false) => Some(after_delay.max(self.since + rule.interval.get())),
        }
    }
}

/// An allocation ends only when all its processes have.
pub fn status(tasks: &[Progress]) -> ReportedStatus {
    let any = |test: fn(&Progress) -> bool| tasks.iter().any(test);
    match () {
        () if any(|task| task.is(TaskStatus::Running)) => ReportedStatus::Running,
        () if any(|task| task.is(TaskStatus::Pending)) => ReportedStatus::Pending,
        () if any(|task| task.report.failed) => ReportedStatus::Failed,
        () if any(|task| task.is_fenced) => ReportedStatus::Lost,
        () => ReportedStatus::Complete,
    }
}

/// The verdict on an allocation that has been trying to get healthy since `trying_since`, and
/// when time alone would change it.
pub fn health(
    rule: &HealthRule,
    tasks: &[Progress],
    trying_since: Uptime,
    now: Uptime,
) -> (Option<bool>, Option<Uptime>) {
    if tasks.iter().any(|task| task.report.failed) {
        return (Some(false), None);
    }
    let running_since =
        |task: &Progress| if task.is(TaskStatus::Running) { task.running_since } else { None };
    let starts: Option<Vec<Uptime>> = tasks.iter().map(running_since).collect();
    let last_start = starts.and_then(|starts| starts.into_iter().max());
    let healthy_at = last_start.map(|start| start + rule.min_healthy_time.get());
    let deadline = trying_since + rule.healthy_deadline.get();
    match healthy_at {
        Some(at) if at <= now => (Some(true), None),
        _ if deadline <= now => (Some(false), healthy_at),
        _ => (None, Some(healthy_at.map_or(deadline, |at| at.min(deadline)))),
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::testing::secs;

    use super::{TaskStatus::*, *};
    use crate::wire::protocol::Nanos;

    fn at(seconds: u64) -> Uptime {
        Uptime::BOOT + secs(1000 + seconds)
    }

    fn task(state: TaskStatus, started: u64, failed: bool) -> Progress {
        Progress {
            report: TaskReport { state, failed, ..Default::default() },
            running_since: Some(at(started)),
            ..Default::default()
        }
    }

    #[test]
    fn restarts_are_counted_within_an_interval() {
        let cases = [
            (true, [0, 10, 20], [Some(5), Some(15), None]),
            (true, [0, 10, 60], [Some(5), Some(15), Some(65)]),
            (false, [0, 10, 20], [Some(5), Some(15), Some(60)]),
        ];
        for (fail_when_spent, exits, expected) in cases {
            let rule = RestartRule {
                attempts: 2,
                interval: Nanos::of(secs(60)),
                delay: Nanos::of(secs(5)),
                fail_when_spent,
            };
            let mut restarts = Restarts::default();
            assert_eq!(
                exits.map(|exit| restarts.after_exit(&rule, at(exit))),
                expected.map(|start| start.map(at))
            );
        }
    }

    #[test]
    fn health_needs_every_task_to_have_run_for_the_minimum_time() {
        let rule =
            HealthRule { min_healthy_time: Nanos::of(secs(90)), healthy_deadline: Nanos::of(secs(300)) };
        let cases = [
            ("just too early", task(Running, 10, false), 99, (None, Some(100))),
            ("on time", task(Running, 10, false), 100, (Some(true), None)),
            ("between restarts", task(Pending, 10, false), 200, (None, Some(300))),
            ("past the deadline", task(Running, 250, false), 300, (Some(false), Some(340))),
            ("late, but well", task(Running, 250, false), 340, (Some(true), None)),
            ("failed", task(Dead, 10, true), 20, (Some(false), None)),
        ];
        for (name, second, now, (verdict, next)) in cases {
            assert_eq!(
                health(&rule, &[task(Running, 0, false), second], at(0), at(now)),
                (verdict, next.map(at)),
                "{name}"
            );
        }
    }

    #[test]
    fn timers_from_release_0_2_0_and_from_another_boot_are_carried_over() {
        let now = TimeOfDay::now().for_report();
        let old = serde_json::json!({ "restarts": { "since": now, "count": 2 }, "restart_at": now + 600_000_000_000 });
        let mut progress: Progress = serde_json::from_value(old).unwrap();
        progress.resume_timers();
        let wait = progress.timers.restart_at.unwrap().since(Uptime::now());
        assert!(secs(540) < wait && wait < secs(601), "{wait:?}");
        assert_eq!(progress.timers.restarts.count, 2);

        progress.timers.boot_id = "another".into();
        progress.resume_timers();
        assert_eq!(progress.timers.restart_at, None);
        assert_eq!(progress.timers.restarts, Restarts { since: Uptime::BOOT, count: 2 });
    }

    #[test]
    fn a_failure_shows_only_once_every_task_has_ended() {
        assert_eq!(status(&[task(Dead, 0, true), task(Running, 0, false)]), ReportedStatus::Running);
        assert_eq!(status(&[task(Dead, 0, true), task(Dead, 0, false)]), ReportedStatus::Failed);
    }
}
