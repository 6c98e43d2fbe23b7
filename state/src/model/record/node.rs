//! A machine, and its drain.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::model::{
    FleetMember, FleetPhase, HostNode, Index, JobKey, Labels, Name, NodeId, PluginInstance, Resources,
    SessionId, Timestamp, TokenId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub secret: SecretHash,
    /// The run of an agent that is this node. Agents need not have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Arc<AgentSession>>,
    pub profile: Arc<Profile>,
    pub status: NodeStatus,
    pub status_since: Timestamp,
    /// When the brake caught this node. Set only while it is disconnected.
    pub braked_at: Option<Timestamp>,
    /// An operator declared the machine powered off, and it has not connected since.
    pub fenced: bool,
    pub eligible: bool,
    pub drain: Option<Drain>,
    pub last_drain: Option<LastDrain>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "turn")]
    pub fleet_member: Option<FleetMember>,
    /// Set in attached mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostNode>,
    pub events: Vec<NodeEvent>,
    pub create_index: Index,
    pub modify_index: Index,
}

impl Node {
    /// Whether new work may be placed here. A draining node is never eligible.
    pub fn takes_work(&self) -> bool {
        self.status == NodeStatus::Ready && self.eligible && self.profile.problem.is_empty()
    }

    /// The forgotten allocations that the node is still stopping, in its own words. A down node has none.
    pub fn unlisted_work(&self) -> Option<&str> {
        if self.status == NodeStatus::Down {
            return None;
        }
        self.profile.attributes.get(Profile::UNLISTED).map(String::as_str)
    }

    /// A fleet drain is going to drain it, so it gets work only if no other node has capacity.
    pub fn is_to_be_drained(&self) -> bool {
        self.fleet_member.is_some_and(|member| member.phase == FleetPhase::Waiting)
    }

    /// Its last drain was complete, and it has taken no work since.
    pub fn is_drained(&self) -> bool {
        let last = self.last_drain.as_ref().filter(|last| last.status == DrainStatus::Complete);
        last.is_some_and(|last| !last.is_spent) && !self.eligible
    }

    /// It has taken itself out of service, and no operator has had a say since.
    pub fn has_drained_itself(&self) -> bool {
        self.last_drain.as_ref().is_some_and(|last| last.meta.contains_key(LastDrain::OWN) && !last.is_spent)
    }

    pub(crate) fn disown_drain(&mut self) {
        if let Some(last) = &mut self.last_drain {
            last.meta.remove(LastDrain::OWN);
        }
    }

    /// Records a decision on whether the node takes work. In attached mode, the host is then asked to follow it.
    pub(crate) fn decide_eligibility(&mut self, eligible: bool) {
        if let Some(host) = &mut self.host {
            host.is_eligibility_pending |= self.eligible != eligible;
        }
        self.eligible = eligible;
    }

    pub(crate) fn set_status(&mut self, status: NodeStatus, now: Timestamp) {
        if self.status != status {
            self.status = status;
            self.status_since = now;
        }
    }
}

/// One run of an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentSession {
    pub id: SessionId,
    /// Names the boot and the data directory. Two agents never run at once with the same value. It may be empty.
    pub instance: String,
    /// It comes from a snapshot, so the agent may have restarted any number of times since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_restored: bool,
}

/// What a node says about itself when it registers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub name: Name,
    pub datacenter: Name,
    pub class: String,
    pub attributes: Labels,
    pub meta: Labels,
    pub capacity: Resources,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plugins: Vec<PluginInstance>,
    /// Why the node can take no new work, such as a full disk. Empty if it can.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub problem: String,
}

impl Profile {
    /// A node with this attribute takes only the work of the namespace that it names.
    pub const ONLY_NAMESPACE: &str = "unmoor.only_namespace";

    /// The node sets this attribute while it has a process or a mount of an allocation that the server has forgotten.
    pub const UNLISTED: &str = "unique.unmoor.unlisted";

    pub fn node_plugin(&self, id: &str) -> Option<&PluginInstance> {
        self.plugins.iter().find(|plugin| &*plugin.id == id && plugin.kind.mounts())
    }

    pub fn controller(&self, id: &str) -> Option<&PluginInstance> {
        self.plugins.iter().find(|plugin| &*plugin.id == id && plugin.kind.controls())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeStatus {
    /// Connected again after a disconnect, but it has not yet reported its allocations.
    Initializing,
    Ready,
    /// Silent, with work that is still given time: a `lost_after` window, or the brake.
    Disconnected,
    Down,
}

impl NodeStatus {
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Initializing | Self::Ready)
    }
}

/// The SHA-256 of a secret. The secret itself is never stored.
#[derive(Clone, Copy, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SecretHash([u8; 32]);

impl SecretHash {
    /// No known secret has this hash.
    pub const NONE: Self = Self([0; 32]);

    pub fn of(secret: &str) -> Self {
        Self(Sha256::digest(secret).into())
    }

    /// Where to look for it. The time that a search takes tells only of this part of the hash.
    pub(crate) fn bucket(&self) -> [u8; 4] {
        [self.0[0], self.0[1], self.0[2], self.0[3]]
    }
}

