//! Carries out a drain's moves in attached mode: each becomes an intent, which spends the budget at once.

use std::convert::Infallible;

use crate::{
    drain::{
        MoveAttempt, Mover, WhenNoRoom, has_outgoing_predecessor, is_cordoned, is_fully_observed, move_group,
        serves_on,
    },
    model::{
        Alloc, Changes, Group, IdSource, IntentKind, JobKey, Removal, RemovalCause, RemovalMethod, State,
        Timestamp, Txn,
    },
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct HostMoves {
    pub has_moves: bool,
    /// When a move that the host has refused may be asked for again.
    pub revisit_at: Option<Timestamp>,
}

/// What `HostCommand::Move` would do now.
pub fn plan_host_moves(state: &State, job: &JobKey, now: Timestamp) -> HostMoves {
    let mut state = state.clone();
    start_moves(&mut Txn::new(&mut state, &mut Changes::default(), &mut IdSource::new(0), now), job)
}

pub(super) fn start_moves(txn: &mut Txn<'_>, key: &JobKey) -> HostMoves {
    let Some(job) = txn.job(key).cloned() else { return HostMoves::default() };
    let mut mover = IntentMover { txn, moves: HostMoves::default() };
    for group in &job.spec.groups {
        // Only the host knows of capacity, and it says so in its answer.
        let Ok(_) = move_group(&mut mover, key, group, WhenNoRoom::Hold);
    }
    mover.moves
}

struct IntentMover<'t, 'a> {
    txn: &'t mut Txn<'a>,
    moves: HostMoves,
}

impl Mover for IntentMover<'_, '_> {
    type Error = Infallible;

    fn state(&self) -> &State {
        self.txn
    }

    fn start_move(&mut self, group: &Group, alloc: &Alloc) -> Result<MoveAttempt, Infallible> {
        let Some(node) = self.txn.node(alloc.node).cloned() else { return Ok(MoveAttempt::Deferred) };
        if !is_fully_observed(self.txn, &node) || !is_cordoned(self.txn, &node) {
            return Ok(MoveAttempt::Deferred);
        }
        // A replacement stays until the handover that it was started for is over.
        if group.starts_first() && has_outgoing_predecessor(self.txn, alloc) {
            return Ok(MoveAttempt::Deferred);
        }
        if let Some(retry_at) = self.txn.intent_for(alloc).map(|refused| refused.progress.next_call_at)
            && self.txn.now < retry_at
        {
            self.moves.revisit_at = Some(self.moves.revisit_at.map_or(retry_at, |other| other.min(retry_at)));
            return Ok(MoveAttempt::Deferred);
        }
        let method = if serves_on(self.txn, group, alloc) {
            RemovalMethod::StartReplacement
        } else {
            RemovalMethod::Move
        };
        self.txn.start_intent(&node, IntentKind::Remove(Removal::of(alloc, method, RemovalCause::Budget)));
        self.moves.has_moves = true;
        Ok(MoveAttempt::Started)
    }

    fn stop_unreplaced(&mut self, _: &Alloc) -> Result<(), Infallible> {
        unreachable!("no move is reported as lacking capacity")
    }
}
