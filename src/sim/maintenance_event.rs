//! What hooks, machines, the webhook and a reader of the history saw of the server's unattended work.

use std::fmt;

use unmoor_state::model::{FleetDrainId, HookPurpose};

use super::{
    event::{Event, NodeNo},
    scenario::{RollTerms, RuleNo},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MaintenanceEvent {
    /// It follows the node's `Joined`. The datacenter is a number that its nodes share.
    Racked {
        node: NodeNo,
        datacenter: usize,
        rack: usize,
    },
    LabelRaised {
        node: NodeNo,
        rule: RuleNo,
    },
    LabelCleared(NodeNo),
    /// The machine is up again, with a new boot ID.
    Rebooted(NodeNo),
    HookBegan {
        purpose: HookPurpose,
        roll: Option<FleetDrainId>,
        node: NodeNo,
    },
    HookEnded {
        purpose: HookPurpose,
        roll: Option<FleetDrainId>,
        node: NodeNo,
        how: HookEnd,
    },
    /// The webhook has taken that entry of the history.
    Notified {
        entry: u64,
    },

    RollStarted {
        roll: FleetDrainId,
        terms: RollTerms,
    },
    RollPaused(FleetDrainId),
    RollResumed(FleetDrainId),
    RollComplete(FleetDrainId),
    /// The roll has begun to drain the node.
    NodeBegan {
        roll: FleetDrainId,
        node: NodeNo,
    },
    /// The history says that the node's step has succeeded.
    StepStored {
        roll: FleetDrainId,
        node: NodeNo,
    },
    StepSkipped {
        roll: FleetDrainId,
        node: NodeNo,
    },
    /// The roll has made the node eligible again.
    NodeBack {
        roll: FleetDrainId,
        node: NodeNo,
    },
    DeclaredOffByHook(NodeNo),
    Braked {
        node: NodeNo,
        is_held: bool,
    },
    /// The server has deleted its record of the node.
    Collected(NodeNo),
    /// The history has a new entry of which the webhook must be told.
    Notable {
        entry: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookEnd {
    Succeeded,
    Failed,
    TimedOut,
    /// The server was killed.
    CutOff,
}

impl From<MaintenanceEvent> for Event {
    fn from(event: MaintenanceEvent) -> Self {
        Self::Maintenance(event)
    }
}

impl MaintenanceEvent {
    pub fn node(&self) -> Option<NodeNo> {
        match *self {
            Self::Racked { node, .. } | Self::LabelRaised { node, .. } | Self::Braked { node, .. } => {
                Some(node)
            }
            Self::HookBegan { node, .. } | Self::HookEnded { node, .. } => Some(node),
            Self::NodeBegan { node, .. } | Self::NodeBack { node, .. } => Some(node),
            Self::StepStored { node, .. } | Self::StepSkipped { node, .. } => Some(node),
            Self::LabelCleared(node) | Self::Rebooted(node) => Some(node),
            Self::DeclaredOffByHook(node) | Self::Collected(node) => Some(node),
            Self::RollStarted { .. } | Self::RollPaused(_) | Self::RollResumed(_) | Self::RollComplete(_) => {
                None
            }
            Self::Notable { .. } | Self::Notified { .. } => None,
        }
    }
}

impl fmt::Display for MaintenanceEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Racked { rack, .. } => write!(f, "is in rack {rack}"),
            Self::LabelRaised { rule, .. } => write!(f, "raised the label of rule {rule}"),
            Self::LabelCleared(_) => write!(f, "cleared its label"),
            Self::Rebooted(_) => write!(f, "has rebooted"),
            Self::HookBegan { purpose, .. } => write!(f, "had its {} hook begin", purpose.spelling()),
            Self::HookEnded { purpose, how, .. } => {
                write!(f, "had its {} hook end ({how:?})", purpose.spelling())
            }
            Self::Notified { entry } => write!(f, "the webhook took entry {entry}"),
            Self::RollStarted { roll, .. } => write!(f, "roll {} started", roll.short()),
            Self::RollPaused(roll) => write!(f, "roll {} paused", roll.short()),
            Self::RollResumed(roll) => write!(f, "roll {} was resumed", roll.short()),
            Self::RollComplete(roll) => write!(f, "roll {} is complete", roll.short()),
            Self::NodeBegan { roll, .. } => write!(f, "began in roll {}", roll.short()),
            Self::StepStored { .. } => write!(f, "had the success of its step stored"),
            Self::StepSkipped { .. } => write!(f, "had its step skipped"),
            Self::NodeBack { roll, .. } => write!(f, "is back from roll {}", roll.short()),
            Self::DeclaredOffByHook(_) => write!(f, "was declared off by the hook"),
            Self::Braked { is_held: true, .. } => write!(f, "is held by the brake"),
            Self::Braked { is_held: false, .. } => write!(f, "is no longer held by the brake"),
            Self::Collected(_) => write!(f, "was deleted from the server"),
            Self::Notable { entry } => write!(f, "entry {entry} is due to the webhook"),
        }
    }
}
