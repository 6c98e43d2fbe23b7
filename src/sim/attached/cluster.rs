//! A host's nodes, allocations and attachments. The host keeps the true ones, and the checker those that were reported.

use std::{collections::BTreeMap, fmt, sync::Arc};

use super::scenario::{GroupSpec, VolumeKind};
use crate::{
    api::attach::{self, NodeState, Observation, Phase},
    sim::scenario::Kind,
};

pub type Id = Arc<str>;

/// Numbers the placements of a run. An allocation that keeps its ID when it moves has a new life on each node.
pub type Life = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub state: NodeState,
    pub is_schedulable: bool,
}

#[derive(Clone, Debug)]
pub struct Alloc {
    pub id: Id,
    pub life: Life,
    pub group: Arc<GroupSpec>,
    /// Which of its group's instances it is. A replacement has the same index.
    pub index: u32,
    pub node: Id,
    pub phase: Phase,
    pub healthy: Option<bool>,
    pub replaces: Option<Id>,
}

impl Alloc {
    pub fn volume(&self) -> Option<Id> {
        self.group.volume.map(|_| format!("{}-disk-{}", self.group.name, self.index).into())
    }

    pub fn is_system(&self) -> bool {
        self.group.kind == Kind::System
    }
}

/// A volume on a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mount {
    pub volume: Id,
    pub node: Id,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub alloc: Id,
    pub life: Life,
    pub kind: VolumeKind,
}

/// The whole description of one object. `None` says that it is gone.
#[derive(Clone, Debug)]
pub enum Fact {
    Node(Id, Node),
    Alloc(Id, Option<Alloc>),
    Attachment(Mount, Option<Attachment>),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Object {
    Node(Id),
    Alloc(Id),
    Attachment(Mount),
}

#[derive(Clone, Debug, Default)]
pub struct Cluster {
    pub nodes: BTreeMap<Id, Node>,
    pub allocs: BTreeMap<Id, Alloc>,
    pub attachments: BTreeMap<Mount, Attachment>,
}

impl Cluster {
    pub fn apply(&mut self, fact: Fact) {
        match fact {
            Fact::Node(id, node) => drop(self.nodes.insert(id, node)),
            Fact::Alloc(id, Some(alloc)) => drop(self.allocs.insert(id, alloc)),
            Fact::Alloc(id, None) => drop(self.allocs.remove(&id)),
            Fact::Attachment(mount, Some(attachment)) => drop(self.attachments.insert(mount, attachment)),
            Fact::Attachment(mount, None) => drop(self.attachments.remove(&mount)),
        }
    }

    /// Describes everything but the groups, which never change.
    pub fn observations(&self) -> Vec<Observation> {
        let nodes = self.nodes.iter().map(|(id, node)| Fact::Node(id.clone(), *node));
        let allocs = self.allocs.iter().map(|(id, alloc)| Fact::Alloc(id.clone(), Some(alloc.clone())));
        let attachments =
            self.attachments.iter().map(|(mount, it)| Fact::Attachment(mount.clone(), Some(it.clone())));
        nodes.chain(allocs).chain(attachments).map(|fact| fact.observation()).collect()
    }

    pub fn state_of(&self, node: &str) -> Option<NodeState> {
        self.nodes.get(node).map(|node| node.state)
    }

    pub fn is_up(&self, node: &str) -> bool {
        self.state_of(node) == Some(NodeState::Up)
    }

    pub fn is_cordoned(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| !node.is_schedulable)
    }

    pub fn is_serving(&self, alloc: &Alloc) -> bool {
        alloc.phase == Phase::Running && alloc.healthy == Some(true) && self.is_up(&alloc.node)
    }

    pub fn alloc_on(&self, id: &str, node: &str) -> Option<&Alloc> {
        self.allocs.get(id).filter(|alloc| *alloc.node == *node)
    }

    pub fn allocs_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Alloc> {
        self.allocs.values().filter(move |alloc| *alloc.node == *node)
    }

    pub fn allocs_of<'a>(&'a self, group: &'a GroupSpec) -> impl Iterator<Item = &'a Alloc> {
        self.allocs.values().filter(move |alloc| alloc.group.name == group.name)
    }

    pub fn replacements_of<'a>(&'a self, id: &'a str) -> impl Iterator<Item = &'a Alloc> {
        self.allocs.values().filter(move |alloc| alloc.replaces.as_deref() == Some(id))
    }

    pub fn attachments_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = (&'a Mount, &'a Attachment)> {
        self.attachments.iter().filter(move |(mount, _)| *mount.node == *node)
    }
}

impl Fact {
    pub fn object(&self) -> Object {
        match self {
            Self::Node(id, _) => Object::Node(id.clone()),
            Self::Alloc(id, _) => Object::Alloc(id.clone()),
            Self::Attachment(mount, _) => Object::Attachment(mount.clone()),
        }
    }

    pub fn observation(&self) -> Observation {
        match self {
            Self::Node(id, node) => {
                attach::Node::new(id).state(node.state).schedulable(node.is_schedulable).into()
            }
            Self::Alloc(id, None) => Observation::allocation_gone(id),
            Self::Alloc(id, Some(alloc)) => {
                let described = attach::Allocation::new(id, &alloc.group.name, &alloc.node)
                    .phase(alloc.phase)
                    .healthy(alloc.healthy);
                match &alloc.replaces {
                    Some(old) => described.replaces(old).into(),
                    None => described.into(),
                }
            }
            Self::Attachment(mount, None) => Observation::attachment_gone(&mount.volume, &mount.node),
            Self::Attachment(mount, Some(attachment)) => {
                let described = attach::Attachment::new(&mount.volume, &mount.node, &attachment.alloc);
                match attachment.kind {
                    VolumeKind::NeedsFence => described.into(),
                    VolumeKind::DetachFences => described.needs_no_fence().into(),
                }
            }
        }
    }
}

impl GroupSpec {
    pub fn observation(&self) -> Observation {
        let group = match self.kind {
            Kind::Service => attach::Group::service(&self.name, self.count).max_parallel(self.max_parallel),
            Kind::Batch => attach::Group::batch(&self.name),
            Kind::System => attach::Group::system(&self.name),
        };
        let group = group.drain_order(self.drain_order);
        if self.start_first { group.start_first().into() } else { group.into() }
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.volume, self.node)
    }
}

impl fmt::Display for Fact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node(id, node) => {
                let cordon = if node.is_schedulable { "schedulable" } else { "cordoned" };
                write!(f, "{id} is {:?} and {cordon}", node.state)
            }
            Self::Alloc(id, None) => write!(f, "{id} is gone"),
            Self::Alloc(id, Some(alloc)) => {
                let health = match alloc.healthy {
                    Some(true) => ", healthy",
                    Some(false) => ", unhealthy",
                    None => "",
                };
                write!(f, "{id} is {:?} on {}{health}", alloc.phase, alloc.node)?;
                alloc.replaces.as_ref().map_or(Ok(()), |old| write!(f, ", and replaces {old}"))
            }
            Self::Attachment(mount, None) => write!(f, "{mount} is detached"),
            Self::Attachment(mount, Some(attachment)) => {
                write!(f, "{mount} is attached for {}", attachment.alloc)
            }
        }
    }
}
