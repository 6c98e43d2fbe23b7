//! Brings one group of a service or batch job to its count.

use super::{
    draft::{Draft, Halt},
    feasibility::{PlacementRequest, replacement_request},
    group_allocs::{Visited, unsettled_allocs, visit_outdated},
    plan::{Cause, Step},
    reconcile_action::{ReconcileAction, has_expired, reconcile_action},
    reconnect::{has_reconnected, original_stays},
    scale_in::excess_allocs,
};
use crate::{
    drain::handover_wait,
    model::{Alloc, EvalStatus, Group, Job, Membership, PlacementFailure, StopReason, Timestamp, Wait},
};

/// Returns how many allocations found no node, with the reason of the first.
pub(super) fn reconcile(
    draft: &mut Draft<'_>,
    job: &Job,
    group: &Group,
) -> Result<Option<PlacementFailure>, Halt> {
    settle_disconnects(draft, job, group)?;
    stop_excess(draft, job, group)?;
    finish_handovers(draft, job, group)?;
    let mut reconciler = ServiceReconciler {
        draft,
        job,
        group,
        failure: None,
        is_out_of_capacity: false,
        lost_alloc_may_run: false,
    };
    reconciler.reconcile_unsettled()?;
    reconciler.reconcile_outdated()?;
    // A new allocation could be a second one beside a lost one that still runs.
    if !reconciler.lost_alloc_may_run {
        reconciler.scale_out()?;
    }
    Ok(reconciler.failure)
}

fn settle_disconnects(draft: &mut Draft<'_>, job: &Job, group: &Group) -> Result<(), Halt> {
    for id in unsettled_allocs(&draft.state, &job.key, &group.name).iter().map(|alloc| alloc.id) {
        // Losing one allocation can take its node down, and the node's other allocations with it.
        let Some(alloc) = draft.state.alloc(id).cloned() else { continue };
        if has_expired(&alloc, draft.now) {
            draft.take(&job.key, Step::Lose { alloc: id })?;
        } else if has_reconnected(&alloc) {
            let step = if original_stays(&draft.state, job, group, &alloc) {
                Step::Restore { alloc: id }
            } else {
                Step::Stop { alloc: id, reason: StopReason::Reconnected }
            };
            draft.take(&job.key, step)?;
        }
    }
    Ok(())
}

/// Stops the allocations of start-first moves whose replacements are ready.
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
fn stop_excess(draft: &mut Draft<'_>, job: &Job, group: &Group) -> Result<(), Halt> {
    for alloc in excess_allocs(&draft.state, job, group) {
        draft.take(&job.key, Step::Stop { alloc, reason: StopReason::NotNeeded })?;
    }
    Ok(())
}

struct ServiceReconciler<'r, 'd> {
    draft: &'r mut Draft<'d>,
    job: &'r Job,
    group: &'r Group,
    failure: Option<PlacementFailure>,
    /// An interchangeable allocation found no node, so the next such one won't either.
    is_out_of_capacity: bool,
    lost_alloc_may_run: bool,
}

impl ServiceReconciler<'_, '_> {
    fn reconcile_unsettled(&mut self) -> Result<(), Halt> {
        let mut allocs = unsettled_allocs(&self.draft.state, &self.job.key, &self.group.name);
        // Indexes with nothing running get the capacity first.
        allocs.sort_by_key(|alloc| alloc.is_active());
        for alloc in allocs {
            if let Some(Wait::SelfFencing { .. } | Wait::EndUnconfirmed { .. }) =
                self.reconcile_alloc(&alloc)?
            {
                self.lost_alloc_may_run = true;
            }
        }
        Ok(())
    }

    fn reconcile_outdated(&mut self) -> Result<(), Halt> {
        let before = self.draft.state.clone();
        visit_outdated(&before, self.job, self.group, |alloc| match self.reconcile_alloc(alloc)? {
            Some(_) => Ok(Visited::MustWait),
            None => Ok(Visited::Handled),
        })
    }

    /// Returns what the allocation waits for, if anything.
    fn reconcile_alloc(&mut self, alloc: &Alloc) -> Result<Option<Wait>, Halt> {
        let Self { job, group, .. } = *self;
        match reconcile_action(&self.draft.state, job, group, alloc, self.draft.now) {
            ReconcileAction::Keep => {}
            ReconcileAction::UpdateInPlace => self.draft.take(&job.key, Step::Update { alloc: alloc.id })?,
            ReconcileAction::Replace(cause) => {
                self.place(&replacement_request(job, group, alloc), Some(cause))?
            }
            ReconcileAction::Wait(wait) => {
                if let Wait::RescheduleDelay { until } | Wait::SelfFencing { until, .. } = wait {
                    self.defer(alloc, until)?;
                }
                return Ok(Some(wait));
            }
        }
        Ok(None)
    }

    /// Has the job evaluated again by `until`, unless the allocation's follow-up sees to that already.
    fn defer(&mut self, alloc: &Alloc, until: Timestamp) -> Result<(), Halt> {
        let followup = alloc.followup.as_deref().and_then(|id| self.draft.state.eval(*id));
        let comes_in_time = followup
            .filter(|eval| eval.status == EvalStatus::Pending)
            .and_then(|eval| eval.wait_until)
            .is_some_and(|at| self.draft.now < at && at <= until);
        if comes_in_time {
            return Ok(());
        }
        self.draft.take(&self.job.key, Step::Defer { alloc: alloc.id, until })
    }

    /// Fills the lowest free indexes, up to the group's count.
    fn scale_out(&mut self) -> Result<(), Halt> {
        let Self { job, group, .. } = *self;
        let mut wanted = group.count.saturating_sub(self.draft.state.tally(&job.key, &group.name).filled());
        let mut index = 0;
        while wanted > 0 {
            index = self.draft.state.tally(&job.key, &group.name).first_free_index_from(index);
            if index >= group.count {
                break;
            }
            let request = PlacementRequest { job, group, index, replacing: None };
            if self.is_out_of_capacity && self.is_interchangeable(&request) {
                self.add_failure(PlacementFailure { allocs: wanted, ..PlacementFailure::default() });
                break;
            }
            self.place(&request, None)?;
            wanted -= 1;
            index += 1;
        }
        Ok(())
    }

    fn place(&mut self, request: &PlacementRequest<'_>, cause: Option<Cause>) -> Result<(), Halt> {
        let is_interchangeable = self.is_interchangeable(request);
        if is_interchangeable && self.is_out_of_capacity {
            self.add_failure(PlacementFailure { allocs: 1, ..PlacementFailure::default() });
            return Ok(());
        }
        if let Some(failure) = self.draft.place(request, cause)? {
            self.is_out_of_capacity |= is_interchangeable;
            self.add_failure(failure);
        }
        Ok(())
    }

    /// Whether the request fits on the same nodes as any other of its group.
    fn is_interchangeable(&self, request: &PlacementRequest<'_>) -> bool {
        if request.depends_on_alloc() {
            return false;
        }
        let Some(old) = request.replacing else { return true };
        let may_inherit_capacity = !old.observed.end_confirmed
            && self.draft.state.node(old.node).is_some_and(|node| node.takes_work());
        !may_inherit_capacity
    }

    fn add_failure(&mut self, failure: PlacementFailure) {
        match &mut self.failure {
            Some(first) => first.allocs += failure.allocs,
            None => self.failure = Some(failure),
        }
    }
}
