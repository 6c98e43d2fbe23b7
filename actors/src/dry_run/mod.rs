//! Runs the real watchers on a private state, with no actor, store or clock: for forecasts, cost tests and benchmarks.

mod engine;
mod forecast;
mod host_forecast;
mod recorder;
mod simulation;

pub use engine::{DryRunRules, react};
pub use forecast::forecast;
pub use host_forecast::HostDryRun;
pub use recorder::{Forecast, ForecastEntry, ForecastOutcome};
