//! Settles a job's evaluations.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    command::JobCommand,
    draft::{Draft, Drafted, Halt},
    plan::{Plan, Step, Verdict},
    service_jobs, system_jobs,
};
use crate::model::{
    Alloc, Eval, EvalId, EvalStatus, Job, JobKey, Name, NodeId, Refusal, State, StopReason, Timestamp,
    Trigger, Unplaced,
};

#[derive(Debug, Default)]
pub struct Scheduled {
    pub command: Option<JobCommand>,
    /// When the job's next delayed evaluation is due.
    pub revisit_at: Option<Timestamp>,
    /// The draft filled up before the job was settled.
    pub cut_short: bool,
}

/// Plans for the job's evaluations that are due or, with none, tries its blocked one again.
pub fn plan_job(draft: &mut Draft<'_>, key: &JobKey) -> Result<Scheduled, Refusal> {
    let state = draft.state.clone();
    let now = draft.now;
    let mut evals: Vec<&Arc<Eval>> = state.pending_evals(key).take_while(|eval| is_due(eval, now)).collect();
    let revisit_at = state.pending_evals(key).nth(evals.len()).and_then(|eval| eval.wait_until);
    let is_retry = evals.is_empty();
    if is_retry {
        evals.extend(state.blocked_eval(key));
    }
    let Some(main_eval) = main_eval(&evals) else {
        return Ok(Scheduled { revisit_at, ..Scheduled::default() });
    };

    let job = state.job(key).filter(|job| !job.stopped).map(Arc::as_ref);
    let scope = scope_of(&state, job, &evals);
    let mut unplaced = Unplaced::new();
    let Drafted { plan, is_whole, cut_short } =
        draft.plan(key, |draft| reconcile_job(draft, key, job, &scope, &mut unplaced))?;

    if plan.steps.is_empty() {
        let is_still_blocked = is_retry && !unplaced.is_empty();
        if is_still_blocked || !is_whole {
            return Ok(Scheduled { command: None, revisit_at, cut_short });
        }
    }
    let verdict = Verdict { evals: evals.iter().map(|eval| eval.id).collect(), unplaced };
    let command =
        JobCommand::Schedule { plan: Plan { eval: main_eval, ..plan }, verdict: is_whole.then_some(verdict) };
    Ok(Scheduled { command: Some(command), revisit_at, cut_short })
}

fn is_due(eval: &Eval, now: Timestamp) -> bool {
    eval.wait_until.is_none_or(|at| at <= now)
}

/// The evaluation that new allocations belong to: an operator's newest, or else the newest of all.
///
/// The CLI follows the evaluation of the request that it made, and looks there for allocations.
fn main_eval(evals: &[&Arc<Eval>]) -> Option<EvalId> {
    let newest = |pick: fn(&Eval) -> bool| {
        evals.iter().filter(|eval| pick(eval)).max_by_key(|eval| eval.create_index).map(|eval| eval.id)
    };
    newest(|eval| matches!(eval.trigger, Trigger::JobRegister | Trigger::AllocStop))
        .or_else(|| newest(|_| true))
}

/// How much of a job one plan looks at.
pub(super) enum Scope {
    WholeJob,
    /// Only these nodes of a system job.
    Nodes {
        ids: BTreeSet<NodeId>,
        /// The plan also takes a rollout's next step, which may be on any node.
        continues_rollout: bool,
    },
}

fn scope_of(state: &State, job: Option<&Job>, evals: &[&Arc<Eval>]) -> Scope {
    let Some(job) = job else { return Scope::WholeJob };
    if !job.spec.kind.is_per_node() {
        return Scope::WholeJob;
    }
    let mut ids = BTreeSet::new();
    let mut continues_rollout = false;
    // This may be the call to try the blocked evaluation again.
    if let Some(blocked) = state.blocked_eval(&job.key) {
        let Some(nodes) = system_jobs::nodes_waited_for(job, blocked) else { return Scope::WholeJob };
        ids.extend(nodes);
        continues_rollout = state.has_outdated_allocs(job);
    }
    for eval in evals.iter().filter(|eval| eval.status != EvalStatus::Blocked) {
        if eval.trigger == Trigger::Rollout {
            continues_rollout = true;
            continue;
        }
        let Some(node) = eval.node else { return Scope::WholeJob };
        ids.insert(node);
    }
    Scope::Nodes { ids, continues_rollout }
}

/// `job` is `None` if the job is stopped or purged.
fn reconcile_job(
    draft: &mut Draft<'_>,
    key: &JobKey,
    job: Option<&Job>,
    scope: &Scope,
    unplaced: &mut Unplaced,
) -> Result<(), Halt> {
    if matches!(scope, Scope::WholeJob) {
        stop_unwanted(draft, key, job)?;
    }
    let Some(job) = job else { return Ok(()) };
    for group in &job.spec.groups {
        let failure = if job.spec.kind.is_per_node() {
            system_jobs::reconcile(draft, job, group, scope)?
        } else {
            service_jobs::reconcile(draft, job, group)?
        };
        if let Some(failure) = failure {
            unplaced.insert(group.name.clone(), failure);
        }
    }
    Ok(())
}

/// The system jobs with an evaluation that is due. They get the capacity on a node before any other work.
pub fn waiting_system_jobs(state: &State, now: Timestamp) -> Vec<JobKey> {
    let has_due_eval = |job: &JobKey| state.pending_evals(job).next().is_some_and(|eval| is_due(eval, now));
    state.system_jobs().map(|job| &job.key).filter(|job| has_due_eval(job)).cloned().collect()
}

/// Stops the allocations of a stopped job, and those of groups that the job no longer has.
fn stop_unwanted(draft: &mut Draft<'_>, key: &JobKey, job: Option<&Job>) -> Result<(), Halt> {
    let reason = if job.is_some() { StopReason::NotNeeded } else { StopReason::JobStopped };
    let groups: Vec<Name> = draft
        .state
        .groups_of(key)
        .map(|(name, _)| name)
        .filter(|name| may_have_unwanted(&draft.state, job, name))
        .cloned()
        .collect();
    let before = draft.state.clone();
    for group in groups {
        for alloc in before.tally(key, &group).open().filter_map(|id| before.alloc(id)) {
            if is_unwanted(job, alloc) {
                draft.take(key, Step::Stop { alloc: alloc.id, reason })?;
            }
        }
    }
    Ok(())
}

/// Spares the usual plan a pass over the group's allocations.
fn may_have_unwanted(state: &State, job: Option<&Job>, group: &str) -> bool {
    let Some(job) = job else { return true };
    // A job that was purged and run again may have changed its type.
    let has_changed_kind = state.job_history(&job.key).any(|old| old.spec.kind != job.spec.kind);
    has_changed_kind || job.spec.group(group).is_none()
}

fn is_unwanted(job: Option<&Job>, alloc: &Alloc) -> bool {
    match job {
        Some(job) => job.spec.kind != alloc.kind || job.spec.group(&alloc.group).is_none(),
        // A lost allocation that may still run keeps its index, in case the job is started again.
        None => alloc.desired.hold.is_none(),
    }
}
