//! Commands on drains and fleet drains.

use std::{collections::BTreeSet, time::Duration};

use super::{
    drains::{self, AfterCancel},
    fleet_drains::{self, FleetControl, NewFleetDrain},
    fleet_steps::{self, StepStatus},
};
use crate::model::{Applied, DrainSpec, FleetDrainId, Labels, NodeId, TokenId, Txn};

#[derive(Clone, Debug)]
pub enum DrainCommand {
    /// Starts or updates a drain. Empty `meta` keeps what an ongoing drain has.
    Start {
        node: NodeId,
        spec: DrainSpec,
        meta: Labels,
        by: Option<TokenId>,
    },
    Cancel {
        node: NodeId,
        mark_eligible: bool,
        meta: Labels,
        by: Option<TokenId>,
    },
    /// Takes a drain as far as it can go now.
    Advance {
        node: NodeId,
        stage_grace: Duration,
    },
    /// Starts or updates the drains of all of these, or of none.
    StartAll {
        nodes: BTreeSet<NodeId>,
        spec: DrainSpec,
        by: Option<TokenId>,
    },
    /// The node is about to be shut down.
    StartOwn {
        node: NodeId,
        within: Duration,
    },
    /// The node that drained itself is back.
    UndoOwn {
        node: NodeId,
    },
    StartFleet(NewFleetDrain),
    /// Takes a fleet drain as far as it can go now.
    AdvanceFleet {
        fleet_drain: FleetDrainId,
    },
    ControlFleet {
        fleet_drain: FleetDrainId,
        control: FleetControl,
    },
    /// Reports the progress of the operator's step for an empty node.
    ReportStep {
        fleet_drain: FleetDrainId,
        node: NodeId,
        status: StepStatus,
    },
}

impl DrainCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>) -> Applied {
        match self {
            Self::Start { node, spec, meta, by } => drains::set_one(txn, *node, *spec, meta, *by),
            Self::Cancel { node, mark_eligible, meta, by } => {
                if *mark_eligible {
                    txn.check_no_hook_is_under_way(*node)?;
                }
                let after =
                    if *mark_eligible { AfterCancel::MarkEligible } else { AfterCancel::KeepEligibility };
                drains::cancel(txn, *node, after, meta, *by)
            }
            Self::Advance { node, stage_grace } => drains::advance(txn, *node, *stage_grace),
            Self::StartAll { nodes, spec, by } => drains::set_all(txn, nodes, *spec, *by),
            Self::StartOwn { node, within } => drains::set_own(txn, *node, *within),
            Self::UndoOwn { node } => drains::undo_own(txn, *node),
            Self::StartFleet(new) => fleet_drains::start(txn, new),
            Self::AdvanceFleet { fleet_drain } => fleet_drains::advance(txn, *fleet_drain),
            Self::ControlFleet { fleet_drain, control } => fleet_drains::control(txn, *fleet_drain, *control),
            Self::ReportStep { fleet_drain, node, status } => {
                fleet_steps::report_operators_step(txn, *fleet_drain, *node, status)
            }
        }
    }
}
