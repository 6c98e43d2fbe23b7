//! Calls to etcd. They go to one member, and to the next once that has failed.

use std::{
    error::Error as _,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use futures_util::{StreamExt, stream};
use prost::Message;
use tokio::{sync::oneshot, time};
use tonic::{
    Code, Request, Status, Streaming,
    client::Grpc,
    metadata::AsciiMetadataValue,
    transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity},
};
use tonic_prost::ProstCodec;

use super::messages::{Ignored, LoggedIn, Login, Span, Watch};
use crate::{
    api::Error,
    config::{StoreConfig, files::read_text},
    text::{clipped, root_cause},
};

const MAX_REPLY_BYTES: usize = 64 << 20;
/// A connection that has been silent this long is pinged. etcd refuses pings less than 5 s apart.
const PING: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct EtcdError {
    /// Whether the same call may work in a moment, or on another member.
    pub is_transient: bool,
    text: String,
}

impl EtcdError {
    pub fn permanent(text: impl Into<String>) -> Self {
        Self { is_transient: false, text: text.into() }
    }

    pub fn transient(text: impl Into<String>) -> Self {
        Self { is_transient: true, text: text.into() }
    }

    fn of(endpoint: &str, status: &Status) -> Self {
        let cause = status.source().map_or_else(|| status.message().into(), root_cause);
        let says = |words: &str| cause.to_lowercase().contains(words);
        let (is_transient, advice) = if says("space exceeded") {
            (false, "compact and defragment etcd, then run `etcdctl alarm disarm`")
        } else if says("authentication") || says("user name") || says("permission denied") {
            (false, "check [store] username and password_file, and the user's right to the prefix")
        } else if says("certificate") || says("tls") {
            (true, "check [store] ca_file, cert_file and key_file")
        } else if status.code() == Code::OutOfRange {
            (false, "it is read again; if this goes on, have etcd keep more history")
        } else {
            (
                true,
                "check that most of its members run, and that [store] endpoints and certificates are right",
            )
        };
        Self { is_transient, text: format!("etcd at {endpoint}: {}; {advice}", clipped(&cause, 512)) }
    }
}

/// What a member answered to the login.
enum Session {
    Token(AsciiMetadataValue),
    /// etcd takes calls from anyone, until its authentication is turned on.
    AuthDisabled,
}

/// An open watch. Dropping it cancels the watch in etcd.
pub struct Changes {
    replies: Streaming<Ignored>,
    /// Ends the stream of requests. While that is open, the call outlives its replies.
    _requests: oneshot::Sender<()>,
}

impl Changes {
    /// Waits for the watch to begin, and then for each change. `None` once the watch has ended.
    pub async fn next(&mut self) -> Option<Ignored> {
        self.replies.message().await.ok().flatten()
    }
}

/// The connection to one member.
struct Connection {
    url: String,
    channel: Channel,
    session: ArcSwapOption<Session>,
}

pub struct Client {
    connections: Vec<Connection>,
    /// How many times a member has failed, which picks the one to ask.
    failures: AtomicUsize,
    login: Option<Login>,
}

fn tls(config: &StoreConfig) -> Result<ClientTlsConfig, Error> {
    let read = |path: &String| read_text(Path::new(path));
    let mut tls = if config.ca_file.is_empty() {
        ClientTlsConfig::new().with_native_roots()
    } else {
        ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read(&config.ca_file)?))
    };
    if !config.cert_file.is_empty() {
        tls = tls.identity(Identity::from_pem(read(&config.cert_file)?, read(&config.key_file)?));
    }
    Ok(tls)
}

impl Client {
    /// It connects at the first call, but must be made within a runtime.
    pub fn new(config: &StoreConfig) -> Result<Self, Error> {
        let connection = |url: &String| {
            let unusable = |error: tonic::transport::Error| {
                let cause = root_cause(&error);
                Error::invalid(format!(
                    "cannot use etcd at {url}: {cause}; check [store] and the files that it names"
                ))
            };
            let mut endpoint = Endpoint::from_shared(url.clone()).map_err(unusable)?;
            if url.starts_with("https://") {
                endpoint = endpoint.tls_config(tls(config)?).map_err(unusable)?;
            }
            let endpoint = endpoint.connect_timeout(config.lease_ttl).http2_keep_alive_interval(PING);
            Ok(Connection {
                url: url.clone(),
                channel: endpoint.connect_lazy(),
                session: ArcSwapOption::empty(),
            })
        };
        let login = (!config.username.is_empty()).then(|| {
            let password = read_text(Path::new(&config.password_file))?.trim_matches(['\r', '\n']).into();
            Ok::<_, Error>(Login { name: config.username.clone(), password })
        });
        Ok(Self {
            connections: config.endpoints.iter().map(connection).collect::<Result<_, Error>>()?,
            failures: AtomicUsize::new(0),
            login: login.transpose()?,
        })
    }

