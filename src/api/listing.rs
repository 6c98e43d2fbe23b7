//! What there is now, for a host that starts or that has missed events.

use unmoor_actors::EngineContext;
use unmoor_state::model::{Alloc, HostLiveness, Node, NodeStatus, Presence, State};

use super::{
    Cursor, DrainState, FleetDrain, NodeDrain,
    wording::ids::{IdLength, shown_id},
};
#[cfg(doc)]
use crate::engine::Engine;

/// The nodes and drains at one moment, and the place in the events that goes with it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Snapshot {
    /// Every node.
    pub nodes: Vec<NodeSummary>,
    /// The nodes that are not [`DrainState::InService`], without reasons. [`Engine::drain_progress`] has those.
    pub drains: Vec<NodeDrain>,
    /// Every fleet drain, newest first.
    pub fleet_drains: Vec<FleetDrain>,
    /// For [`Engine::events_after`], which then gives every later event and no earlier one.
    pub cursor: Cursor,
}

impl Snapshot {
    pub(crate) fn of(context: &EngineContext, state: &State, cursor: Cursor) -> Self {
        let drains = state
            .nodes(..)
            .filter(|node| DrainState::of(state, node) != DrainState::InService)
            .map(|node| NodeDrain::of(context, state, node, None));
        Self {
            nodes: state.nodes(..).map(|node| NodeSummary::of(state, node)).collect(),
            drains: drains.collect(),
            fleet_drains: FleetDrain::all(context, state, super::wording::Audience::Embedder),
            cursor,
        }
    }
}

/// Whether a node is connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Liveness {
    /// It sends heartbeats.
    Ready,
    /// It is back after a silence, and has yet to report on its allocations.
    Returning,
    /// Its work is still given time, by a disconnect window or the brake.
    Silent,
    /// Its work has been given up.
    Down,
    /// The engine is attached, and no observation describes the node.
    Unknown,
}

impl Liveness {
    fn of(node: &Node) -> Self {
        match (node.status, node.host) {
            (NodeStatus::Down, _) => Self::Down,
            (_, Some(host)) if host.presence != Presence::Known => Self::Unknown,
            (_, Some(host)) if host.liveness != HostLiveness::Up => Self::Silent,
            (NodeStatus::Disconnected, _) => Self::Silent,
            (NodeStatus::Initializing, _) => Self::Returning,
            (NodeStatus::Ready, _) => Self::Ready,
        }
    }
}

/// A node as the engine knows it. [`Engine::drain_progress`] has more.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeSummary {
    /// Its ID.
    pub id: String,
    /// Its name.
    pub name: String,
    /// Whether it is connected.
    pub liveness: Liveness,
    /// It may be given new work while it is ready.
    pub is_eligible: bool,
    /// Its drain is under way.
    pub is_draining: bool,
}

impl NodeSummary {
    pub(crate) fn of(state: &State, node: &Node) -> Self {
        Self {
            id: shown_id(state, node.id, IdLength::Full),
            name: node.profile.name.to_string(),
            liveness: Liveness::of(node),
            is_eligible: node.eligible,
            is_draining: node.drain.is_some(),
        }
    }
}

/// One allocation of a job, running or ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// Its ID.
    pub id: String,
    /// Its group's name.
    pub group: String,
    /// Its number in the group.
    pub index: u32,
    /// Its node's name.
    pub node: String,
    /// It has not been told to stop.
    pub should_run: bool,
    /// Its node has reported its end, or it counts as lost.
    pub has_ended: bool,
    /// Its node's latest verdict.
    pub healthy: Option<bool>,
}

impl Allocation {
    pub(crate) fn of(alloc: &Alloc) -> Self {
        Self {
            id: alloc.id.to_string(),
            group: alloc.group.to_string(),
            index: alloc.index,
            node: alloc.node_name.to_string(),
            should_run: alloc.desired.stop.is_none(),
            has_ended: alloc.has_ended(),
            healthy: alloc.observed.healthy,
        }
    }
}
