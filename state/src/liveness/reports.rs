//! What nodes say about their allocations.

use std::{collections::BTreeMap, num::NonZeroU64, sync::Arc};

use super::lost_nodes;
use crate::model::{
    Alloc, AllocId, Applied, ClientStatus, JobKind, Membership, NodeId, NodeStatus, State, StopReason,
    TaskStates, Timestamp, Trigger, Txn,
};

pub(super) fn take(txn: &mut Txn<'_>, id: NodeId, updates: &[AllocUpdate]) -> Applied {
    let node = txn.node_to_edit(id)?;
    let (mut triggers, mut counts) = (BTreeMap::new(), updates.is_empty());
    for update in updates {
        let Some(old) = txn.alloc(update.id).filter(|alloc| alloc.node == id).cloned() else { continue };
        // Nothing brings an ended allocation back, and only a heartbeat brings a down node back.
        let is_outdated = old.has_ended() || node.status == NodeStatus::Down || is_overtaken(&old, update);
        let is_late = is_outdated && !update.status.is_final();
        if old.observed.end_confirmed || is_late || update.status == ClientStatus::Unknown {
            counts |= node.status.is_connected();
            continue;
        }
        let new = updated(&old, update, txn.now);
        if let Some(trigger) = trigger(txn, &old, &new) {
            triggers.insert(old.job.clone(), trigger);
        }
        txn.put_alloc(new);
        counts = true;
    }
    let mut evals = if counts { lost_nodes::reported(txn, node)? } else { Vec::new() };
    for (job, trigger) in triggers {
        // The next wave of a rollout may be on any node.
        evals.extend(txn.request_eval(&job, trigger, Some(id).filter(|_| trigger != Trigger::Rollout)));
    }
    Ok(evals)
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
        (alloc.observed.status, alloc.observed.healthy, alloc.observed.unknown) =
            (update.status, update.healthy, None);
        alloc.observed.report_sequence =
            update.sequence.and_then(NonZeroU64::new).or(old.observed.report_sequence);
    }
    if update.status == ClientStatus::Running {
        alloc.observed.started_at = old.observed.started_at.or(Some(now));
    }
    if update.status.is_final() {
        (alloc.observed.end_confirmed, alloc.observed.ended_at, alloc.desired.hold) =
            (true, old.observed.ended_at.or(Some(now)), None);
    }
    // A node says `lost` of work that it stopped through no fault of the work's own.
    if update.status == ClientStatus::Lost {
        alloc.vacate(StopReason::Lost);
        // Batch work that a deadline was meant to cut short had stopped already, so it is owed another run.
        if alloc.desired.membership == Membership::Holds && alloc.kind == JobKind::Batch {
            alloc.desired.membership = Membership::Vacated;
        }
    }
    alloc
}

/// Why the scheduler should look at the job after this change, if it should.
fn trigger(state: &State, old: &Alloc, new: &Alloc) -> Option<Trigger> {
    if old.desired.membership == Membership::Released {
        return None;
    }
    if old.observed.status == ClientStatus::Unknown {
        return Some(Trigger::Reconnect);
    }
    if new.observed.end_confirmed {
        let needs_replacing = match (new.observed.status, new.kind) {
            (ClientStatus::Lost, _) => {
                old.desired.hold.is_some() || old.desired.membership == Membership::Holds
            }
            (ClientStatus::Failed, JobKind::Service | JobKind::Batch) | (_, JobKind::Service) => {
                new.desired.stop.is_none()
            }
            _ => false,
        };
        return needs_replacing.then_some(Trigger::AllocFailure);
    }
    let has_changed =
        (old.observed.healthy, old.observed.status) != (new.observed.healthy, new.observed.status);
    if has_changed && state.tally(&new.job, &new.group).has_outgoing() {
        return Some(Trigger::NodeDrain);
    }
    let revision = state.job(&new.job)?.revision;
    let is_rolling = state.tally(&new.job, &new.group).holders(|held, _| held != revision) > 0;
    (is_rolling && has_changed && new.observed.healthy.is_some()).then_some(Trigger::Rollout)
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
