//! The `unmoor` binary as users run it: real servers, agents and processes, on loopback.
#![allow(clippy::unwrap_used)]

mod agent;
mod api;
mod bad_input;
mod commands;
mod disks;
mod embedding;
mod lost_nodes;
mod nomad_cli;
mod support;
mod volume_faults;
mod volumes;
