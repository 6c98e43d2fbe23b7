//! The rules of draining, scheduling and losing nodes, with the real planners and `apply`.
#![allow(clippy::unwrap_used)]

mod budget;
mod drain;
mod guard;
mod lost;
mod placement;
mod random_drains;
mod scheduler;

mod prelude {
    pub use std::time::Duration;

    pub use unmoor_state::{
        ClientStatus::{Complete, Failed, Lost, Pending, Running},
        JobKind::{Batch, Service, Sysbatch, System},
        plan::*,
        testing::*,
        *,
    };

    pub const NANO: Duration = Duration::from_nanos(1);

    pub fn silent(node: NodeId) -> Command {
        Command::NodeSilent { node, brake: false }
    }

    pub fn cancel(node: NodeId, mark_eligible: bool) -> Command {
        Command::CancelDrain { node, mark_eligible, meta: Labels::new() }
    }

    pub fn stop_job(job: &str, purge: bool) -> Command {
        Command::StopJob { job: key(job), purge, skip_shutdown_delay: false }
    }

    pub fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    pub fn last_drain(cluster: &Cluster, node: NodeId) -> DrainStatus {
        cluster.node(node).last_drain.as_ref().unwrap().status
    }

    /// The same job, changed so that its tasks must restart.
    pub fn changed(mut job: JobSpec, mark: &str) -> JobSpec {
        job.groups[0].tasks[0].args = vec![mark.into()];
        job
    }
}
