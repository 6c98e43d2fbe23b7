//! The port through which a host picks nodes.

use std::{fmt, sync::Arc};

use unmoor_state::{
    model::{Node, PlacementFailure, State},
    scheduler::{self, Choice, PlacementRequest, Spread},
};

/// Picks the node for each allocation of a service or a batch job.
///
/// It is also asked for explanations and forecasts, so it must be quick, must not block, and should have no side
/// effects. If it panics, its job is set aside and tried again later.
pub trait Placer: Send + Sync + 'static {
    /// One of [`Placement::candidates`], or `None` to have the allocation wait until some node's free capacity changes.
    fn place<'a>(&self, placement: &Placement<'a>) -> Option<Candidate<'a>>;
}

/// One allocation that needs a node.
pub struct Placement<'a> {
    state: &'a State,
    request: &'a PlacementRequest<'a>,
    default: Candidate<'a>,
}

impl<'a> Placement<'a> {
    /// The job's ID.
    pub fn job(&self) -> &'a str {
        &self.request.job.key.id
    }

    /// The group's name.
    pub fn group(&self) -> &'a str {
        &self.request.group.name
    }

    /// The allocation's number in its group.
    pub fn index(&self) -> u32 {
        self.request.index
    }

    /// A value of the group's meta.
    pub fn meta(&self, key: &str) -> Option<&'a str> {
        self.request.group.meta.get(key).map(String::as_str)
    }

    /// The node that unmoor would pick. It is found with no pass over the fleet.
    pub fn default_choice(&self) -> Candidate<'a> {
        self.default
    }

    /// Every node that has the capacity, meets the constraints and can get the volumes. There is at least one.
    ///
    /// Nodes that a fleet drain has yet to take are among them only if no other is.
    pub fn candidates(&self) -> impl Iterator<Item = Candidate<'a>> + use<'a> {
        let default = self.default;
        let has_no_choice = default.node.is_to_be_drained();
        let nodes = self.state.nodes(..).filter(move |node| has_no_choice || !node.is_to_be_drained());
        nodes
            .filter(move |node| default.request.check(default.state, node).is_ok())
            .map(move |node| Candidate { node, ..default })
    }
}

/// A node that the allocation fits on.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    state: &'a State,
    request: &'a PlacementRequest<'a>,
    node: &'a Node,
}

impl<'a> Candidate<'a> {
    /// The node's name.
    pub fn name(&self) -> &'a str {
        &self.node.profile.name
    }

    /// The node's datacenter.
    pub fn datacenter(&self) -> &'a str {
        &self.node.profile.datacenter
    }

    /// A value of the node's meta.
    pub fn meta(&self, key: &str) -> Option<&'a str> {
        self.node.profile.meta.get(key).map(String::as_str)
    }

    /// In MHz.
    pub fn free_cpu(&self) -> u64 {
        self.request.room_on(self.state, self.node).cpu
    }

    /// In MiB.
    pub fn free_memory_mb(&self) -> u64 {
        self.request.room_on(self.state, self.node).memory_mb
    }

    /// How many allocations of the group it has.
    pub fn copies(&self) -> u32 {
        self.state.tally(&self.request.job.key, &self.request.group.name).allocs_on(self.node.id)
    }
}

impl fmt::Debug for Placement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Placement({}.{}[{}])", self.job(), self.group(), self.index())
    }
}

impl fmt::Debug for Candidate<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Candidate({:?})", self.name())
    }
}

/// A host's placer, as the planners' port.
pub(crate) struct HostPlacer(pub Arc<dyn Placer>);

impl scheduler::Placer for HostPlacer {
    fn place(&self, state: &State, request: &PlacementRequest<'_>) -> Result<Choice, PlacementFailure> {
        let default = Spread.place(state, request)?;
        let Some(node) = state.node(default.node) else { return Ok(default) };
        let placement = Placement { state, request, default: Candidate { state, request, node } };
        if let Some(chosen) = self.0.place(&placement) {
            return Ok(Choice { node: chosen.node.id, score: 0 });
        }
        let declined = placement.candidates().count().try_into().unwrap_or(u32::MAX);
        let filtered = [("the host's placer".into(), declined)].into();
        Err(PlacementFailure { allocs: 1, filtered, ..PlacementFailure::default() })
    }
}
