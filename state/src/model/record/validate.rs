//! What makes a record acceptable. Each problem is a sentence for the person who sent it.

use std::{collections::BTreeSet, time::Duration};

use crate::model::{
    Constraint, DelayFunction, Group, JobKey, JobKind, JobSpec, Labels, Namespace, Pace, Profile, Task,
};

/// The largest inputs that are accepted.
pub mod limits {
    pub const NAME_BYTES: usize = 128;
    /// An ID that a host gives to one of its nodes, groups, allocations or volumes.
    pub const HOST_ID_BYTES: usize = 512;
    /// Nodes, groups, allocations and attachments of a host, together.
    pub const HOST_OBJECTS: usize = 10_000_000;
    pub const GROUPS: usize = 256;
    pub const TASKS: usize = 64;
    /// Allocations in one job, over all its groups.
    pub const ALLOCS_PER_JOB: u64 = 100_000;
    pub const DATACENTERS: usize = 64;
    /// Constraints in one job, over all its levels.
    pub const CONSTRAINTS: usize = 256;
    pub const CONSTRAINT_BYTES: usize = 1024;
    /// The compiled size of a regular expression.
    pub const REGEX_BYTES: usize = 1 << 20;
    /// Entries in one map of meta, attributes or environment.
    pub const LABELS: usize = 1024;
    /// Keys and values of one such map, together.
    pub const LABEL_BYTES: usize = 128 << 10;
    /// MHz or MiB, of one task or one node.
    pub const RESOURCE: u64 = 1 << 40;
    pub const RESCHEDULE_ATTEMPTS: u32 = 1000;
    /// Volumes of one group, and mounts of one task.
    pub const VOLUMES: usize = 32;
    /// Volumes in one request to register them.
    pub const VOLUMES_AT_ONCE: usize = 256;
    pub const TOPOLOGIES: usize = 64;
    pub const MOUNT_FLAG_BYTES: usize = 4096;
    /// Policies of one token.
    pub const POLICIES: usize = 64;
    /// Plugins on one node.
    pub const PLUGINS: usize = 32;
    /// Overrides kept for one volume.
    pub const VOLUME_EVENTS: usize = 50;
    /// Events kept for one node or one task.
    pub const EVENTS: usize = 10;
    /// A description, a reason or a task event's message.
    pub const TEXT_BYTES: usize = 1024;
}

/// Gathers problems, each prefixed with where it is.
pub(crate) struct Checker<'a> {
    place: String,
    problems: &'a mut Vec<String>,
}

