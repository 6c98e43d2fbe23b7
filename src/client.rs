//! An HTTP client for the agent and the operator's commands.

use std::{error::Error as _, sync::Arc, time::Duration};

use arc_swap::ArcSwap;

use reqwest::{Method, RequestBuilder, StatusCode, Url, redirect::Policy};
use serde::{Serialize, de::DeserializeOwned};
use unmoor_state::Index;

use crate::{
    protocol::{INDEX_HEADER, TOKEN_HEADER},
    text::clipped,
    tls::ClientTls,
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter than the server's own, so that no request sets out on a connection that is being closed.
const IDLE_TIME: Duration = Duration::from_secs(20);
const MAX_REPLY_BYTES: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("{0:?} is not a server's address; give one like http://127.0.0.1:4646")]
    Address(String),
    #[error("{0}")]
    Setup(String),
    #[error("cannot reach the server at {server}: {cause}; {}", advice(cause))]
    Unreachable { server: String, cause: String },
    #[error("{text} ({status})")]
    Refused { status: StatusCode, text: String },
    #[error("the server's reply is not what unmoor sends: {0}")]
    Garbled(String),
}

fn advice(cause: &str) -> &'static str {
    match cause.to_lowercase().contains("certificate") {
        true => "check NOMAD_CACERT, NOMAD_TLS_SERVER_NAME, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY",
        false => "check that it runs and that the address is right",
    }
}

impl ClientError {
    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }
}

#[derive(Clone)]
pub struct Client {
    http: Arc<ArcSwap<reqwest::Client>>,
    server: Url,
    token: Option<String>,
}

fn connector(server: &Url, tls: &ClientTls) -> Result<reqwest::Client, ClientError> {
    let tls = tls.build(server.scheme() == "https").map_err(|error| ClientError::Setup(error.to_string()))?;
    // A proxy or a redirect would be handed the token.
    let builder = reqwest::Client::builder().no_proxy().redirect(Policy::none()).pool_idle_timeout(IDLE_TIME);
    builder.tls_backend_preconfigured(tls).build().map_err(|error| ClientError::Setup(error.to_string()))
}

impl Client {
    pub fn new(server: &str, token: Option<String>, tls: &ClientTls) -> Result<Self, ClientError> {
        let with_scheme = if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
        let url = Url::parse(&with_scheme).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let server = url.ok_or_else(|| ClientError::Address(server.into()))?;
        Ok(Self { http: Arc::new(ArcSwap::from_pointee(connector(&server, tls)?)), server, token })
    }

    pub fn with_token(&self, token: String) -> Self {
        Self { token: Some(token), ..self.clone() }
    }

    /// Reads the certificates again, for this client and its clones.
    pub fn reload(&self, tls: &ClientTls) -> Result<(), ClientError> {
        connector(&self.server, tls).map(|http| self.http.store(http.into()))
    }

    /// A request for `/v1/` and then `path`, whose parts are escaped.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.server.clone();
        if let Ok(mut parts) = url.path_segments_mut() {
            parts.pop_if_empty().push("v1").extend(path);
        }
        let request = self.http.load().request(method, url).timeout(TIMEOUT);
        self.token.iter().fold(request, |request, token| request.header(TOKEN_HEADER, token))
    }

    /// Returns the reply's JSON and index.
    pub async fn send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<(T, Index), ClientError> {
        let (body, index) = self.fetch(request, MAX_REPLY_BYTES).await?;
        Ok((serde_json::from_slice(&body).map_err(|error| ClientError::Garbled(error.to_string()))?, index))
    }

    pub async fn fetch(
        &self,
        request: RequestBuilder,
        most_bytes: usize,
    ) -> Result<(Vec<u8>, Index), ClientError> {
        let unreachable = |error: reqwest::Error| {
            let root = std::iter::successors(error.source(), |cause| (*cause).source())
                .last()
                .map(ToString::to_string);
            let cause = root.unwrap_or_else(|| error.without_url().to_string());
            ClientError::Unreachable { server: self.server.origin().ascii_serialization(), cause }
        };
        let mut reply = request.send().await.map_err(unreachable)?;
        let index = reply
            .headers()
            .get(INDEX_HEADER)
            .and_then(|index| index.to_str().ok()?.parse().ok())
            .unwrap_or(0);
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(unreachable)? {
            body.extend_from_slice(&chunk);
            if body.len() > most_bytes {
                return Err(ClientError::Garbled(format!("it is over {} MiB", most_bytes >> 20)));
            }
        }
        if !reply.status().is_success() {
            let text = clipped(String::from_utf8_lossy(&body).trim(), 4096).to_owned();
            return Err(ClientError::Refused { status: reply.status(), text });
        }
        Ok((body, index))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, ClientError> {
        Ok(self.send(self.request(Method::GET, path)).await?.0)
    }

    pub async fn put<T: DeserializeOwned>(
        &self,
        path: &[&str],
        body: &impl Serialize,
    ) -> Result<T, ClientError> {
        Ok(self.send(self.request(Method::PUT, path).json(body)).await?.0)
    }
}
