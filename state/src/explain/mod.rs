//! Chains of causes, from the same planners that make the decisions.

mod allocs;
mod causes;
mod claims;
mod host_causes;
mod host_waits;
mod maintenance_waits;

pub use allocs::{Waiting, explain_alloc, explain_node};
pub use causes::{Causes, Chain, Waiter};
pub use claims::{ClaimReport, RulesFor, explain_attachment, explain_claiming};
pub use host_causes::{HostCauses, HostSubject, HostWaiting};
pub use host_waits::{HostRules, HostWaits};
pub use maintenance_waits::{MaintenanceWaits, NodeWaiting};
