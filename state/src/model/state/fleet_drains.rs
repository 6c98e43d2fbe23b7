//! Rolls, and where their nodes stand.

use std::{ops::RangeBounds, sync::Arc};

use crate::{Alloc, Node, NodeStatus, Record, Roll, RollId, Stage, State, TurnPhase, Txn};

impl State {
    pub fn roll(&self, id: RollId) -> Option<&Arc<Roll>> {
        self.rolls.get(&id)
    }

    pub fn rolls(&self, range: impl RangeBounds<RollId>) -> impl Iterator<Item = &Arc<Roll>> {
        self.rolls.range(range).map(|(_, roll)| roll)
    }

    /// In the order of their names.
    pub fn nodes_in_turn(&self, roll: RollId, phase: TurnPhase) -> impl Iterator<Item = &Arc<Node>> {
        self.derived.turns.get(&(roll, phase)).filter_map(|(_, id)| self.node(*id))
    }

    pub fn count_in_turn(&self, roll: RollId, phase: TurnPhase) -> usize {
        self.derived.turns.count(&(roll, phase))
    }

    /// Whether the deadline of one of the roll's drains is suspended, to keep a budget.
    pub fn is_held_by_budget(&self, roll: RollId) -> bool {
        let mut drains = self.nodes_in_turn(roll, TurnPhase::Draining).filter_map(|node| node.drain);
        drains.any(|drain| drain.is_deadline_suspended())
    }

    /// If a roll is going to drain the node, how many nodes that roll has brought back.
    pub fn returns_before(&self, node: &Node) -> Option<usize> {
        let turn = node.turn.filter(|_| node.is_to_be_drained())?;
        // With no step, a node that is done stays out.
        Some(if self.roll(turn.roll)?.has_step { self.count_in_turn(turn.roll, TurnPhase::Done) } else { 0 })
    }

    /// It is drained, and no work has turned up on it since, as lost copies do when their node returns.
    pub fn is_emptied(&self, node: &Node) -> bool {
        let is_gone = |alloc: &Arc<Alloc>| node.status == NodeStatus::Down && alloc.has_ended();
        node.is_drained()
            && node.unlisted_work().is_none()
            && self.assigned_in(node.id, Stage::Work).all(is_gone)
    }

    /// The open roll that is not yet done with the node.
    pub fn roll_holding(&self, node: &Node) -> Option<&Arc<Roll>> {
        let turn = node.turn.filter(|turn| turn.phase != TurnPhase::Done)?;
        self.roll(turn.roll).filter(|roll| roll.status.is_open())
    }
}

impl Txn<'_> {
    pub fn put_roll(&mut self, roll: Roll) {
        if self.roll(roll.id).map(Arc::as_ref) != Some(&roll) {
            self.put(Record::Roll(Roll { modified_at: self.now, modify_index: self.index, ..roll }.into()));
        }
    }
}
