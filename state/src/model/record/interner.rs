//! Has records that are read from a store share their names and templates, as those that commands make do.

use std::{collections::HashSet, hash::Hash, sync::Arc};

use foldhash::fast::RandomState;

use crate::model::{AllocTemplate, Groups, JobKey, Name, Record};

/// Pass each record through it as soon as it is decoded, so that the next one reuses the memory of the copies.
#[derive(Default)]
pub struct Interner {
    names: HashSet<Name, RandomState>,
    templates: HashSet<Arc<AllocTemplate>, RandomState>,
    /// Jobs are stored by name, so those that are alike come one after the other.
    last_groups: Option<Groups>,
}

fn intern<T: Clone + Eq + Hash>(known: &mut HashSet<T, RandomState>, value: &mut T) {
    match known.get(value) {
        Some(first) => *value = first.clone(),
        None => drop(known.insert(value.clone())),
    }
}

impl Interner {
    pub fn intern(&mut self, mut record: Record) -> Record {
        match &mut record {
            Record::Alloc(alloc) => {
                let alloc = Arc::make_mut(alloc);
                intern(&mut self.names, &mut alloc.node_name);
                self.intern_template(&mut alloc.template);
            }
            Record::Eval(eval) => self.intern_job(&mut Arc::make_mut(eval).job),
            Record::Deployment(deployment) => self.intern_job(&mut Arc::make_mut(deployment).job),
            Record::Job(job) | Record::JobVersion(job) => {
                let job = Arc::make_mut(job);
                self.intern_job(&mut job.key);
                self.intern_groups(&mut Arc::make_mut(&mut job.spec).groups);
            }
            Record::Node(node) => {
                let profile = Arc::make_mut(&mut Arc::make_mut(node).profile);
                intern(&mut self.names, &mut profile.name);
                intern(&mut self.names, &mut profile.datacenter);
            }
            _ => {}
        }
        record
    }

    fn intern_job(&mut self, job: &mut JobKey) {
        intern(&mut self.names, &mut job.namespace);
        intern(&mut self.names, &mut job.id);
    }

    fn intern_groups(&mut self, groups: &mut Groups) {
        match &self.last_groups {
            Some(last) if last == groups => *groups = last.clone(),
            _ => self.last_groups = Some(groups.clone()),
        }
    }

    fn intern_template(&mut self, template: &mut Arc<AllocTemplate>) {
        if let Some(first) = self.templates.get(template) {
            *template = first.clone();
            return;
        }
        let fields = Arc::make_mut(template);
        self.intern_job(&mut fields.job);
        intern(&mut self.names, &mut fields.group);
        self.templates.insert(template.clone());
    }
}
