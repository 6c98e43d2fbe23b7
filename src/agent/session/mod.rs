//! The agent's session with the server: registration, heartbeats, reports and its own drain.

pub(super) mod connection;
pub(super) mod file_meta;
pub(super) mod heartbeat;
pub(super) mod lease;
pub(super) mod outbox;
pub(super) mod self_drain;
