//! The bodies of the node protocol, which the server and the agent share. `docs/node-protocol.md`
//! describes them. Unknown fields are ignored, so either side may be the newer one.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};
pub use unmoor_state::model::IdentityRefusal;
use unmoor_state::model::{AllocId, CallId, Capability, Index, Labels, PluginInstance, PluginKind, Probe};
use uuid::Uuid;

use crate::api::{StorageCall, VolumeMode};

pub const TOKEN_HEADER: &str = "x-nomad-token";
/// Carries the token that lets a node join, beside the node's own secret.
pub const JOIN_HEADER: &str = "x-unmoor-join-token";
/// Carries the `ID` of the agent's [`Session`] on every request.
pub const SESSION_HEADER: &str = "x-unmoor-session";
pub const INDEX_HEADER: &str = "x-nomad-index";
pub const NEXT_HEADER: &str = "x-nomad-nexttoken";

/// A duration that travels as a number of nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Nanos(i64);

impl Nanos {
    pub fn of(span: Duration) -> Self {
        Self(unmoor_state::model::nanos(span))
    }

    pub fn get(self) -> Duration {
        Duration::from_nanos(self.0.try_into().unwrap_or(0))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Registration {
    pub name: String,
    pub datacenter: String,
    #[serde(rename = "SecretID")]
    pub secret: String,
    pub node_class: String,
    pub attributes: Labels,
    pub meta: Labels,
    #[serde(rename = "CPU")]
    pub cpu: u64,
    #[serde(rename = "MemoryMB")]
    pub memory_mb: u64,
    #[serde(rename = "CSIPlugins")]
    pub plugins: Vec<PluginReport>,
    /// The cluster that this node last belonged to. Empty if it has never been told of one.
    #[serde(rename = "ClusterID", skip_serializing_if = "String::is_empty")]
    pub cluster_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<Session>,
    /// Why the node can take no new work, such as a full disk. Empty if it can.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub problem: String,
}

/// One run of an agent. Only one session at a time is a given node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Session {
    /// Random, and saved in the data directory before it is first sent.
    #[serde(rename = "ID")]
    pub id: Uuid,
    /// The earlier sessions of this data directory that the server may still hold, newest first.
    #[serde(default)]
    pub previous: Vec<Uuid>,
    /// Names this boot and this data directory. Two agents never run at once with the same value.
    #[serde(default)]
    pub instance: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct PluginReport {
    #[serde(rename = "ID")]
    pub id: String,
    pub r#type: String,
    pub healthy: bool,
    pub health_description: String,
    pub provider: String,
    pub version: String,
    pub controller_required: bool,
    pub capabilities: Vec<String>,
    #[serde(rename = "ExternalNodeID")]
    pub external_node_id: String,
    pub max_volumes: u64,
    pub topology: Labels,
    #[serde(rename = "AllocID")]
    pub alloc_id: Option<AllocId>,
}

pub fn plugin_kind(spelling: &str) -> Option<PluginKind> {
    crate::text::named(&PluginKind::SPELLINGS, spelling)
}

impl PluginReport {
    #[cfg(feature = "cli")]
    pub fn of(instance: &PluginInstance) -> Self {
        Self {
            id: instance.id.to_string(),
            r#type: instance.kind.spelling().into(),
            healthy: instance.healthy,
            health_description: instance.description.clone(),
            provider: instance.provider.clone(),
            version: instance.version.clone(),
            controller_required: instance.controller_required,
            capabilities: instance
                .capabilities
                .iter()
                .map(|capability| capability.spelling().into())
                .collect(),
            external_node_id: instance.external_node.clone(),
            max_volumes: instance.max_volumes,
            topology: instance.topology.clone(),
            alloc_id: instance.alloc,
        }
    }

    /// `None` if its type is unknown.
    pub fn instance(self) -> Option<PluginInstance> {
        Some(PluginInstance {
            id: self.id.into(),
            kind: plugin_kind(&self.r#type)?,
            healthy: self.healthy,
            description: self.health_description,
            provider: self.provider,
            version: self.version,
            controller_required: self.controller_required,
            capabilities: Capability::named(&self.capabilities),
            external_node: self.external_node_id,
            max_volumes: self.max_volumes,
            topology: self.topology,
            alloc: self.alloc_id,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct ClaimRequest {
    #[serde(rename = "AllocID")]
    pub alloc_id: AllocId,
    #[serde(rename = "VolumeID")]
    pub volume_id: String,
}

/// What a node needs to mount a volume that it has been granted. It holds secrets, so it has no `Debug`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Grant {
    #[serde(rename = "PluginID")]
    pub plugin_id: String,
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    pub mode: VolumeMode,
    pub read_only: bool,
    #[serde(rename = "FSType")]
    pub fs_type: String,
    pub mount_flags: Vec<String>,
    pub secrets: Labels,
    pub context: Labels,
    pub publish_context: Labels,
    /// A mount of the volume from another epoch is stale, and must go first.
    pub epoch: Index,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct DispatchedCall {
    #[serde(rename = "ID")]
    pub id: CallId,
    #[serde(default)]
    pub term: u64,
    /// How long the server held the poll. `Timeout` counts from that long after the poll was sent.
    #[serde(default)]
    pub held: Nanos,
    #[serde(flatten)]
    pub call: StorageCall,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HeartbeatReply {
    #[serde(rename = "HeartbeatTTL")]
    pub heartbeat_ttl: Nanos,
    /// `initializing` asks the node to report all its allocations.
    #[serde(default)]
    pub status: String,
    /// Calls of an older term are to be dropped.
    #[serde(default)]
    pub term: u64,
    /// Empty while the cluster has no ID, as during an upgrade from 0.2.
    #[serde(default, rename = "ClusterID")]
    pub cluster_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Assignment {
    #[serde(rename = "ID")]
    pub id: AllocId,
    #[serde(rename = "JobID")]
    pub job_id: String,
    /// Anything but `run` means stop.
    pub desired_status: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<String>,
    #[serde(default)]
    pub volumes: Vec<VolumeAssignment>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub no_shutdown_delay: bool,
    /// Left out once the allocation should stop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spec: Option<AllocSpec>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeAssignment {
    #[serde(rename = "ID")]
    pub id: String,
    /// What the job calls it.
    #[serde(default, rename = "Name")]
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct MountRule {
    /// The `Name` of one of the allocation's volumes.
    pub volume: String,
    pub destination: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct PluginRule {
    #[serde(rename = "ID")]
    pub id: String,
    pub r#type: String,
    pub health_timeout: Nanos,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct AllocSpec {
    pub name: String,
    pub namespace: String,
    pub job_name: String,
    pub task_group: String,
    pub index: u32,
    /// An allocation on this same node that must end before this one starts.
    pub after: Option<AllocId>,
    /// A task that exits with 0 is done. Otherwise any exit is a failure.
    pub runs_to_completion: bool,
    /// Missing for work whose health is not judged.
    pub health: Option<HealthRule>,
    /// The allocation is healthy only while this passes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<ProbeRule>,
    pub shutdown_delay: Nanos,
    pub stop_on_client_after: Option<Nanos>,
    pub tasks: Vec<TaskSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct HealthRule {
    pub min_healthy_time: Nanos,
    pub healthy_deadline: Nanos,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct ProbeRule {
    /// With its `${…}` references as the job has them.
    #[serde(rename = "URL")]
    pub url: String,
    pub interval: Nanos,
    pub timeout: Nanos,
    pub failures: u32,
}

impl From<Probe> for ProbeRule {
    fn from(Probe { url, interval, timeout, failures }: Probe) -> Self {
        Self { url, interval: Nanos::of(interval), timeout: Nanos::of(timeout), failures }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskSpec {
    pub name: String,
    pub command: String,
    pub args: Vec<String>,
    pub work_dir: Option<String>,
    pub env: Labels,
    /// The job's, the group's and the task's, merged.
    pub meta: Labels,
    #[serde(rename = "CPU")]
    pub cpu: u64,
    #[serde(rename = "MemoryMB")]
    pub memory_mb: u64,
    pub leader: bool,
    pub restart: RestartRule,
    pub kill_signal: String,
    pub kill_timeout: Nanos,
    pub shutdown_delay: Nanos,
    /// Missing if output is discarded.
    pub logs: Option<LogRule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volume_mounts: Vec<MountRule>,
    #[serde(rename = "CSIPlugin", skip_serializing_if = "Option::is_none")]
    pub plugin: Option<PluginRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RestartRule {
    pub attempts: u32,
    pub interval: Nanos,
    pub delay: Nanos,
    pub fail_when_spent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct LogRule {
    pub max_files: u32,
    pub max_file_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AllocReport {
    #[serde(rename = "ID")]
    pub id: AllocId,
    pub client_status: ReportedStatus,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub healthy: Option<bool>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task_states: Option<BTreeMap<String, TaskReport>>,
    /// Rises with every report, across restarts too. The server drops a report that comes after a newer one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReportedStatus {
    Pending,
    Running,
    Complete,
    Failed,
    /// The node stopped it for being out of contact.
    Lost,
}

/// Times are nanoseconds since the Unix epoch.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaskReport {
    pub state: TaskStatus,
    pub failed: bool,
    pub restarts: u32,
    pub start_time: Option<i64>,
    pub finish_time: Option<i64>,
    pub events: Vec<EventReport>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TaskStatus {
    #[default]
    Pending,
    Running,
    Dead,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct EventReport {
    pub r#type: String,
    pub time: i64,
    pub display_message: String,
}
