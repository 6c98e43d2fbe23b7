//! The moving parts of unmoor: the store's writer, the watchers, their rate limiter and their supervisor.
//!
//! Each module imports only from those before it in this list: [`panics`], `time`, `settings`, `store`, `csi`, `host`,
//! `hooks`, `nodes`, `runtime`, [`watchers`], `supervisor`, [`dry_run`].
//!
//! This crate is internal. Its items change without notice; use the `unmoor` crate.

mod csi;
pub mod dry_run;
mod hooks;
mod host;
mod nodes;
pub mod panics;
mod runtime;
mod settings;
mod store;
mod supervisor;
mod time;
pub mod watchers;

pub use csi::{CsiDispatcher, Nodes, StorageCall};
pub use hooks::{HookCall, HookDispatcher, Hooks, Notifier, PendingHook, PendingNotification};
pub use host::{Host, HostDispatcher};
pub use nodes::{Contact, NodeRegistry, OnConflict, RefusedAgent, Registration};
pub use runtime::{
    ActorGroup, ActorName, ActorSet, ActorSpec, ActorStatus, EngineContext, Fault, Health, ReconcileKey,
    SetAside,
};
pub use settings::{
    AttachSettings, BrakeSettings, DIR_PLUGIN, DetachFencing, DrainSettings, GcSettings, HeartbeatSettings,
    LimiterSettings, LostSettings, PluginSettings, STRICT_DIR_PLUGIN, Settings, SupervisorSettings,
    VolumeSettings, maps_block_devices,
};
pub use store::{
    Backend, BackendError, ClusterClock, Commit, Feed, FeedError, Follower, Histogram,
    MAX_QUEUED_OBSERVATIONS, Memory, Replica, Store, SubmitError, SyncTicket, Writer,
};
pub use supervisor::{Watchdog, supervise_all, supervise_group};
pub use time::{Clock, SystemClock, VirtualClock};
