//! What the records hold in attached mode, where another system (the host) owns placement and processes.
//!
//! Nearly all of it mirrors the host's observations, and is not stored.

use serde::{Deserialize, Serialize};

use crate::model::{Name, Node, NodeStatus, TimeOfDay, Timestamp};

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
    /// Since when the host has not heard from the node, by its own clock. A change voids a fence.
    #[serde(skip)]
    pub silent_since: Option<TimeOfDay>,
    /// The host decides by itself what becomes of the node's work once the node is lost, and is not asked to.
    #[serde(skip)]
    pub replaces_lost_work: bool,
    /// The state holds all of the node's allocations, their groups and its attachments.
    #[serde(skip)]
    pub is_projected: bool,
    /// The host has yet to bring the node in line with `Node::eligible`. Otherwise `eligible` follows the host.
    pub is_eligibility_pending: bool,
    /// The latest drain takes system work too, so new system work undoes it.
    #[serde(default)]
    pub drain_covers_system: bool,
}

/// How far a host's node can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Up,
    /// It is not known to be up, and has not been given up yet. It may be running all that it ever had.
    Suspect,
    Lost,
}

impl Node {
    /// For attached mode.
    pub fn standing(&self) -> Standing {
        let is_reported_up = self
            .host
            .is_some_and(|host| host.presence == Presence::Known && host.liveness == HostLiveness::Up);
        match self.status {
            NodeStatus::Down => Standing::Lost,
            NodeStatus::Initializing | NodeStatus::Ready if is_reported_up => Standing::Up,
            NodeStatus::Initializing | NodeStatus::Ready | NodeStatus::Disconnected => Standing::Suspect,
        }
    }

    /// Whether this is a host's node that no observation describes.
    pub fn is_missing(&self) -> bool {
        self.host.is_some_and(|host| host.presence != Presence::Known)
    }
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
    /// When its ID appeared in the observations, as a count that only grows. An ID that is used again gets a new one.
    pub arrival: u64,
}

impl HostAlloc {
    /// An allocation cannot replace a later one. If it names one, the host has used that ID again.
    pub fn is_replacement_of(&self, other: &Self) -> bool {
        self.replaces.as_ref() == Some(&other.id) && self.id != other.id && other.arrival <= self.arrival
    }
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
    /// It keeps the volume from no other node, so the fencing hook is not run for it.
    pub is_shared: bool,
}
