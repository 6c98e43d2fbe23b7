//! Passes a request on to the leader as it is, token and all, and brings back the reply as it is.

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    extract::Request,
    http::{HeaderMap, HeaderValue, header},
    response::Response,
};
use reqwest::{Url, redirect::Policy};

use super::FORWARDED_HEADER;
use crate::{
    api::Error,
    config::{Config, StoreKind},
    text::root_cause,
    tls::ClientTls,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A reply that is larger, or has no stated length, is streamed. A break in it then cannot become a 503.
const MAX_BUFFERED_BYTES: u64 = 16 << 20;

pub struct LeaderProxy {
    http: reqwest::Client,
    scheme: &'static str,
}

/// Removes the headers that belong to one connection.
fn strip_hop_headers(headers: &mut HeaderMap) {
    use header::{CONNECTION, EXPECT, HOST, ORIGIN, TE, TRANSFER_ENCODING, UPGRADE};
    for name in [CONNECTION, EXPECT, HOST, ORIGIN, TE, TRANSFER_ENCODING, UPGRADE] {
        headers.remove(name);
    }
}

impl LeaderProxy {
    /// `None` for a server that is alone. The other servers are assumed to use TLS if this one does.
    pub fn new(config: &Config) -> Result<Option<Self>, Error> {
        if config.store.kind != StoreKind::Etcd {
            return Ok(None);
        }
        let has_tls = !config.tls.cert_file.is_empty();
        let http = reqwest::Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(config.http.read_timeout / 2)
            .tls_backend_preconfigured(if has_tls {
                ClientTls::from_env(&config.tls).build()?
            } else {
                ClientTls::trusting_nobody()?
            })
            .build()
            .map_err(|error| Error::invalid(error.to_string()))?;
        Ok(Some(Self { http, scheme: if has_tls { "https" } else { "http" } }))
    }

    pub async fn send(&self, leader: &str, request: Request) -> Result<Response, Error> {
        let failed = |cause: String| {
            Error::unavailable(format!(
                "cannot reach the leader at {leader}: {cause}; a write may or may not have been stored"
            ))
        };
        let transport_failed = |error: reqwest::Error| failed(root_cause(&error.without_url()));
        let (mut head, body) = request.into_parts();
        let mut url =
            Url::parse(&format!("{}://{leader}", self.scheme)).map_err(|error| failed(error.to_string()))?;
        url.set_path(head.uri.path());
        url.set_query(head.uri.query());
        strip_hop_headers(&mut head.headers);
        head.headers.insert(FORWARDED_HEADER, HeaderValue::from_static("1"));
        let mut request = self.http.request(head.method, url).headers(head.headers);
        if body.size_hint().exact() != Some(0) {
            request = request.body(reqwest::Body::wrap_stream(body.into_data_stream()));
        }
        let reply = request.send().await.map_err(transport_failed)?;
        let status = reply.status();
        let mut headers = reply.headers().clone();
        strip_hop_headers(&mut headers);
        let mut response = Response::new(match reply.content_length() {
            Some(..=MAX_BUFFERED_BYTES) => Body::from(reply.bytes().await.map_err(transport_failed)?),
            _ => Body::from_stream(reply.bytes_stream()),
        });
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }
}
