//! The only code that changes a [`State`]: it keeps each record and its indexes in step.

use std::{ops::Deref, sync::Arc};

use imbl::OrdMap;

use super::{
    multi::{edit, set, swap},
    tally::{Host, JobTally, Placed},
};
use crate::{
    Alloc, AllocId, Changes, Eval, EvalId, EvalStatus, IdSource, Index, Job, JobKey, JobKind, Key, Name,
    Namespace, Node, NodeId, NodeStatus, Record, State, Timestamp, Topic,
};

pub(super) fn replace<K: Ord + Clone, V: Clone>(
    table: &mut OrdMap<K, V>,
    key: &K,
    value: Option<V>,
) -> Option<V> {
    match value {
        Some(value) => table.insert(key.clone(), value),
        None => table.remove(key),
    }
}

impl State {
    /// Adds a record as it is. The order in which records arrive does not matter.
    pub(super) fn insert(&mut self, record: Record) {
        match record {
            Record::Namespace(namespace) => drop(self.namespaces.insert(namespace.name.clone(), namespace)),
            Record::Node(node) => self.set_node(node.id, Some(node)),
            Record::Job(job) => self.set_job(&job.key.clone(), Some(job)),
            Record::JobVersion(job) => drop(self.job_versions.insert((job.key.clone(), job.revision), job)),
            Record::Alloc(alloc) => self.set_alloc(alloc.id, Some(alloc)),
            Record::Eval(eval) => self.set_eval(eval.id, Some(eval)),
            Record::Plugin(plugin) => drop(self.plugins.insert(plugin.id.clone(), plugin)),
            Record::Volume(volume) => self.set_volume(&volume.key.clone(), Some(volume)),
            Record::Attachment(attachment) => self.set_attachment(&attachment.key(), Some(attachment)),
        }
    }

    fn set_node(&mut self, id: NodeId, new: Option<Arc<Node>>) {
        let old = replace(&mut self.nodes, &id, new.clone());
        let (old, new, used) = (old.as_deref(), new.as_deref(), self.used_on(id));
        let derived = &mut self.derived;
        for (node, present) in [(old, false), (new, true)] {
            let Some(node) = node else { continue };
            derived.nodes_by_name.set(&node.profile.name, id, present);
            derived.storage.enter_node(node, present);
            derived.members.set(&node.profile.datacenter, id, present && node.status != NodeStatus::Down);
        }
        let draining = |node: &Node| node.drain.map(|_| id);
        swap(&mut derived.draining, old.and_then(draining), new.and_then(draining));
        let braked = |node: &Node| node.braked_at.map(|at| (at, id));
        swap(&mut derived.braked, old.and_then(braked), new.and_then(braked));
        derived.rooms.update_node(id, new, used);
        let (was, is) = (Host::of(old), Host::of(new));
        if was != is {
            let assigned: Vec<Arc<Alloc>> = self.assigned_to(id).cloned().collect();
            for alloc in &assigned {
                self.retally(alloc, Some(Placed { alloc, host: was }), Some(Placed { alloc, host: is }));
            }
        }
    }

    fn retally(&mut self, alloc: &Alloc, old: Option<Placed<'_>>, new: Option<Placed<'_>>) {
        edit(&mut self.derived.by_job, &alloc.job, JobTally::is_empty, |job| {
            job.update_alloc(&alloc.group, old, new)
        });
    }

    fn set_job(&mut self, key: &JobKey, new: Option<Arc<Job>>) {
        let is_system = new.as_ref().is_some_and(|job| job.spec.kind == JobKind::System && !job.stopped);
        set(&mut self.derived.system_jobs, key.clone(), is_system);
        replace(&mut self.jobs, key, new.clone()).inspect(|old| self.derived.storage.enter_job(old, false));
        new.inspect(|new| self.derived.storage.enter_job(new, true));
    }

    fn set_alloc(&mut self, id: AllocId, new: Option<Arc<Alloc>>) {
        let old = replace(&mut self.allocs, &id, new.clone());
        let (old, new) = (old.as_deref(), new.as_deref());
        let Some(alloc) = new.or(old) else { return };
        let node = self.nodes.get(&alloc.node).cloned();
        let host = Host::of(node.as_deref());
        self.retally(alloc, old.map(|alloc| Placed { alloc, host }), new.map(|alloc| Placed { alloc, host }));
        edit(
            &mut self.derived.by_node,
            &alloc.node,
            |tally| tally.allocs.is_empty(),
            |tally| tally.update(old, new),
        );
        if let Some(node) = node {
            let used = self.used_on(node.id);
            self.derived.rooms.update_use(&node, used);
        }
    }

    fn set_eval(&mut self, id: EvalId, new: Option<Arc<Eval>>) {
        let old = replace(&mut self.evals, &id, new.clone());
        let (old, new) = (old.as_deref(), new.as_deref());
        let Some(eval) = new.or(old) else { return };
        edit(&mut self.derived.by_job, &eval.job, JobTally::is_empty, |job| job.update_eval(old, new));
        if new.is_some_and(|eval| eval.status == EvalStatus::Blocked) {
            self.derived.blocked.insert(eval.job.clone(), id);
        } else if self.derived.blocked.get(&eval.job) == Some(&id) {
            self.derived.blocked.remove(&eval.job);
        }
    }
}

