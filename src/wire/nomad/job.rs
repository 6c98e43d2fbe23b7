//! A job as Nomad shows it. What comes out here can be submitted again as it is.

use serde_json::{Map, Value, json};
use unmoor_state::model::{
    ClientStatus, Constraint, Group, Job, JobKind, JobSpec, JobStatus, Pace, PluginTask, Rollout, State,
    Task, Topic, VolumeMount, VolumeRequest, nanos,
};

use super::{GROWTHS, KINDS, RECONCILES, RESTART_MODES, merged, spelled};

fn spec_header(id: &str, spec: &JobSpec) -> Value {
    json!({
        "ID": id,
        "Name": spec.name,
        "Type": spelled(&KINDS, spec.kind),
        "Priority": spec.priority,
        "Datacenters": spec.datacenters,
        "Meta": spec.meta,
    })
}

pub fn job_status(state: &State, job: &Job) -> &'static str {
    match state.job_status(job) {
        JobStatus::Pending => "pending",
        JobStatus::Running => "running",
        JobStatus::Dead => "dead",
    }
}

fn common(state: &State, job: &Job) -> Value {
    json!({
        "Namespace": job.key.namespace,
        "NodePool": "default",
        "ParentID": "",
        "Stop": job.stopped,
        "Status": job_status(state, job),
        "StatusDescription": "",
        "SubmitTime": state.time_of_day(job.submitted_at),
        "CreateIndex": job.create_index,
        "JobModifyIndex": job.revision,
        "ModifyIndex": state.index_of(&Topic::Job(job.key.clone())),
    })
}

pub fn job_stub(state: &State, job: &Job) -> Value {
    merged(
        merged(spec_header(&job.key.id, &job.spec), common(state, job)),
        json!({ "Periodic": false, "ParameterizedJob": false, "JobSummary": job_summary(state, job) }),
    )
}

pub fn job(state: &State, job: &Job) -> Value {
    let more = json!({
    "Region": "global",
    "Version": job.version,
    "Stable": job.rollout == Some(Rollout::Stable),
    });
    merged(merged(job_spec(&job.key.id, &job.spec), common(state, job)), more)
}

/// All that registering it takes.
pub fn job_spec(id: &str, spec: &JobSpec) -> Value {
    let groups: Value = spec.groups.iter().map(|each| group(spec.kind, each)).collect();
    merged(
        spec_header(id, spec),
        json!({ "Constraints": constraints(&spec.constraints), "TaskGroups": groups }),
    )
}

pub fn job_summary(state: &State, job: &Job) -> Value {
    let blocked = state.blocked_eval(&job.key);
    let counts = |group: &Group| {
        let count = |status| state.tally(&job.key, &group.name).with_status(status);
        json!({
            "Queued": blocked.and_then(|eval| eval.unplaced.get(&group.name)).map_or(0, |failure| failure.allocs),
            "Starting": count(ClientStatus::Pending),
            "Running": count(ClientStatus::Running),
            "Unknown": count(ClientStatus::Unknown),
            "Complete": count(ClientStatus::Complete),
            "Failed": count(ClientStatus::Failed),
            "Lost": count(ClientStatus::Lost),
        })
    };
    json!({
        "JobID": job.key.id,
        "Namespace": job.key.namespace,
        "Summary": job.spec.groups.iter().map(|group| (group.name.to_string(), counts(group))).collect::<Map<_, _>>(),
        "Children": { "Pending": 0, "Running": 0, "Dead": 0 },
        "CreateIndex": job.create_index,
        "ModifyIndex": state.index_of(&Topic::Job(job.key.clone())),
    })
}

fn constraints(rules: &[Constraint]) -> Value {
    rules.iter().map(|rule| json!({ "LTarget": rule.left, "Operand": rule.operator.spelling(), "RTarget": rule.right })).collect()
}

