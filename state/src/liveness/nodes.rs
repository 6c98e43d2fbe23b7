//! Registering nodes, and whether they take work.

use std::sync::Arc;

use super::returning_nodes;
use crate::{
    model::{
        AgentSession, AllocId, Applied, IdentityRefusal, Node, NodeEventKind, NodeId, NodeStatus, Profile,
        Refusal, SecretHash, SessionId, Txn,
    },
    volume::{claims, plugins},
};

pub(super) fn register(
    txn: &mut Txn<'_>,
    id: NodeId,
    secret: SecretHash,
    profile: &Arc<Profile>,
    session: &SessionChange,
) -> Applied {
    Refusal::unless_empty(profile.problems())?;
    let Ok(mut node) = txn.node_to_edit(id) else {
        return register_new(txn, id, secret, profile, session);
    };
    if node.secret != secret {
        return Err(Refusal::WrongSecret(id));
    }
    let current_session = node.session.as_ref().map(|session| session.id);
    if current_session != session.from && node.session != session.to {
        return Err(Refusal::Identity(IdentityRefusal::SessionPending));
    }
    if current_session != session.to.as_ref().map(|session| session.id) {
        forget_report_sequences(txn, id);
    }
    node.session = session.to.clone();
    if node.status.is_connected() && node.profile == *profile {
        txn.put_node(node);
        return Ok(Vec::new());
    }
    let known = if node.status.is_connected() { &node.profile.plugins[..] } else { &[] };
    plugins::record_instances(txn, id, known, &profile.plugins);
    node.profile = profile.clone();
    if !node.status.is_connected() {
        returning_nodes::reconnect(txn, &mut node, NodeEventKind::Reregistered);
    }
    Ok(txn.put_node_and_evaluate(node))
}

fn register_new(
    txn: &mut Txn<'_>,
    id: NodeId,
    secret: SecretHash,
    profile: &Arc<Profile>,
    session: &SessionChange,
) -> Applied {
    let mut node = Node {
        id,
        secret,
        session: session.to.clone(),
        profile: profile.clone(),
        status: NodeStatus::Ready,
        status_since: txn.now,
        braked_at: None,
        fenced: false,
        eligible: true,
        drain: None,
        last_drain: None,
        fleet_member: None,
        host: None,
        events: Vec::new(),
        create_index: txn.index,
        modify_index: txn.index,
    };
    txn.note(&mut node, NodeEventKind::Registered);
    // A purged node may come back under its old ID, and still run what it had.
    returning_nodes::cancel_countdowns(txn, id);
    claims::node_returned(txn, id);
    plugins::record_instances(txn, id, &[], &profile.plugins);
    Ok(txn.put_node_and_evaluate(node))
}

/// The last session's reports are refused from now on, and the new one may number its own from lower down.
fn forget_report_sequences(txn: &mut Txn<'_>, node: NodeId) {
    let allocs: Vec<AllocId> = txn.assigned_to(node).map(|alloc| alloc.id).collect();
    for id in allocs {
        txn.edit_alloc(id, |alloc| alloc.observed.report_sequence = None);
    }
}

pub(crate) fn set_eligibility(txn: &mut Txn<'_>, id: NodeId, eligible: bool) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if eligible && node.drain.is_some() {
        return Err(Refusal::NodeIsDraining { node: id, name: node.profile.name.clone() });
    }
    node.clear_self_drain_mark();
    if node.eligible == eligible {
        txn.put_node(node);
        return Ok(Vec::new());
    }
    // A record in format 1 does not say so itself.
    if let Some(last) = &mut node.last_drain {
        last.is_outdated = true;
    }
    node.decide_eligibility(eligible);
    if eligible {
        txn.note(&mut node, NodeEventKind::MarkedEligible);
        return Ok(txn.put_node_and_evaluate(node));
    }
    txn.note(&mut node, NodeEventKind::MarkedIneligible);
    txn.put_node(node);
    Ok(Vec::new())
}

pub(super) fn evaluate(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let node = txn.node_to_edit(id)?;
    Ok(txn.put_node_and_evaluate(node))
}

/// A registration is refused unless the node's session is still `from`, or is `to` already.
#[derive(Clone, Debug, Default)]
pub struct SessionChange {
    pub from: Option<SessionId>,
    pub to: Option<Arc<AgentSession>>,
}
