//! Serving the HTTP API from an engine.

use super::Engine;
#[cfg(doc)]
use crate::config::Config;
use crate::{api::Error, server};

impl Engine {
    /// Serves the HTTP API on `listener` until `shutdown` resolves or the engine is shut down, and the open requests are
    /// answered.
    ///
    /// If the engine gives up, as when a placer keeps hanging, this ends with an error, and the process should restart.
    /// An address other than loopback is refused unless access control is on or [`Config::insecure`] allows it.
    pub async fn serve(
        &self,
        listener: tokio::net::TcpListener,
        shutdown: impl Future<Output = ()>,
    ) -> Result<(), Error> {
        self.shared.lifecycle.check_running()?;
        let mut failure = None;
        let stop = async {
            tokio::select! {
                biased;
                () = shutdown => {}
                _ = self.shared.lifecycle.stopping() => {}
                cause = self.leader_state.failed() => failure = Some(cause),
            }
        };
        server::serve(self.leader_state.clone(), self.shared.server_settings.clone(), listener, stop).await?;
        failure.map_or(Ok(()), |cause| Err(Error::unavailable(cause)))
    }

    /// The routes under `/v1` and the page at `/ui`, to merge into the host's own axum 0.8 router, which it serves on `address`.
    ///
    /// Access control and the guard against web pages apply, and the address is checked as by [`Self::serve`]. TLS and
    /// the limits on connections and rates are the host's to provide. Call this within a tokio runtime.
    ///
    /// A host that has a route at `/ui` sets `[http] ui = false`, since axum refuses to merge two of them.
    pub fn router(&self, address: std::net::SocketAddr) -> Result<axum::Router, Error> {
        self.shared.lifecycle.check_running()?;
        server::router(
            self.leader_state.clone(),
            self.shared.server_settings.clone(),
            address,
            self.shared.lifecycle.closing.clone(),
        )
    }
}
