//! Drains: which allocation may leave (`moves`, `budget`), and when a node is empty (`stages`).

mod budget;
mod command;
mod drains;
mod fleet_drains;
mod fleet_order;
mod host;
mod moves;
mod order;
mod selector;
mod stages;
mod start_first;

pub use budget::budget_breaches;
pub(crate) use budget::{drain_budget, repeat_budget};
pub use command::DrainCommand;
pub use fleet_drains::{FleetControl, NewFleetDrain, StepStatus};
pub use fleet_order::{FleetDecision, decide_fleet_drain};
pub use host::is_cordoned;
pub(crate) use host::{is_fully_observed, looks_drained};
pub use moves::WhenNoRoom;
pub(crate) use moves::{MoveAttempt, Mover, check_order, is_leaving, may_leave, move_group};

pub use selector::Selector;
pub use stages::{DrainDecision, DrainPolicy, decide_drain};
pub(crate) use start_first::{handover_wait, has_outgoing_predecessor, serves_on};
