//! The `unmoor` binary as users run it: real servers, agents and processes, on loopback.
#![allow(clippy::unwrap_used)]

mod access;
mod agent;
mod agent_ends;
mod agent_identity;
mod agent_support;
mod api;
mod bad_input;
mod commands;
mod data;
mod disks;
mod doctor;
mod embedding;
mod etcd_faults;
mod etcd_process;
mod etcd_servers;
mod examples;
mod fleet;
mod limits;
mod load;
mod lost_nodes;
mod node_names;
mod nomad_cli;
mod nomad_server;
mod operating;
mod polling;
mod relay;
mod restore;
mod several;
mod start_up;
mod support;
mod telemetry;
mod tls;
mod typed;
mod volume_faults;
mod volumes;
