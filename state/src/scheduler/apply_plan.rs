//! Committing a plan, and closing the evaluations that it settles.

use super::{
    guard::take_step,
    plan::{Plan, Step, Verdict},
};
use crate::model::{Applied, Eval, EvalId, EvalStatus, JobKey, Refusal, Timestamp, Trigger, Txn};

/// Takes the steps that still hold, counts the others, and returns those that it took.
fn take_steps<'p>(txn: &mut Txn<'_>, plan: &'p Plan, stale: &mut usize) -> Result<Vec<&'p Step>, Refusal> {
    if txn.job(&plan.job).map(|job| job.revision) != plan.revision {
        return Err(Refusal::Stale(format!("job {} has changed", plan.job)));
    }
    let mut taken = Vec::new();
    for step in &plan.steps {
        if take_step(txn, &plan.job, plan.eval, step).is_ok() {
            taken.push(step);
        }
    }
    *stale = plan.steps.len() - taken.len();
    Ok(taken)
}

/// Moves need no scheduler, so their evaluation is only a record, unless an allocation still needs a node.
pub(super) fn migrate(txn: &mut Txn<'_>, plan: &Plan, stale: &mut usize) -> Applied {
    let taken = take_steps(txn, plan, stale)?;
    let Some(eval) = txn.new_eval(&plan.job, Trigger::NodeDrain) else { return Ok(Vec::new()) };
    if taken.is_empty() {
        return Ok(Vec::new());
    }
    let left_vacancy = taken.iter().any(|step| matches!(step, Step::Vacate { .. }));
    let status = if left_vacancy { EvalStatus::Pending } else { EvalStatus::Complete };
    Ok(vec![txn.add_eval(Eval { id: plan.eval, status, ..eval })])
}

pub(super) fn schedule(
    txn: &mut Txn<'_>,
    plan: &Plan,
    verdict: Option<&Verdict>,
    stale: &mut usize,
) -> Applied {
    if !txn.eval(plan.eval).is_some_and(|eval| eval.status.is_open()) {
        return Err(Refusal::Stale(format!("evaluation {} has ended", plan.eval)));
    }
    take_steps(txn, plan, stale)?;
    let Some(verdict) = verdict else { return Ok(Vec::new()) };
    // The evaluations stay open, so that the job is planned again.
    if *stale > 0 {
        return Ok(Vec::new());
    }
    cancel_outdated_evals(txn, &plan.job, verdict);
    Ok(complete_evals(txn, plan, verdict).into_iter().collect())
}

fn cancel_outdated_evals(txn: &mut Txn<'_>, job: &JobKey, verdict: &Verdict) {
    let mut outdated: Vec<EvalId> = Vec::new();
    if txn.job(job).is_none_or(|job| job.stopped) {
        let delayed = txn.pending_evals_from(job, Some(Timestamp::EPOCH));
        outdated.extend(delayed.map(|eval| eval.id));
    }
    outdated.extend(txn.blocked_eval(job).map(|eval| eval.id));
    outdated.retain(|id| !verdict.evals.contains(id));
    for id in outdated {
        txn.close_eval(id, |eval| Eval { status: EvalStatus::Canceled, ..eval });
    }
}

/// Returns the blocked evaluation that now waits for capacity, if something found no node.
fn complete_evals(txn: &mut Txn<'_>, plan: &Plan, verdict: &Verdict) -> Option<EvalId> {
    let unplaced = &verdict.unplaced;
    let follow_up = txn.new_eval(&plan.job, Trigger::QueuedAllocs);
    let blocked = if unplaced.is_empty() { None } else { follow_up };
    let blocked_id = blocked.as_ref().map(|eval| eval.id);
    for &id in &verdict.evals {
        txn.close_eval(id, |eval| Eval {
            status: EvalStatus::Complete,
            blocked: blocked_id,
            unplaced: unplaced.clone(),
            ..eval
        });
    }
    if let Some(eval) = blocked {
        txn.put_eval(Eval {
            status: EvalStatus::Blocked,
            previous: Some(plan.eval),
            unplaced: unplaced.clone(),
            ..eval
        });
    }
    blocked_id
}
