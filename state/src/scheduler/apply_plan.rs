//! Asking for evaluations, and settling them with a plan.

use super::{
    guard::take_step,
    plan::{Plan, Step, Verdict},
};
use crate::model::{Applied, Eval, EvalId, EvalStatus, Refusal, Timestamp, Trigger, Txn};

/// Takes the steps that still hold, counts the others, and returns those that it took.
fn take_steps<'p>(txn: &mut Txn<'_>, plan: &'p Plan, stale: &mut usize) -> Result<Vec<&'p Step>, Refusal> {
    if txn.job(&plan.job).map(|job| job.revision) != plan.revision {
        return Err(Refusal::Stale(format!("job {} has changed", plan.job)));
    }
    let taken: Vec<&Step> =
        plan.steps.iter().filter(|step| take_step(txn, &plan.job, plan.eval, step).is_ok()).collect();
    *stale = plan.steps.len() - taken.len();
    Ok(taken)
}

/// Moves need no scheduler, so their evaluation is only a record, unless a copy still needs a node.
pub(super) fn migrate(txn: &mut Txn<'_>, plan: &Plan, stale: &mut usize) -> Applied {
    let taken = take_steps(txn, plan, stale)?;
    let left_vacancy = taken.iter().any(|step| matches!(step, Step::Vacate { .. }));
    let status = if left_vacancy { EvalStatus::Pending } else { EvalStatus::Complete };
    let eval = txn.new_eval(&plan.job, Trigger::NodeDrain).filter(|_| !taken.is_empty());
    Ok(eval.map(|eval| txn.add_eval(Eval { id: plan.eval, status, ..eval })).into_iter().collect())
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
    let Some(Verdict { evals, unplaced, whole_job }) = verdict.filter(|_| *stale == 0) else {
        return Ok(Vec::new());
    };

    let is_wanted = txn.job(&plan.job).is_some_and(|job| !job.stopped);
    let delayed = txn.pending_evals_from(&plan.job, Some(Timestamp::EPOCH)).filter(|_| !is_wanted);
    let blocked = txn.blocked_eval(&plan.job).filter(|_| *whole_job || !unplaced.is_empty());
    let outdated: Vec<EvalId> =
        delayed.chain(blocked).map(|eval| eval.id).filter(|id| !evals.contains(id)).collect();
    for id in outdated {
        txn.close_eval(id, |eval| Eval { status: EvalStatus::Canceled, ..eval });
    }

    let waiting = txn.new_eval(&plan.job, Trigger::QueuedAllocs).filter(|_| !unplaced.is_empty());
    let blocked = waiting.as_ref().map(|eval| eval.id);
    for &id in evals {
        txn.close_eval(id, |eval| Eval {
            status: EvalStatus::Complete,
            blocked,
            unplaced: unplaced.clone(),
            ..eval
        });
    }
    if let Some(eval) = waiting {
        txn.put_eval(Eval {
            status: EvalStatus::Blocked,
            previous: Some(plan.eval),
            unplaced: unplaced.clone(),
            ..eval
        });
    }
    Ok(blocked.into_iter().collect())
}
