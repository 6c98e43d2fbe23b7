//! Running one task as a process, under its keeper.

pub mod keeper;
pub(super) mod keeper_files;
pub(super) mod launch;
mod logs;
pub(super) mod process;
pub(super) mod task_marker;
pub(super) mod task_runner;
pub(super) mod task_state;
