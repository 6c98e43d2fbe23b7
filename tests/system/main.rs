//! The `unmoor` binary as users run it: real servers, agents and processes, on loopback.
#![allow(clippy::unwrap_used)]

mod access;
mod agent;
mod api;
mod bad_input;
mod commands;
mod data;
mod disks;
mod embedding;
mod etcd_faults;
mod etcd_process;
mod etcd_servers;
mod limits;
mod load;
mod lost_nodes;
mod nomad_cli;
mod several;
mod support;
mod telemetry;
mod tls;
mod volume_faults;
mod volumes;