impl Checker<'_> {
    pub(crate) fn run(check: impl FnOnce(&mut Checker<'_>)) -> Vec<String> {
        let mut problems = Vec::new();
        check(&mut Checker { place: String::new(), problems: &mut problems });
        problems
    }

    pub(super) fn within(&mut self, kind: &str, name: &str) -> Checker<'_> {
        let name: String = name.chars().take(limits::NAME_BYTES).collect();
        Checker { place: format!("{}{kind} {name:?}: ", self.place), problems: self.problems }
    }

    pub(super) fn add(&mut self, problem: &str) {
        self.problems.push(format!("{}{problem}", self.place));
    }

    pub(crate) fn require(&mut self, holds: bool, problem: impl FnOnce() -> String) {
        if !holds {
            self.add(&problem());
        }
    }

    pub(crate) fn at_most(&mut self, what: &str, count: usize, limit: usize) {
        self.require(count <= limit, || format!("{count} {what} is over the limit of {limit}"));
    }

    pub(crate) fn text(&mut self, what: &str, text: &str, limit: usize) {
        self.require(text.len() <= limit, || format!("{what} is longer than {limit} bytes"));
        self.require(!text.contains(char::is_control), || format!("{what} contains a control character"));
    }

    pub(crate) fn name(&mut self, what: &str, name: &str) {
        self.require(!name.is_empty(), || format!("{what} is missing"));
        self.text(what, name, limits::NAME_BYTES);
    }

    pub(crate) fn host_id(&mut self, what: &str, id: &str) {
        self.require(!id.is_empty(), || format!("{what} is empty"));
        self.text(what, id, limits::HOST_ID_BYTES);
    }

    pub(crate) fn labels(&mut self, what: &str, labels: &Labels) {
        self.at_most(&format!("entries in {what}"), labels.len(), limits::LABELS);
        let bytes = labels.iter().map(|(key, value)| key.len() + value.len()).sum();
        self.at_most(&format!("bytes of {what}"), bytes, limits::LABEL_BYTES);
        let is_sound = |(key, value): (&String, &String)| {
            !key.is_empty() && !key.contains(char::is_control) && !value.contains('\0')
        };
        self.require(labels.iter().all(is_sound), || {
            format!("{what} has an empty key, a control character in a key, or a NUL in a value")
        });
    }

    pub(super) fn unique<'n>(&mut self, what: &str, names: impl Iterator<Item = &'n str>) {
        let mut seen = BTreeSet::new();
        for name in names {
            self.require(seen.insert(name), || format!("two {what} are named {name:?}"));
        }
    }

    fn constraints(&mut self, rules: &[Constraint]) {
        for rule in rules {
            if let Some(problem) = rule.problem() {
                self.within("constraint", &rule.to_string()).add(&problem);
            }
        }
    }

    fn pace(&mut self, block: &str, pace: &Pace) {
        self.require(pace.min_healthy_time < pace.healthy_deadline, || {
            format!("{block}: min_healthy_time must be shorter than healthy_deadline")
        });
    }

    fn job(&mut self, job: &JobSpec) {
        self.name("the job's name", &job.name);
        self.require((1..=100).contains(&job.priority), || "priority must be from 1 to 100".into());
        self.at_most("datacenters", job.datacenters.len(), limits::DATACENTERS);
        for datacenter in &job.datacenters {
            self.name("a datacenter", datacenter);
        }
        self.labels("meta", &job.meta);
        self.require(!job.groups.is_empty(), || "the job needs at least one group".into());
        self.at_most("groups", job.groups.len(), limits::GROUPS);
        self.unique("groups", job.groups.iter().map(|group| &*group.name));
        let allocs: u64 = job.groups.iter().map(|group| u64::from(group.count)).sum();
        self.require(allocs <= limits::ALLOCS_PER_JOB, || {
            format!("a total count of {allocs} is over the limit of {}", limits::ALLOCS_PER_JOB)
        });
        let own_rules = |group: &Group| job.constraints_on(group).count() - job.constraints.len();
        let rules = job.constraints.len() + job.groups.iter().map(own_rules).sum::<usize>();
        self.at_most("constraints", rules, limits::CONSTRAINTS);
        // Past the limit, the refusal must not wait for patterns to compile.
        if rules <= limits::CONSTRAINTS {
            self.constraints(&job.constraints);
            for group in &job.groups {
                self.within("group", &group.name).group(job.kind, group);
            }
        }
    }

    fn group(&mut self, kind: JobKind, group: &Group) {
        self.name("its name", &group.name);
        self.labels("meta", &group.meta);
        self.constraints(&group.constraints);
        self.require(!kind.is_per_node() || group.count <= 1, || {
            "count must be 0 or 1, since this type of job runs one allocation on each node".into()
        });
        self.pace("migrate", &group.migrate);
        self.pace("update", &group.update);
        let has_progress_deadline = group.update.max_parallel > 0 && !group.progress_deadline.is_zero();
        self.require(
            !has_progress_deadline || group.update.healthy_deadline < group.progress_deadline,
            || "update: healthy_deadline must be shorter than progress_deadline".into(),
        );
        self.reschedule(group);
        self.drain_settings(kind, group);
        self.probe(kind, group);
        self.group_storage(kind, group);
        let lost_after = group.disconnect.lost_after;
        let stop_after = group.disconnect.stop_on_client_after;
        self.require(lost_after.is_none() || stop_after.is_none(), || {
            "disconnect: lost_after and stop_on_client_after exclude each other; keep one".into()
        });
        self.require(stop_after.is_none() || !kind.is_per_node(), || {
            "disconnect: stop_on_client_after is for service and batch jobs only".into()
        });
        self.require(!group.tasks.is_empty(), || "it needs at least one task".into());
        self.at_most("tasks", group.tasks.len(), limits::TASKS);
        self.unique("tasks", group.tasks.iter().map(|task| &*task.name));
        let leaders = group.tasks.iter().filter(|task| task.leader).count();
        self.require(leaders <= 1, || "only one task may be the leader".into());
        for task in &group.tasks {
            self.within("task", &task.name).task(task);
        }
    }

    fn drain_settings(&mut self, kind: JobKind, group: &Group) {
        let value = |key: &str| group.meta.get(key).map(String::as_str);
        self.require(matches!(value(Group::MIGRATE), None | Some("stop-first" | Group::START_FIRST)), || {
            format!("meta: {} must be \"start-first\" or \"stop-first\"", Group::MIGRATE)
        });
        self.require(value(Group::DRAIN_ORDER).is_none_or(|order| order.parse::<u8>().is_ok()), || {
            format!("meta: {} must be a whole number from 0 to 255", Group::DRAIN_ORDER)
        });
        if group.starts_first() {
            self.require(kind == JobKind::Service, || "meta: start-first is for service jobs only".into());
            for request in group.volumes.iter().filter(|it| it.is_exclusive()) {
                self.add(&format!(
                    "meta: start-first needs two allocations at once, and only one can have the volume {:?}; remove it",
                    request.name
                ));
            }
        }
    }

    fn reschedule(&mut self, group: &Group) {
        let policy = &group.reschedule;
        if !policy.unlimited && policy.attempts == 0 {
            return;
        }
        self.require(!policy.unlimited || policy.attempts == 0, || {
            "reschedule: attempts has no effect while unlimited is true; set unlimited = false".into()
        });
        self.require(policy.unlimited || !policy.interval.is_zero(), || {
            "reschedule: attempts needs an interval to be counted in".into()
        });
        self.at_most("reschedule attempts", policy.attempts as usize, limits::RESCHEDULE_ATTEMPTS as usize);
        self.require(policy.delay >= Duration::from_secs(1), || {
            "reschedule: delay must be at least 1s".into()
        });
        self.require(policy.growth == DelayFunction::Constant || policy.max_delay >= policy.delay, || {
            "reschedule: max_delay must be at least as long as delay".into()
        });
    }

    fn task(&mut self, task: &Task) {
        self.name("its name", &task.name);
        // The name becomes a directory beside `alloc`.
        let is_reserved = matches!(&*task.name, "." | ".." | "alloc");
        self.require(!is_reserved && !task.name.contains(['/', '\\']), || {
            "its name must not contain a slash, or be \".\", \"..\" or \"alloc\"".into()
        });
        self.require(!task.command.is_empty(), || "config needs a command".into());
        let has_nul =
            task.args.iter().chain([&task.command]).chain(&task.work_dir).any(|text| text.contains('\0'));
        self.require(!has_nul, || "config contains a NUL".into());
        let is_absolute = |dir: &String| dir.starts_with('/') || dir.starts_with("${");
        self.require(task.work_dir.iter().all(is_absolute), || "work_dir must be an absolute path".into());
        self.labels("env", &task.env);
        self.require(!task.env.keys().any(|key| key.contains('=')), || "an env name contains \"=\"".into());
        self.labels("meta", &task.meta);
        self.constraints(&task.constraints);
        self.require(!task.constraints.iter().any(Constraint::is_distinct), || {
            "distinct_hosts and distinct_property belong on the job or the group".into()
        });
        for (what, amount) in [("cpu", task.resources.cpu), ("memory", task.resources.memory_mb)] {
            self.require((1..=limits::RESOURCE).contains(&amount), || {
                format!("resources: {what} must be from 1 to {}", limits::RESOURCE)
            });
        }
        self.require(Task::KILL_SIGNALS.contains(&&*task.kill_signal), || {
            format!("kill_signal {:?} is not one of {}", task.kill_signal, Task::KILL_SIGNALS.join(", "))
        });
        self.require(task.restart.interval >= Duration::from_secs(1), || {
            "restart: interval must be at least 1s".into()
        });
        self.require(task.logs.max_files > 0 && task.logs.max_file_size_mb > 0, || {
            "logs: max_files and max_file_size must be at least 1".into()
        });
    }
}

