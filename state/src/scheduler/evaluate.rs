//! Settles a job's evaluations.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    command::JobCommand,
    draft::{Draft, Drafted, Halt},
    plan::{Plan, Step, Verdict},
    reconcile_action::starts_alike,
    service_jobs, system_jobs,
};
use crate::{
    command::Command,
    model::{
        Alloc, Eval, Group, Job, JobKey, Name, NodeId, PlacementFailure, Refusal, State, StopReason,
        Timestamp, Trigger, Unplaced,
    },
};

#[derive(Debug, Default)]
pub struct Scheduled {
    pub command: Option<Command>,
    /// When the job's next delayed evaluation is due.
    pub revisit_at: Option<Timestamp>,
    /// The draft filled up before the job was settled.
    pub cut_short: bool,
}

/// Plans for the job's evaluations that are due or, with none, tries its blocked one again.
pub fn plan_job(draft: &mut Draft<'_>, key: &JobKey) -> Result<Scheduled, Refusal> {
    let (state, now) = (draft.state.clone(), draft.now);
    let is_due = |eval: &&Arc<Eval>| eval.wait_until.is_none_or(|at| at <= now);
    let mut evals: Vec<&Arc<Eval>> = state.pending_evals(key).take_while(is_due).collect();
    let revisit_at = state.pending_evals(key).nth(evals.len()).and_then(|eval| eval.wait_until);
    let blocked = state.blocked_eval(key);
    let is_retry = evals.is_empty();
    evals.extend(blocked.filter(|_| is_retry));
    // The CLI follows the evaluation of the request that it made, and looks there for allocations.
    let by_operator = |eval: &Eval| matches!(eval.trigger, Trigger::JobRegister | Trigger::AllocStop);
    let Some(main) = evals.iter().max_by_key(|eval| (by_operator(eval), eval.create_index)) else {
        return Ok(Scheduled { revisit_at, ..Scheduled::default() });
    };

    let job = state.job(key).filter(|job| !job.stopped);
    // With a blocked evaluation, this may be the call to try it again, so the whole job is looked at.
    let is_local = job.is_some_and(|job| job.spec.kind.is_per_node()) && blocked.is_none();
    let is_rolling = evals.iter().any(|eval| eval.trigger == Trigger::Rollout);
    let of_nodes = evals.iter().filter(|eval| eval.trigger != Trigger::Rollout);
    let nodes = of_nodes.map(|eval| eval.node).collect::<Option<BTreeSet<NodeId>>>().filter(|_| is_local);
    let mut unplaced = Unplaced::new();
    let Drafted { plan, is_whole, has_more } = draft.plan(key, |draft| {
        if nodes.is_none() {
            stop_unwanted(draft, key, job.map(Arc::as_ref))?;
        }
        let Some(job) = job else { return Ok(()) };
        for group in &job.spec.groups {
            let mut missing = Missing::default();
            if job.spec.kind.is_per_node() {
                system_jobs::reconcile(draft, job, group, nodes.as_ref(), is_rolling, &mut missing)?;
            } else {
                service_jobs::reconcile(draft, job, group, &mut missing)?;
            }
            unplaced.extend(missing.0.map(|shortfall| (group.name.clone(), shortfall)));
        }
        Ok(())
    })?;

    let is_still_blocked = is_retry && is_whole && plan.steps.is_empty() && !unplaced.is_empty();
    let has_nothing_yet = !is_whole && plan.steps.is_empty();
    let verdict =
        Verdict { evals: evals.iter().map(|eval| eval.id).collect(), unplaced, whole_job: nodes.is_none() };
    let command = Command::Job(JobCommand::Schedule {
        plan: Plan { eval: main.id, ..plan },
        verdict: is_whole.then_some(verdict),
    });
    let is_worth_a_commit = !is_still_blocked && !has_nothing_yet;
    Ok(Scheduled { command: is_worth_a_commit.then_some(command), revisit_at, cut_short: has_more })
}

/// The system jobs with an evaluation that is due. They get the room on a node before any other work.
pub fn waiting_system_jobs(state: &State, now: Timestamp) -> Vec<JobKey> {
    let is_due = |eval: &Arc<Eval>| eval.wait_until.is_none_or(|at| at <= now);
    let waiting = state.system_jobs().filter(|job| state.pending_evals(&job.key).next().is_some_and(is_due));
    waiting.map(|job| job.key.clone()).collect()
}

/// The copies of one group that found no node, with the reason of the first.
#[derive(Default)]
pub(super) struct Missing(pub Option<PlacementFailure>);

impl Missing {
    pub fn add(&mut self, shortfall: PlacementFailure) {
        match &mut self.0 {
            Some(first) => first.copies += shortfall.copies,
            None => self.0 = Some(shortfall),
        }
    }
}

/// The allocations of a group that are not yet history, in slot order.
pub(super) fn open_allocs(state: &State, job: &JobKey, group: &str) -> Vec<Arc<Alloc>> {
    state.tally(job, group).open().filter_map(|id| state.alloc(id)).cloned().collect()
}

/// Those of [`open_allocs`] that may need something although the job has not changed.
pub(super) fn unsettled_allocs(state: &State, job: &JobKey, group: &str) -> Vec<Arc<Alloc>> {
    state.tally(job, group).unsettled().filter_map(|id| state.alloc(id)).cloned().collect()
}

/// Visits the other open allocations that run an older version, those that serve least first.
///
/// `visit` says whether the update's budget held the copy back. It would then hold back all that are like it,
/// so those are skipped, and a step of a rollout costs the same in a job of any size.
pub(super) fn visit_outdated(
    state: &State,
    job: &Job,
    group: &Group,
    mut visit: impl FnMut(&Alloc) -> Result<bool, Halt>,
) -> Result<(), Halt> {
    let tally = state.tally(&job.key, &group.name);
    let mut kinds: Vec<_> =
        tally.kinds_of_holder().filter(|(revision, _)| *revision != job.revision).collect();
    kinds.sort_by_key(|(_, readiness)| *readiness);
    for (revision, readiness) in kinds {
        let all_need_budget =
            !job.spec.kind.runs_to_completion() && !starts_alike(state, job, group, revision);
        for alloc in tally.settled(revision, readiness).filter_map(|id| state.alloc(id)) {
            if visit(alloc)? && all_need_budget {
                break;
            }
        }
    }
    Ok(())
}

fn stop_unwanted(draft: &mut Draft<'_>, key: &JobKey, job: Option<&Job>) -> Result<(), Halt> {
    let reason = if job.is_some() { StopReason::NotNeeded } else { StopReason::JobStopped };
    // A job that was purged and run again may have changed its type.
    let is_wanted = |alloc: &Alloc| {
        job.is_some_and(|job| job.spec.kind == alloc.kind && job.spec.group(&alloc.group).is_some())
    };
    let has_one_kind = |job: &&Job| draft.state.job_history(key).all(|old| old.spec.kind == job.spec.kind);
    let is_all_wanted =
        |name: &Name| job.filter(has_one_kind).is_some_and(|job| job.spec.group(name).is_some());
    let groups: Vec<Name> = draft
        .state
        .groups_of(key)
        .map(|(name, _)| name.clone())
        .filter(|name| !is_all_wanted(name))
        .collect();
    for group in groups {
        for alloc in open_allocs(&draft.state, key, &group) {
            // A lost copy that may still run keeps its slot, in case the job is started again.
            let may_still_run = job.is_none() && alloc.desired.hold.is_some();
            if !is_wanted(&alloc) && !may_still_run {
                draft.take(key, Step::Stop { alloc: alloc.id, reason })?;
            }
        }
    }
    Ok(())
}
