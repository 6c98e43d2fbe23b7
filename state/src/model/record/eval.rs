//! An evaluation: a request to bring a job's allocations in line with the job.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::model::{DeploymentId, EvalId, Index, JobKey, JobKind, Name, NodeId, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Eval {
    pub id: EvalId,
    pub job: JobKey,
    pub revision: Index,
    pub kind: JobKind,
    pub priority: u32,
    pub trigger: Trigger,
    pub status: EvalStatus,
    /// The node that caused it. For a system job, only that node is looked at.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub previous: Option<EvalId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deployment: Option<DeploymentId>,
    /// The evaluation that waits for capacity for what this one could not place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<EvalId>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unplaced: Unplaced,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EvalStatus {
    Pending,
    Blocked,
    Complete,
    Canceled,
}

impl EvalStatus {
    pub fn is_open(self) -> bool {
        matches!(self, Self::Pending | Self::Blocked)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    JobRegister,
    JobDeregister,
    NodeUpdate,
    NodeDrain,
    AllocStop,
    AllocFailure,
    /// An allocation turned healthy while others still run an older version.
    Rollout,
    QueuedAllocs,
    DisconnectTimeout,
    Reconnect,
}

/// By group, the allocations that found no node.
pub type Unplaced = BTreeMap<Name, PlacementFailure>;

/// Why no node could take an allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacementFailure {
    #[serde(rename = "copies")]
    pub allocs: u32,
    /// Ready and eligible nodes, by datacenter of the job.
    pub available: BTreeMap<Name, u32>,
    /// Nodes ruled out, by the rule.
    pub filtered: BTreeMap<String, u32>,
    /// Nodes that are too full, by the resource.
    pub exhausted: BTreeMap<String, u32>,
    /// The nodes on which a system job's allocations found no capacity, unless those are many.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeId>,
}

impl fmt::Display for PlacementFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = |count: u32| if count == 1 { "1 node".to_owned() } else { format!("{count} nodes") };
        let filtered =
            self.filtered.iter().map(|(rule, count)| format!("`{rule}` rules out {}", nodes(*count)));
        let exhausted =
            self.exhausted.iter().map(|(what, count)| format!("too little {what} on {}", nodes(*count)));
        let causes: Vec<String> = filtered.chain(exhausted).collect();
        if causes.is_empty() {
            f.write_str("no node in the job's datacenters is ready and eligible")
        } else {
            f.write_str(&causes.join(", "))
        }
    }
}
