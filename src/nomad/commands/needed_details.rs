//! Which nodes' meta and attributes an engine needs before its first sync.

use unmoor_state::model::{FleetDrain, FleetPhase, State};

use crate::nomad::cluster::Described;

/// A reader's copy lasts a moment, in which it gets no further than this past the nodes that may be out.
const NEXT_NODES: usize = 16;

const UNDER_WAY: [FleetPhase; 6] = [
    FleetPhase::Draining,
    FleetPhase::Empty,
    FleetPhase::InStep,
    FleetPhase::Returning,
    FleetPhase::Soaking,
    FleetPhase::Failed,
];

/// Those that a fleet drain has yet to finish, if it reads their boot ID or their failure domain.
pub fn of_leader(state: &State) -> Described {
    members(state, |_| usize::MAX)
}

/// As for a leader, but of the nodes that wait only the next few.
pub fn of_reader(state: &State) -> Described {
    members(state, |fleet_drain| NEXT_NODES.saturating_add(fleet_drain.max_nodes as usize))
}

fn members(state: &State, how_many_waiting: impl Fn(&FleetDrain) -> usize) -> Described {
    let mut nodes = Vec::new();
    for fleet_drain in state.fleet_drains(..) {
        let options = &fleet_drain.options;
        if !options.expects_reboot && options.by.is_none() && options.rule.is_none() {
            continue;
        }
        nodes.extend(UNDER_WAY.into_iter().flat_map(|phase| state.nodes_in_phase(fleet_drain.id, phase)));
        nodes.extend(
            state.nodes_in_phase(fleet_drain.id, FleetPhase::Waiting).take(how_many_waiting(fleet_drain)),
        );
    }
    Described::Only(nodes.into_iter().map(|node| node.profile.name.to_string()).collect())
}
