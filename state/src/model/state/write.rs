//! The only code that changes a [`State`]: it keeps each record and its indexes in step.

use std::sync::Arc;

use super::{
    Derived,
    multi::{IndexOp, edit_shared, recount, reindex, set, swap},
    tally::{AllocOnNode, JobTally, NodeCondition, NodeTally},
};
use crate::model::{
    Alloc, AllocId, Eval, EvalId, EvalStatus, Job, JobKey, JobKind, Key, Node, NodeId, NodeStatus, Record,
    State, collections::Map,
};

pub(super) fn replace<K: Ord + Clone, V: Clone>(
    table: &mut impl Map<K, V>,
    key: &K,
    value: Option<V>,
) -> Option<V> {
    match value {
        Some(value) => table.insert(key.clone(), value),
        None => table.remove(key),
    }
}

impl Derived {
    /// The indexes that depend on nothing but the node's own record.
    pub(super) fn index_node(&mut self, id: NodeId, old: Option<&Node>, new: Option<&Node>) {
        for (node, op) in reindex(old, new) {
            self.storage.index_node(node, op);
            self.host.index_node(node, op);
            if let Some(member) = node.fleet_member {
                let place = (member.domain, node.profile.shown_name().clone(), id);
                self.fleet_members.set(&(member.fleet_drain, member.phase), place, op);
            }
        }
        let named = |node: &Node| (node.profile.name.clone(), id);
        swap(&mut self.nodes_by_name, old.map(named), new.map(named));
        let member = |node: &Node| (node.status != NodeStatus::Down).then(|| node.profile.datacenter.clone());
        recount(&mut self.members, old.and_then(member), new.and_then(member));
        let draining = |node: &Node| node.drain.map(|_| id);
        swap(&mut self.draining, old.and_then(draining), new.and_then(draining));
        let disconnected = |node: &Node| (node.status == NodeStatus::Disconnected).then_some(id);
        swap(&mut self.disconnected, old.and_then(disconnected), new.and_then(disconnected));
        let silent = |node: &Node| (!node.status.is_connected()).then_some(id);
        swap(&mut self.silent, old.and_then(silent), new.and_then(silent));
        let braked = |node: &Node| node.braked_at.map(|at| (at, id));
        swap(&mut self.braked, old.and_then(braked), new.and_then(braked));
    }
}

impl State {
    /// Adds a record as it is.
    pub(super) fn insert(&mut self, record: Record) {
        self.set(&record.key(), Some(record));
    }

    /// Every change to a record comes through here. `new` must be one with that key.
    pub(super) fn set(&mut self, key: &Key, new: Option<Record>) {
        macro_rules! as_a {
            ($kind:ident) => {
                if let Some(Record::$kind(record)) = &new { Some(record.clone()) } else { None }
            };
        }
        self.last_write = self.last_write.max(new.as_ref().and_then(Record::last_write));
        self.with_gc_index(key, new.as_ref(), |state| match key {
            Key::Namespace(name) => drop(replace(&mut state.namespaces, name, as_a!(Namespace))),
            Key::Node(id) => state.set_node(*id, as_a!(Node)),
            Key::Job(key) => state.set_job(key, as_a!(Job)),
            Key::JobVersion(key, revision) => {
                drop(replace(&mut state.job_versions, &(key.clone(), *revision), as_a!(JobVersion)))
            }
            Key::Alloc(id) => state.set_alloc(*id, as_a!(Alloc)),
            Key::Eval(id) => state.set_eval(*id, as_a!(Eval)),
            Key::Plugin(id) => drop(replace(&mut state.plugins, id, as_a!(Plugin))),
            Key::Volume(key) => state.set_volume(key, as_a!(Volume)),
            Key::Attachment(key) => state.set_attachment(key, as_a!(Attachment)),
            Key::Deployment(id) => state.set_deployment(*id, as_a!(Deployment)),
            Key::Policy(name) => drop(replace(&mut state.policies, name, as_a!(Policy))),
            Key::Token(id) => state.set_token(*id, as_a!(Token)),
            Key::FleetDrain(id) => drop(replace(&mut state.fleet_drains, id, as_a!(FleetDrain))),
            Key::Bootstrap => state.bootstrapped_at = as_a!(Bootstrap),
            Key::Cluster => state.cluster = as_a!(Cluster),
            Key::HostFeed => state.host_feed = as_a!(HostFeed),
            Key::Intent(key) => state.set_intent(key, as_a!(Intent)),
            Key::History(sequence) => state.history.set_entry(*sequence, as_a!(History)),
            Key::Outbox => state.history.outbox = as_a!(Outbox),
            Key::HookRun(node, purpose) => {
                drop(replace(&mut state.maintenance.hook_runs, &(*node, *purpose), as_a!(HookRun)))
            }
            Key::FenceAttempt(node) => {
                drop(replace(&mut state.maintenance.fence_attempts, node, as_a!(FenceAttempt)))
            }
            Key::RuleMark(node, rule) => {
                drop(replace(&mut state.maintenance.rule_marks, &(*node, rule.clone()), as_a!(RuleMark)))
            }
        });
    }

