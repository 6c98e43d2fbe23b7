//! Nodes that miss their heartbeat, are fenced or are purged, and what becomes of their allocations.
//!
//! | Event | The node becomes | Its allocations become |
//! |---|---|---|
//! | Missed heartbeat, with a `lost_after` window open | `disconnected` | `unknown` if they have a grace, else `lost` |
//! | Missed heartbeat, with no window open | `down` | `lost`, or `unknown` with `replace = false` |
//! | Missed heartbeat, under the brake | `disconnected` | `unknown`, with no expiry |
//! | Fence | `down` | `lost`, and replaceable at once |
//! | Purge | deleted | `lost` |

use std::sync::Arc;

use crate::{
    model::{
        Alloc, AllocId, Applied, Checker, ClientStatus, HistoryEvent, Node, NodeEventKind, NodeId,
        NodeStatus, Refusal, ReplacementHold, State, StopReason, Timestamp, Trigger, Txn, Unknown, limits,
    },
    volume::claims::{self, LostWhile},
};

pub(super) fn missed_heartbeat(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if node.status == NodeStatus::Down || node.braked_at.is_some() {
        return Ok(Vec::new());
    }
    if node.status != NodeStatus::Disconnected {
        txn.note(&mut node, NodeEventKind::HeartbeatMissed { braked: false });
    }
    mark_disconnected_or_down(txn, node)
}

/// Marks the node disconnected, and has none of its work replaced until the brake is lifted.
pub(super) fn missed_heartbeat_under_brake(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    // The brake catches only nodes that were connected until now.
    if !node.status.is_connected() || node.braked_at.is_some() {
        return missed_heartbeat(txn, id);
    }
    txn.note(&mut node, NodeEventKind::HeartbeatMissed { braked: true });
    node.set_status(NodeStatus::Disconnected, txn.now);
    node.braked_at = Some(txn.now);
    for alloc in assigned_allocs(txn, id) {
        if !alloc.has_ended() {
            let since = unknown_since(&alloc, txn.now);
            mark_unknown(txn, alloc.id, Unknown { since, expires: None });
        }
    }
    txn.put_node(node);
    Ok(Vec::new())
}

pub(super) fn lift_brake(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if node.braked_at.is_none() {
        return Ok(Vec::new());
    }
    txn.note(&mut node, NodeEventKind::BrakeLifted);
    // It must be the command's first write, since it looks at the index to see whether it has changed anything.
    let evals = mark_disconnected_or_down(txn, node)?;
    if txn.audit.is_some() {
        txn.record_event(HistoryEvent::BrakeReleased, &[id], None);
    }
    Ok(evals)
}

/// Marks a disconnected node down as soon as its last `lost_after` window has closed.
pub(crate) fn mark_down_if_expired(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let is_disconnected = txn.node(id).is_some_and(|node| node.status == NodeStatus::Disconnected);
    if !is_disconnected || has_open_window(txn, id, txn.now) {
        return Ok(Vec::new());
    }
    missed_heartbeat(txn, id)
}

/// Records an operator's declaration that the machine is powered off.
pub(crate) fn fence(txn: &mut Txn<'_>, id: NodeId, reason: &str) -> Applied {
    Refusal::unless_empty(Checker::run(|check| check.text("the reason", reason, limits::TEXT_BYTES)))?;
    let evals = match txn.node_to_edit(id) {
        Ok(node) if node.fenced => return Ok(Vec::new()),
        Ok(mut node) => {
            node.set_status(NodeStatus::Down, txn.now);
            node.braked_at = None;
            node.fenced = true;
            txn.note(&mut node, NodeEventKind::Fenced { reason: reason.into() });
            txn.put_node_and_evaluate(node)
        }
        // A purged node's claims and countdowns outlive its record.
        Err(_) if has_allocs_or_attachments(txn, id) => {
            let held = txn.assigned_to(id).filter(|alloc| alloc.desired.hold.is_some());
            let jobs = held.map(|alloc| alloc.job.clone()).collect();
            txn.request_node_evals(id, &jobs)
        }
        Err(no_such_node) => return Err(no_such_node),
    };
    txn.record_event(HistoryEvent::Fenced, &[id], None);
    claims::node_off(txn, id);
    for alloc in assigned_allocs(txn, id) {
        lose(txn, alloc.id);
        txn.edit_alloc(alloc.id, |alloc| alloc.desired.hold = None);
    }
    Ok(evals)
}

/// Forgets a node. That says nothing of the machine, so a self-fencing countdown still runs.
pub(super) fn purge(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let node = txn.node_to_edit(id)?;
    let lost_while = if node.status.is_connected() { LostWhile::Connected } else { LostWhile::Disconnected };
    claims::node_lost(txn, id, lost_while);
    let jobs = txn.jobs_touching(&Node { status: NodeStatus::Down, ..node });
    for alloc in assigned_allocs(txn, id) {
        lose(txn, alloc.id);
        txn.edit_alloc(alloc.id, |alloc| {
            if awaits_confirmation(alloc) {
                alloc.desired.hold = None;
            }
        });
    }
    txn.record_event(HistoryEvent::Purged, &[id], None);
    txn.delete_node(id);
    Ok(txn.request_node_evals(id, &jobs))
}

