//! For each job under `distinct_property`, how many of its allocations have each value.

use std::sync::Arc;

use super::multi::{IndexOp, edit, recount, reindex};
use crate::model::{
    Alloc, Job, JobKey, Name, Node, Operator, SortedMap, State,
    collections::{Map, Table},
};

/// By group, the allocations that have not ended.
type GroupCounts = SortedMap<Name, u32>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PropertyCounts(Table<JobKey, Arc<[Property]>>);

#[derive(Clone, Debug, PartialEq)]
struct Property {
    /// The left side of the rule, such as `${meta.rack}`.
    attribute: Name,
    by_value: SortedMap<Name, GroupCounts>,
}

impl Property {
    fn count(&mut self, node: &Node, group: &Name, op: IndexOp) {
        let Some(value) = node.profile.resolve(node.id, &self.attribute) else { return };
        edit(&mut self.by_value, &Name::from(&*value), GroupCounts::is_empty, |counts| match op {
            IndexOp::Insert => recount(counts, None, Some(group.clone())),
            IndexOp::Remove => recount(counts, Some(group.clone()), None),
        });
    }
}

/// The attributes of the job's `distinct_property` rules, each once.
fn attributes_of(job: &Job) -> Vec<&str> {
    let rules =
        job.spec.constraints.iter().chain(job.spec.groups.iter().flat_map(|group| &group.constraints));
    let mut attributes: Vec<&str> =
        rules.filter(|rule| rule.operator == Operator::DistinctProperty).map(|rule| &*rule.left).collect();
    attributes.sort_unstable();
    attributes.dedup();
    attributes
}

impl PropertyCounts {
    pub fn update_alloc(&mut self, node: &Node, old: Option<&Alloc>, new: Option<&Alloc>) {
        let old = old.filter(|alloc| !alloc.has_ended());
        let new = new.filter(|alloc| !alloc.has_ended());
        if old.is_some() == new.is_some() {
            return;
        }
        for (alloc, op) in reindex(old, new) {
            self.count(node, alloc, op);
        }
    }

    fn count(&mut self, node: &Node, alloc: &Alloc, op: IndexOp) {
        // `get_mut` would copy a path of the table for every other job too.
        if !self.0.contains_key(&alloc.job) {
            return;
        }
        for property in self.0.get_mut(&alloc.job).into_iter().flat_map(Arc::make_mut) {
            property.count(node, &alloc.group, op);
        }
    }
}

impl State {
    pub fn has_distinct_property(&self, job: &JobKey) -> bool {
        self.derived.property_counts.0.contains_key(job)
    }

    /// By group, how many of the job's allocations run on nodes with that value. `attribute` is the left side of
    /// a `distinct_property` rule of the job's current version.
    pub fn allocs_with_value(&self, job: &JobKey, attribute: &str, value: &str) -> Option<&GroupCounts> {
        let properties = self.derived.property_counts.0.get(job)?;
        properties.iter().find(|property| property.attribute == attribute)?.by_value.get(value)
    }

    /// Counts the job's allocations afresh, if its rules name other attributes than before.
    pub(super) fn recount_properties_of_job(&mut self, key: &JobKey) {
        let attributes = self.jobs.get(key).map(|job| attributes_of(job)).unwrap_or_default();
        let counts = &mut self.derived.property_counts.0;
        let counted = counts.get(key).into_iter().flat_map(|properties| properties.iter());
        if counted.map(|property| &*property.attribute).eq(attributes.iter().copied()) {
            return;
        }
        if attributes.is_empty() {
            counts.remove(key);
            return;
        }
        let properties =
            attributes.into_iter().map(|attribute| self.count_property(key, attribute)).collect();
        self.derived.property_counts.0.insert(key.clone(), properties);
    }

    fn count_property(&self, job: &JobKey, attribute: &str) -> Property {
        let mut property = Property { attribute: attribute.into(), by_value: SortedMap::default() };
        for (group, tally) in self.groups_of(job) {
            for (id, allocs) in tally.nodes() {
                let Some(node) = self.nodes.get(&id) else { continue };
                for _ in 0..allocs {
                    property.count(node, group, IndexOp::Insert);
                }
            }
        }
        property
    }

    /// Moves a node's allocations from its old values to its new ones.
    pub(super) fn recount_properties_of_node(&mut self, old: Option<&Node>, new: Option<&Node>) {
        let Some(node) = new.or(old) else { return };
        let is_same_profile = old.map(|old| &old.profile) == new.map(|new| &new.profile);
        if is_same_profile {
            return;
        }
        let allocs: Vec<Arc<Alloc>> =
            self.allocs_on(node.id).filter(|alloc| !alloc.has_ended()).cloned().collect();
        for (node, op) in reindex(old, new) {
            for alloc in &allocs {
                self.derived.property_counts.count(node, alloc, op);
            }
        }
    }
}
