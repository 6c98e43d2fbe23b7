//! An HTTP client for the agent and the operator's commands.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use arc_swap::ArcSwap;

use futures_util::future::BoxFuture;
use reqwest::{
    Method, Request, RequestBuilder, Response, StatusCode, Url, header::HeaderValue, redirect::Policy,
};
use serde::{Serialize, de::DeserializeOwned};

use unmoor_state::model::Index;

use crate::{
    api::{Drain, Forecast},
    text::{clipped, root_cause},
    tls::ClientTls,
    wire::history::USER_HEADER,
    wire::protocol::{INDEX_HEADER, NEXT_HEADER, TOKEN_HEADER},
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Shorter than the server's own, so that no request sets out on a connection that is being closed.
const IDLE_TIME: Duration = Duration::from_secs(20);
const CONNECT_TIME: Duration = Duration::from_secs(3);
const MAX_SERVERS: usize = 32;
const MAX_REPLY_BYTES: usize = 256 << 20;
const PAGE_SIZE: usize = 1000;
const MAX_ENTRIES: usize = 5_000_000;

const NO_ROUTE: &str = "this server has no such route; if it is Nomad, this command does not work there";

/// Answers in this process for the routes that the server lacks.
pub trait StandIn: Send + Sync {
    /// Whether it has answered before, so that the server need not be asked again.
    fn is_active(&self) -> bool;

    fn answer(&self, request: Request) -> BoxFuture<'_, Result<(StatusCode, Vec<u8>), ClientError>>;
}

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(
        "{0:?} is not a server's address; give one like http://127.0.0.1:4646, or up to 32 with commas between"
    )]
    Address(String),
    #[error("{0}")]
    Setup(String),
    #[error("cannot reach the server at {server}: {cause}; {}", advice(cause))]
    Unreachable { server: String, cause: String },
    #[error("{text} ({status})")]
    Refused { status: StatusCode, text: String },
    #[error("the server's reply cannot be understood: {0}")]
    InvalidReply(String),
}

fn advice(cause: &str) -> &'static str {
    if cause.to_lowercase().contains("certificate") {
        return "check NOMAD_CACERT, NOMAD_TLS_SERVER_NAME, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY";
    }
    "check that it runs and that the address is right"
}

impl ClientError {
    pub fn status(&self) -> Option<StatusCode> {
        if let Self::Refused { status, .. } = self { Some(*status) } else { None }
    }

    pub fn is_no_route(&self) -> bool {
        matches!(self, Self::Refused { text, .. } if text == NO_ROUTE)
    }

    /// The server is away or busy, so the same request may work later. A write may have been stored.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable { .. })
            || matches!(self.status(), Some(StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS))
    }
}

#[derive(Clone)]
pub struct Client {
    http: Arc<ArcSwap<reqwest::Client>>,
    servers: Arc<[Url]>,
    /// How many times a server has failed, which picks the one to ask.
    failures: Arc<AtomicUsize>,
    token: Option<String>,
    /// Nomad's region, if it is not the server's own.
    region: Option<String>,
    stand_in: Option<Arc<dyn StandIn>>,
    user: Option<HeaderValue>,
}

