//! The rules of attached mode, against a host that does only what each test tells it to.
#![cfg(test)]

mod answers;
mod bad_hosts;
mod claims;
mod completion;
mod deadlines;
mod events;
mod feed;
mod fencing_hook;
mod forecasts;
mod hooks;
mod host;
mod ids;
mod lost_nodes;
mod maintenance;
mod metrics;
mod reasons;
mod restarts;
mod reused_ids;
mod scaling;
mod start_first;
