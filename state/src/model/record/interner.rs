//! Has records that are read from a store share their names and templates, as those that commands make do.

use std::{collections::HashSet, hash::Hash, sync::Arc};

use foldhash::fast::RandomState;

use crate::model::{AllocTemplate, JobKey, Name, Record};

/// Pass each record through it as soon as it is decoded, so that the next one reuses the memory of the copies.
#[derive(Default)]
pub struct Interner {
    names: HashSet<Name, RandomState>,
    templates: HashSet<Arc<AllocTemplate>, RandomState>,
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
            Record::Job(job) | Record::JobVersion(job) => self.intern_job(&mut Arc::make_mut(job).key),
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
