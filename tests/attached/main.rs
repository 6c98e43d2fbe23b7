//! The rules of attached mode, against a host that does only what each test tells it to.
#![cfg(test)]

mod answers;
mod bad_hosts;
mod completion;
mod deadlines;
mod feed;
mod host;
mod lost_nodes;
mod restarts;
mod start_first;
