//! A fleet drain: a drain of many nodes, a few at a time.
//!
//! Each node's own record says where it stands, so a step costs the same in a fleet drain of any size.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{BudgetBreach, DrainSpec, FleetDrainId, Index, NodeId, Timestamp, TokenId};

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
    pub status: FleetDrainStatus,
    /// The steps that have begun and are not reported, each with its runner. One may outlast its node.
    pub steps: BTreeMap<NodeId, u64>,
    /// How many nodes it began with.
    pub size: u32,
    pub by: Option<TokenId>,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub modify_index: Index,
}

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
    /// Its drain or its step failed. Resuming the fleet drain drains it again, before any other.
    Failed,
    Done,
    /// The fleet drain was cancelled first.
    Skipped,
}

impl FleetPhase {
    pub const ALL: [Self; 8] = [
        Self::Waiting,
        Self::Draining,
        Self::Empty,
        Self::InStep,
        Self::Returning,
        Self::Failed,
        Self::Done,
        Self::Skipped,
    ];
}
