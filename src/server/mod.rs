//! The HTTP API: Nomad's routes, the node protocol, and unmoor's own routes.
//!
//! A request passes through `listener`, `access::browsers` and `middleware`, which applies `limits`,
//! `forwarding` and `access` in that order. Its handler in `routes` gets a `request::RequestContext`.

mod access;
mod assignment;
mod event_lines;
mod forwarding;
mod limits;
mod listener;
mod listing;
mod middleware;
pub mod prometheus;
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
#[cfg(feature = "cli")]
pub use {
    access::secret_in,
    reply::{ApiResult, json},
    request::{QueryParams, read_body},
    routes::{
        Changes, ChangesQuery, GroupBy, HistoryFilter, NodeStates, WorkSubject, drain_from_query,
        maintenance_findings, resume_from_query,
    },
};

use crate::{api::Error, config::Config, leader::state::LeaderState};

/// The threads for operators' requests. Nodes' requests stay on the caller's runtime, so no flood can crowd them out.
const OPERATOR_THREADS: usize = 2;
/// How long a shutdown waits for the operators' threads.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// What the listener, the limits and the guard against web pages need. An attached server has no more than this.
struct Endpoint {
    address: SocketAddr,
    settings: Arc<ArcSwap<ServerSettings>>,
    usage: Usage,
    /// Cancelled when the server shuts down, which ends blocking queries.
    closing: CancellationToken,
}

impl Endpoint {
    fn new(
        address: SocketAddr,
        settings: Arc<ArcSwap<ServerSettings>>,
        closing: CancellationToken,
    ) -> Arc<Self> {
        Arc::new(Self { address, settings, usage: Usage::default(), closing })
    }

    fn is_acl_enabled(&self) -> bool {
        self.settings.load().config.acl.enabled
    }
}

/// What every handler can reach.
struct Api {
    endpoint: Arc<Endpoint>,
    leader_state: Arc<LeaderState>,
    operator_runtime: runtime::Handle,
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
    let endpoint = Endpoint::new(address, settings, closing);
    let api = Arc::new(Api { endpoint, leader_state, operator_runtime });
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
    let endpoint = Endpoint::new(address, settings, closing);
    let api = Arc::new(Api { endpoint, leader_state, operator_runtime });
    listener::serve(routes::router(&api, UnknownPaths::Refuse), api.endpoint.clone(), listener, shutdown)
        .await;
    Ok(())
}

/// Cancelled when a server of [`serve_routes`] shuts down. Its handlers find it among their request's extensions.
#[cfg(feature = "cli")]
#[derive(Clone)]
pub struct Closing(pub CancellationToken);

/// Serves the page and other routes than the engine's, with the same TLS, limits and guard against web pages.
#[cfg(feature = "cli")]
pub async fn serve_routes(
    mut routes: axum::Router,
    settings: Arc<ArcSwap<ServerSettings>>,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) -> std::io::Result<()> {
    use axum::{Extension, middleware::from_fn_with_state, routing::get};
    use routes::page;

    let endpoint = Endpoint::new(listener.local_addr()?, settings, CancellationToken::new());
    if endpoint.settings.load().config.http.ui {
        routes = routes
            .route("/ui", get(page::index))
            .route("/ui/", get(page::redirect_to_index))
            .route("/ui/{file}", get(page::file));
    }
    let routes = routes
        .layer(Extension(Closing(endpoint.closing.clone())))
        .layer(from_fn_with_state(endpoint.clone(), middleware::limit_operators))
        .layer(from_fn_with_state(endpoint.clone(), access::browsers::refuse_browsers));
    listener::serve(routes, endpoint, listener, shutdown).await;
    Ok(())
}
