//! Accepts connections, and bounds how many there are and how slow they may be.

use std::{
    net::SocketAddr,
    pin::{Pin, pin},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use axum::{Router, extract::Request, http::HeaderValue};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    task::JoinSet,
    time::{interval, sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;
use unmoor_state::model::NodeId;

use super::{Api, bad_head::ExplainedStream, throttle::Share};
use crate::config::HttpConfig;

/// How long a shutdown waits for requests that are still open.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// A connection past the limit may be a node's, so it gets this long to show that. This many can at once.
const TRIAL_TIME: Duration = Duration::from_secs(1);
const TRIALS: usize = 4096;
const LINGER_TIME: Duration = Duration::from_secs(2);
const HEAD_BYTES: usize = 64 << 10;
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nthis server speaks only TLS; use https://\n";

enum Place {
    Operator(#[expect(dead_code, reason = "it counts while it is held")] Share),
    Node(#[expect(dead_code, reason = "it counts while it is held")] Share),
    OnTrial(#[expect(dead_code, reason = "it counts while it is held")] Option<OwnedSemaphorePermit>),
}

pub struct Connection {
    pub peer: SocketAddr,
    place: Mutex<Place>,
}

impl Connection {
    fn place(&self) -> MutexGuard<'_, Place> {
        self.place.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts it as the node's own if it has carried that node's request, or else as an operator's.
    /// Returns whether there is a place for it.
    pub fn settle(&self, api: &Api, node: Option<NodeId>) -> bool {
        let mut place = self.place();
        let of_node = node
            .filter(|_| !matches!(*place, Place::Node(_)))
            .and_then(|node| api.tallies.node_connection(node));
        let of_operator = || matches!(*place, Place::OnTrial(_)).then(|| api.operator_place()).flatten();
        if let Some(better) = of_node.map(Place::Node).or_else(of_operator) {
            *place = better;
        }
        !matches!(*place, Place::OnTrial(_))
    }
}

impl Api {
    fn operator_place(&self) -> Option<Place> {
        self.tallies
            .connections
            .take(1, self.tuning.load().config.http.max_connections.get() as usize)
            .map(Place::Operator)
    }
}

pub async fn serve(router: Router, api: Arc<Api>, listener: TcpListener, shutdown: impl Future<Output = ()>) {
    let (mut connections, trials) = (JoinSet::new(), Arc::new(Semaphore::new(TRIALS)));
    let accept = async {
        loop {
            let trial = trials.clone().acquire_owned().await.ok();
            while connections.try_join_next().is_some() {}
            match listener.accept().await {
                Ok((stream, peer)) => {
                    let place = Mutex::new(api.operator_place().unwrap_or(Place::OnTrial(trial)));
                    connections.spawn(converse(
                        api.clone(),
                        router.clone(),
                        stream,
                        Arc::new(Connection { peer, place }),
                    ));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    let tidy = async {
        let mut minutes = interval(Duration::from_secs(60));
        loop {
            minutes.tick().await;
            api.tallies.tidy();
            api.tuning.load().rates.tidy();
        }
    };
    tokio::select! { () = accept => {}, () = tidy => {}, () = shutdown => {} }
    drop(listener);
    api.closing.cancel();
    let _ = timeout(DRAIN_TIME, async { while connections.join_next().await.is_some() {} }).await;
}

async fn converse(api: Arc<Api>, router: Router, stream: TcpStream, connection: Arc<Connection>) {
    // Replies are small and each one is awaited, so none should wait to be joined with another.
    let _ = stream.set_nodelay(true);
    let fails_trial = async {
        sleep(TRIAL_TIME).await;
        if connection.settle(&api, None) {
            std::future::pending().await
        }
    };
    let tls = api.tuning.load().tls.clone();
    // Boxed, so that a connection takes the memory of only the kind that it is.
    let talk: Pin<Box<dyn Future<Output = ()> + Send>> = match tls {
        None => Box::pin(speak_http(&api, router, stream, &connection)),
        Some(tls) => Box::pin(speak_tls(&api, router, tls, stream, &connection)),
    };
    tokio::select! { () = talk => {}, () = fails_trial => {} }
}

async fn speak_tls(
    api: &Api,
    router: Router,
    tls: TlsAcceptor,
    stream: TcpStream,
    connection: &Arc<Connection>,
) {
    let handshake = async {
        let (mut stream, mut first) = (stream, [0]);
        stream.peek(&mut first).await?;
        if first != [HANDSHAKE] {
            stream.write_all(USE_HTTPS).await?;
            linger(stream).await;
            return Err(std::io::Error::other("it did not speak TLS"));
        }
        tls.accept(stream).await.map(Box::new)
    };
    let patience = api.tuning.load().config.http.read_timeout;
    match timeout(patience, handshake).await {
        Ok(Ok(stream)) => speak_http(api, router, stream, connection).await,
        Ok(Err(error)) => tracing::debug!(peer = %connection.peer, %error, "a TLS handshake failed"),
        Err(_) => {}
    }
}

/// Copies the head out of the connection's read buffer. While a request that blocks points into
/// that buffer, hyper needs a second one to watch for the client's going away.
fn detach(request: &mut Request<Incoming>) {
    if let Ok(uri) = request.uri().to_string().parse() {
        *request.uri_mut() = uri;
    }
    for value in request.headers_mut().values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
}

async fn speak_http(
    api: &Api,
    router: Router,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: &Arc<Connection>,
) {
    let HttpConfig { read_timeout, write_timeout, .. } = api.tuning.load().config.http;
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(write_timeout));
    let service = service_fn(|mut request: Request<Incoming>| {
        detach(&mut request);
        request.extensions_mut().insert(connection.clone());
        router.clone().oneshot(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(read_timeout).max_buf_size(HEAD_BYTES);
    let stream = pin!(stream);
    let mut stream = ExplainedStream::new(stream);
    {
        let mut exchange = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        // An error here is the client's: it went away, was too slow, or did not speak HTTP.
        if api.closing.run_until_cancelled(exchange.as_mut()).await.is_none() {
            exchange.as_mut().graceful_shutdown();
            let _ = exchange.await;
        }
    }
    api.closing.run_until_cancelled(stream.send_refusal()).await;
    api.closing.run_until_cancelled(linger(stream)).await;
}

/// Closing a socket with bytes unread resets it, and a client that is still sending would lose its refusal.
async fn linger(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let discard = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER_TIME, discard).await;
}
