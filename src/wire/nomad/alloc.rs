//! An allocation as Nomad shows it.

use serde_json::{Map, Value, json};
use unmoor_state::model::{
    Alloc, Attempt, ClientStatus, JobKind, Resources, State, StopReason, TaskPhase, TaskState, nanos,
};

use super::{KINDS, merged, rfc3339, spelled};

pub fn client_status(status: ClientStatus) -> &'static str {
    match status {
        ClientStatus::Pending => "pending",
        ClientStatus::Running => "running",
        ClientStatus::Unknown => "unknown",
        ClientStatus::Complete => "complete",
        ClientStatus::Failed => "failed",
        ClientStatus::Lost => "lost",
    }
}

/// Why it was told to stop, if it was.
pub fn stop_description(alloc: &Alloc) -> Option<&'static str> {
    let description = match alloc.desired.stop? {
        StopReason::Drained if alloc.kind == JobKind::Service => "alloc is being migrated",
        // Work on every node has nowhere to go, and batch work that has begun is not run again.
        StopReason::Drained => "alloc was stopped by a drain of its node",
        StopReason::Operator => "alloc was stopped by an operator",
        StopReason::Lost => "alloc is lost since its node is down",
        StopReason::Updated => "alloc is being replaced by a new job version",
        StopReason::Rescheduled => "alloc failed and was rescheduled",
        StopReason::NotNeeded => "alloc is no longer needed by its job",
        StopReason::JobStopped => "alloc's job was stopped",
        StopReason::Reconnected => "alloc was stopped in favour of another allocation after a reconnect",
    };
    Some(description)
}

/// Nomad leaves out an ID that is not set by making it empty.
pub(super) fn id_or_empty(id: Option<impl ToString>) -> String {
    id.as_ref().map(ToString::to_string).unwrap_or_default()
}

pub fn alloc_stub(state: &State, alloc: &Alloc) -> Value {
    let is_drained = alloc.desired.stop == Some(StopReason::Drained);
    let tasks = alloc.observed.tasks.as_ref().map(|tasks| {
        tasks.iter().map(|(name, task)| (name.to_string(), task_state(task))).collect::<Map<_, _>>()
    });
    json!({
        "ID": alloc.id,
        "Name": alloc.name(),
        "Namespace": alloc.job.namespace,
        "JobID": alloc.job.id,
        "JobType": spelled(&KINDS, alloc.kind),
        "JobVersion": state.job_at(&alloc.job, alloc.revision).map_or(0, |job| job.version),
        "TaskGroup": alloc.group,
        "NodeID": alloc.node,
        "NodeName": alloc.node_name,
        "EvalID": alloc.eval,
        "DesiredStatus": if alloc.desired.stop.is_none() { "run" } else { "stop" },
        "DesiredDescription": stop_description(alloc).unwrap_or_default(),
        "DesiredTransition": {
            "Migrate": is_drained.then_some(true),
            "MigrateDisablePlacement": (is_drained && alloc.kind == JobKind::Batch).then_some(true),
            "NoShutdownDelay": alloc.desired.skip_shutdown_delay.then_some(true),
            "ForceReschedule": alloc.desired.force_reschedule.then_some(true),
        },
        "ClientStatus": client_status(alloc.observed.status),
        "ClientDescription": "",
        "DeploymentStatus": alloc.observed.healthy.map(|healthy| json!({ "Healthy": healthy, "Canary": false })),
        "TaskStates": tasks,
        "PreviousAllocation": id_or_empty(alloc.previous()),
        "NextAllocation": id_or_empty(alloc.next()),
        "FollowupEvalID": id_or_empty(alloc.followup.as_deref().copied()),
        "RescheduleTracker": (!alloc.attempts.is_empty()).then(|| json!({ "Events": alloc.attempts.iter().map(|it| attempt(state, it)).collect::<Value>() })),
        "CreateTime": state.time_of_day(alloc.created_at),
        "ModifyTime": state.time_of_day(alloc.modified_at),
        "CreateIndex": alloc.create_index,
        "ModifyIndex": alloc.modify_index,
    })
}

fn by_task(state: &State, alloc: &Alloc, show: impl Fn(Resources) -> Value) -> Map<String, Value> {
    let tasks = state.group_of(alloc).into_iter().flat_map(|group| &group.tasks);
    tasks.map(|task| (task.name.to_string(), show(task.resources))).collect()
}

pub fn allocated_resources(state: &State, alloc: &Alloc) -> Value {
    let nested = |resources: Resources| json!({ "Cpu": { "CpuShares": resources.cpu }, "Memory": { "MemoryMB": resources.memory_mb } });
    json!({ "Tasks": by_task(state, alloc, nested), "Shared": { "DiskMB": 0 } })
}

pub fn alloc(state: &State, alloc: &Alloc) -> Value {
    let flat =
        |resources: Resources| json!({ "CPU": resources.cpu, "MemoryMB": resources.memory_mb, "DiskMB": 0 });
    let group = state.group_of(alloc);
    let score = f64::from(alloc.score) / 1000.0;
    let more = json!({
        "Job": state.job_at(&alloc.job, alloc.revision).map(|job| super::job(state, job)),
        "Resources": flat(group.map_or(alloc.resources, |group| group.resources())),
        "TaskResources": by_task(state, alloc, flat),
        "AllocatedResources": allocated_resources(state, alloc),
        "Metrics": { "ScoreMetaData": [{ "NodeID": alloc.node, "NormScore": score, "Scores": { "placer": score } }] },
        "AllocModifyIndex": alloc.modify_index,
    });
    merged(alloc_stub(state, alloc), more)
}

fn attempt(state: &State, attempt: &Attempt) -> Value {
    json!({ "RescheduleTime": state.time_of_day(attempt.at), "Delay": nanos(attempt.delay), "PrevAllocID": attempt.alloc, "PrevNodeID": attempt.node })
}

fn task_state(task: &TaskState) -> Value {
    let events = task
        .events
        .iter()
        .map(|event| json!({ "Type": event.kind, "Time": event.at, "DisplayMessage": event.message }));
    json!({
        "State": match task.phase {
            TaskPhase::Pending => "pending",
            TaskPhase::Running => "running",
            TaskPhase::Dead => "dead",
        },
        "Failed": task.failed,
        "Restarts": task.restarts,
        "StartedAt": task.started_at.map(rfc3339),
        "FinishedAt": task.finished_at.map(rfc3339),
        "Events": events.collect::<Value>(),
    })
}
