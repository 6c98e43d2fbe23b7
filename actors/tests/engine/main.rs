//! The real actors, writer and supervisor on a paused clock.
#![allow(clippy::unwrap_used)]

mod cost;

mod heartbeats;
mod rig;
mod storage;
mod store;
mod supervision;
mod watchers;