/// What the headers of a reply say.
pub struct ResponseHeaders {
    index: Index,
    next_token: Option<String>,
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ClientError> {
    serde_json::from_slice(body).map_err(|error| ClientError::InvalidReply(error.to_string()))
}

fn built(request: RequestBuilder) -> Result<Request, ClientError> {
    request.build().map_err(|error| ClientError::Setup(root_cause(&error.without_url())))
}

fn unreachable(server: &Url, error: reqwest::Error) -> ClientError {
    ClientError::Unreachable {
        server: server.origin().ascii_serialization(),
        cause: root_cause(&error.without_url()),
    }
}

fn refusal(status: StatusCode, body: &[u8]) -> ClientError {
    let text = clipped(String::from_utf8_lossy(body).trim(), 4096).to_owned();
    let is_no_route = text.is_empty() && status == StatusCode::NOT_FOUND;
    ClientError::Refused { status, text: if is_no_route { NO_ROUTE.into() } else { text } }
}

async fn read_body(server: &Url, mut reply: Response, max_bytes: usize) -> Result<Vec<u8>, ClientError> {
    let mut body = Vec::new();
    while let Some(chunk) = reply.chunk().await.map_err(|error| unreachable(server, error))? {
        body.extend_from_slice(&chunk);
        if body.len() > max_bytes {
            return Err(ClientError::InvalidReply(format!("it is over {} MiB", max_bytes >> 20)));
        }
    }
    Ok(body)
}

fn connector(servers: &[Url], tls: &ClientTls) -> Result<reqwest::Client, ClientError> {
    let uses_tls = servers.iter().any(|url| url.scheme() == "https");
    let tls = if uses_tls { tls.build() } else { ClientTls::trusting_nobody() };
    let tls = tls.map_err(|error| ClientError::Setup(error.to_string()))?;
    // A proxy or a redirect would be handed the token.
    let builder = reqwest::Client::builder().no_proxy().redirect(Policy::none()).pool_idle_timeout(IDLE_TIME);
    builder
        .connect_timeout(CONNECT_TIME)
        .tls_backend_preconfigured(tls)
        .build()
        .map_err(|error| ClientError::Setup(error.to_string()))
}

impl Client {
    /// `servers` has commas between its addresses.
    pub fn new(servers: &str, token: Option<String>, tls: &ClientTls) -> Result<Self, ClientError> {
        let parse = |server: &str| {
            let with_scheme =
                if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
            Url::parse(&with_scheme).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
        };
        let urls: Option<Arc<[Url]>> = servers.split(',').map(str::trim).map(parse).collect();
        let servers = urls
            .filter(|urls| urls.len() <= MAX_SERVERS)
            .ok_or_else(|| ClientError::Address(servers.into()))?;
        let http = Arc::new(ArcSwap::from_pointee(connector(&servers, tls)?));
        Ok(Self { http, servers, failures: Arc::default(), token, region: None, stand_in: None, user: None })
    }

    /// Which of the servers is being asked.
    pub fn server_index(&self) -> usize {
        self.failures.load(SeqCst) % self.servers.len()
    }

    pub fn with_token(&self, token: String) -> Self {
        self.with_optional_token(Some(token))
    }

    pub fn with_optional_token(&self, token: Option<String>) -> Self {
        Self { token, ..self.clone() }
    }

    pub fn with_stand_in(&self, stand_in: Arc<dyn StandIn>) -> Self {
        Self { stand_in: Some(stand_in), ..self.clone() }
    }

    /// A client that tells the server who runs the command, for the history.
    pub fn for_local_user(self) -> Self {
        let name = std::env::var("USER").ok();
        Self { user: name.and_then(|name| HeaderValue::try_from(name).ok()), ..self }
    }

    /// A client that honours `NOMAD_REGION`.
    pub fn for_nomad(&self) -> Self {
        let region = std::env::var("NOMAD_REGION").ok().filter(|region| !region.is_empty());
        Self { region, stand_in: None, ..self.clone() }
    }

    /// Whether the address has turned out to be Nomad's, so that this process does a server's work.
    pub fn is_serverless(&self) -> bool {
        self.stand_in.as_ref().is_some_and(|stand_in| stand_in.is_active())
    }

    /// Reads the certificates again, for this client and its clones.
    pub fn reload(&self, tls: &ClientTls) -> Result<(), ClientError> {
        connector(&self.servers, tls).map(|http| self.http.store(http.into()))
    }

    /// A request for `/v1/` and then `path`, whose parts are escaped.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.servers[0].clone();
        if let Ok(mut parts) = url.path_segments_mut() {
            parts.pop_if_empty().push("v1").extend(path);
        }
        let mut request = self.http.load().request(method, url).timeout(TIMEOUT);
        if let Some(region) = &self.region {
            request = request.query(&[("region", region)]);
        }
        if let Some(user) = &self.user {
            request = request.header(USER_HEADER, user);
        }
        match &self.token {
            Some(token) => request.header(TOKEN_HEADER, token),
            None => request,
        }
    }

    /// Returns the reply's JSON and index.
    pub async fn send<T: DeserializeOwned>(
        &self,
        request: RequestBuilder,
    ) -> Result<(T, Index), ClientError> {
        let (body, headers) = self.fetch(request, MAX_REPLY_BYTES).await?;
        Ok((parse(&body)?, headers.index))
    }

