//! What a route can require of its caller. `routes::table` gives each route's permission.

use unmoor_state::model::{Area, Level};

/// Any one of these capabilities is enough. A refusal names the first.
pub type Capabilities = &'static [&'static str];

pub const READ_JOB: Capabilities = &["read-job"];
pub const READ_VOLUME: Capabilities = &["csi-read-volume", "csi-mount-volume", "read-job"];
pub const MOUNT_VOLUME: Capabilities = &["csi-mount-volume"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permission {
    /// Open to anyone.
    Public,
    /// Any valid token. The handler shows only what that token may see.
    AnyToken,
    /// Any valid token, or no token if the anonymous policy grants anything.
    TokenOrAnonymous,
    Management,
    Area(Area, Level),
    /// That capability of the `operator` block, which `write` includes.
    Operator(&'static str),
    /// A capability in the namespace that the query names.
    InQueryNamespace(Capabilities),
    /// A capability in the namespace of the record or of the body. The handler must check that namespace.
    InRecordNamespace(Capabilities),
    Both(&'static Permission, &'static Permission),
    /// The secret of the node in the path.
    NodeSecret,
    /// The secret of the node in the path, or a token that lets a node join.
    NodeJoin,
}

impl Permission {
    /// Whether the route belongs to the node protocol.
    pub fn is_for_nodes(self) -> bool {
        matches!(self, Self::NodeSecret | Self::NodeJoin)
    }

    /// What the caller must hold in each namespace that the route touches. Default: `read-job`.
    pub fn namespace_capabilities(self) -> Capabilities {
        match self {
            Self::InQueryNamespace(capabilities)
            | Self::InRecordNamespace(capabilities)
            | Self::Both(&Self::InRecordNamespace(capabilities), _) => capabilities,
            _ => READ_JOB,
        }
    }
}
