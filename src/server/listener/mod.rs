//! Accepts connections until the server shuts down.

mod bad_head;
mod connection;
mod connection_limit;

use std::{sync::Arc, time::Duration};

use axum::Router;
use connection::serve_connection;
pub use connection_limit::Connection;
use connection_limit::MAX_PENDING_CONNECTIONS;
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    task::JoinSet,
    time::{interval, sleep, timeout},
};

use super::Endpoint;

/// How long a shutdown waits for requests that are still open.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn serve(
    router: Router,
    endpoint: Arc<Endpoint>,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) {
    let mut connections = JoinSet::new();
    tokio::select! {
        () = accept_connections(&endpoint, &router, &listener, &mut connections) => {}
        () = forget_idle_clients(&endpoint) => {}
        () = shutdown => {}
    }
    drop(listener);
    endpoint.closing.cancel();
    let all_closed = async { while connections.join_next().await.is_some() {} };
    let _ = timeout(SHUTDOWN_TIMEOUT, all_closed).await;
}

async fn accept_connections(
    endpoint: &Arc<Endpoint>,
    router: &Router,
    listener: &TcpListener,
    connections: &mut JoinSet<()>,
) {
    let pending = Arc::new(Semaphore::new(MAX_PENDING_CONNECTIONS));
    loop {
        let pending_permit = pending.clone().acquire_owned().await.ok();
        while connections.try_join_next().is_some() {}
        match listener.accept().await {
            Ok((stream, peer)) => {
                let connection = Arc::new(Connection::new(endpoint, peer, pending_permit));
                connections.spawn(serve_connection(endpoint.clone(), router.clone(), stream, connection));
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

async fn forget_idle_clients(endpoint: &Endpoint) {
    let mut ticks = interval(CLEANUP_INTERVAL);
    loop {
        ticks.tick().await;
        endpoint.usage.forget_idle_nodes();
        endpoint.settings.load().rate_limiter.forget_idle_clients();
    }
}
