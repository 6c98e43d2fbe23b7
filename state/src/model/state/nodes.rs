//! Changing a node's record, and asking for the evaluations that follow from that.

use std::collections::BTreeSet;

use super::txn::Txn;
use crate::model::{
    EvalId, JobKey, JobKind, Node, NodeEvent, NodeEventKind, NodeId, Refusal, Trigger, limits,
};

impl Txn<'_> {
    /// A clone of the node's record, to change and put back.
    pub(crate) fn node_to_edit(&self, id: NodeId) -> Result<Node, Refusal> {
        self.node(id).map(|node| Node::clone(node)).ok_or(Refusal::NoSuchNode(id))
    }

    /// Adds an event. The first one, the registration, is never dropped.
    pub(crate) fn note(&self, node: &mut Node, what: NodeEventKind) {
        if node.events.len() >= limits::EVENTS {
            node.events.remove(1);
        }
        node.events.reserve_exact(1);
        node.events.push(NodeEvent { at: self.now, index: self.index, what });
    }

    /// The jobs whose work a change to this node can affect.
    pub(crate) fn jobs_touching(&self, node: &Node) -> BTreeSet<JobKey> {
        let mut jobs: BTreeSet<JobKey> = self
            .assigned_to(node.id)
            .filter(|alloc| !alloc.is_retired() && alloc.kind != JobKind::Sysbatch)
            .map(|alloc| alloc.job.clone())
            .collect();
        if node.takes_work() {
            let system_jobs = self.system_jobs().filter(|job| job.spec.runs_in(&node.profile.datacenter));
            jobs.extend(system_jobs.map(|job| job.key.clone()));
        }
        jobs
    }

    pub(crate) fn request_node_evals(&mut self, node: NodeId, jobs: &BTreeSet<JobKey>) -> Vec<EvalId> {
        jobs.iter().filter_map(|job| self.request_eval(job, Trigger::NodeUpdate, Some(node))).collect()
    }

    /// Stores the node, and has the jobs that it affects evaluated.
    pub(crate) fn put_node_and_evaluate(&mut self, node: Node) -> Vec<EvalId> {
        let id = node.id;
        let jobs = self.jobs_touching(&node);
        self.put_node(node);
        self.request_node_evals(id, &jobs)
    }
}
