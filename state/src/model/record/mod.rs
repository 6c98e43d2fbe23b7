//! What is stored. Field and variant names are the stored format: add with `#[serde(default)]`,
//! never remove, and rename only with `#[serde(rename)]`.

mod access;
mod alloc;
mod answer;
mod attachment;
mod bytes;
mod cluster;
mod constraint;
mod deployment;
mod drain;
mod eval;
mod fleet_drain;
mod history;
mod host;
mod intent;
mod interner;
mod job;
mod maintenance;
mod node;
mod node_event;
mod plugin;
mod policy;
mod probe;
mod probe_url;
mod share;
mod stored_alloc;
mod validate;
mod validate_storage;
mod version;
mod volume;

use std::{collections::BTreeMap, sync::Arc};

pub use access::{ANONYMOUS, Area, Grants, Level, Policy, Token, TokenKind};
pub use alloc::{
    Alloc, AllocTemplate, Attempt, ClientStatus, Desired, Membership, Observed, ReplacementHold, StopReason,
    TaskEvent, TaskPhase, TaskState, TaskStates, Unknown,
};
pub use answer::{Answer, Code};
pub use attachment::{
    AttachedNode, Attachment, AttachmentKey, CallKind, Claim, ClaimPhase, Failure, NodeLoss,
    OperatorOverride, PendingCall, PublishState,
};
pub use bytes::RecordChange;
pub use cluster::ClusterInfo;
pub use constraint::{Constraint, Operator};
pub use deployment::{Deployment, DeploymentStatus, FailureCause, GroupProgress};
pub use drain::{BudgetBreach, Deadline, Drain, DrainSpec, DrainStatus, LastDrain, Stage};
pub use eval::{Eval, EvalStatus, PlacementFailure, Trigger, Unplaced};
pub use fleet_drain::{
    BootId, CurrentDomain, FailureDomain, FleetDrain, FleetDrainStatus, FleetMember, FleetOptions, FleetPhase,
};
pub use history::{AuditInfo, Failing, HistoryEntry, HistoryEvent, NamedNode, Outbox, StuckKind};
pub use host::{HostAlloc, HostClaim, HostFeed, HostLiveness, HostNode, HostPhase, Presence, Standing};
pub use intent::{
    Contradiction, HostAnswer, HostCall, HostCallKind, Intent, IntentKey, IntentKind, IntentStatus, Progress,
    Removal, RemovalCause, RemovalMethod, Target,
};
pub use interner::Interner;
pub use job::{Group, Groups, Job, JobKind, JobSpec, Logs, Rollout, Source, Task};
pub use maintenance::{FenceAttempt, HookOutcome, HookPurpose, HookRun, RuleMark};
pub use node::{AgentSession, Node, NodeStatus, Profile, SecretHash};
pub use node_event::{NodeEvent, NodeEventKind};
pub use plugin::{Capability, Plugin, PluginInstance, PluginKind, PluginTask};
pub use policy::{DelayFunction, Disconnect, Pace, Reconcile, Reschedule, Restart};
pub use probe::Probe;
pub use probe_url::{ProbeTarget, ProbeUrl, ProbeUrlError};
use serde::{Deserialize, Serialize};
pub(crate) use share::Share;
pub(crate) use validate::Checker;
pub use validate::limits;
pub use volume::{
    Access, AttachmentMode, Hidden, Modes, MountOptions, Provisioning, Volume, VolumeEvent, VolumeKey,
    VolumeMount, VolumeRequest, VolumeSpec, scrub,
};

use crate::model::{
    AllocId, DeploymentId, EvalId, FleetDrainId, Index, JobKey, Name, NodeId, Timestamp, TokenId,
};

/// Free-form keys and values: meta, attributes, environment.
pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Namespace {
    pub name: Name,
    pub description: String,
    pub meta: Labels,
    pub create_index: Index,
    pub modify_index: Index,
}

/// CPU in MHz and memory in MiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Resources {
    pub cpu: u64,
    pub memory_mb: u64,
}

impl Resources {
    pub fn plus(self, other: Self) -> Self {
        Self {
            cpu: self.cpu.saturating_add(other.cpu),
            memory_mb: self.memory_mb.saturating_add(other.memory_mb),
        }
    }

    pub fn minus(self, other: Self) -> Self {
        Self {
            cpu: self.cpu.saturating_sub(other.cpu),
            memory_mb: self.memory_mb.saturating_sub(other.memory_mb),
        }
    }
}

