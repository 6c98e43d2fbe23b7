//! Runs an attached engine against a simulated host, through the public `attach` port alone.
//!
//! The host is an agenda of steps, which `driver` takes in order on a paused clock. All that happens is an
//! [`event::Event`], and the checker judges those. One seed gives one run.

mod checker;
mod cluster;
mod driver;
mod event;
mod host;
#[cfg(test)]
mod regressions;
mod report;
mod scenario;
#[cfg(test)]
mod tests;
mod verdict_watch;

pub use driver::run;

pub use scenario::{Scenario, random::scenario_text};