impl JobSpec {
    /// Everything that keeps this job from being registered under `key`.
    pub fn problems(&self, key: &JobKey) -> Vec<String> {
        Checker::run(|check| {
            check.name("the job's ID", &key.id);
            check.require(!key.id.contains(' '), || "the job's ID contains a space".into());
            check.require(!matches!(&*key.id, "." | ".."), || {
                "the job's ID must not be \".\" or \"..\"".into()
            });
            check.job(self);
        })
    }
}

impl Profile {
    pub fn problems(&self) -> Vec<String> {
        Checker::run(|check| {
            check.name("the node's name", &self.name);
            check.name("the datacenter", &self.datacenter);
            check.require(!self.datacenter.contains('*'), || "the datacenter contains \"*\"".into());
            check.text("the node class", &self.class, limits::NAME_BYTES);
            check.labels("attributes", &self.attributes);
            check.plugin_instances(&self.plugins);
            check.labels("meta", &self.meta);
            check.require(self.capacity.cpu.max(self.capacity.memory_mb) <= limits::RESOURCE, || {
                format!("CPU and memory must each be at most {}", limits::RESOURCE)
            });
        })
    }
}

impl Namespace {
    pub(crate) fn problems(&self) -> Vec<String> {
        Checker::run(|check| {
            check.name("the namespace's name", &self.name);
            check.require(self.name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'), || {
                "a namespace's name may hold only letters, digits and hyphens".into()
            });
            check.text("the description", &self.description, limits::TEXT_BYTES);
            check.labels("meta", &self.meta);
        })
    }
}