impl PartialEq for SecretHash {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for SecretHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretHash(..)")
    }
}

/// What an operator asks of a drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DrainSpec {
    pub deadline: Deadline,
    pub ignore_system_jobs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Deadline {
    Never,
    After(Duration),
    /// Stop all work now, ignoring availability budgets.
    Now,
}

impl Deadline {
    pub fn reached_from(self, now: Timestamp) -> Option<Timestamp> {
        match self {
            Self::Never => None,
            Self::After(span) => Some(now + span),
            Self::Now => Some(now),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub spec: DrainSpec,
    pub started_at: Timestamp,
    /// From when work is stopped whatever the budgets say.
    pub force_at: Option<Timestamp>,
    pub stage: Stage,
    /// When this stage began or last told work to stop.
    pub stage_since: Timestamp,
    /// It is part of a fleet drain, which pauses rather than let the deadline take a service below its floor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_budgets: bool,
}

impl Drain {
    /// The deadline came and would have broken a budget, so the drain goes on without one.
    pub fn is_deadline_suspended(&self) -> bool {
        self.force_at.is_none() && self.spec.deadline != Deadline::Never
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.force_at.is_some_and(|at| at <= now)
    }

    /// Whether it goes as far as a drain with that spec would from `now`, and gets there no later.
    pub fn outdoes(&self, spec: DrainSpec, now: Timestamp) -> bool {
        let is_sooner =
            self.force_at.is_some_and(|at| spec.deadline.reached_from(now).is_none_or(|other| at <= other));
        is_sooner && (spec.ignore_system_jobs || !self.spec.ignore_system_jobs)
    }

    /// The stages that this drain goes through, in order.
    pub fn stages(&self) -> &'static [Stage] {
        const ALL: [Stage; 5] =
            [Stage::Work, Stage::WorkClaims, Stage::System, Stage::SystemClaims, Stage::Plugins];
        if self.spec.ignore_system_jobs { &ALL[..2] } else { &ALL }
    }
}

/// A drain empties a node in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    /// Service and batch jobs.
    Work,
    WorkClaims,
    /// System and sysbatch jobs.
    System,
    SystemClaims,
    /// Storage plugins, of any type of job.
    Plugins,
}

impl Stage {
    /// The stage that waits for the claims of this one's work.
    pub fn of_claims(self) -> Self {
        if self == Self::Work { Self::WorkClaims } else { Self::SystemClaims }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Work => "service and batch work",
            Self::System => "system jobs",
            Self::WorkClaims => "volume claims",
            Self::SystemClaims => "system jobs' volume claims",
            Self::Plugins => "storage plugins",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LastDrain {
    pub status: DrainStatus,
    pub started_at: Timestamp,
    pub updated_at: Timestamp,
    pub meta: Labels,
    /// The token that last changed it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub by: Option<TokenId>,
    /// The node has been eligible since, so it may have work again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_spent: bool,
    /// The first few services that its deadline took below their floor.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overridden_budgets: Vec<BudgetBreach>,
}

/// A service that a deadline leaves with too few healthy allocations.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BudgetBreach {
    pub job: JobKey,
    /// Empty in attached mode, where the job stands for one of the host's groups.
    pub group: Name,
    pub healthy: u32,
    pub floor: u32,
}

impl BudgetBreach {
    const MOST_RECORDED: usize = 20;

    /// Adds it to a short list that keeps the lowest count of each group.
    pub(crate) fn record_in(&self, list: &mut Vec<Self>) {
        if let Some(same) = list.iter_mut().find(|it| it.job == self.job && it.group == self.group) {
            same.healthy = same.healthy.min(self.healthy);
        } else if list.len() < Self::MOST_RECORDED {
            list.push(self.clone());
        }
    }
}

impl fmt::Display for BudgetBreach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, group, healthy, floor } = self;
        let separator = if group.is_empty() { "" } else { "." };
        write!(f, "{job}{separator}{group} to {healthy} healthy, below its floor of {floor}")
    }
}

impl LastDrain {
    /// In the meta of a drain that a node in service began by itself.
    pub const OWN: &str = "self_drain";
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DrainStatus {
    Draining,
    Complete,
    Canceled,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeEvent {
    pub at: Timestamp,
    pub index: Index,
    pub what: NodeEventKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NodeEventKind {
    Registered,
    Reregistered,
    MarkedEligible,
    MarkedIneligible,
    DrainSet,
    DrainUpdated,
    DrainDisabled,
    DrainComplete {
        deadline_reached: bool,
    },
    /// The drain ran out of time. `left` names the first few of the `count` things that remained.
    DrainGaveUp {
        left: Vec<String>,
        count: usize,
    },
    HeartbeatMissed {
        braked: bool,
    },
    BrakeLifted,
    #[serde(rename = "HeardAgain")]
    Reconnected,
    Fenced {
        reason: String,
    },
    /// An operator overrode the rules for a claim here.
    ClaimOverridden {
        what: String,
        by: String,
        reason: String,
    },
}
