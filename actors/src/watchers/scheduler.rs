//! The scheduler: settles evaluations, and tries blocked ones again when capacity appears.
//!
//! - **Woken by:** `Change::EvalPending`, `CapacityFreed`, `ValueFreed`, `StorageFreed`, `NodeClosed`, `JobRecord`,
//!   any change to a job whose update is blocked; and the deadline notifier, when a reschedule delay ends.
//! - **Sends:** `JobCommand::Schedule` to the store.

use unmoor_state::{
    model::{JobKey, NodeId, Refusal, State, Timestamp},
    scheduler::{Draft, plan_job, waiting_system_jobs, waits_on_node},
};

use super::waiting::wake_waiting;
use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("scheduler");

#[derive(Clone, Default)]
pub(crate) struct Scheduler;

impl Watcher for Scheduler {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Planning;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::EvalPending(job) => vec![ReconcileKey::Job(job.clone())],
            // Even if nothing waits for capacity yet: a pass that is under way may be about to.
            Change::CapacityFreed(node) => vec![ReconcileKey::Capacity(node)],
            Change::ValueFreed(job) => vec![ReconcileKey::Job(job.clone())],
            Change::StorageFreed => vec![ReconcileKey::Storage],
            Change::NodeClosed(node) => vec![ReconcileKey::Node(node)],
            // An update no longer waits for capacity once its deployment has failed.
            Change::JobRecord(job) => vec![ReconcileKey::Job(job.clone())],
            // An update waits for capacity only for what its budget lets it replace, and health changes the budget.
            Change::Job(job) if has_blocked_update(state, job) && has_outdated_allocs(state, job) => {
                vec![ReconcileKey::Job(job.clone())]
            }
            // So may a drain's move, or anything that happened while the pass that blocked the job was under way.
            Change::Eval(eval) if has_blocked_update(state, &eval.job) => {
                vec![ReconcileKey::Job(eval.job.clone())]
            }
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        let has_work =
            |job: &JobKey| state.pending_evals(job).next().is_some() || state.blocked_eval(job).is_some();
        state.known_jobs().filter(|job| has_work(job)).cloned().map(ReconcileKey::Job).collect()
    }

    /// The snapshot may hold a new node whose system jobs are not among the dirty keys yet.
    fn urgent_keys(state: &State, now: Timestamp) -> Vec<ReconcileKey> {
        waiting_system_jobs(state, now).into_iter().map(ReconcileKey::Job).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        _: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        match key {
            ReconcileKey::Job(job) => schedule(draft, job),
            ReconcileKey::Node(node) => Ok(review_blocked_on_closed_node(&draft.state, *node)),
            _ => Ok(wake_waiting(draft, &draft.state.waiting_jobs().clone(), |_, _| true, key)),
        }
    }
}

/// Whether an update of the job may be waiting for capacity.
fn has_blocked_update(state: &State, key: &JobKey) -> bool {
    if state.blocked_eval(key).is_none() {
        return false;
    }
    state.job(key).is_some_and(|job| job.version > 0)
}

fn has_outdated_allocs(state: &State, key: &JobKey) -> bool {
    state.job(key).is_some_and(|job| state.has_outdated_allocs(job))
}

fn schedule(draft: &mut Draft<'_>, job: &JobKey) -> Result<Planned, Refusal> {
    let scheduled = plan_job(draft, job)?;
    let mut planned =
        Planned { command: scheduled.command.map(Into::into), ..Planned::wait_until(scheduled.revisit_at) };
    if scheduled.cut_short {
        planned.follow_ups.push(ReconcileKey::Job(job.clone()));
    }
    Ok(planned)
}

/// A system job no longer waits for capacity on this node, and an update may have lost its budget with the node.
fn review_blocked_on_closed_node(state: &State, node: NodeId) -> Planned {
    let waiting = state.waiting_jobs();
    let per_node = waiting.per_node().filter(|job| waits_on_node(state, job, node));
    let on_node = state.assigned_to(node).map(|alloc| &alloc.job).filter(|job| waiting.contains(job));
    let jobs = per_node.chain(on_node);
    Planned::follow_up(jobs.cloned().map(ReconcileKey::Job))
}
