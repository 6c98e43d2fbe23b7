//! A job: what should run.

use std::{
    ops::{Deref, DerefMut},
    slice,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::model::{
    Constraint, Disconnect, Index, JobKey, Labels, Name, Pace, PluginTask, Probe, Reschedule, Resources,
    Restart, Stage, Timestamp, VolumeMount, VolumeRequest,
};

/// One version of a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub key: JobKey,
    /// The index that made this version. Unlike `version`, it never repeats after a purge.
    pub revision: Index,
    pub version: u64,
    pub stopped: bool,
    pub spec: Arc<JobSpec>,
    pub source: Option<Arc<Source>>,
    pub submitted_at: Timestamp,
    pub create_index: Index,
    /// How its deployment ended, if it had one and it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rollout: Option<Rollout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rollout {
    Stable,
    /// Allocations of older versions are left running.
    Failed,
}

impl Job {
    /// The group of that name, if it should be running.
    pub fn wanted_group(&self, name: &str) -> Option<&Group> {
        if self.stopped {
            return None;
        }
        self.spec.group(name)
    }
}

/// The file that a job was made from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub text: String,
    pub format: String,
    pub variables: String,
    pub variable_flags: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: Name,
    pub kind: JobKind,
    pub priority: u32,
    /// Names, or patterns with `*`.
    pub datacenters: Vec<String>,
    pub constraints: Vec<Constraint>,
    pub meta: Labels,
    pub groups: Groups,
}

/// A job's groups. They are most of its memory, so jobs and versions with equal ones share them until one changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Groups(Arc<Vec<Group>>);

impl From<Vec<Group>> for Groups {
    fn from(groups: Vec<Group>) -> Self {
        Self(Arc::new(groups))
    }
}

impl Deref for Groups {
    type Target = Vec<Group>;

    fn deref(&self) -> &Vec<Group> {
        &self.0
    }
}

impl DerefMut for Groups {
    fn deref_mut(&mut self) -> &mut Vec<Group> {
        Arc::make_mut(&mut self.0)
    }
}

impl<'a> IntoIterator for &'a Groups {
    type Item = &'a Group;
    type IntoIter = slice::Iter<'a, Group>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl JobSpec {
    pub const DEFAULT_PRIORITY: u32 = 50;

    /// A job that may run anywhere.
    pub fn new(name: &str, kind: JobKind, groups: Vec<Group>) -> Self {
        Self {
            name: name.into(),
            kind,
            priority: Self::DEFAULT_PRIORITY,
            datacenters: vec!["*".into()],
            constraints: Vec::new(),
            meta: Labels::new(),
            groups: groups.into(),
        }
    }

    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| &*group.name == name)
    }

    pub fn runs_in(&self, datacenter: &str) -> bool {
        let matches = |pattern: &String| {
            pattern == "*" || pattern == datacenter || WildMatch::new(pattern).matches(datacenter)
        };
        self.datacenters.iter().any(matches)
    }

    pub fn uses_volumes(&self) -> bool {
        self.groups.iter().any(|group| !group.volumes.is_empty())
    }

    pub fn has_drain_settings(&self) -> bool {
        self.groups.iter().any(|group| Group::DRAIN_SETTINGS.iter().any(|key| group.meta.contains_key(*key)))
    }

    /// The storage plugins that its tasks are.
    pub fn plugins(&self) -> impl Iterator<Item = &PluginTask> {
        self.groups.iter().flat_map(|group| &group.tasks).filter_map(|task| task.plugin.as_ref())
    }

    /// The job's constraints, then the group's, then its tasks'.
    pub fn constraints_on<'a>(&'a self, group: &'a Group) -> impl Iterator<Item = &'a Constraint> {
        let of_tasks = group.tasks.iter().flat_map(|task| &task.constraints);
        self.constraints.iter().chain(&group.constraints).chain(of_tasks)
    }

    /// Whether a running allocation of `group` can become an allocation of the same group in `newer` as it stands.
    pub fn updates_in_place(&self, newer: &Self, group: &str) -> bool {
        let (Some(old), Some(new)) = (self.group(group), newer.group(group)) else { return false };
        let same_tasks = old.tasks.len() == new.tasks.len()
            && old.tasks.iter().all(|task| new.tasks.iter().any(|other| task.starts_like(other)));
        if !same_tasks || old.volumes != new.volumes {
            return false;
        }
        if self.meta != newer.meta || !old.meta_for_tasks().eq(new.meta_for_tasks()) {
            return false;
        }
        // A node that is cut off would go on fencing itself by the old figures.
        if old.self_fence_time() != new.self_fence_time() {
            return false;
        }
        let job_rules_hold = keeps_distinct_rules(&newer.constraints, &[&self.constraints]);
        let group_rules_hold = keeps_distinct_rules(&new.constraints, &[&self.constraints, &old.constraints]);
        job_rules_hold && group_rules_hold
    }
}

