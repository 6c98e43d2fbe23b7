//! Converts between records and the node protocol's bodies.

use std::sync::Arc;

use unmoor_state::{
    liveness::AllocUpdate,
    model::{
        Alloc, ClientStatus, Group, JobSpec, PublishState, State, Task, TaskEvent, TaskPhase, TaskState,
        TimeOfDay, VolumeKey, VolumeRequest, limits,
    },
};

use crate::{
    api::{Error, VolumeMode},
    text::{clipped, printable},
    wire::protocol::{
        AllocReport, AllocSpec, Assignment, EventReport, Grant, HealthRule, LogRule, MountRule, Nanos,
        PluginRule, ReportedStatus, RestartRule, TaskReport, TaskSpec, TaskStatus, VolumeAssignment,
    },
};

pub(super) fn assignment(state: &State, alloc: &Alloc) -> Assignment {
    let should_run = alloc.desired.stop.is_none();
    let job = if should_run { state.job_at(&alloc.job, alloc.revision) } else { None };
    let named = |(key, request): (VolumeKey, &VolumeRequest)| VolumeAssignment {
        id: key.id.to_string(),
        name: request.name.to_string(),
    };
    let mut volumes: Vec<VolumeAssignment> = state.volumes_of(alloc).map(named).collect();
    // Nodes claim in this order, so two allocations cannot each hold what the other waits for.
    volumes.sort_by(|one, other| one.id.cmp(&other.id));
    Assignment {
        id: alloc.id,
        job_id: alloc.job.id.to_string(),
        desired_status: if should_run { "run" } else { "stop" }.into(),
        stop_reason: alloc.desired.stop.map(|reason| format!("{reason:?}")),
        volumes,
        no_shutdown_delay: alloc.desired.skip_shutdown_delay,
        spec: job.and_then(|job| Some(alloc_spec(state, alloc, &job.spec, job.spec.group(&alloc.group)?))),
    }
}

fn alloc_spec(state: &State, alloc: &Alloc, job: &JobSpec, group: &Group) -> AllocSpec {
    let pace = group.health_pace(alloc.rollout);
    let health = HealthRule {
        min_healthy_time: Nanos::of(pace.min_healthy_time),
        healthy_deadline: Nanos::of(pace.healthy_deadline),
    };
    AllocSpec {
        name: alloc.name(),
        namespace: alloc.job.namespace.to_string(),
        job_name: job.name.to_string(),
        task_group: group.name.to_string(),
        index: alloc.index,
        after: state.must_start_after(alloc),
        runs_to_completion: job.kind.runs_to_completion(),
        health: (!job.kind.runs_to_completion()).then_some(health),
        probe: group.probe().map(Into::into),
        shutdown_delay: Nanos::of(group.shutdown_delay),
        stop_on_client_after: group.disconnect.stop_on_client_after.map(Nanos::of),
        tasks: group.tasks.iter().map(|task| task_spec(job, group, task)).collect(),
    }
}

fn task_spec(job: &JobSpec, group: &Group, task: &Task) -> TaskSpec {
    let restart = task.restart;
    let logs = task.logs;
    TaskSpec {
        name: task.name.to_string(),
        command: task.command.clone(),
        args: task.args.clone(),
        work_dir: task.work_dir.clone(),
        env: task.env.clone(),
        meta: [&job.meta, &group.meta, &task.meta].into_iter().flat_map(Clone::clone).collect(),
        cpu: task.resources.cpu,
        memory_mb: task.resources.memory_mb,
        leader: task.leader,
        restart: RestartRule {
            attempts: restart.attempts,
            interval: Nanos::of(restart.interval),
            delay: Nanos::of(restart.delay),
            fail_when_spent: restart.fail_when_spent,
        },
        kill_signal: task.kill_signal.clone(),
        kill_timeout: Nanos::of(task.kill_timeout),
        shutdown_delay: Nanos::of(task.shutdown_delay),
        volume_mounts: task
            .mounts
            .iter()
            .map(|mount| MountRule {
                volume: mount.volume.to_string(),
                destination: mount.destination.clone(),
            })
            .collect(),
        plugin: task.plugin.as_ref().map(|plugin| PluginRule {
            id: plugin.id.to_string(),
            r#type: plugin.kind.spelling().into(),
            health_timeout: Nanos::of(plugin.health_timeout),
        }),
        logs: (!logs.disabled).then_some(LogRule {
            max_files: logs.max_files,
            max_file_bytes: u64::from(logs.max_file_size_mb) << 20,
        }),
    }
}

pub(super) fn grant(state: &State, alloc: &Alloc, key: &VolumeKey, request: &VolumeRequest) -> Option<Grant> {
    let spec = &state.volume(key)?.spec;
    let attachment = state.attachment(key, alloc.node)?;
    let mut mounts = state.group_of(alloc)?.tasks.iter().flat_map(|task| &task.mounts);
    Some(Grant {
        plugin_id: spec.plugin.to_string(),
        external_id: spec.external_id.clone(),
        mode: VolumeMode::of(attachment.modes),
        read_only: request.read_only || mounts.any(|mount| mount.volume == request.name && mount.read_only),
        fs_type: attachment.mount.fs_type.clone(),
        mount_flags: attachment.mount.flags.0.clone(),
        secrets: spec.secrets.0.clone(),
        context: spec.context.clone(),
        publish_context: if let PublishState::Attached { context } = &attachment.publish_state {
            context.clone()
        } else {
            Default::default()
        },
        epoch: attachment.epoch,
    })
}

pub(super) fn alloc_update(report: AllocReport) -> Result<AllocUpdate, Error> {
    if report.task_states.as_ref().is_some_and(|tasks| tasks.len() > limits::TASKS) {
        return Err(Error::invalid(format!(
            "TaskStates of {} is over the limit of {} tasks",
            report.id,
            limits::TASKS
        )));
    }
    let status = match report.client_status {
        ReportedStatus::Pending => ClientStatus::Pending,
        ReportedStatus::Running => ClientStatus::Running,
        ReportedStatus::Complete => ClientStatus::Complete,
        ReportedStatus::Failed => ClientStatus::Failed,
        ReportedStatus::Lost => ClientStatus::Lost,
    };
    let named =
        |(name, task): (String, TaskReport)| (sanitized(&name, limits::NAME_BYTES).into(), task_state(&task));
    let tasks = report.task_states.map(|tasks| Arc::new(tasks.into_iter().map(named).collect()));
    Ok(AllocUpdate { id: report.id, status, healthy: report.healthy, tasks, sequence: report.sequence })
}

/// A node's text ends up in an operator's terminal. Text that is too long is cut, so that the report is not lost.
pub(super) fn sanitized(text: &str, bytes: usize) -> String {
    printable(clipped(text, bytes))
}

fn task_state(task: &TaskReport) -> TaskState {
    let latest = &task.events[task.events.len().saturating_sub(limits::EVENTS)..];
    let event = |event: &EventReport| TaskEvent {
        at: TimeOfDay(event.time),
        kind: sanitized(&event.r#type, limits::NAME_BYTES),
        message: sanitized(&event.display_message, limits::TEXT_BYTES),
    };
    TaskState {
        phase: match task.state {
            TaskStatus::Pending => TaskPhase::Pending,
            TaskStatus::Running => TaskPhase::Running,
            TaskStatus::Dead => TaskPhase::Dead,
        },
        failed: task.failed,
        restarts: task.restarts,
        started_at: task.start_time.map(TimeOfDay),
        finished_at: task.finish_time.map(TimeOfDay),
        events: latest.iter().map(event).collect(),
    }
}
