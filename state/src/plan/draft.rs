//! A private copy of the state, on which a planner tries its steps.

use std::mem;

use super::{Ask, Placer};
use crate::{
    Cause, Changes, EvalId, IdSource, JobKey, Placement, Plan, Refusal, Shortfall, State, Step, Timestamp,
    Txn, apply::take_step,
};

/// Each step passes the same guard as in `apply` and takes effect here, so later decisions, for
/// this job or the next, see the budget and the room that it used.
pub struct Draft<'a> {
    pub state: State,
    pub now: Timestamp,
    ids: &'a mut IdSource,
    placer: &'a dyn Placer,
    steps_left: usize,
    steps: Vec<Step>,
}

impl<'a> Draft<'a> {
    /// A draft that takes at most `max_steps` steps.
    pub fn new(
        state: State,
        now: Timestamp,
        ids: &'a mut IdSource,
        placer: &'a dyn Placer,
        max_steps: usize,
    ) -> Self {
        Self { state, now, ids, placer, steps_left: max_steps, steps: Vec::new() }
    }

    pub fn is_full(&self) -> bool {
        self.steps_left == 0
    }

    /// Runs a planner, and returns the steps that it took as a plan.
    pub(super) fn plan(
        &mut self,
        job: &JobKey,
        planner: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<(Plan, bool), Refusal> {
        self.steps.clear();
        let is_whole = match planner(self) {
            Ok(()) => true,
            Err(Halt::Full) => false,
            Err(Halt::Refused(refusal)) => return Err(refusal),
        };
        let revision = self.state.job(job).map(|job| job.revision);
        Ok((
            Plan { job: job.clone(), revision, eval: self.ids.fresh(), steps: mem::take(&mut self.steps) },
            is_whole,
        ))
    }

    pub(super) fn take(&mut self, job: &JobKey, step: Step) -> Result<(), Halt> {
        self.steps_left = self.steps_left.checked_sub(1).ok_or(Halt::Full)?;
        let mut changes = Changes::default();
        let mut txn = Txn::new(&mut self.state, &mut changes, self.ids, self.now);
        take_step(&mut txn, job, EvalId::MIN, &step).map_err(Halt::Refused)?;
        self.steps.push(step);
        Ok(())
    }

    /// Places a copy where the placer says, or returns why it found no node.
    pub(super) fn place(&mut self, ask: &Ask<'_>, cause: Option<Cause>) -> Result<Option<Shortfall>, Halt> {
        match self.placer.place(&self.state, ask) {
            Ok(choice) => self.place_on(ask, cause, choice).map(|()| None),
            Err(shortfall) => Ok(Some(shortfall)),
        }
    }

    pub(super) fn place_on(
        &mut self,
        ask: &Ask<'_>,
        cause: Option<Cause>,
        choice: super::Choice,
    ) -> Result<(), Halt> {
        let placement = Placement {
            id: self.ids.fresh(),
            group: ask.group.name.clone(),
            slot: ask.slot,
            node: choice.node,
            score: choice.score,
            returns_before: self.state.node(choice.node).and_then(|node| self.state.returns_before(node)),
            replaces: ask.replacing.map(|old| old.id).zip(cause),
        };
        self.take(&ask.job.key, Step::Place(placement))
    }
}

/// Why a planner stopped early.
pub(super) enum Halt {
    Full,
    /// The guard turned down a step that was planned on the same state: a fault in the planner or placer.
    Refused(Refusal),
}
