//! What must leave a node before what, within one stage of a drain.

use crate::model::{Alloc, Name, NodeId, State};

/// An allocation with a lower `unmoor.drain_order` that must leave the node before this one does.
pub(crate) fn earlier_tier<'s>(state: &'s State, alloc: &Alloc) -> Option<&'s Alloc> {
    if alloc.tier == 0 {
        return None;
    }
    let first = state.assigned_in(alloc.node, alloc.stage()).next()?;
    (first.tier < alloc.tier).then_some(first)
}

/// Whether the allocation runs a storage plugin that a claim still needs.
pub(crate) fn runs_needed_plugin(state: &State, alloc: &Alloc) -> bool {
    if !alloc.is_plugin || !alloc.is_active() {
        return false;
    }
    let Some(group) = state.group_of(alloc) else { return false };
    for plugin in group.tasks.iter().filter_map(|task| task.plugin.as_ref()) {
        if state.claims_on(alloc.node).any(|(attachment, ..)| attachment.plugin == plugin.id) {
            return true;
        }
        // A controller that is a service moves to another node instead.
        let is_fixed_controller = plugin.kind.controls() && alloc.kind.is_per_node();
        if is_fixed_controller && would_leave_claim_without_controller(state, &plugin.id) {
            return true;
        }
    }
    false
}

/// Whether a claim on some draining node would have no controller left once the draining nodes' own have stopped.
fn would_leave_claim_without_controller(state: &State, plugin: &Name) -> bool {
    if state.plugin(plugin).is_none_or(|plugin| plugin.hosted) {
        return false;
    }
    let controllers = state.plugin_tally(plugin).healthy_controllers;
    let is_draining = |node: &NodeId| state.node(*node).is_some_and(|node| node.drain.is_some());
    if !controllers.iter().all(is_draining) {
        return false;
    }
    state
        .draining_nodes()
        .any(|node| !controllers.contains(&node) && drain_waits_for_claim(state, node, plugin))
}

fn drain_waits_for_claim(state: &State, node: NodeId, plugin: &Name) -> bool {
    let Some(drain) = state.node(node).and_then(|node| node.drain) else { return false };
    state
        .claims_on(node)
        .any(|(attachment, _, claim)| attachment.plugin == *plugin && drain.stages().contains(&claim.stage))
}
