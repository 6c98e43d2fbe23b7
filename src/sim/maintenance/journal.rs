//! Follows what an operator can read of a server: its history, and each node's drain, eligibility and brake.
//!
//! It reads them as they are stored, since polling could not tell a node that began before a pause from one that began
//! after it. It never reads a fleet drain's own record, or a node's phase in one.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use unmoor_state::model::{DrainStatus, FleetDrainId, HistoryEntry, HistoryEvent, Key, Node, Record};

use super::{operator, policy::rule_of_author};
use crate::sim::{
    event::{Event, NodeNo},
    maintenance_event::MaintenanceEvent,
    scenario::RollTerms,
    world::World,
};

#[derive(Default)]
pub struct Journal {
    /// The rolls that an operator has asked for, and that have not started.
    pub(super) asked: BTreeMap<FleetDrainId, RollTerms>,
    pub(super) open: BTreeMap<FleetDrainId, Roll>,
    /// The nodes that a roll has taken out of service.
    pub(super) out: BTreeMap<NodeNo, FleetDrainId>,
    pub(super) draining: BTreeSet<NodeNo>,
    braked: BTreeSet<NodeNo>,
}

#[derive(Default)]
pub(super) struct Roll {
    terms: RollTerms,
    pub is_paused: bool,
    pub overrides_budgets: bool,
    pub begun: BTreeSet<NodeNo>,
    /// The nodes whose step has failed since the last resume.
    pub failed: BTreeSet<NodeNo>,
}

impl Journal {
    pub(super) fn terms_of(&self, roll: FleetDrainId) -> Option<RollTerms> {
        self.open.get(&roll).map(|roll| roll.terms)
    }

    /// A roll may drain such a node again.
    pub(super) fn is_in_open_roll(&self, node: NodeNo) -> bool {
        self.open.values().any(|roll| roll.begun.contains(&node))
    }

    pub(super) fn nodes_out(&self, roll: FleetDrainId) -> Vec<NodeNo> {
        self.out.iter().filter(|(_, holder)| **holder == roll).map(|(node, _)| *node).collect()
    }
}

/// A commit holds only the last state of each node, so its events are put in the order of their causes.
pub(super) fn read_commit(world: &Rc<World>, writes: &[(Key, Option<Record>)]) {
    let mut entries: Vec<&HistoryEntry> = Vec::new();
    let mut nodes: Vec<(NodeNo, &Node)> = Vec::new();
    for write in writes {
        match write {
            (_, Some(Record::History(entry))) => entries.push(entry),
            (_, Some(Record::Node(node))) => {
                nodes.extend(world.node_named(&node.profile.name).map(|it| (it.number, &**node)));
            }
            (Key::Node(id), None) => {
                let number = world.nodes.borrow().iter().position(|node| node.id == *id);
                if let Some(node) = number {
                    note_brake(world, node, None);
                    world.record(MaintenanceEvent::Collected(node));
                }
            }
            _ => {}
        }
    }
    entries.sort_by_key(|entry| entry.sequence);
    let lets_a_node_return = |entry: &&HistoryEntry| {
        matches!(entry.event, HistoryEvent::StepSucceeded { .. } | HistoryEvent::StepSkipped)
    };
    let (before_returns, after_returns): (Vec<_>, Vec<_>) = entries.into_iter().partition(lets_a_node_return);
    for entry in before_returns {
        read_entry(world, entry);
    }
    for (number, node) in &nodes {
        note_return(world, *number, node);
    }
    for entry in after_returns {
        read_entry(world, entry);
    }
    for (number, node) in nodes {
        note_drain_end(world, number, node);
        note_brake(world, number, Some(node));
    }
}

/// The manual's list, apart from the engine's own.
fn is_for_the_webhook(event: &HistoryEvent) -> bool {
    use HistoryEvent::*;
    matches!(
        event,
        FleetPaused { .. }
            | FleetComplete { .. }
            | FleetCanceled
            | Fenced
            | FenceFailed { .. }
            | BudgetOverridden(_)
            | DrainGaveUp
            | Stuck(_)
    )
}

