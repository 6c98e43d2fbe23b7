//! What nodes say about their allocations.

use std::{collections::BTreeMap, num::NonZeroU64, sync::Arc};

use super::returning_nodes;
use crate::model::{
    Alloc, AllocId, Applied, ClientStatus, JobKind, Membership, NodeId, NodeStatus, Profile, State,
    StopReason, TaskStates, Timestamp, Trigger, Txn,
};

pub(super) fn apply_report(txn: &mut Txn<'_>, id: NodeId, updates: &[AllocUpdate]) -> Applied {
    let node = txn.node_to_edit(id)?;
    let mut triggers = BTreeMap::new();
    // Ignored updates alone do not bring a disconnected node back.
    let mut has_reported = updates.is_empty();
    for update in updates {
        let Some(old) = txn.alloc(update.id).filter(|alloc| alloc.node == id).cloned() else { continue };
        if is_ignored(node.status, &old, update) {
            has_reported |= node.status.is_connected();
            continue;
        }
        let mut new = updated(&old, update, txn.now);
        if new.observed.healthy == Some(true) && ignores_probe(txn, &node.profile, &new) {
            new.observed.healthy = None;
        }
        if let Some(trigger) = eval_trigger(txn, &old, &new) {
            triggers.insert(old.job.clone(), trigger);
        }
        txn.put_alloc(new);
        has_reported = true;
    }
    let mut evals = Vec::new();
    if has_reported {
        evals = returning_nodes::mark_ready_after_report(txn, node)?;
    }
    for (job, trigger) in triggers {
        // The next wave of a rollout may be on any node.
        let only_node = if trigger == Trigger::Rollout { None } else { Some(id) };
        evals.extend(txn.request_eval(&job, trigger, only_node));
    }
    Ok(evals)
}

fn is_ignored(node_status: NodeStatus, alloc: &Alloc, update: &AllocUpdate) -> bool {
    if alloc.observed.end_confirmed {
        return true;
    }
    // Only the server may call an allocation unknown.
    if update.status == ClientStatus::Unknown {
        return true;
    }
    // The end of an allocation counts however late it is reported.
    if update.status.is_final() {
        return false;
    }
    // Nothing brings an ended allocation back, and only a heartbeat brings a down node back.
    if alloc.has_ended() || node_status == NodeStatus::Down {
        return true;
    }
    is_overtaken(alloc, update)
}

/// An agent that was downgraded under a running allocation judges its health by the process alone.
fn ignores_probe(state: &State, profile: &Profile, alloc: &Alloc) -> bool {
    !profile.runs_probes() && state.group_of(alloc).is_some_and(|group| group.has_probe())
}

/// Whether a newer report on this allocation has arrived already. A repeat of the newest is not overtaken.
fn is_overtaken(alloc: &Alloc, update: &AllocUpdate) -> bool {
    match (update.sequence, alloc.observed.report_sequence) {
        (Some(sequence), Some(newest)) => sequence < newest.get(),
        _ => false,
    }
}

fn updated(old: &Alloc, update: &AllocUpdate, now: Timestamp) -> Alloc {
    let mut alloc = old.clone();
    if let Some(tasks) = &update.tasks {
        alloc.observed.tasks = Some(tasks.clone());
    }
    if !old.has_ended() {
        alloc.observed.status = update.status;
        alloc.observed.healthy = update.healthy;
        alloc.observed.unknown = None;
        if let Some(sequence) = update.sequence.and_then(NonZeroU64::new) {
            alloc.observed.report_sequence = Some(sequence);
        }
    }
    if update.status == ClientStatus::Running {
        alloc.observed.started_at.get_or_insert(now);
    }
    if update.status.is_final() {
        alloc.observed.end_confirmed = true;
        alloc.observed.ended_at.get_or_insert(now);
        alloc.desired.hold = None;
    }
    // A node reports `lost` for work that it stopped through no fault of the work's own.
    if update.status == ClientStatus::Lost {
        alloc.vacate(StopReason::Lost);
        // Batch work that a deadline was meant to cut short had stopped already, so it must run again.
        if alloc.desired.membership == Membership::Current && alloc.kind == JobKind::Batch {
            alloc.desired.membership = Membership::Vacated;
        }
    }
    alloc
}

/// Why the scheduler should look at the job after this change, if it should.
fn eval_trigger(state: &State, old: &Alloc, new: &Alloc) -> Option<Trigger> {
    if old.is_retired() {
        return None;
    }
    if old.observed.status == ClientStatus::Unknown {
        return Some(Trigger::Reconnect);
    }
    if new.observed.end_confirmed {
        return needs_replacement(old, new).then_some(Trigger::AllocFailure);
    }
    if old.observed.healthy == new.observed.healthy && old.observed.status == new.observed.status {
        return None;
    }
    let tally = state.tally(&new.job, &new.group);
    if tally.has_outgoing() {
        return Some(Trigger::NodeDrain);
    }
    let current_revision = state.job(&new.job)?.revision;
    let has_outdated_allocs = tally.holders(|revision, _| revision != current_revision) > 0;
    if has_outdated_allocs && new.observed.healthy.is_some() {
        return Some(Trigger::Rollout);
    }
    None
}

/// Whether the end that a node has just confirmed leaves the scheduler something to replace.
fn needs_replacement(old: &Alloc, ended: &Alloc) -> bool {
    if ended.observed.status == ClientStatus::Lost {
        return old.desired.hold.is_some() || old.desired.membership == Membership::Current;
    }
    if ended.desired.stop.is_some() {
        return false;
    }
    match ended.kind {
        JobKind::Service => true,
        JobKind::Batch => ended.observed.status == ClientStatus::Failed,
        JobKind::System | JobKind::Sysbatch => false,
    }
}

/// What a node says about one allocation.
#[derive(Clone, Debug)]
pub struct AllocUpdate {
    pub id: AllocId,
    pub status: ClientStatus,
    pub healthy: Option<bool>,
    pub tasks: Option<Arc<TaskStates>>,
    /// Rises with each of the node's reports, so that a late one can be told from a new one.
    pub sequence: Option<u64>,
}
