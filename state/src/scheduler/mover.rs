//! Carries out a drain's moves: one commit stops the old allocation and places the new one.

use std::collections::BTreeMap;

use super::{
    command::JobCommand,
    draft::{Draft, Drafted, Halt},
    feasibility::replacement_request,
    plan::{Cause, Step},
};
use crate::{
    drain::{MoveAttempt, Mover, WhenNoRoom, move_group},
    model::{Alloc, Group, Job, JobKey, Name, Refusal, State, Wait},
};

#[derive(Debug)]
pub struct Moves {
    pub command: Option<JobCommand>,
    /// By group, why the allocations that stay do so.
    pub waits: BTreeMap<Name, Wait>,
    /// The draft filled up before every allocation was looked at.
    pub cut_short: bool,
}

pub fn plan_moves(draft: &mut Draft<'_>, key: &JobKey, when_no_room: WhenNoRoom) -> Result<Moves, Refusal> {
    let mut waits = BTreeMap::new();
    let Drafted { plan, cut_short, .. } = draft.plan(key, |draft| {
        // A stopped job's allocations are the scheduler's to stop.
        let Some(job) = draft.state.job(key).filter(|job| !job.stopped).cloned() else { return Ok(()) };
        let mut mover = PlacingMover { draft, job: &job };
        for group in &job.spec.groups {
            if let Some(wait) = move_group(&mut mover, key, group, when_no_room)? {
                waits.insert(group.name.clone(), wait);
            }
        }
        Ok(())
    })?;
    let command = if plan.steps.is_empty() { None } else { Some(JobCommand::Migrate(plan)) };
    Ok(Moves { command, waits, cut_short })
}

struct PlacingMover<'m, 'd> {
    draft: &'m mut Draft<'d>,
    job: &'m Job,
}

impl Mover for PlacingMover<'_, '_> {
    type Error = Halt;

    fn state(&self) -> &State {
        &self.draft.state
    }

    fn start_move(&mut self, group: &Group, alloc: &Alloc) -> Result<MoveAttempt, Halt> {
        let request = replacement_request(self.job, group, alloc);
        Ok(match self.draft.place(&request, Some(Cause::Drain))? {
            None => MoveAttempt::Started,
            Some(failure) => MoveAttempt::NoCapacity { failure, others_may_fit: request.depends_on_alloc() },
        })
    }

    fn stop_unreplaced(&mut self, alloc: &Alloc) -> Result<(), Halt> {
        self.draft.take(&self.job.key, Step::Vacate { alloc: alloc.id })
    }
}