    async fn attempt<T>(
        &self,
        timeout: Duration,
        exchange: impl AsyncFnOnce(&Connection) -> Result<T, Status>,
    ) -> Result<T, EtcdError> {
        let failures = self.failures.load(SeqCst);
        let connection = &self.connections[failures % self.connections.len()];
        let late = |_| Err(Status::deadline_exceeded(format!("no answer within {timeout:?}")));
        time::timeout(timeout, exchange(connection)).await.unwrap_or_else(late).map_err(|status| {
            // etcd forgets tokens, and has several ways to say so.
            if !matches!(status.code(), Code::Unavailable | Code::DeadlineExceeded) {
                connection.session.store(None);
            }
            let mut failure = EtcdError::of(&connection.url, &status);
            if self.login.is_some() && status.message().contains("user name is empty") {
                // Authentication has been turned on since the login. The next try logs in again.
                failure.is_transient = true;
            }
            if failure.is_transient {
                // An error means that another call has moved on already.
                let _ = self.failures.compare_exchange(failures, failures.wrapping_add(1), SeqCst, SeqCst);
            }
            failure
        })
    }

    async fn request<T>(&self, connection: &Connection, message: T) -> Result<Request<T>, Status> {
        let mut request = Request::new(message);
        // A member that is cut off from the others then says so at once.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(login) = &self.login
            && let Session::Token(token) = &*session(connection, login).await?
        {
            request.metadata_mut().insert("token", token.clone());
        }
        Ok(request)
    }

    /// `method` is a service and a call, such as `KV/Range`. A write that fails may still take effect.
    pub async fn call<Reply: Message + Default + 'static>(
        &self,
        method: &'static str,
        message: impl Message + 'static,
        timeout: Duration,
    ) -> Result<Reply, EtcdError> {
        self.attempt(timeout, async move |connection| {
            unary(connection, method, self.request(connection, message).await?).await
        })
        .await
    }

    pub async fn watch(&self, create: Span, timeout: Duration) -> Result<Changes, EtcdError> {
        self.attempt(timeout, async move |connection| {
            let (keep_open, dropped) = oneshot::channel();
            let requests = stream::iter([Watch { create }]).chain(stream::pending()).take_until(dropped);
            let request = self.request(connection, requests).await?;
            let replies = ready(connection)
                .await?
                .streaming(request, path("Watch/Watch")?, ProstCodec::default())
                .await?;
            Ok(Changes { replies: replies.into_inner(), _requests: keep_open })
        })
        .await
    }
}

/// Logs in to the member, unless that has been done.
async fn session(connection: &Connection, login: &Login) -> Result<Arc<Session>, Status> {
    if let Some(session) = connection.session.load_full() {
        return Ok(session);
    }
    let session = Arc::new(match unary(connection, "Auth/Authenticate", Request::new(login.clone())).await {
        Ok(LoggedIn { token }) => {
            Session::Token(token.parse().map_err(|_| Status::internal("its token is no text"))?)
        }
        Err(status) if status.message().contains("authentication is not enabled") => Session::AuthDisabled,
        Err(status) => return Err(status),
    });
    connection.session.store(Some(session.clone()));
    Ok(session)
}

fn path(method: &str) -> Result<axum::http::uri::PathAndQuery, Status> {
    format!("/etcdserverpb.{method}").parse().map_err(|_| Status::internal("no such method"))
}

async fn ready(connection: &Connection) -> Result<Grpc<Channel>, Status> {
    let mut grpc = Grpc::new(connection.channel.clone()).max_decoding_message_size(MAX_REPLY_BYTES);
    grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
    Ok(grpc)
}

async fn unary<Reply: Message + Default + 'static>(
    connection: &Connection,
    method: &str,
    request: Request<impl Message + 'static>,
) -> Result<Reply, Status> {
    ready(connection)
        .await?
        .unary(request, path(method)?, ProstCodec::default())
        .await
        .map(tonic::Response::into_inner)
}
