//! The real actors, writer and supervisor on a paused clock.
#![allow(clippy::unwrap_used)]

mod cost;

mod heartbeats;
mod identity;
mod rig;
mod stalls;
mod storage;
mod store;
mod supervision;
mod watchers;
