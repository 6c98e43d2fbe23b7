//! Asking for evaluations, and settling them with a plan.

use super::{Applied, take_step};
use crate::{
    Eval, EvalId, EvalStatus, JobKey, NodeId, Plan, Refusal, Step, Timestamp, Trigger, Txn, Unplaced, Verdict,
};

impl Txn<'_> {
    /// `None` if nothing is known of the job.
    fn new_eval(&mut self, key: &JobKey, trigger: Trigger) -> Option<Eval> {
        let job = self.job_history(key).next()?.clone();
        Some(Eval {
            id: self.ids.fresh(),
            job: key.clone(),
            revision: job.revision,
            kind: job.spec.kind,
            priority: job.spec.priority,
            trigger,
            status: EvalStatus::Pending,
            node: None,
            wait_until: None,
            previous: None,
            deployment: self.running_deployment(key).map(|deployment| deployment.id),
            blocked: None,
            unplaced: Unplaced::new(),
            created_at: self.now,
            modified_at: self.now,
            create_index: self.index,
            modify_index: self.index,
        })
    }

    fn add_eval(&mut self, eval: Eval) -> EvalId {
        let id = eval.id;
        self.put_eval(eval);
        id
    }

    pub(super) fn ask_eval(
        &mut self,
        job: &JobKey,
        trigger: Trigger,
        node: Option<NodeId>,
    ) -> Option<EvalId> {
        let eval = self.new_eval(job, trigger)?;
        Some(self.add_eval(Eval { node, ..eval }))
    }

    /// Asks for an evaluation at `until`, unless one is already due from `from` to then.
    pub(super) fn ask_eval_at(
        &mut self,
        job: &JobKey,
        trigger: Trigger,
        from: Timestamp,
        until: Timestamp,
    ) -> Option<EvalId> {
        let shared =
            self.pending_evals_from(job, Some(from)).next().filter(|eval| eval.wait_until <= Some(until));
        if let Some(eval) = shared {
            return Some(eval.id);
        }
        let eval = self.new_eval(job, trigger)?;
        Some(self.add_eval(Eval { wait_until: Some(until), ..eval }))
    }

    fn close_eval(&mut self, id: EvalId, close: impl FnOnce(Eval) -> Eval) {
        if let Some(eval) = self.eval(id).filter(|eval| eval.status.is_open()) {
            self.put_eval(close(Eval::clone(eval)));
        }
    }
}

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
