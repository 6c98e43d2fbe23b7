//! Chains of causes, from the same planners that make the decisions.

mod allocs;
mod causes;
mod claims;

pub use allocs::{Waiting, explain_alloc, explain_node};
pub use causes::{Causes, Chain, Waiter};
pub use claims::{ClaimReport, RulesFor, explain_attachment, explain_claiming};