/// Marks an allocation lost. If it is lost already and its countdown was cancelled, the countdown starts again.
pub(crate) fn lose(txn: &mut Txn<'_>, id: AllocId) {
    let now = txn.now;
    let countdown = txn.alloc(id).and_then(|alloc| self_fence_countdown(txn, alloc));
    txn.edit_alloc(id, |alloc| {
        if alloc.has_ended() {
            if awaits_confirmation(alloc) && countdown.is_some() {
                alloc.desired.hold = countdown;
            }
            return;
        }
        alloc.observed.status = ClientStatus::Lost;
        alloc.observed.ended_at = Some(now);
        alloc.observed.healthy = None;
        alloc.observed.unknown = None;
        alloc.desired.hold = countdown;
        alloc.vacate(StopReason::Lost);
    });
}

pub(crate) fn mark_disconnected_or_down(txn: &mut Txn<'_>, mut node: Node) -> Applied {
    let id = node.id;
    let now = txn.now;
    let index_before = txn.index();
    let jobs = txn.jobs_touching(&Node { status: NodeStatus::Down, ..node.clone() });
    let is_down = node.status == NodeStatus::Initializing || !has_open_window(txn, id, now);
    node.set_status(if is_down { NodeStatus::Down } else { NodeStatus::Disconnected }, now);
    node.braked_at = None;
    txn.put_node(node);
    if is_down {
        claims::node_lost(txn, id, LostWhile::Disconnected);
    }
    for alloc in assigned_allocs(txn, id) {
        let Some(grace) = disconnect_grace(txn, &alloc, now) else {
            lose(txn, alloc.id);
            continue;
        };
        if is_down && grace.allows_replacement {
            lose(txn, alloc.id);
            continue;
        }
        mark_unknown(txn, alloc.id, grace.unknown);
        if let Some(at) = grace.unknown.expires {
            txn.request_eval_at(&alloc.job, Trigger::DisconnectTimeout, at, at);
        }
    }
    let has_changed = txn.index() != index_before;
    if !has_changed {
        return Ok(Vec::new());
    }
    Ok(txn.request_node_evals(id, &jobs))
}

/// The time that an allocation on a silent node spends as `unknown` before it is lost.
struct DisconnectGrace {
    unknown: Unknown,
    /// The group's `disconnect.replace`.
    allows_replacement: bool,
}

fn disconnect_grace(state: &State, alloc: &Alloc, now: Timestamp) -> Option<DisconnectGrace> {
    let policy = state.group_of(alloc)?.disconnect;
    if !alloc.is_active() || alloc.observed.started_at.is_none() {
        return None;
    }
    let since = unknown_since(alloc, now);
    // The window may have been extended while the server was away.
    let extended_to = alloc.lost_at().unwrap_or(since);
    let expires = policy.lost_after.map(|lost_after| extended_to.max(since + lost_after));
    match expires {
        Some(at) if at <= now => None,
        None if policy.replace => None,
        _ => {
            Some(DisconnectGrace { unknown: Unknown { since, expires }, allows_replacement: policy.replace })
        }
    }
}

fn has_open_window(state: &State, node: NodeId, now: Timestamp) -> bool {
    state
        .assigned_to(node)
        .filter_map(|alloc| disconnect_grace(state, alloc, now))
        .any(|grace| grace.unknown.expires.is_some())
}

fn unknown_since(alloc: &Alloc, now: Timestamp) -> Timestamp {
    alloc.observed.unknown.as_ref().map_or(now, |unknown| unknown.since)
}

fn mark_unknown(txn: &mut Txn<'_>, id: AllocId, unknown: Unknown) {
    txn.edit_alloc(id, |alloc| {
        alloc.observed.status = ClientStatus::Unknown;
        alloc.observed.unknown = Some(Box::new(unknown));
        alloc.observed.healthy = None;
    });
}

/// A hold until the node, if it stays cut off from now on, has surely stopped the allocation itself.
fn self_fence_countdown(txn: &Txn<'_>, alloc: &Alloc) -> Option<Box<ReplacementHold>> {
    let self_fence_time = txn.group_of(alloc)?.self_fence_time()?;
    Some(Box::new(ReplacementHold::Until(txn.now + self_fence_time)))
}

fn awaits_confirmation(alloc: &Alloc) -> bool {
    alloc.desired.hold.as_deref() == Some(&ReplacementHold::UntilConfirmed)
}

fn has_allocs_or_attachments(state: &State, node: NodeId) -> bool {
    state.assigned_to(node).next().is_some() || state.attachments_on(node).next().is_some()
}

/// Collected, so that the caller can write while going through them.
pub(super) fn assigned_allocs(state: &State, node: NodeId) -> Vec<Arc<Alloc>> {
    state.assigned_to(node).cloned().collect()
}
