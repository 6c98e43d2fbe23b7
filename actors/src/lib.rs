//! The moving parts of unmoor: the store's writer, the watchers, their limiter and their supervisor.
//!
//! This crate is internal. Its items change without notice; use the `unmoor` crate.

mod clock;
mod context;
mod crew;
mod deadlines;
mod heartbeats;
mod inbox;
mod limiter;
mod ports;
mod registration;
mod settings;
mod status;
mod storage;
mod store;
mod supervisor;
mod timer;
mod watchers;

pub use clock::{Clock, ClusterClock, SystemClock, VirtualClock};
pub use context::{Contact, EngineContext};
pub use crew::{ActorSet, Fault};
pub use inbox::{ActorGroup, ActorKind, ReconcileKey};
pub use ports::*;
pub use registration::{RefusedAgent, Registration};
pub use settings::*;
pub use status::{ActorStatus, Health, SetAside};
pub use storage::{
    DIR_PLUGIN, DetachFencing, LostSettings, PluginSettings, STRICT_DIR_PLUGIN, StorageCall, VolumeSettings,
    maps_block_devices,
};
pub use store::{Commit, Histogram, Memory, Replica, Store, SubmitError, Writer};
pub use supervisor::Watchdog;
pub use watchers::GcSettings;
