//! Brings one group of a service or batch job to its count.

use super::{
    draft::{Draft, Halt},
    evaluate::{Missing, unsettled_allocs, visit_outdated},
    feasibility::{PlacementRequest, replacement_request},
    plan::{Cause, Step},
    reconcile_action::{ReconcileAction, has_expired, reconcile_action},
    reconnect::original_stays,
    scale_in::excess_allocs,
};
use crate::{
    drain::handover_wait,
    model::{Alloc, EvalStatus, Group, Job, Membership, PlacementFailure, StopReason, Wait, holder_of},
};

pub(super) fn reconcile(
    draft: &mut Draft<'_>,
    job: &Job,
    group: &Group,
    missing: &mut Missing,
) -> Result<(), Halt> {
    settle_disconnects(draft, job, group)?;
    trim(draft, job, group)?;
    finish_handovers(draft, job, group)?;
    let mut filling = Filling { draft, job, group, missing, is_out_of_room: false };
    let is_held_back = filling.replace()?;
    // A new copy could be the second one beside a lost copy that still runs.
    if !is_held_back {
        filling.grow()?;
    }
    Ok(())
}

fn settle_disconnects(draft: &mut Draft<'_>, job: &Job, group: &Group) -> Result<(), Halt> {
    for id in unsettled_allocs(&draft.state, &job.key, &group.name).iter().map(|alloc| alloc.id) {
        // Losing one copy can take its node down, and the node's other copies with it.
        let Some(alloc) = draft.state.alloc(id).cloned() else { continue };
        if has_expired(&alloc, draft.now) {
            draft.take(&job.key, Step::Lose { alloc: id })?;
        } else if alloc.desired.membership == Membership::Covered && alloc.observed.unknown.is_none() {
            let step = match original_stays(&draft.state, job, group, &alloc) {
                true => Step::Restore { alloc: id },
                false => Step::Stop { alloc: id, reason: StopReason::Reconnected },
            };
            draft.take(&job.key, step)?;
        }
    }
    Ok(())
}

fn finish_handovers(draft: &mut Draft<'_>, job: &Job, group: &Group) -> Result<(), Halt> {
    for alloc in unsettled_allocs(&draft.state, &job.key, &group.name) {
        if alloc.desired.membership == Membership::Outgoing
            && handover_wait(&draft.state, group, &alloc).is_none()
        {
            draft.take(&job.key, Step::Stop { alloc: alloc.id, reason: StopReason::Drained })?;
        }
    }
    Ok(())
}

/// Stops the allocations above the count.
fn trim(draft: &mut Draft<'_>, job: &Job, group: &Group) -> Result<(), Halt> {
    for alloc in excess_allocs(&draft.state, job, group) {
        draft.take(&job.key, Step::Stop { alloc, reason: StopReason::NotNeeded })?;
    }
    Ok(())
}

struct Filling<'f, 'd> {
    draft: &'f mut Draft<'d>,
    job: &'f Job,
    group: &'f Group,
    missing: &'f mut Missing,
    /// A copy with nothing special about it found no node, so the next such one won't either.
    is_out_of_room: bool,
}

impl Filling<'_, '_> {
    /// Gives each holder its fate. Returns whether a lost one may still be running.
    fn replace(&mut self) -> Result<bool, Halt> {
        let (job, group, mut is_held_back) = (self.job, self.group, false);
        let mut allocs = unsettled_allocs(&self.draft.state, &job.key, &group.name);
        // Empty slots get the room first.
        allocs.sort_by_key(|alloc| alloc.is_active());
        for alloc in allocs {
            let wait = self.follow_fate(&alloc)?;
            is_held_back |= matches!(wait, Some(Wait::SelfFencing { .. } | Wait::EndUnconfirmed { .. }));
        }
        visit_outdated(&self.draft.state.clone(), job, group, |alloc| {
            Ok(self.follow_fate(alloc)?.is_some())
        })?;
        Ok(is_held_back)
    }

    fn follow_fate(&mut self, alloc: &Alloc) -> Result<Option<Wait>, Halt> {
        let (job, group) = (self.job, self.group);
        match reconcile_action(&self.draft.state, job, group, alloc, self.draft.now) {
            ReconcileAction::Keep => {}
            ReconcileAction::UpdateInPlace => self.draft.take(&job.key, Step::Update { alloc: alloc.id })?,
            ReconcileAction::Replace(cause) => {
                self.place(&replacement_request(job, group, alloc), Some(cause))?
            }
            ReconcileAction::Wait(wait) => return self.defer(alloc, &wait).map(|()| Some(wait)),
        }
        Ok(None)
    }

    fn defer(&mut self, alloc: &Alloc, wait: &Wait) -> Result<(), Halt> {
        let (Wait::RescheduleDelay { until } | Wait::SelfFencing { until, .. }) = *wait else {
            return Ok(());
        };
        let followup = alloc.followup.as_deref().and_then(|id| self.draft.state.eval(*id));
        let comes_in_time = followup
            .filter(|eval| eval.status == EvalStatus::Pending)
            .and_then(|eval| eval.wait_until)
            .is_some_and(|at| self.draft.now < at && at <= until);
        if comes_in_time {
            Ok(())
        } else {
            self.draft.take(&self.job.key, Step::Defer { alloc: alloc.id, until })
        }
    }

    fn grow(&mut self) -> Result<(), Halt> {
        let (job, group) = (self.job, self.group);
        let mut wanted = group.count.saturating_sub(self.draft.state.tally(&job.key, &group.name).filled());
        for index in 0..group.count {
            if wanted == 0 {
                break;
            }
            if holder_of(&self.draft.state, &job.key, &group.name, index).is_none() {
                wanted -= 1;
                self.place(&PlacementRequest { job, group, index, replacing: None }, None)?;
            }
        }
        Ok(())
    }

    fn place(&mut self, ask: &PlacementRequest<'_>, cause: Option<Cause>) -> Result<(), Halt> {
        let may_take_over = |old: &Alloc| {
            !old.observed.end_confirmed && self.draft.state.node(old.node).is_some_and(|n| n.takes_work())
        };
        let is_plain = !ask.depends_on_the_copy() && !ask.replacing.is_some_and(may_take_over);
        let shortfall = match is_plain && self.is_out_of_room {
            true => Some(PlacementFailure { copies: 1, ..PlacementFailure::default() }),
            false => self.draft.place(ask, cause)?,
        };
        if let Some(shortfall) = shortfall {
            self.is_out_of_room |= is_plain;
            self.missing.add(shortfall);
        }
        Ok(())
    }
}
