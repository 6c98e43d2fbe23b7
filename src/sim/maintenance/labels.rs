//! Nodes that ask a standing rule for maintenance.

use std::rc::Rc;

use tokio::time::sleep;

use super::operator::POLL_INTERVAL;
use crate::sim::{
    node::SimNode,
    scenario::{Churn, RuleNo},
    world::World,
};

#[derive(Clone, Copy)]
pub struct Label {
    pub rule: RuleNo,
    /// Not even a reboot clears it.
    pub sticks: bool,
}

/// Has the node match one of the rules, and keeps it from other drains for as long as that rule may take it.
pub async fn raise_label(world: Rc<World>, node: Rc<SimNode>, churn: Churn) {
    let rules = world.scenario.maintenance.as_ref().map_or(0, |maintenance| maintenance.rules.len());
    let Some(rule) = world.rng.borrow_mut().choice(0..rules) else { return };
    let sticks = churn.sticks.unwrap_or(false);
    node.set_label(Some(Label { rule, sticks }));
    if sticks {
        return;
    }
    if let Some(lasts) = churn.lasts {
        sleep(world.jitter(lasts)).await;
        node.set_label(None);
    }
    while may_be_taken(&world, &node) {
        sleep(POLL_INTERVAL).await;
    }
    node.is_busy.set(false);
}

fn may_be_taken(world: &World, node: &SimNode) -> bool {
    if node.is_dead.get() {
        return false;
    }
    if node.label.get().is_some() || node.has_unregistered_change() {
        return true;
    }
    world.journal.borrow().is_in_open_roll(node.number)
}
