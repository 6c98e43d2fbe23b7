//! The operator who starts a roll, and is called when any roll pauses.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use tokio::time::sleep;
use unmoor_state::{drain::FleetControl, model::FleetDrainId};

use crate::sim::{
    event::{Event, NodeNo},
    node::SimNode,
    scenario::RollTerms,
    server_api::{FleetRequest, Request},
    world::World,
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often a paused roll is simply resumed, before the operator also overrides the budgets.
const PLAIN_RESUMES: u32 = 3;

/// Starts a roll of these nodes, and keeps them from other drains until it is over.
pub async fn run_roll(world: Rc<World>, nodes: Vec<Rc<SimNode>>, terms: RollTerms) {
    let id = world.fresh_id();
    let request = FleetRequest {
        id,
        nodes: nodes.iter().map(|node| node.id).collect(),
        deadline: terms.deadline,
        max_nodes: terms.max_nodes,
        has_step: true,
        overrides_budgets: false,
        roll: Some(terms),
    };
    world.journal.borrow_mut().asked.insert(id, terms);
    // A repeat is refused if the first try has landed, so only the history tells.
    world.submit_ignoring_refusal(Request::StartFleetDrain(request)).await;
    sleep(POLL_INTERVAL).await;
    while world.journal.borrow().open.contains_key(&id) {
        sleep(POLL_INTERVAL).await;
    }
    world.journal.borrow_mut().asked.remove(&id);
    for node in nodes {
        node.is_busy.set(false);
    }
}

pub async fn pause_a_roll(world: Rc<World>) {
    let open: Vec<FleetDrainId> = world.journal.borrow().open.keys().copied().collect();
    let chosen = world.rng.borrow_mut().choice(open);
    if let Some(roll) = chosen {
        world.submit_ignoring_refusal(Request::ControlFleetDrain(roll, FleetControl::Pause)).await;
    }
}

/// Sees a roll through to its end.
pub(super) async fn attend(world: Rc<World>, roll: FleetDrainId) {
    let Some(maintenance) = &world.scenario.maintenance else { return };
    let mut fenced = BTreeSet::new();
    let mut resumes = 0;
    loop {
        sleep(POLL_INTERVAL).await;
        let Some(is_paused) = world.journal.borrow().open.get(&roll).map(|roll| roll.is_paused) else {
            return;
        };
        fence_dead_nodes(&world, roll, &mut fenced).await;
        if is_paused {
            sleep(maintenance.resume_after).await;
            resumes += 1;
            let control = choose_resume(&world, roll, resumes);
            world.submit_ignoring_refusal(Request::ControlFleetDrain(roll, control)).await;
        }
    }
}

/// The roll would wait for ever for a machine that does not come back.
async fn fence_dead_nodes(world: &World, roll: FleetDrainId, fenced: &mut BTreeSet<NodeNo>) {
    let out = world.journal.borrow().nodes_out(roll);
    for number in out {
        let node = world.nodes.borrow()[number].clone();
        if !node.is_dead.get() {
            continue;
        }
        // A late report of the dead machine may have undone an earlier fence.
        let is_due = fenced.insert(number) || world.chance(0.05);
        if is_due {
            world.submit_ignoring_refusal(Request::Fence(node.id)).await;
        }
    }
}

fn choose_resume(world: &World, id: FleetDrainId, resumes: u32) -> FleetControl {
    let mut journal = world.journal.borrow_mut();
    let out = journal.nodes_out(id);
    let Some(roll) = journal.open.get_mut(&id) else { return FleetControl::Resume };
    if roll.failed.iter().any(|node| world.nodes.borrow()[*node].is_dead.get()) {
        return FleetControl::ResumeAndSkipFailed;
    }
    if resumes <= PLAIN_RESUMES {
        return FleetControl::Resume;
    }
    roll.overrides_budgets = true;
    for node in out {
        world.record(Event::BudgetsOverridden(node));
    }
    FleetControl::ResumeAndOverrideBudgets
}
