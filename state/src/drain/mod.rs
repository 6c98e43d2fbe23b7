//! Drains: which allocation may leave (`moves`, `budget`), and when a node is empty (`stages`).

mod budget;
mod command;
mod drains;
mod failure_domains;
pub(crate) mod fleet_drains;
mod fleet_order;
pub(crate) mod fleet_steps;
mod host;
mod moves;
mod order;
mod selector;
mod stages;
mod start_first;

pub use budget::budget_breaches;
pub(crate) use budget::{drain_budget, repeat_budget};
pub use command::DrainCommand;
pub use failure_domains::share_of;
pub use fleet_drains::{FleetControl, NewFleetDrain};
pub use fleet_order::{FleetDecision, decide_fleet_drain, next_soak_end};
pub(crate) use fleet_order::{nodes_out_of_service, soak_end};
pub use fleet_steps::StepStatus;
pub use host::is_cordoned;
pub(crate) use host::{is_fully_observed, looks_drained};
pub use moves::WhenNoRoom;
pub(crate) use moves::{MoveAttempt, Mover, check_order, is_leaving, may_leave, move_group};

pub use selector::{NodeField, Selector};
pub use stages::{DrainDecision, DrainPolicy, decide_drain};
pub(crate) use start_first::{handover_wait, has_outgoing_predecessor, serves_on};
