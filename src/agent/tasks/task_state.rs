//! A task's state, and what follows from it: restarts, and the allocation's status and health.

use serde::{Deserialize, Serialize};

use crate::{
    agent::os::clock::{BOOT_ID, TimeOfDay, Uptime},
    wire::protocol::{EventReport, HealthRule, ReportedStatus, RestartRule, TaskReport, TaskStatus},
};

/// Saved as `progress.json` at each change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TaskState {
    pub report: TaskReport,
    /// The task was stopped because the node's lease expired.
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

impl TaskState {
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
        if self.count <= rule.attempts {
            return Some(after_delay);
        }
        if rule.fail_when_spent {
            return None;
        }
        Some(after_delay.max(self.since + rule.interval.get()))
    }
}

pub fn event_now(kind: &str, display_message: String) -> EventReport {
    EventReport { r#type: kind.into(), time: TimeOfDay::now().for_report(), display_message }
}

/// The events stay in the order in which they happened, even if the time of day has stepped back.
pub fn insert_event(report: &mut TaskReport, event: EventReport) {
    let later = report.events.iter().rev().take_while(|other| other.time > event.time).count();
    report.events.insert(report.events.len() - later, event);
}

/// An allocation ends only when all its processes have.
pub fn status(tasks: &[TaskState]) -> ReportedStatus {
    if tasks.iter().any(|task| task.is(TaskStatus::Running)) {
        return ReportedStatus::Running;
    }
    if tasks.iter().any(|task| task.is(TaskStatus::Pending)) {
        return ReportedStatus::Pending;
    }
    if tasks.iter().any(|task| task.report.failed) {
        return ReportedStatus::Failed;
    }
    if tasks.iter().any(|task| task.is_fenced) {
        return ReportedStatus::Lost;
    }
    ReportedStatus::Complete
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Health {
    /// `None` while it is too early to say.
    pub healthy: Option<bool>,
    /// When time alone would change `healthy`.
    pub recheck_at: Option<Uptime>,
}

/// What an allocation's readiness probe says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ProbeVerdict {
    NoProbe,
    /// It has passed for `min_healthy_time` in the present run of the tasks.
    Ready,
    Unready,
}

/// The health of an allocation that has been trying to get healthy since `trying_since`.
///
/// A failing probe gives no verdict before the deadline: a drain moves an unhealthy allocation without regard to its
/// budget, and one can fail a deployment.
pub fn health(
    rule: &HealthRule,
    tasks: &[TaskState],
    probe: ProbeVerdict,
    trying_since: Uptime,
    now: Uptime,
) -> Health {
    if tasks.iter().any(|task| task.report.failed) {
        return Health { healthy: Some(false), recheck_at: None };
    }
    let healthy_at = match probe {
        ProbeVerdict::NoProbe => all_running_since(tasks).map(|since| since + rule.min_healthy_time.get()),
        ProbeVerdict::Ready => all_running_since(tasks),
        ProbeVerdict::Unready => None,
    };
    if healthy_at.is_some_and(|at| at <= now) {
        return Health { healthy: Some(true), recheck_at: None };
    }
    let deadline = trying_since + rule.healthy_deadline.get();
    if deadline <= now {
        return Health { healthy: Some(false), recheck_at: healthy_at };
    }
    Health { healthy: None, recheck_at: Some(healthy_at.map_or(deadline, |at| at.min(deadline))) }
}

/// When the last of the tasks started, if all of them are running.
pub fn all_running_since(tasks: &[TaskState]) -> Option<Uptime> {
    let mut latest = None;
    for task in tasks {
        if !task.is(TaskStatus::Running) {
            return None;
        }
        latest = latest.max(Some(task.running_since?));
    }
    latest
}

#[cfg(test)]
mod tests {
    use unmoor_state::testing::secs;

    use super::{TaskStatus::*, *};
    use crate::wire::protocol::Nanos;

    fn at(seconds: u64) -> Uptime {
        Uptime::BOOT + secs(1000 + seconds)
    }

    fn failed_task(started: u64) -> TaskState {
        let mut failed = task(Dead, started);
        failed.report.failed = true;
        failed
    }

    fn task(state: TaskStatus, started: u64) -> TaskState {
        TaskState {
            report: TaskReport { state, ..Default::default() },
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
            ("just too early", task(Running, 10), 99, (None, Some(100))),
            ("on time", task(Running, 10), 100, (Some(true), None)),
            ("between restarts", task(Pending, 10), 200, (None, Some(300))),
            ("past the deadline", task(Running, 250), 300, (Some(false), Some(340))),
            ("late, but well", task(Running, 250), 340, (Some(true), None)),
            ("failed", failed_task(10), 20, (Some(false), None)),
        ];
        for (name, second, now, (verdict, next)) in cases {
            assert_eq!(
                health(&rule, &[task(Running, 0), second], ProbeVerdict::NoProbe, at(0), at(now)),
                Health { healthy: verdict, recheck_at: next.map(at) },
                "{name}"
            );
        }
    }

    #[test]
    fn a_failing_probe_is_unhealthy_only_from_the_deadline() {
        let rule =
            HealthRule { min_healthy_time: Nanos::of(secs(90)), healthy_deadline: Nanos::of(secs(300)) };
        let cases = [
            (ProbeVerdict::Unready, 299, None),
            (ProbeVerdict::Unready, 300, Some(false)),
            (ProbeVerdict::Ready, 301, Some(true)),
        ];
        for (probe, now, expected) in cases {
            assert_eq!(health(&rule, &[task(Running, 0)], probe, at(0), at(now)).healthy, expected, "{now}");
        }
    }

    #[test]
    fn timers_from_release_0_2_0_and_from_another_boot_are_carried_over() {
        let now = TimeOfDay::now().for_report();
        let old = serde_json::json!({ "restarts": { "since": now, "count": 2 }, "restart_at": now + 600_000_000_000 });
        let mut state: TaskState = serde_json::from_value(old).unwrap();
        state.resume_timers();
        let wait = state.timers.restart_at.unwrap().since(Uptime::now());
        assert!(secs(540) < wait && wait < secs(601), "{wait:?}");
        assert_eq!(state.timers.restarts.count, 2);

        state.timers.boot_id = "another".into();
        state.resume_timers();
        assert_eq!(state.timers.restart_at, None);
        assert_eq!(state.timers.restarts, Restarts { since: Uptime::BOOT, count: 2 });
    }

    #[test]
    fn a_failure_shows_only_once_every_task_has_ended() {
        assert_eq!(status(&[failed_task(0), task(Running, 0)]), ReportedStatus::Running);
        assert_eq!(status(&[failed_task(0), task(Dead, 0)]), ReportedStatus::Failed);
    }
}
