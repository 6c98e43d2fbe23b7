//! The part of the server that a reload of the configuration replaces.

use tokio_rustls::TlsAcceptor;

#[cfg(feature = "etcd")]
use super::forwarding::proxy::LeaderProxy;
use super::limits::RateLimiter;
use crate::{api::Error, config::Config, tls};

pub struct ServerSettings {
    pub(super) config: Config,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) rate_limiter: RateLimiter,
    #[cfg(feature = "etcd")]
    pub(super) proxy: Option<LeaderProxy>,
}

impl ServerSettings {
    /// Reads the certificates.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Ok(Self {
            tls: tls::acceptor(&config.tls)?,
            rate_limiter: RateLimiter::new(config.http.requests_per_second),
            #[cfg(feature = "etcd")]
            proxy: LeaderProxy::new(config)?,
            config: config.clone(),
        })
    }
}
