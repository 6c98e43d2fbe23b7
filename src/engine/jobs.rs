//! Calls about jobs and their allocations.

use unmoor_actors::watchers::gc::collect_now;
use unmoor_state::{
    model::{DEFAULT_NAMESPACE, JobKey, Refusal},
    scheduler::{JobCommand, Submission},
};

use super::Engine;
use crate::api::{Allocation, Error, Job, lookup::alloc_id};

const HOST_OWNS_WORK: &str = "its host owns the work, and describes it with `Engine::observe`";

impl Engine {
    /// Stores a job, or its next version, and has it scheduled.
    pub async fn run_job(&self, job: Job) -> Result<(), Error> {
        self.require_standalone("run_job", HOST_OWNS_WORK)?;
        let key = JobKey::new(DEFAULT_NAMESPACE, &job.id);
        let spec = job.into_spec(&*self.state()?)?;
        self.submit(JobCommand::Register(Submission::new(key, spec))).await
    }

    /// Stops all of a job's allocations. The collector forgets it later.
    pub async fn stop_job(&self, id: &str) -> Result<(), Error> {
        self.require_standalone("stop_job", HOST_OWNS_WORK)?;
        self.submit(JobCommand::Stop {
            job: JobKey::new(DEFAULT_NAMESPACE, id),
            purge: false,
            skip_shutdown_delay: false,
        })
        .await
    }

    /// Stops one allocation whatever its budget, and has it replaced.
    pub async fn stop_alloc(&self, id: &str) -> Result<(), Error> {
        self.require_standalone("stop_alloc", HOST_OWNS_WORK)?;
        self.submit(JobCommand::StopAlloc { alloc: alloc_id(id)?, skip_shutdown_delay: false }).await
    }

    /// Tries every failed storage call again, and forgets all that is over, however young.
    pub async fn collect(&self) -> Result<(), Error> {
        collect_now(&*self.leading()?).await.map_err(Error::unsubmitted)
    }

    /// The IDs of the jobs that are not stopped.
    pub fn jobs(&self) -> Result<Vec<String>, Error> {
        self.require_standalone("jobs", HOST_OWNS_WORK)?;
        Ok(self
            .state()?
            .jobs_in(DEFAULT_NAMESPACE)
            .filter(|job| !job.stopped)
            .map(|job| job.key.id.to_string())
            .collect())
    }

    /// A job's allocations, less those that have been collected.
    pub fn allocations(&self, job: &str) -> Result<Vec<Allocation>, Error> {
        self.require_standalone("allocations", HOST_OWNS_WORK)?;
        let state = self.state()?;
        let key = JobKey::new(DEFAULT_NAMESPACE, job);
        if state.job(&key).is_none() {
            return Err(Error::refused(Refusal::NoSuchJob(key)));
        }
        Ok(state.allocs_of(&key).map(|alloc| Allocation::of(alloc)).collect())
    }
}
