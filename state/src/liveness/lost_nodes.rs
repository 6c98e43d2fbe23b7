//! Nodes that fall silent, are declared gone, or come back.

use std::sync::Arc;

use crate::{
    model::{
        Alloc, AllocId, Applied, Checker, ClientStatus, Node, NodeEventKind, NodeId, NodeStatus, Refusal,
        ReplacementHold, State, StopReason, Timestamp, Trigger, Txn, Unknown, limits,
    },
    volume::claims,
};

fn set_status(node: &mut Node, status: NodeStatus, now: Timestamp) {
    if node.status != status {
        (node.status, node.status_since) = (status, now);
    }
}

fn assigned(state: &State, node: NodeId) -> Vec<Arc<Alloc>> {
    state.assigned_to(node).cloned().collect()
}

/// When a copy that is cut off from now on has surely been stopped by its own node.
fn countdown(txn: &Txn<'_>, alloc: &Alloc) -> Option<Box<ReplacementHold>> {
    txn.group_of(alloc)?.self_fence_time().map(|span| Box::new(ReplacementHold::Until(txn.now + span)))
}

/// Gives up on an allocation. Of one that is already lost, a voided countdown starts again.
pub(crate) fn lose(txn: &mut Txn<'_>, id: AllocId) {
    let (countdown, now) = (txn.alloc(id).and_then(|alloc| countdown(txn, alloc)), txn.now);
    txn.edit_alloc(id, |alloc| {
        if !alloc.has_ended() {
            (alloc.observed.status, alloc.observed.ended_at, alloc.desired.hold) =
                (ClientStatus::Lost, Some(now), countdown);
            (alloc.observed.healthy, alloc.observed.unknown) = (None, None);
            alloc.vacate(StopReason::Lost);
        } else if alloc.desired.hold.as_deref() == Some(&ReplacementHold::UntilConfirmed) {
            alloc.desired.hold = countdown.or(alloc.desired.hold.take());
        }
    });
}

/// A node that is heard again no longer fences itself, so only its own report will do.
pub(crate) fn void_countdowns(txn: &mut Txn<'_>, node: NodeId) {
    for alloc in assigned(txn, node) {
        if let Some(&ReplacementHold::Until(at)) = alloc.desired.hold.as_deref() {
            let hold = (txn.now < at).then(|| Box::new(ReplacementHold::UntilConfirmed));
            txn.edit_alloc(alloc.id, |alloc| alloc.desired.hold = hold);
        }
    }
}

/// What a silent node's copy is given instead of being lost, if anything.
fn disconnect_grace(state: &State, alloc: &Alloc, now: Timestamp) -> Option<(Unknown, bool)> {
    let policy = state.group_of(alloc)?.disconnect;
    let since = alloc.observed.unknown.as_ref().map_or(now, |unknown| unknown.since);
    // The window may have been extended while the server was away.
    let extended_to = alloc.observed.unknown.as_ref().and_then(|unknown| unknown.expires).unwrap_or(since);
    let expires = policy.lost_after.map(|span| extended_to.max(since + span));
    let has_time = expires.map_or(!policy.replace, |at| now < at);
    (alloc.is_active() && alloc.observed.started_at.is_some() && has_time)
        .then_some((Unknown { since, expires }, policy.replace))
}

fn has_open_window(state: &State, node: NodeId, now: Timestamp) -> bool {
    state
        .assigned_to(node)
        .filter_map(|alloc| disconnect_grace(state, alloc, now))
        .any(|(unknown, _)| unknown.expires.is_some())
}

fn mark_unknown(txn: &mut Txn<'_>, id: AllocId, unknown: Unknown) {
    txn.edit_alloc(id, |alloc| {
        (alloc.observed.status, alloc.observed.unknown, alloc.observed.healthy) =
            (ClientStatus::Unknown, Some(Box::new(unknown)), None)
    });
}

/// Decides between `disconnected` and `down`, and what that means for each allocation.
fn give_up(txn: &mut Txn<'_>, mut node: Node) -> Applied {
    let (id, now, index_before) = (node.id, txn.now, txn.index());
    let jobs = txn.jobs_touching(&Node { status: NodeStatus::Down, ..node.clone() });
    let disconnected = node.status != NodeStatus::Initializing && has_open_window(txn, id, now);
    set_status(&mut node, if disconnected { NodeStatus::Disconnected } else { NodeStatus::Down }, now);
    node.braked_at = None;
    txn.put_node(node);
    if !disconnected {
        claims::node_lost(txn, id, false);
    }
    for alloc in assigned(txn, id) {
        match disconnect_grace(txn, &alloc, now) {
            Some((unknown, replace)) if disconnected || !replace => {
                mark_unknown(txn, alloc.id, unknown);
                if let Some(at) = unknown.expires {
                    txn.request_eval_at(&alloc.job, Trigger::DisconnectTimeout, at, at);
                }
            }
            _ => lose(txn, alloc.id),
        }
    }
    Ok(if txn.index() == index_before { Vec::new() } else { txn.request_node_evals(id, &jobs) })
}

