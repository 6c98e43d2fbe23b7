//! Commands on jobs, their allocations and their deployments.

use super::{
    apply_plan, deployments,
    jobs::{self, StopOptions, Submission},
    plan::{Plan, Verdict},
};
use crate::model::{AllocId, Applied, DeploymentId, JobKey, Txn};

#[derive(Clone, Debug)]
pub enum JobCommand {
    Register(Submission),
    Stop {
        job: JobKey,
        purge: bool,
        skip_shutdown_delay: bool,
    },
    Evaluate {
        job: JobKey,
        force_reschedule: bool,
    },
    /// Stops one allocation, and has it replaced.
    StopAlloc {
        alloc: AllocId,
        skip_shutdown_delay: bool,
    },
    /// Brings the job's running deployment up to date.
    AdvanceDeployment {
        job: JobKey,
    },
    FailDeployment {
        deployment: DeploymentId,
    },
    /// The job watcher's moves.
    Migrate(Plan),
    /// The scheduler's work on a job. `verdict` is missing when the plan was cut short by its size.
    Schedule {
        plan: Plan,
        verdict: Option<Verdict>,
    },
}

impl JobCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>, stale_steps: &mut usize) -> Applied {
        match self {
            Self::Register(submission) => jobs::register(txn, submission),
            Self::Stop { job, purge, skip_shutdown_delay } => {
                jobs::stop(txn, job, StopOptions { purge: *purge, skip_shutdown_delay: *skip_shutdown_delay })
            }
            Self::Evaluate { job, force_reschedule: false } => jobs::evaluate(txn, job),
            Self::Evaluate { job, force_reschedule: true } => jobs::force_reschedule(txn, job),
            Self::StopAlloc { alloc, skip_shutdown_delay } => {
                jobs::stop_alloc(txn, *alloc, *skip_shutdown_delay)
            }
            Self::AdvanceDeployment { job } => deployments::advance(txn, job),
            Self::FailDeployment { deployment } => deployments::fail(txn, *deployment),
            Self::Migrate(plan) => apply_plan::migrate(txn, plan, stale_steps),
            Self::Schedule { plan, verdict } => {
                apply_plan::schedule(txn, plan, verdict.as_ref(), stale_steps)
            }
        }
    }
}
