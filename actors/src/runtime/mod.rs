//! What every watcher runs on.
//!
//! A commit becomes a list of [`Change`]s. Each actor names the keys that a change makes dirty, and those go into
//! its work queue. A [`Watcher`] plans one key at a time, inside an actor that limits, batches and commits for it.

mod actor;
mod actor_set;
mod actor_spec;
mod change;
mod context;
mod csi_tasks;
mod deadline_queue;
mod hook_tasks;
mod host_tasks;
mod key;
mod resync;
mod status;
mod watcher;
mod watcher_actor;
mod work_queue;

pub use actor::{ActorGroup, ActorName, Fault};
pub(crate) use actor::{Probe, Wake};
pub use actor_set::ActorSet;
pub use actor_spec::ActorSpec;
pub(crate) use actor_spec::SupervisedActor;
pub(crate) use change::{Change, KeysWokenBy};
pub use context::EngineContext;
pub(crate) use deadline_queue::DEADLINE_NOTIFIER;
pub use key::ReconcileKey;
pub use status::{ActorStatus, Health, SetAside};
pub(crate) use watcher::{PlanContext, Planned, RECHECK, Watcher};
pub(crate) use watcher_actor::WatcherActor;
