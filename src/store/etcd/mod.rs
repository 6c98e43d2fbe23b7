//! The store on etcd, which several servers share.

pub mod client;
pub mod layout;
pub mod messages;
pub mod read;
#[cfg(feature = "cli")]
pub mod restore;
#[cfg(test)]
pub mod tests;
pub mod write;

use std::time::Duration;

use tokio::runtime;

use crate::{
    api::Error,
    config::StoreConfig,
    store::{Member, no_thread},
};

/// How long a server that starts waits for etcd.
pub const START_TIMEOUT: Duration = Duration::from_secs(5);
/// A lookup of a name cannot be interrupted.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(1);
/// How soon a lease that has lapsed is noticed. Requests check it for themselves.
pub const TICK: Duration = Duration::from_millis(100);

pub fn own_member(config: &StoreConfig) -> Result<Member, Error> {
    if config.advertise.is_empty() {
        return Err(Error::invalid(
            "the other servers need an address for this one; set [store] advertise to its host and port",
        ));
    }
    Ok(Member { address: config.advertise.clone(), version: env!("CARGO_PKG_VERSION").into() })
}

pub fn new_runtime() -> Result<runtime::Runtime, Error> {
    let mut builder = runtime::Builder::new_multi_thread();
    builder.worker_threads(1).thread_name("unmoor-etcd").enable_all().build().map_err(no_thread)
}
