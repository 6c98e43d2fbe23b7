//! The engine as a host uses it: through the public API alone, and with default features off.
#![cfg(test)]

mod config;
mod events;
mod handle;
mod host_store;
mod monitoring;
mod paused_clock;
mod store_check;
mod support;
