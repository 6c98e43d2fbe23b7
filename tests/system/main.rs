//! The `unmoor` binary as users run it: real servers, agents and processes, on loopback.
#![allow(clippy::unwrap_used)]

mod agent;
mod api;
mod bad_input;
mod commands;
mod lost_nodes;
mod nomad_cli;
mod support;
