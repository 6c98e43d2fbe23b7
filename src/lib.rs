//! Gets work and disks off machines that are leaving a cluster, on purpose or by dying.
//!
//! An [`Engine`] drains nodes within each job's availability budget, enforces deadlines, replaces the work of lost
//! nodes and releases their volume claims. A host drives it with typed calls and follows its [`Events`]:
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), unmoor::Error> {
//! use unmoor::{Drain, DrainState, Engine, Node};
//!
//! let engine = Engine::start("[store]\nkind = 'memory'".parse()?, "unused")?;
//! engine.register_node(Node::new("worker-1", 4000, 8192)).await?;
//! engine.drain(&Drain::nodes(["worker-1"])).await?;
//! assert_eq!(engine.drain_ended("worker-1").await?.state, DrainState::Drained);
//! # Ok(())
//! # }
//! ```
//!
//! A host that has a scheduler and a running fleet of its own keeps them, and attaches the engine: see [`attach`].
//!
//! With the `server` feature the engine also serves Nomad's HTTP API and the node protocol:
//!
//! ```no_run
//! # #[cfg(feature = "server")]
//! # async fn host() -> Result<(), Box<dyn std::error::Error>> {
//! let config = unmoor::Config::load("unmoor.toml")?;
//! let engine = unmoor::Engine::start(config, "data")?;
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:4646").await?;
//! engine.serve(listener, std::future::pending()).await?;
//! # Ok(())
//! # }
//! ```
#![warn(missing_docs)]

#[cfg(feature = "cli")]
mod agent;
mod api;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
mod client;
mod config;
#[cfg(feature = "csi")]
mod csi;
mod engine;
mod hooks;
mod leader;
#[cfg(feature = "cli")]
mod nomad;
mod operator;
#[cfg(feature = "server")]
mod server;
#[cfg(feature = "cli")]
mod sim;
mod store;
mod text;
#[cfg(feature = "server")]
mod tls;
#[cfg(feature = "server")]
mod wire;

/// For a host that has a scheduler, a database and a fleet of its own.
///
/// 1. Implement [`Orchestrator`](attach::Orchestrator), and give it to [`Builder::attach`].
/// 2. Describe the running fleet with [`Engine::sync`], and each change with [`Engine::observe`].
/// 3. Call [`Engine::drain`]. The engine sends each [`Action`](attach::Action) until its result is observed.
///
/// `docs/attached.md` is the manual, and `examples/sharded_db` is a whole host.
pub mod attach {
    pub use crate::api::attach::{
        Action, ActionKind, Allocation, Answer, Attachment, BoxError, Group, MemoryStore, Node, NodeState,
        Observation, Orchestrator, Phase, Store, StoreError, check_store,
    };
}

pub use api::{
    ActorStatus, Allocation, Assignment, CallKind, Candidate, ClaimMetrics, Controller, Cursor, Drain,
    DrainMetrics, DrainState, Error, ErrorKind, Event, Events, FleetDrain, FleetStatus, Forecast, Grant,
    Group, GroupHealth, Health, Histogram, HistoryEntry, HookCall, HookPurpose, HookRun, Job, JobKind,
    Liveness, MaintenanceMetrics, MaxNodes, Metrics, Move, NewVolume, Next, Node, NodeDrain, NodeStart,
    NodeSummary, Nodes, Outcome, PendingAnswer, Placement, Placer, Reason, Report, ServiceMetrics, SetAside,
    Snapshot, Started, Step, StorageAnswer, StorageCall, Volume, VolumeMode,
};
pub use config::Config;
#[cfg(feature = "csi")]
pub use csi::DirectController;
pub use engine::{Builder, Engine};

/// Runs the manual's examples as doctests.
#[cfg(doctest)]
#[doc = include_str!("../docs/attached.md")]
struct AttachedManual;

#[cfg(doctest)]
#[doc = include_str!("../docs/hooks.md")]
struct HooksManual;
