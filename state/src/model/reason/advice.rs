//! A command that goes with a reason for waiting.

use crate::model::NodeId;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advice {
    /// Run as it stands, it ends the wait. The reason says when that is safe.
    Fix(String),
    /// No command ends the wait. This one shows what to mend.
    See(String),
}

impl Advice {
    pub(crate) fn fence(node: NodeId) -> Self {
        Self::Fix(format!("unmoor fence {}", node.short()))
    }
}
