//! Commands on nodes: registration, reports, silence, fencing, and a change of leader.

use std::{sync::Arc, time::Duration};

use super::{
    lost_nodes,
    nodes::{self, SessionChange},
    reports::{self, AllocUpdate},
    returning_nodes, takeover,
};
use crate::model::{Applied, ClockOffset, NodeId, Profile, SecretHash, Txn};

#[derive(Clone, Debug)]
pub enum NodeCommand {
    /// A server has begun to lead. It restarts every safety wait, since it cannot know how much of one has passed.
    RestartSafetyWaits {
        /// For calls that were stored with no time-out of their own.
        call_timeout: Duration,
    },
    /// The server has been unable to hear from nodes, so no `lost_after` window ends sooner than this from now.
    ExtendDisconnectWindows {
        at_least: Duration,
    },
    /// Stores the offset, and gives the cluster an ID if it has none.
    SetClockOffset(ClockOffset),
    Register {
        node: NodeId,
        secret: SecretHash,
        profile: Arc<Profile>,
        session: SessionChange,
    },
    /// A heartbeat that may change the node's status. Others never reach the store.
    Heartbeat {
        node: NodeId,
    },
    Report {
        node: NodeId,
        updates: Vec<AllocUpdate>,
    },
    SetEligibility {
        node: NodeId,
        eligible: bool,
    },
    Evaluate {
        node: NodeId,
    },
    Purge {
        node: NodeId,
    },
    /// The node's heartbeat expired. With `brake`, its work is left as it is.
    MissedHeartbeat {
        node: NodeId,
        brake: bool,
    },
    /// The brake lets go of a node that is still silent.
    LiftBrake {
        node: NodeId,
    },
    /// The machine is declared powered off.
    Fence {
        node: NodeId,
        reason: String,
    },
}

impl NodeCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>) -> Applied {
        match self {
            Self::RestartSafetyWaits { call_timeout } => takeover::restart_safety_waits(txn, *call_timeout),
            Self::ExtendDisconnectWindows { at_least } => takeover::extend_disconnect_windows(txn, *at_least),
            Self::SetClockOffset(offset) => takeover::set_clock_offset(txn, *offset),
            Self::Register { node, secret, profile, session } => {
                nodes::register(txn, *node, *secret, profile, session)
            }
            Self::Heartbeat { node } => returning_nodes::heartbeat(txn, *node),
            Self::Report { node, updates } => reports::apply_report(txn, *node, updates),
            Self::SetEligibility { node, eligible } => {
                if *eligible {
                    txn.check_no_hook_is_under_way(*node)?;
                }
                nodes::set_eligibility(txn, *node, *eligible)
            }
            Self::Evaluate { node } => nodes::evaluate(txn, *node),
            Self::Purge { node } => lost_nodes::purge(txn, *node),
            Self::MissedHeartbeat { node, brake: false } => lost_nodes::missed_heartbeat(txn, *node),
            Self::MissedHeartbeat { node, brake: true } => {
                lost_nodes::missed_heartbeat_under_brake(txn, *node)
            }
            Self::LiftBrake { node } => lost_nodes::lift_brake(txn, *node),
            Self::Fence { node, reason } => lost_nodes::fence(txn, *node, reason),
        }
    }
}
