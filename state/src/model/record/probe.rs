//! A group's readiness probe, as the `unmoor.probe*` keys of its meta give it.

use std::{ops::RangeInclusive, time::Duration};

use super::{Checker, ProbeUrl};
use crate::model::{Alloc, Group, JobKind, JobSpec, NodeId, Profile, Task, TaskPhase};

const INTERVALS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(60);
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(30);
const FAILURES: RangeInclusive<u32> = 1..=100;

/// The variables of a task that could be part of a URL, less `NOMAD_`. The others are paths on the node.
const TASK_VARIABLES: [&str; 13] = [
    "ALLOC_ID",
    "SHORT_ALLOC_ID",
    "ALLOC_NAME",
    "ALLOC_INDEX",
    "TASK_NAME",
    "GROUP_NAME",
    "JOB_ID",
    "JOB_NAME",
    "NAMESPACE",
    "DC",
    "REGION",
    "CPU_LIMIT",
    "MEMORY_LIMIT",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Probe {
    /// The text of a [`ProbeUrl`].
    pub url: String,
    /// From the start of one check to the start of the next.
    pub interval: Duration,
    pub timeout: Duration,
    /// A healthy allocation stops being healthy after this many failed checks in a row.
    pub failures: u32,
}

impl Probe {
    /// Keys of a group's meta.
    pub const URL: &str = "unmoor.probe";
    pub const INTERVAL: &str = "unmoor.probe_interval";
    pub const TIMEOUT: &str = "unmoor.probe_timeout";
    pub const FAILURES: &str = "unmoor.probe_failures";
    /// The keys that say how the probe is run, rather than what it addresses.
    pub const TUNING: [&str; 3] = [Self::INTERVAL, Self::TIMEOUT, Self::FAILURES];

    /// Types of task events.
    pub const FAILED_EVENT: &str = "Probe Failed";
    pub const PASSED_EVENT: &str = "Probe Passed";

    const DEFAULT_INTERVAL: Duration = Duration::from_secs(1);
    const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);
    const DEFAULT_FAILURES: u32 = 3;
}

fn duration_in(text: &str, range: RangeInclusive<Duration>) -> Option<Duration> {
    humantime::parse_duration(text).ok().filter(|span| range.contains(span))
}

fn parse_failures(text: &str) -> Option<u32> {
    text.parse().ok().filter(|count| FAILURES.contains(count))
}

impl JobSpec {
    pub fn has_probe(&self) -> bool {
        self.groups.iter().any(Group::has_probe)
    }
}

impl Group {
    pub fn has_probe(&self) -> bool {
        self.meta.contains_key(Probe::URL)
    }

    pub fn probe(&self) -> Option<Probe> {
        let url = self.meta.get(Probe::URL)?.clone();
        let interval = self.meta.get(Probe::INTERVAL).and_then(|text| duration_in(text, INTERVALS));
        let timeout = self.meta.get(Probe::TIMEOUT).and_then(|text| duration_in(text, TIMEOUTS));
        let failures = self.meta.get(Probe::FAILURES).and_then(|text| parse_failures(text));
        Some(Probe {
            url,
            interval: interval.unwrap_or(Probe::DEFAULT_INTERVAL),
            timeout: timeout.unwrap_or(Probe::DEFAULT_TIMEOUT),
            failures: failures.unwrap_or(Probe::DEFAULT_FAILURES),
        })
    }

    /// The task whose variables the probe may use: the leader, or else the first.
    fn probed_task(&self) -> Option<&Task> {
        self.tasks.iter().find(|task| task.leader).or(self.tasks.first())
    }
}

impl Profile {
    /// A node's agent runs readiness probes if it has this attribute, with the value `1`.
    pub const RUNS_PROBES: &str = "unmoor.runs_probes";

    pub fn runs_probes(&self) -> bool {
        self.attributes.get(Self::RUNS_PROBES).is_some_and(|value| value == "1")
    }
}

impl Alloc {
    /// Why the probe of a running allocation fails, in its node's words, if that is the latest word on the probe.
    pub fn probe_failure(&self) -> Option<&str> {
        if !self.is_active() || self.observed.healthy == Some(true) {
            return None;
        }
        let task = self.observed.tasks.as_ref()?.values().find(|task| task.phase == TaskPhase::Running)?;
        let is_of_probe = |kind: &str| matches!(kind, Probe::FAILED_EVENT | Probe::PASSED_EVENT);
        let latest = task.events.iter().rfind(|event| is_of_probe(&event.kind))?;
        (latest.kind == Probe::FAILED_EVENT).then_some(&latest.message)
    }
}

/// Whether some node could have a value for `${name}`.
fn is_known_reference(name: &str, task: Option<&Task>) -> bool {
    if task.is_some_and(|task| task.env.contains_key(name)) {
        return true;
    }
    if let Some(variable) = name.strip_prefix("NOMAD_") {
        return variable.starts_with("META_") || TASK_VARIABLES.contains(&variable);
    }
    if name.starts_with("attr.") || name.starts_with("meta.") {
        return true;
    }
    Profile::default().variable(NodeId::MIN, name).is_some()
}

impl Checker<'_> {
    pub(super) fn probe(&mut self, kind: JobKind, group: &Group) {
        let Some(probe) = group.probe() else {
            for key in Probe::TUNING {
                self.require(!group.meta.contains_key(key), || {
                    format!("meta: {key} has no effect without {}; add that, or remove it", Probe::URL)
                });
            }
            return;
        };
        self.require(!kind.runs_to_completion(), || {
            format!("meta: {} is for service and system jobs only; remove it", Probe::URL)
        });
        self.probe_url(&probe.url, group.probed_task());
        self.probe_tuning(group);
        // The first check comes as the tasks start, and is likely to fail.
        for pace in [group.health_pace(false), group.health_pace(true)] {
            if pace.min_healthy_time.saturating_add(probe.interval) >= pace.healthy_deadline {
                return self.add(&format!(
                    "meta: {} plus min_healthy_time must be shorter than healthy_deadline; raise the deadline",
                    Probe::INTERVAL
                ));
            }
        }
    }

    fn probe_url(&mut self, text: &str, task: Option<&Task>) {
        let url = match ProbeUrl::parse(text) {
            Ok(url) => url,
            Err(error) => return self.add(&format!("meta: {} {error}", Probe::URL)),
        };
        for name in url.references() {
            self.require(is_known_reference(name, task), || {
                format!(
                    "meta: {} refers to {name:?}, which a probe cannot use; use ${{meta.KEY}}, ${{attr.KEY}}, \
                     ${{NOMAD_ALLOC_INDEX}}, or a name in the env of the group's leader or first task",
                    Probe::URL
                )
            });
        }
    }

    fn probe_tuning(&mut self, group: &Group) {
        for (key, range) in [(Probe::INTERVAL, INTERVALS), (Probe::TIMEOUT, TIMEOUTS)] {
            let Some(text) = group.meta.get(key) else { continue };
            let [least, most] = [*range.start(), *range.end()].map(humantime::format_duration);
            self.require(duration_in(text, range).is_some(), || {
                format!("meta: {key} must be a duration from {least} to {most}, such as \"2s\"")
            });
        }
        if let Some(text) = group.meta.get(Probe::FAILURES) {
            self.require(parse_failures(text).is_some(), || {
                let (least, most) = FAILURES.into_inner();
                format!("meta: {} must be a whole number from {least} to {most}", Probe::FAILURES)
            });
        }
    }
}
