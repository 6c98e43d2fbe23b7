//! A job as the CLI sends it, made into a record with every default filled in.

use std::sync::Arc;

use serde_json::Value;
use unmoor_state::{
    model::{
        Constraint, DEFAULT_NAMESPACE, Group, JobKey, JobKind, JobSpec, Labels, Logs, Operator, Resources,
        Restart, Source, State, Task,
    },
    scheduler::Submission,
};

use super::{Fields, KINDS, read_policy as policy, read_volume};
use crate::text::nearest;

/// A job file larger than this is not kept; the job itself is.
const MAX_SOURCE_BYTES: usize = 1 << 20;
const DEFAULT_DISK_MB: u64 = 300;

pub struct JobRequest {
    pub submission: Submission,
    /// The namespace that the job itself names, which may have been outranked.
    pub own_namespace: Option<String>,
    pub warnings: Vec<String>,
}

/// The query's namespace outranks the request's, which outranks the job's own.
pub fn read_job(
    body: Value,
    query_namespace: Option<&str>,
    state: &State,
) -> Result<JobRequest, Vec<String>> {
    let request = Fields::gather(body, |request| {
        let mut warnings = Vec::new();
        let Some(mut job) = request.object("Job") else {
            request.problem("Job", "is missing; send {\"Job\": {...}}, as `nomad job run -output` prints it");
            return None;
        };
        for fields in [&mut *request, &mut job] {
            fields.choice("Region", &[("global", ())]);
        }
        let own_namespace = job.text("Namespace");
        let request_namespace = request.text("Namespace");
        let namespace = query_namespace
            .or(request_namespace.as_deref())
            .or(own_namespace.as_deref())
            .unwrap_or(DEFAULT_NAMESPACE);
        let key = JobKey::new(namespace, &job.text("ID").unwrap_or_default());
        let stopped = job.flag("Stop").unwrap_or(false);
        let mut spec = spec(&mut job, &key, &mut warnings);

        let index = request.count("JobModifyIndex").unwrap_or(0);
        let mut expect_revision = request.flag("EnforceIndex").unwrap_or(false).then_some(index);
        let preserve_counts = request.flag("PreserveCounts").unwrap_or(false);
        if preserve_counts && let Some(old) = state.job(&key) {
            expect_revision = expect_revision.or(Some(old.revision));
            for group in spec.groups.iter_mut() {
                group.count = old.spec.group(&group.name).map_or(group.count, |old| old.count);
            }
        }
        // There are no policies to override.
        request.ignore(&["PolicyOverride", "SecretID"]);
        let source = request.object("Submission").and_then(|fields| source(fields, &mut warnings));
        Some(JobRequest {
            submission: Submission { job: key, spec: Arc::new(spec), source, stopped, expect_revision },
            own_namespace,
            warnings,
        })
    })?;
    let request = request.ok_or_else(Vec::new)?;
    let mut problems = request.submission.spec.problems(&request.submission.job);
    problems.truncate(20);
    if problems.is_empty() { Ok(request) } else { Err(problems) }
}

fn source(mut fields: Fields, warnings: &mut Vec<String>) -> Option<Arc<Source>> {
    let mut text = |key| fields.text(key).unwrap_or_default();
    let [text, format, variables] = ["Source", "Format", "Variables"].map(&mut text);
    let variable_flags = fields.labels("VariableFlags");
    let flag_bytes: usize = variable_flags.iter().map(|(key, value)| key.len() + value.len()).sum();
    if text.len() + format.len() + variables.len() + flag_bytes > MAX_SOURCE_BYTES {
        warnings.push("The job's file is over 1 MiB, so it is not kept for `nomad job inspect -hcl`.".into());
        return None;
    }
    Some(Arc::new(Source { text, format, variables, variable_flags }))
}

fn spec(job: &mut Fields, key: &JobKey, warnings: &mut Vec<String>) -> JobSpec {
    job.ignore(&[
        "Status",
        "StatusDescription",
        "Stable",
        "Version",
        "VersionTag",
        "SubmitTime",
        "CreateIndex",
        "ModifyIndex",
        "JobModifyIndex",
        "NomadTokenID",
        "UI",
    ]);
    if job.text("NodePool").is_some_and(|pool| !matches!(&*pool, "default" | "all")) {
        job.problem(
            "NodePool",
            "is not supported by unmoor; remove `node_pool`, and pick nodes with a `constraint`",
        );
    }
    let kind = job.choice("Type", &KINDS).unwrap_or(JobKind::Service);
    // The job's own blocks are the defaults of its groups.
    let mut template = Group::new("", kind, Vec::new());
    policy::blocks(job, "Reschedule", kind, &mut template, warnings);
    let groups = job
        .objects("TaskGroups")
        .into_iter()
        .map(|fields| group(fields, kind, template.clone(), warnings))
        .collect();
    let defaults = JobSpec::new(job.text("Name").as_deref().unwrap_or(&key.id), kind, groups);
    JobSpec {
        priority: job.positive("Priority").unwrap_or(defaults.priority),
        datacenters: Some(job.texts("Datacenters"))
            .filter(|names| !names.is_empty())
            .unwrap_or(defaults.datacenters),
        constraints: constraints(job),
        meta: meta(job, &[]),
        ..defaults
    }
}

