//! Gets work and disks off machines that are leaving a cluster, on purpose or by dying.
//!
//! An [`Engine`] drains nodes within each job's availability budget, enforces deadlines,
//! replaces the work of lost nodes and releases their volume claims. With the `server` feature it serves Nomad's HTTP API and the
//! node protocol:
//!
//! ```no_run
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
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
mod client;
mod config;
#[cfg(feature = "csi")]
mod csi;
mod engine;
mod error;
#[cfg(feature = "etcd")]
mod etcd;
mod files;
#[cfg(feature = "server")]
mod http;
mod leadership;
mod lookup;
mod nodes;
#[cfg(feature = "server")]
mod protocol;
mod seat;
#[cfg(feature = "cli")]
mod sim;
mod store;
mod text;
#[cfg(feature = "server")]
mod tls;

pub use config::Config;
#[cfg(feature = "csi")]
pub use csi::DirectController;
pub use engine::{Builder, Engine};
pub use error::{Error, ErrorKind};
pub use nodes::{
    CallKind, Controller, NewVolume, Nodes, PendingAnswer, StorageAnswer, StorageCall, VolumeMode,
};
