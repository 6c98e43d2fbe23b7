//! Why an allocation may not claim a volume.

use std::fmt;

use crate::model::{AllocId, NodeId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ClaimConflict {
    /// The claim of `alloc` on `node` excludes this one.
    Held {
        node: NodeId,
        alloc: AllocId,
    },
    /// The node still has the volume attached in another mode.
    AttachedOtherwise,
    /// A lost allocation may still run on this node, and would get the volume back.
    StaleAlloc(AllocId),
    /// The provider knows this node and that one as one machine, where a lost allocation may still run.
    StaleIdentity(NodeId),
    Unusable(String),
}

/// The cause alone, as a refused claim or a stored placement failure records it.
impl fmt::Display for ClaimConflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held { alloc, .. } => {
                write!(f, "volume max claims reached: allocation {} holds it", alloc.short())
            }
            Self::AttachedOtherwise => {
                write!(f, "the volume must first be detached from this node, which has it in another mode")
            }
            Self::StaleAlloc(alloc) => {
                write!(f, "the lost allocation {} may still run on this node", alloc.short())
            }
            Self::StaleIdentity(node) => write!(
                f,
                "this machine was node {0}, whose lost allocation may still run here; once it has surely stopped, fence node {0}",
                node.short()
            ),
            Self::Unusable(why) => write!(f, "volume is currently unschedulable: {why}"),
        }
    }
}
