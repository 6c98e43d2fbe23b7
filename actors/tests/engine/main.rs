//! The real actors, writer and supervisor on a paused clock.
#![allow(clippy::unwrap_used)]

mod cost;
mod csi;
mod forecast;
mod heartbeats;
mod identity;
mod planning_cost;
mod stalls;
mod store;
mod supervision;
mod test_engine;
mod waiting_jobs;
mod watchers;
