//! Nodes that reconnect after being disconnected or down.

use super::lost_nodes::assigned_allocs;
use crate::{
    model::{Applied, ClientStatus, Node, NodeEventKind, NodeId, NodeStatus, ReplacementHold, Txn},
    volume::claims,
};

pub(super) fn heartbeat(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if node.status.is_connected() {
        return Ok(Vec::new());
    }
    reconnect(txn, &mut node, NodeEventKind::Reconnected);
    Ok(txn.put_node_and_evaluate(node))
}

/// A node that was cut off is ready again only once it has reported its allocations.
pub(super) fn mark_ready_after_report(txn: &mut Txn<'_>, mut node: Node) -> Applied {
    match node.status {
        NodeStatus::Ready | NodeStatus::Down => return Ok(Vec::new()),
        NodeStatus::Disconnected => reconnect(txn, &mut node, NodeEventKind::Reconnected),
        NodeStatus::Initializing => {}
    }
    node.set_status(NodeStatus::Ready, txn.now);
    Ok(txn.put_node_and_evaluate(node))
}

/// Marks a silent node connected. The caller stores the node's record.
pub(crate) fn reconnect(txn: &mut Txn<'_>, node: &mut Node, event: NodeEventKind) {
    let must_report = txn.assigned_to(node.id).any(|alloc| alloc.observed.status == ClientStatus::Unknown);
    node.set_status(if must_report { NodeStatus::Initializing } else { NodeStatus::Ready }, txn.now);
    node.braked_at = None;
    node.fenced = false;
    txn.note(node, event);
    cancel_countdowns(txn, node.id);
    claims::node_returned(txn, node.id);
}

/// A node that reconnects no longer fences itself, so only its own report proves that an allocation has stopped.
pub(super) fn cancel_countdowns(txn: &mut Txn<'_>, node: NodeId) {
    for alloc in assigned_allocs(txn, node) {
        let Some(&ReplacementHold::Until(stopped_by)) = alloc.desired.hold.as_deref() else { continue };
        let may_still_run = txn.now < stopped_by;
        let hold = may_still_run.then(|| Box::new(ReplacementHold::UntilConfirmed));
        txn.edit_alloc(alloc.id, |alloc| alloc.desired.hold = hold);
    }
}
