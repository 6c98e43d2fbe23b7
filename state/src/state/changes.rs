//! What a commit touched, in the terms that readers wait on.

use std::collections::BTreeSet;

use crate::{AllocId, EvalId, Index, JobKey, Key, Name, NodeId, State, VolumeKey};

/// Something that a blocking query or an actor can wait on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Namespaces,
    Nodes,
    Jobs,
    Allocs,
    Evals,
    Node(NodeId),
    /// Any change to an allocation on the node.
    NodeAllocs(NodeId),
    /// A change to what the node is asked to run. Its own reports of health are none.
    Assignments(NodeId),
    /// The job, its allocations and its evaluations.
    Job(JobKey),
    Alloc(AllocId),
    Eval(EvalId),
    Plugins,
    Volumes,
    /// The volume and its attachments.
    Volume(VolumeKey),
}

#[derive(Debug, Default)]
pub struct Changes {
    /// Records to write, or to delete if the state no longer has them.
    pub records: BTreeSet<Key>,
    pub topics: BTreeSet<Topic>,
    /// Nodes where work might now fit that did not before.
    pub room: BTreeSet<NodeId>,
    /// Plugins whose controllers have changed.
    pub controllers: BTreeSet<Name>,
    /// Work that needs a volume might now be placed.
    pub frees_storage: bool,
}

impl State {
    /// The index of a topic's last change. It may overstate, and never goes back.
    pub fn index_of(&self, topic: &Topic) -> Index {
        let (own, table) = match topic {
            Topic::Node(id) => (self.node(*id).map(|node| node.modify_index), &Topic::Nodes),
            Topic::Alloc(id) => (self.alloc(*id).map(|alloc| alloc.modify_index), &Topic::Allocs),
            Topic::Eval(id) => (self.eval(*id).map(|eval| eval.modify_index), &Topic::Evals),
            other => (None, other),
        };
        own.or_else(|| self.touched.get(table).copied()).unwrap_or(self.touched_floor)
    }

    pub(super) fn touch(&mut self, topic: &Topic) {
        let is_tracked = match topic {
            Topic::Node(_) | Topic::Alloc(_) | Topic::Eval(_) => return,
            Topic::NodeAllocs(id) | Topic::Assignments(id) => self.nodes.contains_key(id),
            Topic::Job(key) => self.jobs.contains_key(key),
            Topic::Volume(key) => self.volumes.contains_key(key),
            _ => true,
        };
        if !is_tracked {
            // Forgetting a topic must not take its index back.
            self.touched.remove(topic);
            self.touched_floor = self.index;
        } else if self.touched.get(topic) != Some(&self.index) {
            self.touched.insert(topic.clone(), self.index);
        }
    }
}
