//! The pure core of unmoor: records, indexes, commands and planners, with no I/O, async or clock.
//!
//! Each folder is one subject, and imports only from those before it in this list: [`model`], [`volume`],
//! [`liveness`], [`drain`], [`maintenance`], [`attached`], [`acl`], [`gc`], [`scheduler`], [`command`],
//! [`explain`].
//!
//! This crate is internal. Its items change without notice; use the `unmoor` crate.

pub mod acl;
pub mod attached;
pub mod command;
pub mod drain;
pub mod explain;
pub mod gc;
pub mod liveness;
pub mod maintenance;
pub mod model;
pub mod scheduler;
#[cfg(feature = "testing")]
pub mod testing;
pub mod volume;
