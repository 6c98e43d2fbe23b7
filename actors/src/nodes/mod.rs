//! What nodes ask of the engine: to register, to send heartbeats and reports, and to claim volumes.

mod claim;
mod heartbeats;
mod refused_agents;
mod registration;
mod registry;

pub use claim::OnConflict;
pub(crate) use heartbeats::{Heartbeats, Uptime};
pub use refused_agents::RefusedAgent;
pub use registration::Registration;
pub use registry::{Contact, NodeRegistry};
