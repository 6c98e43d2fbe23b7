//! The types and ports for a host that has a scheduler, a database and a fleet of its own.

mod host_calls;
mod memory_store;
mod observation;
mod orchestrator;
mod store;
mod store_check;

pub(crate) use host_calls::{HostFactory, catching_panics, host_factory};
pub use memory_store::MemoryStore;
pub use observation::{Allocation, Attachment, Group, Node, NodeState, Observation, Phase};
pub use orchestrator::{Action, ActionKind, Answer, BoxError, Orchestrator};
pub use store::{Store, StoreError};
pub use store_check::check_store;
