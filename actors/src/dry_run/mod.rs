//! Runs the real watchers on a private state, with no actor, store or clock: for forecasts, cost tests and benchmarks.

mod assumed_hooks;
mod engine;
mod forecast;
mod host_forecast;
mod recorder;
mod simulation;

pub use assumed_hooks::AssumedMaintenance;
pub use engine::{DryRunRules, react};
pub use forecast::forecast;
pub use host_forecast::HostDryRun;
pub use recorder::{Forecast, ForecastEntry, ForecastOutcome, NodeStart};
