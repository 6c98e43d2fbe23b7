//! The types and ports for a host that has a scheduler, a database and a fleet of its own.

mod memory_store;
mod store;
mod store_check;

pub use memory_store::MemoryStore;
pub use store::{Store, StoreError};
pub use store_check::check_store;
