//! Calls to storage plugins: their limits, getting a call to its node, and bringing the answer back.

mod call;
mod dispatcher;
mod due_call;
mod keyed_semaphore;
mod node_queues;

pub use call::{Nodes, StorageCall};
pub use dispatcher::CsiDispatcher;
pub(crate) use due_call::run_due_call;
