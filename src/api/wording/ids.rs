//! How a reason shows the ID of a node or of an allocation.

use unmoor_state::model::{AllocId, NamedNode, NodeId, State};

#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Node(NodeId),
    Alloc(AllocId),
}

impl From<NodeId> for Subject {
    fn from(id: NodeId) -> Self {
        Self::Node(id)
    }
}

impl From<AllocId> for Subject {
    fn from(id: AllocId) -> Self {
        Self::Alloc(id)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum IdLength {
    /// The prefix that the `nomad` CLI shows.
    Short,
    Full,
}

/// The ID that the reader knows the subject by. Every reason gets its IDs here, so that all show them alike.
pub(crate) fn shown_id(state: &State, subject: impl Into<Subject>, length: IdLength) -> String {
    let subject = subject.into();
    if let Some(id) = host_id(state, subject) {
        return id;
    }
    match (subject, length) {
        (Subject::Node(id), IdLength::Short) => id.short(),
        (Subject::Node(id), IdLength::Full) => id.to_string(),
        (Subject::Alloc(id), IdLength::Short) => id.short(),
        (Subject::Alloc(id), IdLength::Full) => id.to_string(),
    }
}

/// The full ID of a node that may no longer exist.
pub(crate) fn shown_node_id(state: &State, node: &NamedNode) -> String {
    if state.is_attached() { node.name.to_string() } else { node.id.to_string() }
}

/// In attached mode, the ID that the host gave.
fn host_id(state: &State, subject: Subject) -> Option<String> {
    if !state.is_attached() {
        return None;
    }
    match subject {
        Subject::Node(id) => Some(state.node(id)?.profile.name.to_string()),
        Subject::Alloc(id) => Some(state.alloc(id)?.name()),
    }
}
