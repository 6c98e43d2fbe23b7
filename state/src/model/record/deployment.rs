//! A deployment: the record of one version of a job being rolled out.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{DeploymentId, Index, JobKey, NameMap, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deployment {
    pub id: DeploymentId,
    pub job: JobKey,
    pub revision: Index,
    pub version: u64,
    pub status: DeploymentStatus,
    pub groups: NameMap<GroupProgress>,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeploymentStatus {
    Running,
    Successful,
    Failed {
        cause: FailureCause,
        reverted_to: Option<u64>,
    },
    /// A newer version took over, or the job was stopped.
    Cancelled {
        job_stopped: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureCause {
    ProgressDeadline,
    Unhealthy,
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupProgress {
    pub desired: u32,
    pub placed: u32,
    pub healthy: u32,
    pub unhealthy: u32,
    /// The most that have been healthy at once. Only raising this is progress, so an allocation that flaps
    /// makes none.
    pub best: u32,
    /// Zero means that the first unhealthy allocation fails the deployment.
    pub progress_deadline: Duration,
    pub progress_by: Option<Timestamp>,
    pub auto_revert: bool,
}
