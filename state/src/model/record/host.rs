//! What the records hold in attached mode, where another system (the host) owns placement and processes.
//!
//! Nearly all of it mirrors the host's observations, and is not stored.

use serde::{Deserialize, Serialize};

use crate::model::{Name, Timestamp};

/// Marks a store as one of attached mode, and says whether the host's observations are complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostFeed {
    /// When a sync last ended a time without one. `None` after a start, and after a break in the feed.
    #[serde(skip)]
    pub synced_at: Option<Timestamp>,
    /// Heartbeats decide which nodes are lost, instead of the liveness that the host reports.
    #[serde(skip)]
    pub uses_heartbeats: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostNode {
    #[serde(skip)]
    pub presence: Presence,
    #[serde(skip)]
    pub liveness: HostLiveness,
    #[serde(skip)]
    pub is_schedulable: bool,
    /// The state holds all of the node's allocations, their groups and its attachments.
    #[serde(skip)]
    pub is_projected: bool,
    /// The host has yet to bring the node in line with `Node::eligible`. Otherwise `eligible` follows the host.
    pub is_eligibility_pending: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Presence {
    /// No observation describes the node.
    #[default]
    Unknown,
    Known,
    /// The host has said that the node no longer exists.
    Gone,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostLiveness {
    #[default]
    Up,
    /// The host cannot reach the machine, which may still be running.
    Down,
    /// The machine is known to be powered off.
    Off,
}

/// An allocation as the host last described it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostAlloc {
    pub id: Name,
    pub phase: HostPhase,
    pub healthy: Option<bool>,
    /// The allocation that this one was started beside, in a start-first move.
    pub replaces: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostPhase {
    Starting,
    Running,
    Stopping,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostClaim {
    pub allocation: Name,
    /// Releasing the claim does not stop a running machine from writing.
    pub needs_fence: bool,
}