    fn set_node(&mut self, id: NodeId, new: Option<Arc<Node>>) {
        let old = replace(&mut self.nodes, &id, new.clone());
        let old = old.as_deref();
        let new = new.as_deref();
        self.derived.index_node(id, old, new);
        self.classify_node(id, old, new);
        self.recount_properties_of_node(old, new);
        let was = NodeCondition::of(old);
        let is = NodeCondition::of(new);
        if was != is {
            let assigned: Vec<Arc<Alloc>> = self.assigned_to(id).cloned().collect();
            for alloc in &assigned {
                self.retally(
                    alloc,
                    Some(AllocOnNode { alloc, node: was }),
                    Some(AllocOnNode { alloc, node: is }),
                );
            }
        }
    }

    fn retally(&mut self, alloc: &Alloc, old: Option<AllocOnNode<'_>>, new: Option<AllocOnNode<'_>>) {
        edit_shared(&mut self.derived.by_job, &alloc.job, JobTally::is_empty, |job| {
            job.update_alloc(&alloc.group, old, new)
        });
    }

    fn set_job(&mut self, key: &JobKey, new: Option<Arc<Job>>) {
        let is_system = new.as_ref().is_some_and(|job| job.spec.kind == JobKind::System && !job.stopped);
        set(&mut self.derived.system_jobs, key.clone(), IndexOp::insert_if(is_system));
        set(&mut self.derived.job_keys, key.clone(), IndexOp::insert_if(new.is_some()));
        let old = replace(&mut self.jobs, key, new.clone());
        let old = old.as_deref();
        let new = new.as_deref();
        for (job, op) in reindex(old, new) {
            self.derived.storage.index_job(job, op);
        }
        self.index_variables_of_job(old, new);
        self.recount_properties_of_job(key);
        self.relist_waiting(key);
    }

    fn relist_waiting(&mut self, key: &JobKey) {
        let is_blocked = self.derived.blocked.contains_key(key);
        match self.jobs.get(key) {
            Some(job) if is_blocked => self.derived.waiting.insert(job),
            _ => self.derived.waiting.remove(key),
        }
    }

    fn set_alloc(&mut self, id: AllocId, new: Option<Arc<Alloc>>) {
        let old = replace(&mut self.allocs, &id, new.clone());
        let old = old.as_deref();
        let new = new.as_deref();
        let Some(alloc) = new.or(old) else { return };
        for (alloc, op) in reindex(old, new) {
            self.derived.host.index_alloc(alloc, op);
        }
        let node = self.nodes.get(&alloc.node).cloned();
        let condition = NodeCondition::of(node.as_deref());
        let on_node = |alloc| AllocOnNode { alloc, node: condition };
        self.retally(alloc, old.map(on_node), new.map(on_node));
        if let Some(node) = &node {
            self.derived.property_counts.update_alloc(node, old, new);
        }
        if NodeTally::is_changed_by(old, new) {
            edit_shared(&mut self.derived.by_node, &alloc.node, NodeTally::is_empty, |tally| {
                tally.update(old, new)
            });
            if let Some(node) = &node {
                let used = self.used_on(node.id);
                self.derived.node_classes.update_use(node, used);
            }
        }
    }

    fn set_eval(&mut self, id: EvalId, new: Option<Arc<Eval>>) {
        let old = replace(&mut self.evals, &id, new.clone());
        let old = old.as_deref();
        let new = new.as_deref();
        let Some(eval) = new.or(old) else { return };
        edit_shared(&mut self.derived.by_job, &eval.job, JobTally::is_empty, |job| job.update_eval(old, new));
        if new.is_some_and(|eval| eval.status == EvalStatus::Blocked) {
            self.derived.blocked.insert(eval.job.clone(), id);
            self.relist_waiting(&eval.job);
        } else if self.derived.blocked.get(&eval.job) == Some(&id) {
            self.derived.blocked.remove(&eval.job);
            self.relist_waiting(&eval.job);
        }
    }
}
