//! The allocations on this node: which run here, and the life of each.

mod alloc_end;
mod alloc_gc;
pub(super) mod alloc_manager;
mod alloc_runner;
mod alloc_storage;
