//! For each variable that some job's constraint reads, which nodes have which value.
//!
//! A label that no job reads is in no index, however many values it has.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::multi::MultiMap;
use crate::model::{Job, Name, Node, NodeId, SortedMap, collections::Map};

/// A variable with more values than this, such as a host name, does not part nodes into classes.
const MOST_VALUES_IN_CLASSES: usize = 64;
/// Indexing a variable takes a pass over the nodes. A job's further variables are checked node by node.
const MOST_VARIABLES_OF_A_JOB: usize = 8;

/// A collision only makes the placer check a node that then fails the rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ValueHash(u64);

impl ValueHash {
    fn of(value: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(value))
    }

    fn on(node: &Node, variable: &str) -> Option<Self> {
        node.profile.variable(node.id, variable).map(|value| Self::of(&value))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct NodeVariables(SortedMap<Name, Variable>);

#[derive(Clone, Debug, PartialEq)]
struct Variable {
    /// How many jobs read it.
    readers: u32,
    nodes: MultiMap<ValueHash, NodeId>,
}

impl Variable {
    fn parts_classes(&self) -> bool {
        self.nodes.key_count() <= MOST_VALUES_IN_CLASSES
    }
}

/// The variables of a job to index. A system job needs none, since the placer does not choose its nodes.
pub(super) fn variables_of(job: &Job) -> Vec<&str> {
    if job.spec.kind.is_per_node() {
        return Vec::new();
    }
    let rules = job.spec.groups.iter().flat_map(|group| job.spec.constraints_on(group));
    // Every class has one datacenter, and the state has an index of the nodes' IDs and of their names.
    let needs_index = |name: &&str| *name == "node.class" || !name.starts_with("node.");
    let mut variables: Vec<&str> = rules.flat_map(|rule| rule.variables()).filter(needs_index).collect();
    variables.sort_unstable();
    variables.dedup();
    variables.truncate(MOST_VARIABLES_OF_A_JOB);
    variables
}

impl NodeVariables {
    /// Whether nodes with different values of it are in different classes.
    pub fn parts_classes(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(Variable::parts_classes)
    }

    pub fn parting_classes(&self) -> impl Iterator<Item = &Name> {
        self.0.iter().filter(|(_, variable)| variable.parts_classes()).map(|(name, _)| name)
    }

    /// With their number. `None` if the variable is not indexed.
    pub fn nodes_with(
        &self,
        name: &str,
        value: &str,
    ) -> Option<(usize, impl Iterator<Item = NodeId> + use<'_>)> {
        let nodes = &self.0.get(name)?.nodes;
        let value = ValueHash::of(value);
        Some((nodes.count(&value), nodes.get(&value).copied()))
    }

    /// `nodes` is used only for the variable's first reader.
    pub fn add_reader<'a>(&mut self, name: &str, nodes: impl Iterator<Item = &'a Node>) {
        let name = Name::from(name);
        if let Some(variable) = self.0.get_mut(&name) {
            variable.readers += 1;
            return;
        }
        let nodes = nodes.filter_map(|node| Some((ValueHash::on(node, &name)?, node.id))).collect();
        self.0.insert(name, Variable { readers: 1, nodes });
    }

    pub fn remove_reader(&mut self, name: &str) {
        let name = Name::from(name);
        let Some(variable) = self.0.get_mut(&name) else { return };
        variable.readers -= 1;
        if variable.readers == 0 {
            self.0.remove(&name);
        }
    }

    /// Returns the variables that have begun or ceased to part nodes into classes.
    pub fn update_node(&mut self, old: Option<&Node>, new: Option<&Node>) -> Vec<Name> {
        let is_same_profile = old.map(|old| &old.profile) == new.map(|new| &new.profile);
        if is_same_profile {
            return Vec::new();
        }
        let mut flipped = Vec::new();
        for name in self.0.keys().cloned().collect::<Vec<Name>>() {
            let entry = |node: &Node| Some((ValueHash::on(node, &name)?, node.id));
            let [old, new] = [old, new].map(|node| node.and_then(entry));
            if old == new {
                continue;
            }
            let Some(variable) = self.0.get_mut(&name) else { continue };
            let parted_classes = variable.parts_classes();
            variable.nodes.swap(old, new);
            if variable.parts_classes() != parted_classes {
                flipped.push(name);
            }
        }
        flipped
    }
}