fn read_entry(world: &Rc<World>, entry: &HistoryEntry) {
    if is_for_the_webhook(&entry.event) {
        world.record(MaintenanceEvent::Notable { entry: entry.sequence });
    }
    let named = entry.nodes.iter().filter_map(|node| world.node_named(&node.name));
    let nodes: Vec<NodeNo> = named.map(|node| node.number).collect();
    if entry.event == HistoryEvent::Fenced && entry.by.starts_with("hook ") {
        for node in &nodes {
            world.record(MaintenanceEvent::DeclaredOffByHook(*node));
        }
    }
    let Some(roll) = entry.fleet_drain else { return };
    if matches!(entry.event, HistoryEvent::FleetStarted { .. }) {
        return note_start(world, roll, &entry.by);
    }
    let events = read_entry_of_roll(world, roll, &entry.event, &nodes);
    for event in events {
        world.record(event);
    }
}

fn note_start(world: &Rc<World>, roll: FleetDrainId, author: &str) {
    let of_rule = || world.scenario.maintenance.as_ref()?.terms_of_rule(rule_of_author(author)?);
    let asked = world.journal.borrow_mut().asked.remove(&roll);
    let Some(terms) = asked.or_else(of_rule) else { return };
    world.journal.borrow_mut().open.insert(roll, Roll { terms, ..Roll::default() });
    world.record(MaintenanceEvent::RollStarted { roll, terms });
    world.spawn_episode(|world| operator::attend(world, roll));
}

fn read_entry_of_roll(
    world: &World,
    roll: FleetDrainId,
    event: &HistoryEvent,
    nodes: &[NodeNo],
) -> Vec<Event> {
    let journal = &mut *world.journal.borrow_mut();
    let Some(known) = journal.open.get_mut(&roll) else { return Vec::new() };
    let mut events: Vec<Event> = Vec::new();
    match event {
        HistoryEvent::DrainStarted { .. } => {
            for &node in nodes {
                known.begun.insert(node);
                journal.out.insert(node, roll);
                if !journal.draining.insert(node) {
                    events.push(Event::DrainWithdrawn(node));
                }
                events.push(MaintenanceEvent::NodeBegan { roll, node }.into());
                // The deadline counts from the decision, which came a moment before the commit.
                let deadline = known.terms.deadline.map(|span| span.saturating_sub(world.timing.delivery));
                events.push(Event::FleetDrainAsked { node, deadline });
                events.push(Event::FleetMemberDraining { node, since: world.now() });
                if known.overrides_budgets {
                    events.push(Event::BudgetsOverridden(node));
                }
            }
        }
        HistoryEvent::StepSucceeded { .. } => {
            events.extend(nodes.iter().map(|&node| Event::from(MaintenanceEvent::StepStored { roll, node })));
        }
        HistoryEvent::StepSkipped => {
            events
                .extend(nodes.iter().map(|&node| Event::from(MaintenanceEvent::StepSkipped { roll, node })));
        }
        HistoryEvent::StepFailed { .. } => known.failed.extend(nodes),
        HistoryEvent::FleetPaused { .. } => {
            known.is_paused = true;
            events.push(MaintenanceEvent::RollPaused(roll).into());
        }
        HistoryEvent::FleetResumed { .. } => {
            known.is_paused = false;
            known.failed.clear();
            events.push(MaintenanceEvent::RollResumed(roll).into());
        }
        HistoryEvent::FleetComplete { .. } => {
            journal.open.remove(&roll);
            events.push(MaintenanceEvent::RollComplete(roll).into());
        }
        _ => {}
    }
    events
}

fn note_return(world: &World, number: NodeNo, node: &Node) {
    if !node.eligible {
        return;
    }
    let Some(roll) = world.journal.borrow_mut().out.remove(&number) else { return };
    note_drain_end(world, number, node);
    world.record(MaintenanceEvent::NodeBack { roll, node: number });
    world.record(Event::MadeEligible(number));
}

fn note_drain_end(world: &World, number: NodeNo, node: &Node) {
    if node.drain.is_some() {
        return;
    }
    if !world.journal.borrow_mut().draining.remove(&number) {
        return;
    }
    let is_complete = node.last_drain.as_ref().is_some_and(|last| last.status == DrainStatus::Complete);
    world.record(Event::DrainEnded { node: number, is_complete });
}

fn note_brake(world: &World, number: NodeNo, node: Option<&Node>) {
    let is_held = node.is_some_and(|node| node.braked_at.is_some());
    let braked = &mut world.journal.borrow_mut().braked;
    let has_changed = if is_held { braked.insert(number) } else { braked.remove(&number) };
    if has_changed {
        world.record(MaintenanceEvent::Braked { node: number, is_held });
    }
}