/// Whether allocations that were placed under the `old` constraints surely meet the distinct ones among the `new`.
fn keeps_distinct_rules(new: &[Constraint], old: &[&Vec<Constraint>]) -> bool {
    let is_implied = |rule: &Constraint| old.iter().copied().flatten().any(|old| old.implies_distinct(rule));
    new.iter().filter(|rule| rule.is_distinct()).all(is_implied)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum JobKind {
    Service,
    Batch,
    System,
    Sysbatch,
}

impl JobKind {
    /// Its allocations belong to a node, and never move.
    pub fn is_per_node(self) -> bool {
        matches!(self, Self::System | Self::Sysbatch)
    }

    /// Its tasks are meant to end.
    pub fn runs_to_completion(self) -> bool {
        matches!(self, Self::Batch | Self::Sysbatch)
    }

    pub fn stage(self) -> Stage {
        if self.is_per_node() { Stage::System } else { Stage::Work }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: Name,
    pub count: u32,
    pub constraints: Vec<Constraint>,
    pub meta: Labels,
    pub migrate: Pace,
    /// A `max_parallel` of 0 replaces every allocation at once.
    pub update: Pace,
    /// How long a deployment may go with no further allocation turning healthy.
    pub progress_deadline: Duration,
    pub auto_revert: bool,
    pub reschedule: Reschedule,
    pub disconnect: Disconnect,
    pub shutdown_delay: Duration,
    pub tasks: Vec<Task>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<VolumeRequest>,
}

impl Group {
    /// Keys of its meta that are settings.
    pub const MIGRATE: &str = "unmoor.migrate";
    pub const DRAIN_ORDER: &str = "unmoor.drain_order";
    const DRAIN_SETTINGS: [&str; 2] = [Self::MIGRATE, Self::DRAIN_ORDER];
    pub const SETTINGS: [&str; 6] =
        [Self::MIGRATE, Self::DRAIN_ORDER, Probe::URL, Probe::INTERVAL, Probe::TIMEOUT, Probe::FAILURES];
    pub const START_FIRST: &str = "start-first";

    /// One allocation, with the defaults for that kind of job.
    pub fn new(name: &str, kind: JobKind, tasks: Vec<Task>) -> Self {
        Self {
            name: name.into(),
            count: 1,
            constraints: Vec::new(),
            meta: Labels::new(),
            migrate: Pace::default(),
            progress_deadline: Duration::from_secs(600),
            auto_revert: false,
            update: Pace { max_parallel: u32::from(!kind.runs_to_completion()), ..Pace::default() },
            reschedule: Reschedule::default_for(kind),
            disconnect: Disconnect::default(),
            shutdown_delay: Duration::ZERO,
            tasks,
            volumes: Vec::new(),
        }
    }

    /// The block that says when an allocation is healthy: `update` for one that a rollout placed, or else
    /// `migrate`.
    pub fn health_pace(&self, is_rollout: bool) -> Pace {
        if is_rollout && self.update.max_parallel > 0 { self.update } else { self.migrate }
    }

    /// The fewest healthy allocations that a drain may leave.
    pub fn floor(&self) -> u32 {
        self.count.saturating_sub(self.migrate.max_parallel)
    }

    /// Whether each index has a volume of its own.
    pub fn has_per_alloc_volume(&self) -> bool {
        self.volumes.iter().any(|request| request.per_alloc)
    }

    /// Its meta, less the settings that can change in place. The probe's URL is not one of those: a wrong one would
    /// take the health of all allocations at once, where a rollout stops at the first.
    fn meta_for_tasks(&self) -> impl Iterator<Item = (&String, &String)> {
        let changes_in_place =
            |key: &str| Self::DRAIN_SETTINGS.contains(&key) || Probe::TUNING.contains(&key);
        self.meta.iter().filter(move |(key, _)| !changes_in_place(key))
    }

    /// A drain stops an allocation only once its replacement is healthy.
    pub fn starts_first(&self) -> bool {
        self.meta.get(Self::MIGRATE).is_some_and(|value| value == Self::START_FIRST)
    }

    /// Within a stage of a drain, an allocation leaves its node after all those with a lower number.
    pub fn drain_order(&self) -> u8 {
        self.meta.get(Self::DRAIN_ORDER).and_then(|value| value.parse().ok()).unwrap_or(0)
    }

    pub fn is_plugin(&self) -> bool {
        self.tasks.iter().any(|task| task.plugin.is_some())
    }

    pub fn resources(&self) -> Resources {
        self.tasks.iter().fold(Resources::default(), |sum, task| sum.plus(task.resources))
    }

    /// The longest that a node may take over stopping one allocation.
    pub fn stop_time(&self) -> Duration {
        let slowest =
            self.tasks.iter().map(|task| task.shutdown_delay.saturating_add(task.kill_timeout)).max();
        self.shutdown_delay.saturating_add(slowest.unwrap_or_default())
    }

    /// How long after its node's last contact an allocation with `stop_on_client_after` has surely stopped.
    pub fn self_fence_time(&self) -> Option<Duration> {
        let kill = self.tasks.iter().map(|task| task.kill_timeout).fold(Task::KILL_TIMEOUT, Duration::max);
        self.disconnect.stop_on_client_after.map(|after| after.saturating_add(kill))
    }
}

/// One `raw_exec` process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub name: Name,
    pub command: String,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub env: Labels,
    pub meta: Labels,
    pub constraints: Vec<Constraint>,
    pub resources: Resources,
    pub restart: Restart,
    /// When this task ends, the others in its group are stopped.
    pub leader: bool,
    pub kill_signal: String,
    pub kill_timeout: Duration,
    pub shutdown_delay: Duration,
    pub logs: Logs,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<VolumeMount>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub plugin: Option<PluginTask>,
}

impl Task {
    pub const KILL_TIMEOUT: Duration = Duration::from_secs(5);

    /// The names that `kill_signal` takes.
    pub const KILL_SIGNALS: [&str; 9] =
        ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGKILL", "SIGUSR1", "SIGUSR2", "SIGABRT", "SIGWINCH"];

    /// A task with the defaults for that kind of job.
    pub fn new(name: &str, kind: JobKind, command: &str) -> Self {
        Self {
            name: name.into(),
            command: command.into(),
            args: Vec::new(),
            work_dir: None,
            env: Labels::new(),
            meta: Labels::new(),
            constraints: Vec::new(),
            resources: Resources { cpu: 100, memory_mb: 300 },
            restart: Restart::default_for(kind),
            leader: false,
            kill_signal: "SIGINT".into(),
            kill_timeout: Self::KILL_TIMEOUT,
            shutdown_delay: Duration::ZERO,
            logs: Logs::default(),
            mounts: Vec::new(),
            plugin: None,
        }
    }

    /// Compares all that is fixed once the process has started.
    fn starts_like(&self, other: &Self) -> bool {
        let adjusted = Self {
            constraints: other.constraints.clone(),
            restart: other.restart,
            kill_signal: other.kill_signal.clone(),
            kill_timeout: other.kill_timeout,
            shutdown_delay: other.shutdown_delay,
            ..self.clone()
        };
        adjusted == *other
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Logs {
    pub max_files: u32,
    pub max_file_size_mb: u32,
    pub disabled: bool,
}

impl Default for Logs {
    fn default() -> Self {
        Self { max_files: 10, max_file_size_mb: 10, disabled: false }
    }
}
