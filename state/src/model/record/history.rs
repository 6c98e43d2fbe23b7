//! Who drained, fenced or forced what, and which of those events have been sent to the webhook.

use serde::{Deserialize, Serialize};

use crate::model::{
    BudgetBreach, Checker, Deadline, FleetDrainId, Name, NodeId, Refusal, TimeOfDay, Timestamp, limits,
};

/// Who asks for something, and why.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditInfo {
    pub by: String,
    pub reason: String,
}

impl AuditInfo {
    pub const ENGINE: &str = "unmoor";

    pub(crate) fn of_the_engine() -> Self {
        Self { by: Self::ENGINE.into(), reason: String::new() }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        Refusal::unless_empty(Checker::run(|check| {
            check.text("the reason", &self.reason, limits::TEXT_BYTES);
            check.text("the operator's name", &self.by, limits::TEXT_BYTES);
        }))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HistoryEntry {
    /// From 1.
    pub sequence: u64,
    pub at: Timestamp,
    /// What the clock showed. A later step of the clock must not rewrite the history.
    pub time_of_day: TimeOfDay,
    pub by: String,
    pub reason: String,
    pub nodes: Vec<NamedNode>,
    pub fleet_drain: Option<FleetDrainId>,
    pub event: HistoryEvent,
}

/// The name outlives the node's own record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NamedNode {
    pub id: NodeId,
    pub name: Name,
    /// As [`Profile::alias`](crate::model::Profile::alias).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alias: Option<Name>,
}

impl NamedNode {
    pub fn shown_name(&self) -> &Name {
        self.alias.as_ref().unwrap_or(&self.name)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HistoryEvent {
    DrainStarted { deadline: Deadline },
    DrainCanceled,
    DrainGaveUp,
    BudgetOverridden(BudgetBreach),
    FleetStarted { size: u32, hook: Option<Name> },
    FleetPaused { why: String },
    FleetResumed { overrides_budgets: bool },
    FleetComplete { size: u32 },
    FleetCanceled,
    StepSucceeded { hook: Option<Name> },
    StepFailed { why: String },
    StepSkipped,
    Fenced,
    FenceFailed { hook: Name, why: String },
    Purged,
    BrakeReleased,
    ClaimOverridden { namespace: Name, what: String },
    Stuck(StuckKind),
}

impl HistoryEvent {
    /// Whether the webhook is told.
    pub fn is_notable(&self) -> bool {
        match self {
            Self::DrainGaveUp
            | Self::BudgetOverridden(_)
            | Self::FleetPaused { .. }
            | Self::FleetComplete { .. }
            | Self::FleetCanceled
            | Self::Fenced
            | Self::FenceFailed { .. }
            | Self::Stuck(_) => true,
            Self::DrainStarted { .. }
            | Self::DrainCanceled
            | Self::FleetStarted { .. }
            | Self::FleetResumed { .. }
            | Self::StepSucceeded { .. }
            | Self::StepFailed { .. }
            | Self::StepSkipped
            | Self::Purged
            | Self::BrakeReleased
            | Self::ClaimOverridden { .. } => false,
        }
    }

    /// The namespace of the job or the volume that it names.
    pub fn namespace(&self) -> Option<&str> {
        match self {
            Self::BudgetOverridden(breach) => Some(&breach.job.namespace),
            Self::ClaimOverridden { namespace, .. } => Some(namespace),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StuckKind {
    /// Nothing leaves a draining node.
    Drain,
    /// A fleet drain waits for a gate, a step or a node's return.
    FleetDrain,
    /// A lost node holds a claim.
    Claims,
    /// A node still matches the rule that has maintained it.
    Rule,
    /// The brake holds the node.
    Brake,
}

/// How far the webhook has been told of the history.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outbox {
    /// The sequence number of the last entry that needs no more sending.
    pub sent_through: u64,
    pub failing: Option<Failing>,
}

/// Failures in a row of something that is tried again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failing {
    pub since: Timestamp,
    pub count: u32,
    pub why: String,
    pub retry_at: Timestamp,
}