/// Keys that start with `unmoor.` are kept for settings, so none may pass for one that has no effect.
fn meta(fields: &mut Fields, settings: &[&str]) -> Labels {
    let meta = fields.labels("Meta");
    for key in meta.keys().filter(|key| key.starts_with("unmoor.") && !settings.contains(&key.as_str())) {
        let problem = match nearest(key, settings.iter().copied()) {
            Some(nearest) => {
                format!("is not a setting; did you mean {nearest}? Valid here: {}", settings.join(", "))
            }
            None => format!(
                "is not supported here; unmoor's settings are {}, in a group's meta",
                Group::SETTINGS.join(", ")
            ),
        };
        fields.problem(&format!("Meta[{key}]"), &problem);
    }
    meta
}

fn constraints(fields: &mut Fields) -> Vec<Constraint> {
    let constraint = |mut rule: Fields| {
        let operator = rule.choice("Operand", &Operator::SPELLINGS).unwrap_or(Operator::Equal);
        let left = rule.text("LTarget").unwrap_or_default();
        let right = rule.text("RTarget").unwrap_or_default();
        if operator == Operator::DistinctHosts && right == "false" {
            return None;
        }
        Some(Constraint::new(&left, operator, &right))
    };
    fields.objects("Constraints").into_iter().filter_map(constraint).collect()
}

fn group(mut fields: Fields, kind: JobKind, mut group: Group, warnings: &mut Vec<String>) -> Group {
    group.name = fields.text("Name").unwrap_or_default().into();
    group.count = fields.count("Count").unwrap_or(group.count);
    group.constraints = constraints(&mut fields);
    group.meta = meta(&mut fields, &Group::SETTINGS);
    group.shutdown_delay = fields.duration("ShutdownDelay").unwrap_or_default();
    policy::blocks(&mut fields, "ReschedulePolicy", kind, &mut group, warnings);
    group.disconnect = policy::disconnect(&mut fields);
    group.volumes = read_volume::requests(&mut fields);
    if fields
        .object("EphemeralDisk")
        .and_then(|mut disk| disk.positive("SizeMB"))
        .is_some_and(|size: u64| size != DEFAULT_DISK_MB)
    {
        warnings.push(format!(
            "Group {:?}: ephemeral_disk.size has no effect; unmoor does not account for disk.",
            group.name
        ));
    }
    let restart = policy::restart(&mut fields, Restart::default_for(kind));
    group.tasks =
        fields.objects("Tasks").into_iter().map(|fields| task(fields, kind, restart, warnings)).collect();
    group
}

fn task(mut fields: Fields, kind: JobKind, restart: Restart, warnings: &mut Vec<String>) -> Task {
    let mut task = Task::new(&fields.text("Name").unwrap_or_default(), kind, "");
    match fields.text("Driver").as_deref() {
        Some("raw_exec") => {
            if let Some(mut config) = fields.object("Config") {
                task.command = config.text("command").unwrap_or_default();
                task.args = config.texts("args");
                task.work_dir = config.text("work_dir");
            }
        }
        other => {
            fields.problem(
                "Driver",
                &format!("{:?} is not supported; use \"raw_exec\"", other.unwrap_or_default()),
            );
            fields.ignore(&["Config"]);
        }
    }
    if let Some(mut asked) = fields.object("Resources") {
        task.resources = Resources {
            cpu: asked.positive("CPU").unwrap_or(task.resources.cpu),
            memory_mb: asked.positive("MemoryMB").unwrap_or(task.resources.memory_mb),
        };
    }
    if let Some(mut logs) = fields.object("LogConfig") {
        let is_disabled = logs.flag("Disabled");
        let is_enabled = logs.flag("Enabled");
        task.logs = Logs {
            max_files: logs.positive("MaxFiles").unwrap_or(task.logs.max_files),
            max_file_size_mb: logs.positive("MaxFileSizeMB").unwrap_or(task.logs.max_file_size_mb),
            disabled: is_disabled == Some(true) || is_enabled == Some(false),
        };
    }
    // A job read back from Nomad has a default identity, which the task sees only with Env or File.
    if let Some(mut identity) = fields.object("Identity") {
        identity.ignore(&["Name", "Audience"]);
    }
    if let Some(signal) = fields.text("KillSignal") {
        task.kill_signal = signal.to_uppercase();
    }
    Task {
        env: fields.labels("Env"),
        mounts: read_volume::mounts(&mut fields, warnings),
        plugin: read_volume::plugin(&mut fields),
        meta: meta(&mut fields, &[]),
        constraints: constraints(&mut fields),
        restart: policy::restart(&mut fields, restart),
        leader: fields.flag("Leader").unwrap_or(false),
        kill_timeout: fields.positive_duration("KillTimeout").unwrap_or(task.kill_timeout),
        shutdown_delay: fields.duration("ShutdownDelay").unwrap_or_default(),
        ..task
    }
}
