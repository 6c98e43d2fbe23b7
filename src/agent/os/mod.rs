//! What the agent needs from the operating system: clocks, files, processes and facts about the machine.

pub(super) mod address;
pub(super) mod blocking;
pub(super) mod clock;
pub(super) mod disk;
pub(super) mod file_limit;
pub(super) mod fingerprint;
pub(super) mod mount_table;
pub(super) mod procfs;
