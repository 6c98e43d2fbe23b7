//! A real Nomad server's replies, as far as `unmoor doctor` reads them. Go sends `null` for what is empty.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use unmoor_state::model::Labels;

macro_rules! shapes {
    ($($(#[$doc:meta])* $name:ident { $($field:ident $(as $wire:literal)?: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub struct $name { $($(#[serde(rename = $wire)])? pub $field: $type,)* }
    )*};
}

pub type Map<T> = Option<BTreeMap<String, T>>;
pub type List<T> = Option<Vec<T>>;

shapes! {
    Token {
        kind as "Type": String,
        accessor as "AccessorID": String,
    }
    Namespace {
        name: String,
    }
    /// A listing has only the first few fields.
    Node {
        id as "ID": String,
        name: String,
        status: String,
        drain: bool,
        datacenter: String,
        node_class: String,
        node_pool: String,
        scheduling_eligibility: String,
        drivers: Map<Driver>,
        drain_strategy: Option<DrainStrategy>,
        attributes: Option<Labels>,
        meta: Option<Labels>,
        node_resources: Option<Room>,
        reserved_resources: Option<Room>,
        host_volumes: Map<IgnoredAny>,
        controllers as "CSIControllerPlugins": Map<Instance>,
        mounters as "CSINodePlugins": Map<Instance>,
    }
    Driver {
        healthy: bool,
    }
    DrainStrategy {
        deadline: i64,
        ignore_system_jobs: bool,
        force_deadline: Option<String>,
        started_at: Option<String>,
    }
    Room {
        cpu: Cpu,
        memory: Memory,
    }
    Cpu {
        cpu_shares: u64,
    }
    Memory {
        megabytes as "MemoryMB": u64,
    }
    Instance {
        healthy: bool,
        node_info: Option<NodeInfo>,
    }
    NodeInfo {
        id as "ID": String,
        max_volumes: u64,
        accessible_topology: Option<Topology>,
    }
    Topology {
        segments: Option<Labels>,
    }
    Alloc {
        id as "ID": String,
        name: String,
        namespace: String,
        job as "JobID": String,
        job_type: String,
        task_group: String,
        node as "NodeID": String,
        node_name: String,
        desired_status: String,
        desired_transition: Transition,
        client_status: String,
        deployment_status: Option<Verdict>,
        allocated_resources: Option<Allocated>,
        create_time: i64,
        modify_time: i64,
    }
    Transition {
        migrate: Option<bool>,
    }
    Verdict {
        healthy: Option<bool>,
    }
    Allocated {
        tasks: Map<Room>,
    }
    Job {
        id as "ID": String,
        namespace: String,
        kind as "Type": String,
        stop: bool,
        node_pool: String,
        datacenters: List<String>,
        constraints: List<Constraint>,
        task_groups: List<Group>,
    }
    Constraint {
        left as "LTarget": String,
        operand: String,
        right as "RTarget": String,
    }
    Group {
        name: String,
        count: u32,
        constraints: List<Constraint>,
        migrate: Option<Migrate>,
        shutdown_delay: Option<u64>,
        volumes: Map<VolumeRequest>,
        tasks: List<Task>,
    }
    Migrate {
        max_parallel: u32,
        min_healthy_time: u64,
    }
    VolumeRequest {
        kind as "Type": String,
        source: String,
        per_alloc: bool,
        read_only: bool,
        access_mode: String,
    }
    Task {
        name: String,
        driver: String,
        constraints: List<Constraint>,
        resources: Option<TaskResources>,
        shutdown_delay: u64,
        plugin as "CSIPluginConfig": Option<PluginConfig>,
    }
    TaskResources {
        cpu as "CPU": u64,
        memory as "MemoryMB": u64,
    }
    PluginConfig {
        id as "ID": String,
        kind as "Type": String,
    }
    Eval {
        id as "ID": String,
        namespace: String,
        job as "JobID": String,
        status: String,
        unplaced as "FailedTGAllocs": Map<Failure>,
        create_time: i64,
    }
    Failure {
        coalesced_failures: u32,
        constraint_filtered: Map<u32>,
        dimension_exhausted: Map<u32>,
    }
    /// A listing has the counts, and a single volume has the claims.
    Volume {
        id as "ID": String,
        namespace: String,
        plugin as "PluginID": String,
        topologies: List<Option<Topology>>,
        current_readers: u32,
        current_writers: u32,
        read_allocs: Map<IgnoredAny>,
        write_allocs: Map<IgnoredAny>,
        allocations: List<Alloc>,
    }
    Plugin {
        id as "ID": String,
        controller_required: bool,
        controllers_healthy: usize,
        controllers_expected: usize,
        nodes_healthy: usize,
        nodes_expected: usize,
    }
}

impl Token {
    /// With access control off, Nomad answers with a stand-in.
    pub fn sees_everything(&self) -> bool {
        self.kind == "management" || self.accessor == "acls-disabled"
    }
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }

    pub fn is_down(&self) -> bool {
        self.status == "down"
    }
}

impl Alloc {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.client_status, "complete" | "failed" | "lost")
    }
}

impl Volume {
    /// The IDs of the allocations that hold it, each with its record if that still exists.
    pub fn holders(&self) -> impl Iterator<Item = (&String, Option<&Alloc>)> {
        let ids = self.write_allocs.iter().chain(&self.read_allocs).flat_map(BTreeMap::keys);
        ids.map(|id| (id, self.allocations.iter().flatten().find(|alloc| alloc.id == *id)))
    }
}