    pub async fn send_ignoring_reply(&self, request: RequestBuilder) -> Result<(), ClientError> {
        self.fetch(request, MAX_REPLY_BYTES).await.map(drop)
    }

    /// Returns as soon as the reply has begun.
    pub async fn open_stream(&self, request: RequestBuilder) -> Result<Response, ClientError> {
        let failures = self.failures.load(SeqCst);
        let server = &self.servers[failures % self.servers.len()];
        let opened = tokio::time::timeout(TIMEOUT, self.execute(server, built(request)?)).await;
        let outcome = match opened {
            Ok(Ok(reply)) if reply.status().is_success() => return Ok(reply),
            Ok(Ok(reply)) => refusal(reply.status(), &read_body(server, reply, MAX_REPLY_BYTES).await?),
            Ok(Err(error)) => unreachable(server, error),
            Err(_) => ClientError::Unreachable {
                server: server.origin().ascii_serialization(),
                cause: "it did not answer".into(),
            },
        };
        // An error means that another request has moved on already.
        let _ = self.failures.compare_exchange(failures, failures.wrapping_add(1), SeqCst, SeqCst);
        Err(outcome)
    }

    /// As [`Self::send`], for a reply that may be large. Another thread parses it, so that it holds up no heartbeat.
    pub async fn send_for_large<T: DeserializeOwned + Send + 'static>(
        &self,
        request: RequestBuilder,
    ) -> Result<(T, Index), ClientError> {
        let (body, headers) = self.fetch(request, MAX_REPLY_BYTES).await?;
        let parsed = tokio::task::spawn_blocking(move || parse(&body)).await;
        Ok((parsed.map_err(|error| ClientError::InvalidReply(error.to_string()))??, headers.index))
    }

    /// Every entry of a listing, a page at a time.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &[&str],
        query: &[(&str, &str)],
    ) -> Result<Vec<T>, ClientError> {
        let mut entries = Vec::new();
        let mut from = None;
        let mut seen_tokens = BTreeSet::new();
        loop {
            let request = self.request(Method::GET, path).query(query).query(&[("per_page", PAGE_SIZE)]);
            let (body, headers) =
                self.fetch(request.query(&[("next_token", &from)]), MAX_REPLY_BYTES).await?;
            entries.extend(parse::<Option<Vec<T>>>(&body)?.unwrap_or_default());
            match headers.next_token {
                None => return Ok(entries),
                Some(_) if entries.len() > MAX_ENTRIES => {
                    return Err(ClientError::InvalidReply("its pages do not end".into()));
                }
                // Some versions of Nomad repeat a page for ever.
                Some(next) if !seen_tokens.insert(next.clone()) => {
                    let (all, _) =
                        self.send::<Option<Vec<T>>>(self.request(Method::GET, path).query(query)).await?;
                    return Ok(all.unwrap_or_default());
                }
                next => from = next,
            }
        }
    }

    /// Asks the server, or the stand-in if the server lacks the route.
    pub async fn fetch(
        &self,
        request: RequestBuilder,
        max_bytes: usize,
    ) -> Result<(Vec<u8>, ResponseHeaders), ClientError> {
        let request = built(request)?;
        let Some(stand_in) = &self.stand_in else { return self.fetch_from_any(request, max_bytes).await };
        if !stand_in.is_active()
            && let Some(request) = request.try_clone()
        {
            match self.fetch_from_any(request, max_bytes).await {
                Err(error) if error.is_no_route() => {}
                outcome => return outcome,
            }
        }
        match stand_in.answer(request).await? {
            (StatusCode::OK, body) => Ok((body, ResponseHeaders { index: 1, next_token: None })),
            (status, body) => Err(refusal(status, &body)),
        }
    }

    /// After a failure, later requests go to the next server. So does this one, if repeating it is harmless.
    async fn fetch_from_any(
        &self,
        mut request: Request,
        max_bytes: usize,
    ) -> Result<(Vec<u8>, ResponseHeaders), ClientError> {
        let mut servers_left = self.servers.len();
        loop {
            let failures = self.failures.load(SeqCst);
            let retry = if servers_left > 1 { request.try_clone() } else { None };
            let is_read = request.method() == Method::GET;
            let mut was_sent = true;
            let server = &self.servers[failures % self.servers.len()];
            let outcome = self.fetch_from(server, request, max_bytes, &mut was_sent).await;
            let has_failed = outcome.as_ref().is_err_and(|error| {
                matches!(error, ClientError::Unreachable { .. })
                    || error.status() == Some(StatusCode::SERVICE_UNAVAILABLE)
            });
            if !has_failed {
                return outcome;
            }
            // An error means that another request has moved on already.
            let _ = self.failures.compare_exchange(failures, failures.wrapping_add(1), SeqCst, SeqCst);
            if was_sent && !is_read {
                return outcome;
            }
            let Some(retry) = retry else { return outcome };
            request = retry;
            servers_left -= 1;
        }
    }

    async fn execute(&self, server: &Url, mut request: Request) -> reqwest::Result<Response> {
        let mut url = server.clone();
        let asked = request.url();
        let route =
            asked.path().strip_prefix(self.servers[0].path().trim_end_matches('/')).unwrap_or_default();
        url.set_path(&format!("{}{route}", server.path().trim_end_matches('/')));
        url.set_query(asked.query());
        *request.url_mut() = url;
        self.http.load_full().execute(request).await
    }

    /// Clears `was_sent` if the server is certain not to have acted on the request.
    async fn fetch_from(
        &self,
        server: &Url,
        request: Request,
        max_bytes: usize,
        was_sent: &mut bool,
    ) -> Result<(Vec<u8>, ResponseHeaders), ClientError> {
        let reply = self.execute(server, request).await.map_err(|error| {
            *was_sent = !error.is_connect();
            unreachable(server, error)
        })?;
        let header = |name| reply.headers().get(name).and_then(|value| str::from_utf8(value.as_bytes()).ok());
        let headers = ResponseHeaders {
            index: header(INDEX_HEADER).and_then(|index| index.parse().ok()).unwrap_or(0),
            next_token: header(NEXT_HEADER).filter(|token| !token.is_empty()).map(String::from),
        };
        let status = reply.status();
        let body = read_body(server, reply, max_bytes).await?;
        if !status.is_success() {
            *was_sent = !body.trim_ascii_start().starts_with(crate::api::NO_LEADER.as_bytes());
            return Err(refusal(status, &body));
        }
        Ok((body, headers))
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

/// Our own routes that both `unmoor drain` and `unmoor doctor` use.
impl Client {
    pub fn drain_request(&self, method: Method, path: &[&str], drain: &Drain) -> RequestBuilder {
        let flags = [
            ("whole_datacenter", drain.whole_datacenter),
            ("ignore_system_jobs", drain.ignore_system_jobs),
            ("step", drain.has_step),
            ("override_budgets", drain.override_budgets),
            ("expect_reboot", drain.expect_reboot),
        ];
        let span = |span| humantime::format_duration(span).to_string();
        // A server of 0.2 refuses a key that it does not know, so none is sent at its default.
        let values = [
            ("selector", drain.selector.clone()),
            ("deadline", drain.deadline.map(span)),
            ("max_nodes", drain.max_nodes.map(|most| most.to_string())),
            ("hook", drain.hook.clone()),
            ("gate", drain.gate.clone()),
            ("window", drain.window.clone()),
            ("by", drain.by.clone()),
            ("soak", Some(drain.soak).filter(|soak| !soak.is_zero()).map(span)),
            ("reason", Some(drain.reason.clone()).filter(|reason| !reason.is_empty())),
            ("step_time", drain.step_time.map(span)),
        ];
        let query: Vec<(&str, String)> = (drain.nodes.iter().map(|node| ("node", node.clone())))
            .chain(values.into_iter().filter_map(|(name, value)| Some((name, value?))))
            .chain(flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| (name, "true".into())))
            .collect();
        self.request(method, path).query(&query)
    }

    pub async fn forecast(&self, drain: &Drain) -> Result<Forecast, ClientError> {
        let request = self.drain_request(Method::GET, &["unmoor", "drain", "forecast"], drain);
        Ok(self.send(request.timeout(TIMEOUT * 10)).await?.0)
    }
}
