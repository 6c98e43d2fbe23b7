//! What is stored of hooks, automatic fences and standing rules.

use serde::{Deserialize, Serialize};

use crate::model::{Failing, FleetDrainId, Name, NamedNode, NodeId, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum HookPurpose {
    Gate,
    Step,
    Fence,
}

impl HookPurpose {
    pub fn spelling(self) -> &'static str {
        match self {
            Self::Gate => "gate",
            Self::Step => "step",
            Self::Fence => "fence",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HookOutcome {
    /// Such as "exit status 1". `None` for a success.
    pub failure: Option<String>,
    /// The end of what the hook printed.
    pub output: String,
}

impl HookOutcome {
    pub fn failed(why: impl Into<String>) -> Self {
        Self { failure: Some(why.into()), output: String::new() }
    }
}

/// The latest run of a hook for one node and one purpose.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookRun {
    pub node: NamedNode,
    pub purpose: HookPurpose,
    pub hook: Name,
    pub fleet_drain: Option<FleetDrainId>,
    pub ended_at: Timestamp,
    pub outcome: HookOutcome,
}

/// The latest attempt to power a node off. It is kept for as long as it counts toward the hourly limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FenceAttempt {
    pub node: NodeId,
    /// The epoch, if the hook has been held back from the start.
    pub began_at: Timestamp,
    pub is_running: bool,
    pub failing: Option<Failing>,
    /// How many nodes its datacenter had while most of them were silent. Otherwise 0.
    #[serde(default)]
    pub datacenter_size: usize,
}

/// A rule has run its hook for the node, and must not take the node again yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RuleMark {
    pub node: NodeId,
    pub rule: Name,
    pub ran_at: Timestamp,
    /// The node has been seen not to match the rule's selector since.
    pub has_stopped_matching: bool,
}
