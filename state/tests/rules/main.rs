//! The rules of draining, scheduling and losing nodes, with the real planners and `apply`.
#![allow(clippy::unwrap_used)]

mod attach_doubt;
mod automatic_fences;
mod budget;
mod budget_changes;
mod claims;
mod deployments;
mod drain;
mod drain_storage;
mod fleet_drains;
mod garbage;
mod guard;
mod handover;
mod lost;
mod lost_claims;
mod placement;
mod placement_at_scale;
mod probes;
mod random_drains;
mod scheduler;
mod slow_placer;
mod takeover;
mod tiers;
mod volumes;

mod prelude {
    pub use std::time::Duration;

    pub use unmoor_state::{
        acl::*,
        command::*,
        drain::*,
        explain::*,
        gc::*,
        liveness::*,
        model::{
            CallKind::{Locate, Publish, Unmount, Unpublish},
            Capability::Attach,
            ClientStatus::{Complete, Failed, Lost, Pending, Running},
            JobKind::{Batch, Service, Sysbatch, System},
            *,
        },
        scheduler::*,
        testing::*,
        volume::*,
    };

    pub const NANO: Duration = Duration::from_nanos(1);

    pub fn silent(node: NodeId) -> Command {
        Command::Node(NodeCommand::MissedHeartbeat { node, brake: false })
    }

    pub fn cancel(node: NodeId) -> Command {
        Command::Drain(DrainCommand::Cancel { node, mark_eligible: true, meta: Labels::new(), by: None })
    }

    pub fn cancel_keeping_ineligible(node: NodeId) -> Command {
        Command::Drain(DrainCommand::Cancel { node, mark_eligible: false, meta: Labels::new(), by: None })
    }

    pub fn stop_job(job: &str) -> Command {
        Command::Job(JobCommand::Stop { job: key(job), purge: false, skip_shutdown_delay: false })
    }

    pub fn purge_job(job: &str) -> Command {
        Command::Job(JobCommand::Stop { job: key(job), purge: true, skip_shutdown_delay: false })
    }

    pub fn labels(pairs: &[(&str, &str)]) -> Labels {
        pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }

    pub fn start_first(group: &mut Group) {
        group.meta.insert(Group::MIGRATE.into(), Group::START_FIRST.into());
    }

    pub fn tier(order: u8) -> impl Fn(&mut Group) {
        move |group| drop(group.meta.insert(Group::DRAIN_ORDER.into(), order.to_string()))
    }

    pub fn last_drain(cluster: &Cluster, node: NodeId) -> DrainStatus {
        cluster.node(node).last_drain.as_ref().unwrap().status
    }

    /// A controller, the volume `data`, its writer `db` on one node, and a spare node.
    pub struct Db {
        pub cluster: Cluster,
        pub controller: NodeId,
        pub old: NodeId,
        pub spare: NodeId,
        pub writer: std::sync::Arc<Alloc>,
    }

    pub fn db(capabilities: &[Capability], change: impl FnOnce(&mut Group)) -> Db {
        let mut cluster = Cluster::default();
        let controller = cluster.add_controller(capabilities);
        let old = cluster.add_storage_node(4);
        cluster.run(register_volume("data", disk("data")));
        cluster.register("db", database(change));
        let writer = cluster.active("db").remove(0);
        cluster.mount(&writer, "data");
        Db { spare: cluster.add_storage_node(4), cluster, controller, old, writer }
    }

    pub fn data_on(node: NodeId) -> AttachmentKey {
        AttachmentKey { volume: volume("data"), node }
    }

    pub fn fence(node: NodeId) -> Command {
        Command::Node(NodeCommand::Fence { node, reason: String::new() })
    }

    pub fn force(node: NodeId) -> Command {
        Command::Volume(VolumeCommand::ForceRelease {
            at: data_on(node),
            alloc: None,
            audit: AuditInfo { by: "ops".into(), reason: "stuck".into() },
        })
    }

    /// Has a group write to its first volume in that access mode.
    pub fn writes_as(access: Access) -> impl Fn(&mut Group) {
        move |group| {
            group.volumes[0].modes.access = access;
            group.volumes[0].read_only = false;
        }
    }

    /// Has a group only read its first volume, in that access mode.
    pub fn reads_as(access: Access) -> impl Fn(&mut Group) {
        move |group| {
            group.volumes[0].modes.access = access;
            group.volumes[0].read_only = true;
        }
    }

    /// The same job, changed so that its tasks must restart.
    pub fn changed(mut job: JobSpec, mark: &str) -> JobSpec {
        job.groups[0].tasks[0].args = vec![mark.into()];
        job
    }
}
