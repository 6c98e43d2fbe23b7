//! Which copies of a job may leave their draining nodes now.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    command::JobCommand,
    draft::{Draft, Drafted, Halt},
    feasibility::replacement_request,
    plan::{Cause, Step},
};
use crate::{
    command::Command,
    drain::{WhenNoRoom, drain_budget, earlier_tier, is_needed},
    model::{Group, Job, JobKey, Name, Refusal, Wait},
};

#[derive(Debug)]
pub struct Moves {
    pub command: Option<Command>,
    /// By group, why the copies that stay do so.
    pub waits: BTreeMap<Name, Wait>,
    /// The draft filled up before every copy was looked at.
    pub cut_short: bool,
}

pub fn plan_moves(draft: &mut Draft<'_>, key: &JobKey, when_no_room: WhenNoRoom) -> Result<Moves, Refusal> {
    let mut waits = BTreeMap::new();
    let Drafted { plan, has_more, .. } = draft.plan(key, |draft| {
        // A stopped job's copies are the scheduler's to stop.
        let Some(job) = draft.state.job(key).filter(|job| !job.stopped).cloned() else { return Ok(()) };
        for group in &job.spec.groups {
            waits
                .extend(move_group(draft, &job, group, when_no_room)?.map(|wait| (group.name.clone(), wait)));
        }
        Ok(())
    })?;
    Ok(Moves {
        command: (!plan.steps.is_empty()).then_some(Command::Job(JobCommand::Migrate(plan))),
        waits,
        cut_short: has_more,
    })
}

fn move_group(
    draft: &mut Draft<'_>,
    job: &Job,
    group: &Group,
    when_no_room: WhenNoRoom,
) -> Result<Option<Wait>, Halt> {
    let before = draft.state.clone();
    let leaving = before.tally(&job.key, &group.name).leaving().filter_map(|id| before.alloc(id));
    let mut no_room = None;
    for alloc in leaving
        .map(Arc::as_ref)
        .filter(|alloc| !is_needed(&before, alloc) && earlier_tier(&before, alloc).is_none())
    {
        // The cheapest copies come first, so no later one would pass either.
        if let Err(wait) = drain_budget(&draft.state, group, alloc) {
            return Ok(no_room.or(Some(wait)));
        }
        let ask = replacement_request(job, group, alloc);
        let Some(shortfall) = draft.place(&ask, Some(Cause::Drain))? else { continue };
        if when_no_room == WhenNoRoom::Stop && !group.starts_first() {
            draft.take(&job.key, Step::Vacate { alloc: alloc.id })?;
            continue;
        }
        no_room = Some(Wait::NoRoom(shortfall));
        if !ask.depends_on_the_copy() {
            break;
        }
    }
    Ok(no_room)
}
