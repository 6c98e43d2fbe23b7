//! Attached mode: the host says what is, and the drain, volume and liveness rules say what may happen next.
//!
//! ```text
//! observation ─► inventory ─► projection ─► state ─► rules ─► intent ─► call to the host
//! ```
//!
//! The [`Inventory`] holds every observation, compactly. The state holds every node, but only the allocations that a
//! rule may read, so most observations cost no commit. Of the state, only [`stored_form`] is written to disk.

mod assumed_host;
mod calls;
mod command;
mod intents;
mod inventory;
mod moves;
mod node_projection;
mod observation;
mod projection;
mod removals;
mod stored;

pub use assumed_host::AssumedHost;
pub use calls::{CallResult, Listing};
pub use command::HostCommand;
pub(crate) use intents::next_call;
pub use intents::{IntentDecision, IntentRules, IntentWait, NodePlan, decide_intent, plan_node};
pub use inventory::{Dirty, Inventory, InventoryError};
pub use moves::{HostMoves, plan_host_moves};
pub use observation::{AllocView, AttachmentView, Fact, GroupView, NodeView, Observation};
pub use projection::{group_key, project_changes, project_observations, project_on_demand, volume_key};
pub use stored::{stored_form, stored_writes};
