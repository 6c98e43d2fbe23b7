//! Commands on hooks, rules, automatic fences and notifications. Those that carry the policy decide again with it.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    admission,
    fencing::{self, FenceRules},
    notifications,
    policy::{FencingPolicy, MaintenancePolicy},
    rules, steps,
    stuck::{self, Stall},
};
use crate::model::{Applied, FleetDrainId, HookOutcome, Name, NodeId, Timestamp, Txn};

#[derive(Clone, Debug)]
pub enum MaintenanceCommand {
    /// Begins the fleet drain's next nodes, as far as they need no gate.
    Admit {
        fleet_drain: FleetDrainId,
        policy: Arc<MaintenancePolicy>,
    },
    /// The gate has been run for the node. A success begins that node, if it is still its turn.
    EndGate {
        fleet_drain: FleetDrainId,
        node: NodeId,
        outcome: HookOutcome,
        policy: Arc<MaintenancePolicy>,
    },
    /// Only once this is stored may the hook run. `run` tells this run from any other, and is not 0.
    BeginStep {
        fleet_drain: FleetDrainId,
        node: NodeId,
        run: u64,
    },
    EndStep {
        fleet_drain: FleetDrainId,
        node: NodeId,
        run: u64,
        outcome: HookOutcome,
    },
    /// The run's outcome will never be known.
    LoseStep {
        fleet_drain: FleetDrainId,
        node: NodeId,
        run: u64,
        policy: Arc<MaintenancePolicy>,
    },
    StartRule {
        rule: Name,
        nodes: BTreeSet<NodeId>,
        policy: Arc<MaintenancePolicy>,
    },
    AdvanceRuleMarks {
        node: NodeId,
        policy: Arc<MaintenancePolicy>,
    },
    /// Refused unless a fence is due.
    BeginFence {
        node: NodeId,
        rules: FenceRules,
    },
    EndFence {
        node: NodeId,
        began_at: Timestamp,
        outcome: HookOutcome,
        fencing: FencingPolicy,
    },
    AdvanceFence {
        node: NodeId,
        rules: FenceRules,
    },
    ReportStuck(Vec<Stall>),
    OpenOutbox,
    /// The webhook has taken the entries up to that sequence number, or has failed.
    EndNotification {
        through: u64,
        failure: Option<String>,
    },
}

impl MaintenanceCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>) -> Applied {
        match self {
            Self::Admit { fleet_drain, policy } => admission::admit(txn, *fleet_drain, None, policy),
            Self::EndGate { fleet_drain, node, outcome, policy } => {
                admission::admit(txn, *fleet_drain, Some((*node, outcome)), policy)
            }
            Self::BeginStep { fleet_drain, node, run } => steps::begin(txn, *fleet_drain, *node, *run),
            Self::EndStep { fleet_drain, node, run, outcome } => {
                steps::end(txn, *fleet_drain, *node, *run, outcome)
            }
            Self::LoseStep { fleet_drain, node, run, policy } => {
                steps::lose(txn, *fleet_drain, *node, *run, policy)
            }
            Self::StartRule { rule, nodes, policy } => rules::start(txn, rule, nodes, policy),
            Self::AdvanceRuleMarks { node, policy } => rules::advance_marks(txn, *node, policy),
            Self::BeginFence { node, rules } => fencing::begin(txn, *node, rules),
            Self::EndFence { node, began_at, outcome, fencing } => {
                fencing::end(txn, *node, *began_at, outcome, fencing)
            }
            Self::AdvanceFence { node, rules } => fencing::advance(txn, *node, rules),
            Self::ReportStuck(stalls) => stuck::report(txn, stalls),
            Self::OpenOutbox => notifications::open_outbox(txn),
            Self::EndNotification { through, failure } => {
                notifications::note_sending(txn, *through, failure.as_deref())
            }
        }
    }
}
