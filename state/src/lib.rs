//! The pure core of unmoor: records, indexes, commands and planners, with no I/O, async or clock.
//!
//! This crate is internal. Its items change without notice; use the `unmoor` crate.

mod apply;
mod command;
mod ids;
pub mod plan;
mod record;
mod refusal;
mod selector;
mod state;
#[cfg(feature = "testing")]
pub mod testing;
mod time;
mod upgrade;

pub use apply::apply;
pub use command::*;
pub use ids::*;
pub use record::*;
pub use refusal::*;
pub use selector::Selector;
pub use state::*;
pub use time::*;
pub use upgrade::Peer;
