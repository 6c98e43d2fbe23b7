//! A fleet drain: a drain of many nodes, a few at a time.
//!
//! Each node's own record says where it stands, so a step costs the same in a fleet drain of any size.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{
    AuditInfo, BudgetBreach, DrainSpec, Failing, FleetDrainId, Index, Name, NodeId, Timestamp, TokenId,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetDrain {
    pub id: FleetDrainId,
    /// What was selected, in the operator's words.
    pub title: String,
    pub spec: DrainSpec,
    /// How many nodes may be out at once.
    pub max_nodes: u32,
    /// Each empty node stays out until the operator's step is done, and then goes back into service.
    pub has_step: bool,
    /// The operator has asked that deadlines stop work even if that takes a service below its floor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overrides_budgets: bool,
    /// The first few services that they did take below it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub overridden_budgets: Vec<BudgetBreach>,
    #[serde(default, skip_serializing_if = "FleetOptions::are_default")]
    pub options: FleetOptions,
    pub status: FleetDrainStatus,
    /// The failure domain of the node that began last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub current_domain: Option<CurrentDomain>,
    /// Set from a failure of the gate until its next success.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub closed_gate: Option<Failing>,
    /// It is a rule's, was cancelled, and keeps that rule from starting another until it is resumed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub holds_rule: bool,
    /// The steps that have begun and are not reported, each with its runner. One may outlast its node.
    pub steps: BTreeMap<NodeId, u64>,
    /// How many nodes it began with.
    pub size: u32,
    pub by: Option<TokenId>,
    /// Who started it and why, for the history of each of its nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started_by: Option<AuditInfo>,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub modify_index: Index,
}

/// What lets a fleet drain run with nobody watching. Each name is that of a table in the server's configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct FleetOptions {
    /// The server runs it as each node's step.
    pub hook: Option<Name>,
    /// The hook that must succeed before each node begins.
    pub gate: Option<Name>,
    pub window: Option<Name>,
    /// The standing rule that has started it.
    pub rule: Option<Name>,
    /// The key whose values are the failure domains, such as `meta.rack`.
    pub by: Option<String>,
    /// With `by`, the share of each domain that may be out at once.
    pub max_percent: Option<u8>,
    /// How long a node still counts as out once it is back.
    pub soak: Duration,
    /// A node is back only once it reports another boot.
    pub expects_reboot: bool,
}

impl FleetOptions {
    pub fn are_default(&self) -> bool {
        *self == Self::default()
    }

    /// Whether a node may begin only on a server that has the configuration for it.
    pub fn needs_admission(&self) -> bool {
        self.hook.is_some() || self.gate.is_some() || self.window.is_some() || self.rule.is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FailureDomain {
    /// Its place in the fleet drain's order.
    pub rank: u32,
    /// How many of its nodes may be out at once.
    pub max_nodes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CurrentDomain {
    pub domain: FailureDomain,
    /// Such as the rack's name.
    pub value: String,
}

/// A hash of the ID that a machine's kernel draws at each start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct BootId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FleetDrainStatus {
    Running,
    /// No further drain or step begins, for this reason.
    Paused(String),
    Complete,
    Canceled,
}

impl FleetDrainStatus {
    pub fn is_open(&self) -> bool {
        matches!(self, Self::Running | Self::Paused(_))
    }
}

/// A node's part in its latest fleet drain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FleetMember {
    #[serde(rename = "roll")]
    pub fleet_drain: FleetDrainId,
    pub phase: FleetPhase,
    /// It was a fleet drain that took it out of service. One that an operator had taken out is not put back.
    pub was_eligible: bool,
    /// When its phase began.
    #[serde(default)]
    pub since: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub domain: Option<FailureDomain>,
    /// Set if its step must reboot it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_before_step: Option<BootId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FleetPhase {
    Waiting,
    Draining,
    /// It awaits the operator's step.
    Empty,
    InStep,
    /// Its step is done, and it is not yet ready for work.
    Returning,
    /// It is back in service, and still counts as out.
    Soaking,
    /// Its drain or its step failed. Resuming the fleet drain drains it again, before any other.
    Failed,
    Done,
    /// The fleet drain was cancelled first.
    Skipped,
}

impl FleetPhase {
    pub const ALL: [Self; 9] = [
        Self::Waiting,
        Self::Draining,
        Self::Empty,
        Self::InStep,
        Self::Returning,
        Self::Soaking,
        Self::Failed,
        Self::Done,
        Self::Skipped,
    ];
}

impl FleetPhase {
    /// All but `Waiting`.
    pub const BEGUN: [Self; 7] =
        [Self::Draining, Self::Empty, Self::InStep, Self::Returning, Self::Soaking, Self::Failed, Self::Done];
}
