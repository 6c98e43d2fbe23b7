//! Large clusters, for benchmarks and for tests of cost. Nothing here scans a table twice.

use super::{Cluster, key, profile, registration, report, service};
use crate::{command::*, model::*, scheduler::*};

/// Allocations on a node of a fleet, which has capacity for twice as many.
pub const ALLOCS_PER_NODE: usize = 10;

impl Cluster {
    /// That many nodes, half full of the healthy allocations of the services `job-0`, `job-1` and so on.
    pub fn fleet(nodes: usize, allocs_per_job: usize) -> Self {
        let mut cluster = Self::default();
        for number in 0..nodes {
            let node = cluster.ids.fresh();
            cluster.just_apply(&registration(
                node,
                profile(&format!("node-{number}"), 2 * ALLOCS_PER_NODE as u64),
            ));
        }
        for number in 0..nodes * ALLOCS_PER_NODE / allocs_per_job {
            cluster.launch(&format!("job-{number}"), service(allocs_per_job as u32, |_| {}));
        }
        cluster
    }

    /// Applies a command with no check and no planner, and returns what it touched.
    pub fn just_apply(&mut self, command: &Command) -> Changes {
        let mut changes = Changes::default();
        apply(&mut self.state, command, Stamp { now: self.now, ids: self.ids.fork() }, &mut changes).unwrap();
        changes
    }

    /// Settles the evaluations of one job.
    pub fn schedule(&mut self, job: &JobKey) {
        while let Some(command) = plan_job(&mut self.draft(), job).unwrap().command.map(Command::Job) {
            self.just_apply(&command);
        }
    }

    /// As [`Self::start`], but it looks at no other job.
    pub fn launch(&mut self, job: &str, spec: JobSpec) {
        self.just_apply(&Command::Job(JobCommand::Register(Submission::new(key(job), spec))));
        self.schedule(&key(job));
        for alloc in self.active(job) {
            self.just_apply(&report(&alloc, ClientStatus::Running, Some(true)));
        }
        self.just_apply(&Command::Job(JobCommand::AdvanceDeployment { job: key(job) }));
    }
}
