//! The scheduler: settles evaluations, and tries blocked ones again when capacity appears.
//!
//! - **Woken by:** `Change::EvalPending`, `CapacityFreed`, `StorageFreed`, `NodeClosed`, `JobRecord`, a drain's
//!   `Eval`; and the deadline notifier, when a reschedule delay ends.
//! - **Sends:** `JobCommand::Schedule` to the store.

use unmoor_state::{
    model::{Eval, JobKey, NodeId, Refusal, State, Timestamp, Trigger},
    scheduler::{Draft, JobCommand, Step, plan_job, room_may_help, waiting_system_jobs},
};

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
            Change::StorageFreed => vec![ReconcileKey::Storage],
            Change::NodeClosed(node) => vec![ReconcileKey::Node(node)],
            // An update no longer waits for capacity once its deployment has failed.
            Change::JobRecord(job) => vec![ReconcileKey::Job(job.clone())],
            Change::Eval(eval) if drain_may_end_a_wait(state, eval) => {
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
        let state = &draft.state;
        match key {
            ReconcileKey::Job(job) => schedule(draft, job),
            ReconcileKey::Capacity(node) => Ok(retry_blocked(state, |job| room_may_help(state, job, *node))),
            ReconcileKey::Storage => {
                Ok(retry_blocked(state, |job| state.job(job).is_some_and(|job| job.spec.uses_volumes())))
            }
            ReconcileKey::Node(node) => Ok(review_blocked_on_closed_node(state, *node)),
            _ => Ok(Planned::nothing()),
        }
    }
}

/// Whether a drain has moved an allocation of a job whose update may be waiting for capacity.
fn drain_may_end_a_wait(state: &State, eval: &Eval) -> bool {
    if eval.trigger != Trigger::NodeDrain {
        return false;
    }
    // During a deployment, a pass that is under way may be about to store a blocked evaluation.
    state.blocked_eval(&eval.job).is_some() || state.running_deployment(&eval.job).is_some()
}

fn schedule(draft: &mut Draft<'_>, job: &JobKey) -> Result<Planned, Refusal> {
    let scheduled = plan_job(draft, job)?;
    let may_be_outdated =
        scheduled.command.as_ref().is_some_and(|command| may_outdate_its_verdict(&draft.state, command));
    let mut planned =
        Planned { command: scheduled.command.map(Into::into), ..Planned::wait_until(scheduled.revisit_at) };
    if scheduled.cut_short || may_be_outdated {
        planned.follow_ups.push(ReconcileKey::Job(job.clone()));
    }
    Ok(planned)
}

/// Whether an update's placements may have spent the budget of the allocations for which it found no capacity.
/// Those then wait for the budget instead, which only another pass shows.
fn may_outdate_its_verdict(state: &State, command: &JobCommand) -> bool {
    let JobCommand::Schedule { plan, verdict: Some(verdict) } = command else { return false };
    !verdict.unplaced.is_empty()
        && plan.steps.iter().any(|step| matches!(step, Step::Place(_)))
        && state.job(&plan.job).is_some_and(|job| job.version > 0)
}

fn retry_blocked(state: &State, may_fit_now: impl Fn(&JobKey) -> bool) -> Planned {
    let jobs = state.blocked_evals().map(|eval| &eval.job).filter(|job| may_fit_now(job));
    Planned::follow_up(jobs.cloned().map(ReconcileKey::Job))
}

/// A system job no longer waits for capacity on this node, and an update may have lost its budget with the node.
fn review_blocked_on_closed_node(state: &State, node: NodeId) -> Planned {
    let per_node = state.blocked_evals().filter(|eval| eval.kind.is_per_node());
    let on_node = state.assigned_to(node).filter_map(|alloc| state.blocked_eval(&alloc.job));
    let jobs = per_node.map(|eval| &eval.job).chain(on_node.map(|eval| &eval.job));
    Planned::follow_up(jobs.cloned().map(ReconcileKey::Job))
}
