//! One command's access to the state.

use std::{ops::Deref, sync::Arc};

use crate::model::{
    Alloc, AllocId, AuditInfo, Changes, Deployment, Eval, IdSource, Index, Job, JobKey, Key, Name, Namespace,
    Node, NodeId, Record, State, Timestamp,
};

/// The first write takes the next index. A write that changes nothing is dropped.
pub(crate) struct Txn<'a> {
    state: &'a mut State,
    changes: &'a mut Changes,
    pub ids: &'a mut IdSource,
    pub now: Timestamp,
    /// The index that this command's writes carry.
    pub index: Index,
    /// Who has sent the command, unless it is the engine's own.
    pub audit: Option<AuditInfo>,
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
        Self { state, changes, ids, now, index, audit: None }
    }

    pub(super) fn write(&mut self, key: Key, record: Option<Record>) {
        self.state.write(self.index, key, record, self.changes);
    }

    pub fn put(&mut self, record: Record) {
        self.write(record.key(), Some(record));
    }

    pub fn delete(&mut self, key: &Key) {
        self.write(key.clone(), None);
    }

    pub fn set_namespace(&mut self, name: &Name, namespace: Option<Namespace>) {
        self.write(Key::Namespace(name.clone()), namespace.map(|it| Record::Namespace(it.into())));
    }

    pub fn put_node(&mut self, mut node: Node) {
        if let Some(last) = &mut node.last_drain {
            last.is_outdated |= node.eligible;
        }
        let old = self.node(node.id).map(Arc::as_ref);
        if old != Some(&node) {
            self.put(Record::Node(Node { modify_index: self.index, ..node }.into()));
        }
    }

    pub fn delete_node(&mut self, id: NodeId) {
        self.delete(&Key::Node(id));
    }

    /// Replaces or purges a job. The version that it had is kept for the allocations that run it.
    pub fn set_job(&mut self, key: &JobKey, job: Option<Job>) {
        if let Some(old) = self.job(key).cloned() {
            self.put(Record::JobVersion(old));
        }
        self.write(Key::Job(key.clone()), job.map(|job| Record::Job(job.into())));
    }

    /// Changes what is noted on a job, which makes no new version.
    pub fn amend_job(&mut self, job: Job) {
        self.put(Record::Job(job.into()));
    }

    pub fn put_alloc(&mut self, alloc: Alloc) {
        if self.alloc(alloc.id).map(Arc::as_ref) != Some(&alloc) {
            self.put(Record::Alloc(
                Alloc { modify_index: self.index, modified_at: self.now, ..alloc }.into(),
            ));
        }
    }

    pub fn edit_alloc(&mut self, id: AllocId, change: impl FnOnce(&mut Alloc)) {
        if let Some(mut alloc) = self.alloc(id).map(|alloc| Alloc::clone(alloc)) {
            change(&mut alloc);
            self.put_alloc(alloc);
        }
    }

    pub fn put_eval(&mut self, eval: Eval) {
        self.put(Record::Eval(Eval { modify_index: self.index, modified_at: self.now, ..eval }.into()));
    }

    pub fn put_deployment(&mut self, deployment: Deployment) {
        if self.deployment(deployment.id).map(Arc::as_ref) != Some(&deployment) {
            self.put(Record::Deployment(
                Deployment { modify_index: self.index, modified_at: self.now, ..deployment }.into(),
            ));
        }
    }
}
