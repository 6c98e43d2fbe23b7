//! Asking the scheduler to look at a job. The request is a record, so whoever asks needs nothing of the scheduler.

use super::txn::Txn;
use crate::model::{Eval, EvalId, EvalStatus, JobKey, NodeId, Timestamp, Trigger, Unplaced};

impl Txn<'_> {
    /// `None` if nothing is known of the job, or if the host does the scheduling.
    pub(crate) fn new_eval(&mut self, key: &JobKey, trigger: Trigger) -> Option<Eval> {
        if self.is_attached() {
            return None;
        }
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

    pub(crate) fn add_eval(&mut self, eval: Eval) -> EvalId {
        let id = eval.id;
        self.put_eval(eval);
        id
    }

    pub(crate) fn request_eval(
        &mut self,
        job: &JobKey,
        trigger: Trigger,
        node: Option<NodeId>,
    ) -> Option<EvalId> {
        let eval = self.new_eval(job, trigger)?;
        Some(self.add_eval(Eval { node, ..eval }))
    }

    /// Asks for an evaluation at `until`, unless one is already due from `from` to then.
    pub(crate) fn request_eval_at(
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

    pub(crate) fn close_eval(&mut self, id: EvalId, close: impl FnOnce(Eval) -> Eval) {
        if let Some(eval) = self.eval(id).filter(|eval| eval.status.is_open()) {
            self.put_eval(close(Eval::clone(eval)));
        }
    }
}
