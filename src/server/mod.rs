//! The HTTP API: Nomad's routes, the node protocol, and unmoor's own routes.
//!
//! A request passes through `listener`, `access::browsers` and `middleware`, which applies `limits`,
//! `forwarding` and `access` in that order. Its handler in `routes` gets a `request::RequestContext`.

mod access;
mod assignment;
mod forwarding;
mod limits;
mod listener;
mod middleware;
mod prometheus;
mod reply;
mod request;
mod routes;
mod settings;
#[cfg(test)]
#[cfg(feature = "cli")]
mod tests;
mod unsupported;

use std::{net::SocketAddr, sync::Arc, thread, time::Duration};

use arc_swap::ArcSwap;
use limits::Usage;
use routes::UnknownPaths;
pub use settings::ServerSettings;
use tokio::{net::TcpListener, runtime};
use tokio_util::sync::CancellationToken;

use crate::{api::Error, config::Config, leader::state::LeaderState};

/// The threads for operators' requests. Nodes' requests stay on the caller's runtime, so no flood can crowd them out.
const OPERATOR_THREADS: usize = 2;
/// How long a shutdown waits for the operators' threads.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// What every handler can reach.
struct Api {
    leader_state: Arc<LeaderState>,
    address: SocketAddr,
    settings: Arc<ArcSwap<ServerSettings>>,
    usage: Usage,
    operator_runtime: runtime::Handle,
    /// Cancelled when the server shuts down, which ends blocking queries.
    closing: CancellationToken,
}

impl Api {
    fn is_acl_enabled(&self) -> bool {
        self.settings.load().config.acl.enabled
    }
}

/// Refuses to expose an API with no access control by accident.
pub fn check_address(address: SocketAddr, config: &Config) -> Result<(), Error> {
    if address.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    if config.acl.enabled || config.insecure {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{address} is not a loopback address, and anyone who can reach the API can run commands on every node; \
         set [acl] enabled = true, listen on 127.0.0.1, or pass --insecure if the network is trusted"
    )))
}

/// Stops the operators' threads when dropped.
struct OperatorRuntime(Option<runtime::Runtime>);

impl Drop for OperatorRuntime {
    fn drop(&mut self) {
        // Async code may not wait for a runtime, so another thread does.
        let stop = || {
            if let Some(runtime) = self.0.take() {
                runtime.shutdown_timeout(STOP_TIMEOUT);
            }
        };
        thread::scope(|scope| {
            if let Ok(stopper) = thread::Builder::new().spawn_scoped(scope, stop) {
                let _ = stopper.join();
            }
        });
        // The runtime is still here if no thread could be started.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// For a host's own server. Operators' requests run on the host's runtime.
pub fn router(
    leader_state: Arc<LeaderState>,
    settings: Arc<ArcSwap<ServerSettings>>,
    address: SocketAddr,
    closing: CancellationToken,
) -> Result<axum::Router, Error> {
    check_address(address, &settings.load().config)?;
    let operator_runtime = runtime::Handle::try_current()
        .map_err(|_| Error::invalid("make the router within a tokio runtime"))?;
    let api =
        Arc::new(Api { leader_state, address, settings, usage: Usage::default(), operator_runtime, closing });
    Ok(routes::router(&api, UnknownPaths::LeaveToHost))
}

pub async fn serve(
    leader_state: Arc<LeaderState>,
    settings: Arc<ArcSwap<ServerSettings>>,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) -> Result<(), Error> {
    let failed = |error: std::io::Error| Error::unavailable(format!("cannot serve HTTP: {error}"));
    let address = listener.local_addr().map_err(failed)?;
    check_address(address, &settings.load().config)?;
    let threads = runtime::Builder::new_multi_thread()
        .worker_threads(OPERATOR_THREADS)
        .thread_name("unmoor-api")
        .enable_all()
        .build()
        .map_err(failed)?;
    let operator_runtime = threads.handle().clone();
    let _threads = OperatorRuntime(Some(threads));
    let closing = CancellationToken::new();
    let api =
        Arc::new(Api { leader_state, address, settings, usage: Usage::default(), operator_runtime, closing });
    listener::serve(routes::router(&api, UnknownPaths::Refuse), api, listener, shutdown).await;
    Ok(())
}