fn pace(pace: &Pace) -> Value {
    json!({
        "MaxParallel": pace.max_parallel,
        "HealthCheck": "task_states",
        "MinHealthyTime": nanos(pace.min_healthy_time),
        "HealthyDeadline": nanos(pace.healthy_deadline),
    })
}

fn group(kind: JobKind, group: &Group) -> Value {
    let reschedule = &group.reschedule;
    let disconnect = &group.disconnect;
    let rollout =
        json!({ "ProgressDeadline": nanos(group.progress_deadline), "AutoRevert": group.auto_revert });
    let reschedule = json!({
        "Unlimited": reschedule.unlimited,
        "Attempts": reschedule.attempts,
        "Interval": nanos(reschedule.interval),
        "Delay": nanos(reschedule.delay),
        "DelayFunction": spelled(&GROWTHS, reschedule.growth),
        "MaxDelay": nanos(reschedule.max_delay),
    });
    json!({
        "Name": group.name,
        "Count": group.count,
        "Constraints": constraints(&group.constraints),
        "Meta": group.meta,
        "Migrate": (kind == JobKind::Service).then(|| pace(&group.migrate)),
        "Update": (!kind.runs_to_completion()).then(|| merged(pace(&group.update), rollout)),
        "ReschedulePolicy": (!kind.is_per_node()).then_some(reschedule),
        "Disconnect": {
            "LostAfter": disconnect.lost_after.map(nanos),
            "Replace": disconnect.replace,
            "Reconcile": spelled(&RECONCILES, disconnect.reconcile),
            "StopOnClientAfter": disconnect.stop_on_client_after.map(nanos),
        },
        "ShutdownDelay": nanos(group.shutdown_delay),
        "Volumes": group.volumes.iter().map(|request| (request.name.to_string(), volume_request(request))).collect::<Map<_, _>>(),
        "Tasks": group.tasks.iter().map(task).collect::<Value>(),
    })
}

fn task(task: &Task) -> Value {
    let mut config = json!({ "command": task.command, "args": task.args });
    if let Some(dir) = &task.work_dir {
        config["work_dir"] = json!(dir);
    }
    json!({
        "Name": task.name,
        "Driver": "raw_exec",
        "Config": config,
        "Env": task.env,
        "Meta": task.meta,
        "Constraints": constraints(&task.constraints),
        "Resources": { "CPU": task.resources.cpu, "MemoryMB": task.resources.memory_mb },
        "RestartPolicy": {
            "Attempts": task.restart.attempts,
            "Interval": nanos(task.restart.interval),
            "Delay": nanos(task.restart.delay),
            "Mode": spelled(&RESTART_MODES, task.restart.fail_when_spent),
        },
        "VolumeMounts": task.mounts.iter().map(volume_mount).collect::<Value>(),
        "CSIPluginConfig": task.plugin.as_ref().map(plugin_task),
        "Leader": task.leader,
        "KillSignal": task.kill_signal,
        "KillTimeout": nanos(task.kill_timeout),
        "ShutdownDelay": nanos(task.shutdown_delay),
        "LogConfig": { "MaxFiles": task.logs.max_files, "MaxFileSizeMB": task.logs.max_file_size_mb, "Disabled": task.logs.disabled },
    })
}

fn volume_request(request: &VolumeRequest) -> Value {
    let own = json!({
        "Name": request.name,
        "Type": "csi",
        "Source": request.source,
        "PerAlloc": request.per_alloc,
        "ReadOnly": request.read_only,
        "MountOptions": { "FSType": request.mount.fs_type, "MountFlags": request.mount.flags.0 },
    });
    merged(own, super::volume::modes(Some(request.modes)))
}

fn volume_mount(mount: &VolumeMount) -> Value {
    json!({ "Volume": mount.volume, "Destination": mount.destination, "ReadOnly": mount.read_only, "PropagationMode": "private" })
}

fn plugin_task(plugin: &PluginTask) -> Value {
    json!({ "ID": plugin.id, "Type": plugin.kind.spelling(), "HealthTimeout": nanos(plugin.health_timeout) })
}
