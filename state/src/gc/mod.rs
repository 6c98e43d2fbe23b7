//! Garbage collection.

mod collect;
mod garbage;

pub(crate) use collect::collect;
pub use garbage::{GcKind, GcThresholds, garbage, is_garbage};