/// One stored record of any kind.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Namespace(Arc<Namespace>),
    Node(Arc<Node>),
    Job(Arc<Job>),
    /// A superseded or purged version of a job, which allocations may still run.
    JobVersion(Arc<Job>),
    Alloc(Arc<Alloc>),
    Eval(Arc<Eval>),
    Plugin(Arc<Plugin>),
    Volume(Arc<Volume>),
    Attachment(Arc<Attachment>),
    Deployment(Arc<Deployment>),
    Policy(Arc<Policy>),
    Token(Arc<Token>),
    #[serde(rename = "Roll")]
    FleetDrain(Arc<FleetDrain>),
    /// The index at which the first management token was made.
    Bootstrap(Index),
    Cluster(ClusterInfo),
    HostFeed(HostFeed),
    Intent(Arc<Intent>),
    History(Arc<HistoryEntry>),
    Outbox(Arc<Outbox>),
    HookRun(Arc<HookRun>),
    FenceAttempt(Arc<FenceAttempt>),
    RuleMark(Arc<RuleMark>),
}

/// Where a [`Record`] is stored.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    Namespace(Name),
    Node(NodeId),
    Job(JobKey),
    JobVersion(JobKey, Index),
    Alloc(AllocId),
    Eval(EvalId),
    Plugin(Name),
    Volume(VolumeKey),
    Attachment(AttachmentKey),
    Deployment(DeploymentId),
    Policy(Name),
    Token(TokenId),
    #[serde(rename = "Roll")]
    FleetDrain(FleetDrainId),
    Bootstrap,
    Cluster,
    HostFeed,
    Intent(IntentKey),
    History(u64),
    Outbox,
    HookRun(NodeId, HookPurpose),
    FenceAttempt(NodeId),
    /// With the rule's name.
    RuleMark(NodeId, Name),
}

impl Record {
    /// The oldest stored format whose readers make the right thing of it.
    pub fn format(&self) -> u64 {
        match self {
            Self::Cluster(_)
            | Self::HostFeed(_)
            | Self::Intent(_)
            | Self::History(_)
            | Self::Outbox(_)
            | Self::HookRun(_)
            | Self::FenceAttempt(_)
            | Self::RuleMark(_) => 3,
            Self::FleetDrain(fleet_drain) if !fleet_drain.options.are_default() => 3,
            Self::Job(job) | Self::JobVersion(job) if job.spec.has_probe() => 3,
            Self::FleetDrain(_) => 2,
            Self::Alloc(alloc) if alloc.tier > 0 || alloc.desired.membership == Membership::Outgoing => 2,
            Self::Job(job) | Self::JobVersion(job) if job.spec.has_drain_settings() => 2,
            _ => 1,
        }
    }

    /// The index and the time of its last write, for the kinds of record that say.
    pub fn last_write(&self) -> Option<(Index, Timestamp)> {
        match self {
            Self::Node(node) => node.events.last().map(|event| (event.index, event.at)),
            Self::Alloc(alloc) => Some((alloc.modify_index, alloc.modified_at)),
            Self::Eval(eval) => Some((eval.modify_index, eval.modified_at)),
            Self::Deployment(deployment) => Some((deployment.modify_index, deployment.modified_at)),
            Self::Volume(volume) => Some((volume.modify_index, volume.modified_at)),
            Self::FleetDrain(fleet_drain) => Some((fleet_drain.modify_index, fleet_drain.modified_at)),
            Self::Token(token) => Some((token.create_index, token.created_at)),
            _ => None,
        }
    }

    pub fn key(&self) -> Key {
        match self {
            Self::Namespace(namespace) => Key::Namespace(namespace.name.clone()),
            Self::Node(node) => Key::Node(node.id),
            Self::Job(job) => Key::Job(job.key.clone()),
            Self::JobVersion(job) => Key::JobVersion(job.key.clone(), job.revision),
            Self::Alloc(alloc) => Key::Alloc(alloc.id),
            Self::Eval(eval) => Key::Eval(eval.id),
            Self::Plugin(plugin) => Key::Plugin(plugin.id.clone()),
            Self::Volume(volume) => Key::Volume(volume.key.clone()),
            Self::Attachment(attachment) => Key::Attachment(attachment.key()),
            Self::Deployment(deployment) => Key::Deployment(deployment.id),
            Self::Policy(policy) => Key::Policy(policy.name.clone()),
            Self::Token(token) => Key::Token(token.accessor),
            Self::FleetDrain(fleet_drain) => Key::FleetDrain(fleet_drain.id),
            Self::Bootstrap(_) => Key::Bootstrap,
            Self::Cluster(_) => Key::Cluster,
            Self::HostFeed(_) => Key::HostFeed,
            Self::Intent(intent) => Key::Intent(intent.key()),
            Self::History(entry) => Key::History(entry.sequence),
            Self::Outbox(_) => Key::Outbox,
            Self::HookRun(run) => Key::HookRun(run.node.id, run.purpose),
            Self::FenceAttempt(attempt) => Key::FenceAttempt(attempt.node),
            Self::RuleMark(mark) => Key::RuleMark(mark.node, mark.rule.clone()),
        }
    }
}
