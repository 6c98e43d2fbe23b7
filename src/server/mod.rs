//! The HTTP API: Nomad's routes, the node protocol, and unmoor's own routes.

mod access;
mod assignment;
mod bad_head;
mod call;
#[cfg(feature = "etcd")]
mod forward;
mod gate;
mod guard;
mod listen;
mod listing;
mod policy;
mod relay;
mod reply;
mod routes;
#[cfg(test)]
#[cfg(feature = "cli")]
mod tests;
mod throttle;
mod unsupported;

use std::{net::SocketAddr, sync::Arc};

use arc_swap::ArcSwap;
use throttle::{Rates, Tallies};
use tokio::{net::TcpListener, runtime};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::{api::Error, config::Config, leader::state::Post, tls};

/// The threads for operators' requests. Nodes' requests stay on the caller's runtime, so no flood can crowd them out.
const OPERATOR_THREADS: usize = 2;
/// How long a shutdown waits for those.
const STOP_TIME: std::time::Duration = std::time::Duration::from_secs(2);

/// All that a reload can change.
pub struct Tuning {
    config: Config,
    tls: Option<TlsAcceptor>,
    rates: Rates,
    #[cfg(feature = "etcd")]
    forwarder: Option<forward::Forwarder>,
}

impl Tuning {
    /// Reads the certificates.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self {
            tls: tls::acceptor(&config.tls)?,
            rates: Rates::new(config.http.requests_per_second),
            #[cfg(feature = "etcd")]
            forwarder: forward::Forwarder::new(config)?,
            config: config.clone(),
        })
    }
}

/// What every handler can reach.
struct Api {
    post: Arc<Post>,
    address: SocketAddr,
    tuning: Arc<ArcSwap<Tuning>>,
    tallies: Tallies,
    operators: runtime::Handle,
    /// Cancelled when the server shuts down, which ends blocking queries.
    closing: CancellationToken,
}

/// Refuses to expose an API with no access control by accident.
pub fn check_address(address: SocketAddr, config: &Config) -> Result<(), Error> {
    if address.ip().to_canonical().is_loopback() || config.insecure || config.acl.enabled {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{address} is not a loopback address, and anyone who can reach the API can run commands on every node; \
         set [acl] enabled = true, listen on 127.0.0.1, or pass --insecure if the network is trusted"
    )))
}

/// A runtime may not be waited for in async code, so another thread does that.
struct Threads(Option<runtime::Runtime>);

impl Drop for Threads {
    fn drop(&mut self) {
        let stop = || self.0.take().into_iter().for_each(|threads| threads.shutdown_timeout(STOP_TIME));
        std::thread::scope(|scope| {
            drop(std::thread::Builder::new().spawn_scoped(scope, stop).map(|stopper| stopper.join()))
        });
        self.0.take().into_iter().for_each(runtime::Runtime::shutdown_background);
    }
}

/// For a host's own server. Operators' requests run on its runtime.
pub fn router(
    post: Arc<Post>,
    tuning: Arc<ArcSwap<Tuning>>,
    address: SocketAddr,
    closing: CancellationToken,
) -> Result<axum::Router, Error> {
    check_address(address, &tuning.load().config)?;
    let operators = runtime::Handle::try_current()
        .map_err(|_| Error::invalid("make the router within a tokio runtime"))?;
    Ok(routes::router(
        &Arc::new(Api { post, address, tuning, tallies: Tallies::default(), operators, closing }),
        false,
    ))
}

pub async fn serve(
    post: Arc<Post>,
    tuning: Arc<ArcSwap<Tuning>>,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let failed = |error: std::io::Error| Error::unavailable(format!("cannot serve HTTP: {error}"));
    let address = listener.local_addr().map_err(failed)?;
    check_address(address, &tuning.load().config)?;
    let threads = runtime::Builder::new_multi_thread()
        .worker_threads(OPERATOR_THREADS)
        .thread_name("unmoor-api")
        .enable_all()
        .build()
        .map_err(failed)?;
    let (operators, closing) = (threads.handle().clone(), CancellationToken::new());
    let _threads = Threads(Some(threads));
    let api = Arc::new(Api { post, address, tuning, tallies: Tallies::default(), operators, closing });
    listen::serve(routes::router(&api, true), api, listener, shutdown).await;
    Ok(())
}
