//! A real Nomad server's replies, as far as they are read here. Go sends `null` for what is empty.
//!
//! A field that is not known is ignored. A status that is not known never counts as healthy, stopped or ended.

use std::{
    collections::BTreeMap,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, de::IgnoredAny};
use unmoor_state::model::{JobKey, Labels, VolumeKey};

macro_rules! shapes {
    ($($(#[$doc:meta])* $name:ident { $($field:ident $(as $wire:literal)?: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub struct $name { $($(#[serde(rename = $wire)])? pub $field: $type,)* }
    )*};
}

const MANY_WRITERS: &str = "multi-node-multi-writer";

pub type Map<T> = Option<BTreeMap<String, T>>;
pub type List<T> = Option<Vec<T>>;

shapes! {
    Token {
        kind as "Type": String,
        accessor as "AccessorID": String,
        name: String,
        policies: List<String>,
        roles: List<Link>,
    }
    Link {
        id as "ID": String,
        name: String,
    }
    Role {
        policies: List<Link>,
    }
    Policy {
        rules as "RulesJSON": Option<Rules>,
    }
    Rules {
        namespaces: List<NamespaceRule>,
        node: Option<AreaRule>,
        plugin: Option<AreaRule>,
    }
    NamespaceRule {
        name: String,
        capabilities: List<String>,
    }
    AreaRule {
        policy: String,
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
        modify_index: u64,
        status_updated_at: i64,

        last_missed_heartbeat_index: u64,
        events: List<NodeEvent>,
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

    NodeEvent {
        message: String,
        create_index: u64,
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
        task_states: Map<TaskState>,
        previous_allocation: String,
        next_allocation: String,
        allocated_resources: Option<Allocated>,
        create_time: i64,
        modify_time: i64,
    }
    Transition {
        migrate: Option<bool>,
    }
    Verdict {
        healthy: Option<bool>,
        canary: bool,
    }
    TaskState {
        state: String,
        failed: bool,
        restarts: u64,
        started_at: Option<String>,
    }
    Deployment {
        id as "ID": String,
        status: String,
        task_groups: Map<DeploymentGroup>,
    }
    DeploymentGroup {
        desired_canaries: u32,
        promoted: bool,
        auto_promote: bool,
    }
    Plan {
        unplaced as "FailedTGAllocs": Map<Failure>,
        annotations: Option<Annotations>,
    }
    Annotations {
        preempted_allocs: List<IgnoredAny>,
    }
    /// A job in a listing or an event.
    JobStub {
        id as "ID": String,
        namespace: String,
        kind as "Type": String,
        stop: bool,
        job_modify_index: u64,
    }
    /// Newest first.
    JobVersions {
        versions: List<serde_json::Value>,
    }
    /// An allocation that is read alone has the version of the job that it runs.
    AllocWithJob {
        job: serde_json::Value,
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
        version: u64,
        job_modify_index: u64,
        meta: Option<Labels>,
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
        meta: Option<Labels>,
        migrate: Option<Migrate>,
        update: Option<Update>,
        scaling: Option<Scaling>,
        disconnect: Option<Disconnect>,
        prevent_reschedule_on_lost: bool,
        shutdown_delay: Option<u64>,
        volumes: Map<VolumeRequest>,
        tasks: List<Task>,
    }
    Migrate {
        max_parallel: u32,
        min_healthy_time: u64,
    }
    Update {
        max_parallel: u32,
        canary: u32,
    }
    Scaling {
        max: u32,
    }
    ScaleStatus {
        task_groups: Map<GroupScale>,
    }
    GroupScale {
        events: List<ScalingEvent>,
    }
    ScalingEvent {
        count: Option<u32>,
        create_index: u64,
        meta: serde_json::Value,
    }
    Disconnect {
        replace: Option<bool>,
    }
    VolumeRequest {
        sticky: bool,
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
        external_id as "ExternalID": String,
        schedulable: bool,
        access_mode: String,
        controller_required: bool,
        requested_capabilities: serde_json::Value,
        context: Option<Labels>,
        modify_index: u64,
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

/// Tells one silence of a node from the next.
#[derive(Clone, Copy, Debug, Default)]
pub struct Silence {
    /// Nomad moves this on at each heartbeat that a disconnected node misses, so it can change within one silence.
    pub status_updated_at: i64,
    /// This changes only when a silence begins. It is 0 in a listing, and from a Nomad that lacks it.
    pub began_at_index: u64,
}

impl Node {
    pub fn silence(&self) -> Silence {
        Silence {
            status_updated_at: self.status_updated_at,
            began_at_index: self.last_missed_heartbeat_index,
        }
    }

    /// Whether it has not been heard since it was seen in that silence.
    pub fn is_still_in(&self, silence: Silence) -> bool {
        if !self.is_silent() {
            return false;
        }
        let has_same_time = self.status_updated_at == silence.status_updated_at;
        if self.last_missed_heartbeat_index == 0 || silence.began_at_index == 0 {
            return has_same_time;
        }
        if self.last_missed_heartbeat_index != silence.began_at_index {
            return false;
        }
        // An agent that registers again moves the time too, and stays silent until its first heartbeat.
        has_same_time || self.has_just_missed_a_heartbeat()
    }

    /// Whether that was its latest change.
    fn has_just_missed_a_heartbeat(&self) -> bool {
        let Some(latest) = self.events.iter().flatten().last() else { return false };
        latest.create_index == self.modify_index && latest.message == "Node heartbeat missed"
    }

    /// Keeps the time of the last reading if this is the same silence, since the engine takes a new time for a new one.
    pub fn follow_on(&mut self, earlier: &Self) {
        if earlier.is_silent() && self.is_still_in(earlier.silence()) {
            self.status_updated_at = earlier.status_updated_at;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }

    pub fn is_down(&self) -> bool {
        self.status == "down"
    }

    pub fn is_disconnected(&self) -> bool {
        self.status == "disconnected"
    }

    /// Nomad has missed its heartbeat, whether or not it has given up its work.
    pub fn is_silent(&self) -> bool {
        self.is_down() || self.is_disconnected()
    }

    pub fn is_cordoned(&self) -> bool {
        self.scheduling_eligibility == "ineligible"
    }

    pub fn takes_work(&self) -> bool {
        self.is_ready() && !self.is_cordoned()
    }

    /// Whether Nomad's own drainer is at work on it.
    pub fn has_own_drain(&self) -> bool {
        self.drain || self.drain_strategy.is_some()
    }

    /// Whether it was read in full, and not from a listing.
    pub fn has_details(&self) -> bool {
        self.node_resources.is_some()
    }
}

impl Alloc {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.client_status, "complete" | "failed" | "lost")
    }

    pub fn is_told_to_stop(&self) -> bool {
        matches!(&*self.desired_status, "stop" | "evict")
    }

    /// It has been told to stop, or is about to be.
    pub fn is_stopping(&self) -> bool {
        self.is_told_to_stop() || self.desired_transition.migrate == Some(true)
    }

    pub fn job_key(&self) -> JobKey {
        JobKey::new(&self.namespace, &self.job)
    }

    /// When its last task started, by its node's clock. Go gives the year 1 for a task that has not.
    pub fn started_at(&self) -> Option<SystemTime> {
        let texts = self.task_states.iter().flatten().filter_map(|(_, task)| task.started_at.as_ref());
        let latest = texts.filter_map(|text| text.parse::<jiff::Timestamp>().ok()).max()?;
        let since_1970 = Duration::from_millis(latest.as_millisecond().try_into().ok()?);
        Some(SystemTime::UNIX_EPOCH + since_1970)
    }

    /// It runs beside the group's count until it is promoted.
    pub fn is_canary(&self) -> bool {
        self.deployment_status.as_ref().is_some_and(|verdict| verdict.canary)
    }

    /// The number in its name, as in `web.app[2]`.
    pub fn index(&self) -> Option<u32> {
        self.name.strip_suffix(']')?.rsplit_once('[')?.1.parse().ok()
    }

    /// Nomad gives its verdict once and never withdraws it, so the tasks' own states count too.
    pub fn health(&self) -> Option<bool> {
        let verdict = self.deployment_status.as_ref()?;
        if verdict.healthy == Some(false) {
            return Some(false);
        }
        if self.client_status != "running" || self.desired_status != "run" {
            return None;
        }
        // A canary need not get any traffic before its promotion.
        if verdict.canary {
            return None;
        }
        if self.task_states.iter().flatten().any(|(_, task)| task.is_interrupted()) {
            return None;
        }
        verdict.healthy
    }
}

impl TaskState {
    /// A task that runs before or after the others is pending or dead without any fault.
    fn is_interrupted(&self) -> bool {
        match &*self.state {
            "running" => false,
            "pending" => self.restarts > 0,
            "dead" => self.failed,
            _ => true,
        }
    }
}

impl Deployment {
    pub fn has_ended(&self) -> bool {
        matches!(&*self.status, "successful" | "failed" | "cancelled")
    }

    pub fn has_promoted(&self, group: &str) -> bool {
        self.task_groups.as_ref().and_then(|groups| groups.get(group)).is_some_and(|group| group.promoted)
    }

    /// Whether Nomad may stop an allocation for it at any moment, with no person's say.
    pub fn is_replacing_allocs(&self) -> bool {
        if self.has_ended() || self.status == "paused" {
            return false;
        }
        let awaits_a_person =
            |group: &DeploymentGroup| group.desired_canaries > 0 && !group.promoted && !group.auto_promote;
        !self.task_groups.iter().flatten().all(|(_, group)| awaits_a_person(group))
    }
}

impl JobStub {
    pub fn key(&self) -> JobKey {
        JobKey::new(&self.namespace, &self.id)
    }

    pub fn is_wanted_service(&self) -> bool {
        self.kind == "service" && !self.stop
    }
}

impl Group {
    /// How many of its allocations a drain may take away at once.
    pub fn max_parallel(&self) -> u32 {
        self.migrate.as_ref().map_or(1, |migrate| migrate.max_parallel)
    }

    pub fn volumes(&self) -> impl Iterator<Item = &VolumeRequest> {
        self.volumes.iter().flat_map(BTreeMap::values)
    }

    /// How many canaries each of its deployments starts.
    pub fn canaries(&self) -> u32 {
        self.update.as_ref().map_or(0, |update| update.canary)
    }

    pub fn runs_plugin(&self) -> bool {
        self.tasks.iter().flatten().any(|task| task.plugin.is_some())
    }

    /// Whether it runs the half of a storage plugin that unmounts volumes on its own node.
    pub fn runs_node_plugin(&self) -> bool {
        self.tasks
            .iter()
            .flatten()
            .filter_map(|task| task.plugin.as_ref())
            .any(|plugin| plugin.kind != "controller")
    }

    /// Whether Nomad holds the allocations of a lost node, and so their claims, until a person acts.
    pub fn is_never_replaced_when_lost(&self) -> bool {
        self.prevent_reschedule_on_lost
            || self.disconnect.as_ref().is_some_and(|it| it.replace == Some(false))
    }
}

impl VolumeRequest {
    pub fn is_csi(&self) -> bool {
        self.kind == "csi"
    }

    pub fn is_single_writer(&self) -> bool {
        self.is_csi() && !self.read_only && self.access_mode != MANY_WRITERS
    }

    /// The volume that the allocation with this index gets.
    pub fn source_for(&self, index: u32) -> String {
        if self.per_alloc { format!("{}[{index}]", self.source) } else { self.source.clone() }
    }
}

impl Volume {
    pub fn key(&self) -> VolumeKey {
        VolumeKey::new(&self.namespace, &self.id)
    }

    /// For a volume in a listing.
    pub fn is_claimed(&self) -> bool {
        self.current_readers > 0 || self.current_writers > 0
    }

    /// Whether this allocation writes to it, and no other may.
    pub fn is_written_only_by(&self, alloc: &str) -> bool {
        self.access_mode != MANY_WRITERS
            && self.write_allocs.as_ref().is_some_and(|it| it.contains_key(alloc))
    }

    /// Whether the allocation is its only writer, and its node has not itself reported the allocation's end.
    pub fn needs_fence_of(&self, alloc: &Alloc) -> bool {
        self.is_written_only_by(&alloc.id) && !matches!(&*alloc.client_status, "complete" | "failed")
    }

    /// The IDs of the allocations that hold it, each with its record if that still exists.
    pub fn holders(&self) -> impl Iterator<Item = (&String, Option<&Alloc>)> {
        let ids = self.write_allocs.iter().chain(&self.read_allocs).flat_map(BTreeMap::keys);
        ids.map(|id| (id, self.allocations.iter().flatten().find(|alloc| alloc.id == *id)))
    }
}
