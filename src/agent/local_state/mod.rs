//! The data directory: its layout, the node's identity, and cleaning up after an earlier agent.

pub(super) mod data_dir;
pub(super) mod desired;
pub(super) mod identity;
pub(super) mod layout;
pub(super) mod orphans;
pub(super) mod reset;
