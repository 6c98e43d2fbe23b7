//! All that surrounds a server which works with nobody watching: its hooks, its webhook, and the operator on call.
//!
//! A *roll* is a fleet drain whose steps the server runs, started by an operator or by a standing rule.

mod hooks;
mod journal;
mod labels;
mod operator;
mod policy;
mod ports;

pub use journal::Journal;
pub use labels::{Label, raise_label};
pub use operator::{pause_a_roll, run_roll};
pub use policy::{engine_policy, engine_window, fleet_options, label_key};
pub use ports::{Ports, serve};
