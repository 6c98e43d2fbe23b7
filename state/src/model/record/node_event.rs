//! What has happened to a node.

use serde::{Deserialize, Serialize};

use crate::model::{Index, Timestamp};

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
