//! A deployment as Nomad shows it.

use serde_json::{Map, Value, json};
use unmoor_state::model::{Deployment, DeploymentStatus, FailureCause, GroupProgress, State, nanos};

use super::time;

fn progress(state: &State, group: &GroupProgress) -> Value {
    json!({
        "AutoRevert": group.auto_revert,
        "DesiredTotal": group.desired,
        "PlacedAllocs": group.placed,
        "HealthyAllocs": group.healthy,
        "UnhealthyAllocs": group.unhealthy,
        "ProgressDeadline": nanos(group.progress_deadline),
        "RequireProgressBy": group.progress_by.map(|at| time(state, at)),
    })
}

pub fn deployment(state: &State, deployment: &Deployment) -> Value {
    let (status, description) = match deployment.status {
        DeploymentStatus::Running => ("running", "Deployment is running".into()),
        DeploymentStatus::Successful => ("successful", "Deployment completed successfully".into()),
        DeploymentStatus::Cancelled { job_stopped: true } => {
            ("cancelled", "Cancelled because job is stopped".into())
        }
        DeploymentStatus::Cancelled { job_stopped: false } => {
            ("cancelled", "Cancelled due to newer version of job".into())
        }
        DeploymentStatus::Failed { cause, reverted_to } => {
            let cause = match cause {
                FailureCause::ProgressDeadline => "Failed due to progress deadline",
                FailureCause::Unhealthy => "Failed due to unhealthy allocations",
                FailureCause::Operator => "Deployment marked as failed",
            };
            (
                "failed",
                reverted_to.map_or(cause.to_owned(), |version| {
                    format!("{cause} - rolling back to job version {version}")
                }),
            )
        }
    };
    json!({
        "ID": deployment.id,
        "Namespace": deployment.job.namespace,
        "JobID": deployment.job.id,
        "JobVersion": deployment.version,
        "JobModifyIndex": deployment.revision,
        "JobSpecModifyIndex": deployment.revision,
        "Status": status,
        "StatusDescription": description,
        "TaskGroups": deployment.groups.iter().map(|(name, group)| (name.to_string(), progress(state, group))).collect::<Map<_, _>>(),
        "CreateTime": state.time_of_day(deployment.created_at),
        "ModifyTime": state.time_of_day(deployment.modified_at),
        "CreateIndex": deployment.create_index,
        "ModifyIndex": deployment.modify_index,
    })
}
