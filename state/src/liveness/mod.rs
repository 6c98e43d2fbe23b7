//! Nodes: registration, reports, lost nodes, the brake and fencing.

mod brake;
mod command;
mod identity;
pub(crate) mod lost_nodes;
mod nodes;
mod reports;
mod returning_nodes;
mod takeover;

pub use brake::BrakeRule;
pub use command::NodeCommand;
pub use identity::{AgentCandidate, CurrentAgent, admit_agent, is_another_machine};
pub use nodes::SessionChange;
pub(crate) use nodes::set_eligibility;
pub use reports::AllocUpdate;
pub(crate) use returning_nodes::reconnect;
