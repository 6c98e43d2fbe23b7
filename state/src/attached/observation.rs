//! What a host says of one of its objects, and the limits on that.

use std::{fmt, sync::Arc};

use crate::model::{Checker, HostLiveness, HostPhase, JobKind, Name, Profile, TimeOfDay, limits};

#[derive(Clone, Debug, PartialEq)]
pub struct Observation {
    /// 0 means that the host gives none.
    pub version: u64,
    pub fact: Fact,
}

/// A view of `None` says that the object is gone.
#[derive(Clone, Debug, PartialEq)]
pub enum Fact {
    Node { id: Name, view: Option<NodeView> },
    Group { id: Name, view: Option<GroupView> },
    Alloc { id: Name, view: Option<AllocView> },
    Attachment { volume: Name, node: Name, view: Option<AttachmentView> },
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeView {
    /// Its name is the host's ID, and its meta are the host's labels.
    pub profile: Arc<Profile>,
    pub liveness: HostLiveness,
    pub is_schedulable: bool,
    /// As in [`HostNode`](crate::model::HostNode).
    pub silent_since: Option<TimeOfDay>,
    pub replaces_lost_work: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupView {
    pub kind: JobKind,
    pub count: u32,
    pub max_parallel: u32,
    pub drain_order: u8,
    pub starts_first: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllocView {
    pub group: Name,
    pub node: Name,
    pub phase: HostPhase,
    pub healthy: Option<bool>,
    pub replaces: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttachmentView {
    pub allocation: Name,
    pub needs_fence: bool,
    pub is_shared: bool,
}

/// Identifies the object that an observation is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ObjectId {
    Node(Name),
    Group(Name),
    Alloc(Name),
    Attachment { volume: Name, node: Name },
}

impl fmt::Display for ObjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The ID may be the one that is too long.
        let shown = |id: &str| id.chars().take(limits::NAME_BYTES).collect::<String>();
        match self {
            Self::Node(id) => write!(f, "node {:?}", shown(id)),
            Self::Group(id) => write!(f, "group {:?}", shown(id)),
            Self::Alloc(id) => write!(f, "allocation {:?}", shown(id)),
            Self::Attachment { volume, node } => {
                write!(f, "volume {:?} on node {:?}", shown(volume), shown(node))
            }
        }
    }
}

impl Fact {
    pub(super) fn object(&self) -> ObjectId {
        match self {
            Self::Node { id, .. } => ObjectId::Node(id.clone()),
            Self::Group { id, .. } => ObjectId::Group(id.clone()),
            Self::Alloc { id, .. } => ObjectId::Alloc(id.clone()),
            Self::Attachment { volume, node, .. } => {
                ObjectId::Attachment { volume: volume.clone(), node: node.clone() }
            }
        }
    }

    pub(super) fn is_gone(&self) -> bool {
        match self {
            Self::Node { view, .. } => view.is_none(),
            Self::Group { view, .. } => view.is_none(),
            Self::Alloc { view, .. } => view.is_none(),
            Self::Attachment { view, .. } => view.is_none(),
        }
    }

    fn check(&self, check: &mut Checker<'_>) {
        match self {
            Self::Node { id, view } => {
                check.host_id("its ID", id);
                // Only Nomad's nodes have an alias. Nomad has its own limits, and one odd node must not break the feed.
                if let Some(view) = view.as_ref().filter(|view| view.profile.alias.is_none()) {
                    check.name("its datacenter", &view.profile.datacenter);
                    check.labels("its labels", &view.profile.meta);
                }
            }
            Self::Group { id, .. } => check.host_id("its ID", id),
            Self::Alloc { id, view } => {
                check.host_id("its ID", id);
                let Some(view) = view else { return };
                check.host_id("the ID of its group", &view.group);
                check.host_id("the ID of its node", &view.node);
                if let Some(replaced) = &view.replaces {
                    check.host_id("the ID that it replaces", replaced);
                }
            }
            Self::Attachment { volume, node, view } => {
                check.host_id("the ID of its volume", volume);
                check.host_id("the ID of its node", node);
                if let Some(view) = view {
                    check.host_id("the ID of its allocation", &view.allocation);
                }
            }
        }
    }
}

impl Observation {
    /// Says which limit the observation breaks, if any.
    pub fn check(&self) -> Result<(), String> {
        let problems = Checker::run(|check| self.fact.check(check));
        if problems.is_empty() {
            return Ok(());
        }
        Err(format!("{}: {}", self.fact.object(), problems.join("; ")))
    }
}