/// One command's access to the state. The first write takes the next index; a write that changes
/// nothing is dropped.
pub(crate) struct Txn<'a> {
    pub(super) state: &'a mut State,
    pub(super) changes: &'a mut Changes,
    pub ids: &'a mut IdSource,
    pub now: Timestamp,
    /// The index that this command's writes carry.
    pub index: Index,
}

impl Deref for Txn<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state
    }
}

impl<'a> Txn<'a> {
    pub fn new(
        state: &'a mut State,
        changes: &'a mut Changes,
        ids: &'a mut IdSource,
        now: Timestamp,
    ) -> Self {
        let index = state.index + 1;
        Self { state, changes, ids, now, index }
    }

    pub(super) fn wrote(&mut self, key: Key, topics: impl IntoIterator<Item = Topic>) {
        self.state.index = self.index;
        self.changes.records.insert(key);
        for topic in topics {
            self.state.touch(&topic);
            self.changes.topics.insert(topic);
        }
    }

    pub fn set_namespace(&mut self, name: &Name, namespace: Option<Namespace>) {
        replace(&mut self.state.namespaces, name, namespace.map(Arc::new));
        self.wrote(Key::Namespace(name.clone()), [Topic::Namespaces]);
    }

    pub fn put_node(&mut self, mut node: Node) {
        let (id, old) = (node.id, self.node(node.id).cloned());
        if old.as_deref() == Some(&node) {
            return;
        }
        if node.takes_work()
            && !old.as_ref().is_some_and(|old| old.takes_work() && old.profile == node.profile)
        {
            self.changes.room.insert(id);
        }
        // Budgets depend on the node, so the jobs on it have changed too.
        let budgets_changed = Host::of(old.as_deref()) != Host::of(Some(&node));
        let jobs: Vec<Topic> = self
            .assigned_to(id)
            .filter(|_| budgets_changed)
            .map(|alloc| Topic::Job(alloc.job.clone()))
            .collect();
        let plugins = self.plugins_changed(old.as_deref(), Some(&node));
        node.modify_index = self.index;
        self.state.set_node(id, Some(Arc::new(node)));
        self.wrote(Key::Node(id), [Topic::Nodes, Topic::Node(id)].into_iter().chain(jobs).chain(plugins));
    }

    pub fn delete_node(&mut self, id: NodeId) {
        let old = self.node(id).cloned();
        let plugins = self.plugins_changed(old.as_deref(), None);
        self.state.set_node(id, None);
        let topics = [Topic::Nodes, Topic::Node(id), Topic::NodeAllocs(id), Topic::Assignments(id)];
        self.wrote(Key::Node(id), topics.into_iter().chain(plugins));
    }

    /// Replaces or purges a job. The version that it had is kept for the allocations that run it.
    pub fn set_job(&mut self, key: &JobKey, job: Option<Job>) {
        if let Some(old) = self.job(key).cloned() {
            self.wrote(Key::JobVersion(key.clone(), old.revision), []);
            self.state.insert(Record::JobVersion(old));
        }
        self.state.set_job(key, job.map(Arc::new));
        self.wrote(Key::Job(key.clone()), [Topic::Jobs, Topic::Job(key.clone())]);
    }

    pub fn put_alloc(&mut self, mut alloc: Alloc) {
        let old = self.alloc(alloc.id).cloned();
        if old.as_deref() == Some(&alloc) {
            return;
        }
        let (id, node, job) = (alloc.id, alloc.node, alloc.job.clone());
        let orders = |alloc: &Alloc| {
            (alloc.stop.is_some(), alloc.revision, alloc.end_confirmed, alloc.skip_shutdown_delay)
        };
        let reassigned = old.as_deref().map(orders) != Some(orders(&alloc));
        let ending = |alloc: &Alloc| (alloc.has_ended(), alloc.end_confirmed);
        if old.as_deref().is_some_and(|old| ending(old) != ending(&alloc)) {
            self.changes.room.insert(node);
        }
        (alloc.modify_index, alloc.modified_at) = (self.index, self.now);
        self.state.set_alloc(id, Some(Arc::new(alloc)));
        let topics = [Topic::Allocs, Topic::Alloc(id), Topic::NodeAllocs(node), Topic::Jobs, Topic::Job(job)];
        self.wrote(Key::Alloc(id), topics.into_iter().chain(reassigned.then_some(Topic::Assignments(node))));
    }

    pub fn edit_alloc(&mut self, id: AllocId, change: impl FnOnce(&mut Alloc)) {
        if let Some(mut alloc) = self.alloc(id).map(|alloc| Alloc::clone(alloc)) {
            change(&mut alloc);
            self.put_alloc(alloc);
        }
    }

    pub fn put_eval(&mut self, mut eval: Eval) {
        let (id, job) = (eval.id, eval.job.clone());
        (eval.modify_index, eval.modified_at) = (self.index, self.now);
        self.state.set_eval(id, Some(Arc::new(eval)));
        self.wrote(Key::Eval(id), [Topic::Evals, Topic::Eval(id), Topic::Jobs, Topic::Job(job)]);
    }
}
