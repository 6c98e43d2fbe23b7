//! CSI volumes on this node: the plugins, and mounting and unmounting through them.

pub(super) mod csi_calls;
mod mount_records;
pub(super) mod mounts;
pub(super) mod plugins;
mod unmount;
pub(super) mod volume_setup;
