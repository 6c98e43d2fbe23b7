//! The last change of each topic that has no single record to carry it.

use super::{Topic, multi::edit};
use crate::model::{
    Index, JobKey, NodeId, SortedMap,
    collections::{Map, Table},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct TopicIndexes {
    nodes: Table<NodeId, OfNode>,
    jobs: Table<JobKey, Index>,
    others: SortedMap<Topic, Index>,
    /// Stands in for the topics that are missing: no earlier than their last change.
    floor: Index,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct OfNode {
    allocs: Option<Index>,
    assignments: Option<Index>,
}

impl TopicIndexes {
    pub fn all_at(index: Index) -> Self {
        Self { floor: index, ..Self::default() }
    }

    pub fn get(&self, topic: &Topic) -> Index {
        self.find(topic).unwrap_or(self.floor)
    }

    fn find(&self, topic: &Topic) -> Option<Index> {
        match topic {
            Topic::NodeAllocs(id) => self.nodes.get(id)?.allocs,
            Topic::Assignments(id) => self.nodes.get(id)?.assignments,
            Topic::Job(key) => self.jobs.get(key).copied(),
            other => self.others.get(other).copied(),
        }
    }

    pub fn set(&mut self, topic: &Topic, index: Index) {
        if self.find(topic) == Some(index) {
            return;
        }
        match topic {
            Topic::NodeAllocs(id) => edit(&mut self.nodes, id, |_| false, |node| node.allocs = Some(index)),
            Topic::Assignments(id) => {
                edit(&mut self.nodes, id, |_| false, |node| node.assignments = Some(index))
            }
            Topic::Job(key) => drop(self.jobs.insert(key.clone(), index)),
            other => drop(self.others.insert(other.clone(), index)),
        }
    }

    /// For a topic whose subject is gone as of `index`.
    pub fn forget(&mut self, topic: &Topic, index: Index) {
        match topic {
            Topic::NodeAllocs(id) | Topic::Assignments(id) => drop(self.nodes.remove(id)),
            Topic::Job(key) => drop(self.jobs.remove(key)),
            other => drop(self.others.remove(other)),
        }
        // Forgetting a topic must not take its index back.
        self.floor = index;
    }
}