pub(crate) fn silent(txn: &mut Txn<'_>, id: NodeId, brake: bool) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if node.status == NodeStatus::Down || node.braked_at.is_some() {
        return Ok(Vec::new());
    }
    if node.status == NodeStatus::Disconnected {
        return give_up(txn, node);
    }
    txn.note(&mut node, NodeEventKind::HeartbeatMissed { braked: brake });
    if !brake {
        return give_up(txn, node);
    }
    set_status(&mut node, NodeStatus::Disconnected, txn.now);
    node.braked_at = Some(txn.now);
    for alloc in assigned(txn, id).iter().filter(|alloc| !alloc.has_ended()) {
        let since = alloc.observed.unknown.as_ref().map_or(txn.now, |unknown| unknown.since);
        mark_unknown(txn, alloc.id, Unknown { since, expires: None });
    }
    txn.put_node(node);
    Ok(Vec::new())
}

pub(crate) fn lift_brake(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if node.braked_at.is_none() {
        return Ok(Vec::new());
    }
    txn.note(&mut node, NodeEventKind::BrakeLifted);
    give_up(txn, node)
}

/// Marks a disconnected node down as soon as its last window has closed.
pub(crate) fn close_if_spent(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    match txn.node_to_edit(id) {
        Ok(node) if node.status == NodeStatus::Disconnected && !has_open_window(txn, id, txn.now) => {
            silent(txn, id, false)
        }
        _ => Ok(Vec::new()),
    }
}

pub(crate) fn fence(txn: &mut Txn<'_>, id: NodeId, reason: &str) -> Applied {
    Refusal::unless_empty(Checker::run(|check| check.text("the reason", reason, limits::TEXT_BYTES)))?;
    let evals = match txn.node_to_edit(id) {
        Ok(node) if node.fenced => return Ok(Vec::new()),
        Ok(mut node) => {
            set_status(&mut node, NodeStatus::Down, txn.now);
            (node.braked_at, node.fenced) = (None, true);
            txn.note(&mut node, NodeEventKind::Fenced { reason: reason.into() });
            txn.put_node_and_evaluate(node)
        }
        Err(unknown) if txn.assigned_to(id).next().is_none() && txn.attachments_on(id).next().is_none() => {
            return Err(unknown);
        }
        // A purged node's claims and countdowns outlive its record.
        Err(_) => {
            let held = txn
                .assigned_to(id)
                .filter(|alloc| alloc.desired.hold.is_some())
                .map(|alloc| alloc.job.clone())
                .collect();
            txn.request_node_evals(id, &held)
        }
    };
    claims::node_off(txn, id);
    for alloc in assigned(txn, id) {
        lose(txn, alloc.id);
        txn.edit_alloc(alloc.id, |alloc| alloc.desired.hold = None);
    }
    Ok(evals)
}

/// Forgets a node. That says nothing of the machine, so a self-fencing countdown still runs.
pub(crate) fn purge(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let node = txn.node_to_edit(id)?;
    claims::node_lost(txn, id, node.status.is_connected());
    let jobs = txn.jobs_touching(&Node { status: NodeStatus::Down, ..node });
    for alloc in assigned(txn, id) {
        lose(txn, alloc.id);
        txn.edit_alloc(alloc.id, |alloc| {
            alloc.desired.hold =
                alloc.desired.hold.take().filter(|hold| **hold != ReplacementHold::UntilConfirmed)
        });
    }
    txn.delete_node(id);
    Ok(txn.request_node_evals(id, &jobs))
}

/// Changes the record of a silent node that has been heard. The caller stores it.
pub(crate) fn revive(txn: &mut Txn<'_>, node: &mut Node, event: NodeEventKind) {
    let must_report = txn.assigned_to(node.id).any(|alloc| alloc.observed.status == ClientStatus::Unknown);
    set_status(node, if must_report { NodeStatus::Initializing } else { NodeStatus::Ready }, txn.now);
    (node.braked_at, node.fenced) = (None, false);
    txn.note(node, event);
    void_countdowns(txn, node.id);
    claims::node_returned(txn, node.id);
}

pub(crate) fn heartbeat(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if node.status.is_connected() {
        return Ok(Vec::new());
    }
    revive(txn, &mut node, NodeEventKind::HeardAgain);
    Ok(txn.put_node_and_evaluate(node))
}

/// A report is what a node that was cut off owes before it is ready again.
pub(crate) fn reported(txn: &mut Txn<'_>, mut node: Node) -> Applied {
    match node.status {
        NodeStatus::Ready | NodeStatus::Down => return Ok(Vec::new()),
        NodeStatus::Disconnected => revive(txn, &mut node, NodeEventKind::HeardAgain),
        NodeStatus::Initializing => {}
    }
    set_status(&mut node, NodeStatus::Ready, txn.now);
    Ok(txn.put_node_and_evaluate(node))
}
