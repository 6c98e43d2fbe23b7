//! Registering nodes, and whether they take work.

use std::{collections::BTreeSet, sync::Arc};

use super::{Applied, claim, lost, volume};
use crate::{
    AllocId, EvalId, Happening, JobKey, JobKind, Node, NodeEvent, NodeId, NodeStatus, Profile, Refusal,
    SecretHash, SessionChange, Standing, Trigger, Txn, limits, plan::IdentityRefusal,
};

impl Txn<'_> {
    /// A copy of the node's record, to change and put back.
    pub(super) fn node_to_edit(&self, id: NodeId) -> Result<Node, Refusal> {
        self.node(id).map(|node| Node::clone(node)).ok_or(Refusal::NoSuchNode(id))
    }

    /// Adds an event. The first one, the registration, is never dropped.
    pub(super) fn note(&self, node: &mut Node, what: Happening) {
        if node.events.len() >= limits::EVENTS {
            node.events.remove(1);
        }
        node.events.reserve_exact(1);
        node.events.push(NodeEvent { at: self.now, index: self.index, what });
    }

    /// The jobs whose work a change to this node can affect.
    pub(super) fn jobs_touching(&self, node: &Node) -> BTreeSet<JobKey> {
        let present = self.assigned_to(node.id).filter(|alloc| alloc.standing != Standing::Released);
        let present = present.filter(|alloc| alloc.kind != JobKind::Sysbatch).map(|alloc| &alloc.job);
        let system =
            self.system_jobs().filter(|job| node.takes_work() && job.spec.runs_in(&node.profile.datacenter));
        present.chain(system.map(|job| &job.key)).cloned().collect()
    }

    pub(super) fn ask_node_evals(&mut self, node: NodeId, jobs: &BTreeSet<JobKey>) -> Vec<EvalId> {
        jobs.iter().filter_map(|job| self.ask_eval(job, Trigger::NodeUpdate, Some(node))).collect()
    }

    /// Stores the node, and has the jobs that it affects evaluated.
    pub(super) fn put_node_and_evaluate(&mut self, node: Node) -> Vec<EvalId> {
        let (id, jobs) = (node.id, self.jobs_touching(&node));
        self.put_node(node);
        self.ask_node_evals(id, &jobs)
    }
}

pub(super) fn register(
    txn: &mut Txn<'_>,
    id: NodeId,
    secret: SecretHash,
    profile: &Arc<Profile>,
    session: &SessionChange,
) -> Applied {
    Refusal::unless_empty(profile.problems())?;
    let Ok(mut node) = txn.node_to_edit(id) else {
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
            turn: None,
            events: Vec::new(),
            create_index: txn.index,
            modify_index: txn.index,
        };
        txn.note(&mut node, Happening::Registered);
        // A purged node may come back under its old ID, and still run what it had.
        lost::void_countdowns(txn, id);
        claim::node_returned(txn, id);
        volume::meet_plugins(txn, id, &[], &profile.plugins);
        return Ok(txn.put_node_and_evaluate(node));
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
    if node.status.is_heard() && node.profile == *profile {
        txn.put_node(node);
        return Ok(Vec::new());
    }
    let known = if node.status.is_heard() { &node.profile.plugins[..] } else { &[] };
    volume::meet_plugins(txn, id, known, &profile.plugins);
    node.profile = profile.clone();
    if !node.status.is_heard() {
        lost::revive(txn, &mut node, Happening::Reregistered);
    }
    Ok(txn.put_node_and_evaluate(node))
}

/// The last session's reports are refused from now on, and the new one may number its own from lower down.
fn forget_report_sequences(txn: &mut Txn<'_>, node: NodeId) {
    let allocs: Vec<AllocId> = txn.assigned_to(node).map(|alloc| alloc.id).collect();
    for id in allocs {
        txn.edit_alloc(id, |alloc| alloc.report_sequence = None);
    }
}

pub(super) fn set_eligibility(txn: &mut Txn<'_>, id: NodeId, eligible: bool) -> Applied {
    let mut node = txn.node_to_edit(id)?;
    if eligible && node.drain.is_some() {
        return Err(Refusal::Conflict(format!(
            "node {} cannot be made eligible while it drains; cancel the drain with `nomad node drain -disable {}`",
            node.profile.name,
            id.short()
        )));
    }
    node.disown_drain();
    if node.eligible == eligible {
        txn.put_node(node);
        return Ok(Vec::new());
    }
    // A record in format 1 does not say so itself.
    node.last_drain.iter_mut().for_each(|last| last.is_spent = true);
    node.eligible = eligible;
    txn.note(&mut node, if eligible { Happening::MarkedEligible } else { Happening::MarkedIneligible });
    if eligible {
        return Ok(txn.put_node_and_evaluate(node));
    }
    txn.put_node(node);
    Ok(Vec::new())
}

pub(super) fn evaluate(txn: &mut Txn<'_>, id: NodeId) -> Applied {
    let node = txn.node_to_edit(id)?;
    Ok(txn.put_node_and_evaluate(node))
}
