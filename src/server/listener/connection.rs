//! Serves one connection, and bounds how slow its client may be.

use std::{
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use axum::{Router, extract::Request, http::HeaderValue};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_rustls::TlsAcceptor;
use tower::ServiceExt;

use super::{
    bad_head::BadHeadStream,
    connection_limit::{Connection, PENDING_TIMEOUT},
};
use crate::{config::HttpConfig, server::Endpoint};

const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE: u8 = 0x16;
const USE_HTTPS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nconnection: close\r\n\r\nthis server speaks only TLS; use https://\n";

pub(super) async fn serve_connection(
    endpoint: Arc<Endpoint>,
    router: Router,
    stream: TcpStream,
    connection: Arc<Connection>,
) {
    // Replies are small and each one is awaited, so none should wait to be joined with another.
    let _ = stream.set_nodelay(true);
    let stays_over_limit = async {
        sleep(PENDING_TIMEOUT).await;
        if connection.try_admit(&endpoint, None) {
            std::future::pending().await
        }
    };
    let tls = endpoint.settings.load().tls.clone();
    // Boxed, so that a connection takes the memory of only the kind that it is.
    let serving: Pin<Box<dyn Future<Output = ()> + Send>> = match tls {
        None => Box::pin(serve_http(&endpoint, router, stream, &connection)),
        Some(tls) => Box::pin(serve_tls(&endpoint, router, tls, stream, &connection)),
    };
    tokio::select! { () = serving => {}, () = stays_over_limit => {} }
}

async fn serve_tls(
    endpoint: &Endpoint,
    router: Router,
    tls: TlsAcceptor,
    stream: TcpStream,
    connection: &Arc<Connection>,
) {
    let handshake = async {
        let mut stream = stream;
        let mut first = [0];
        stream.peek(&mut first).await?;
        if first != [TLS_HANDSHAKE] {
            stream.write_all(USE_HTTPS).await?;
            linger(stream).await;
            return Err(std::io::Error::other("the client did not use TLS"));
        }
        tls.accept(stream).await.map(Box::new)
    };
    let read_timeout = endpoint.settings.load().config.http.read_timeout;
    match timeout(read_timeout, handshake).await {
        Ok(Ok(stream)) => serve_http(endpoint, router, stream, connection).await,
        Ok(Err(error)) => tracing::debug!(peer = %connection.peer, %error, "a TLS handshake failed"),
        Err(_) => {}
    }
}

/// Copies the head out of the connection's read buffer. While a request that blocks points into
/// that buffer, hyper needs a second one to watch for the client's going away.
fn copy_head(request: &mut Request<Incoming>) {
    if let Ok(uri) = request.uri().to_string().parse() {
        *request.uri_mut() = uri;
    }
    for value in request.headers_mut().values_mut() {
        if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
            *value = copy;
        }
    }
}

async fn serve_http(
    endpoint: &Endpoint,
    router: Router,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    connection: &Arc<Connection>,
) {
    let HttpConfig { read_timeout, write_timeout, .. } = endpoint.settings.load().config.http;
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(write_timeout));
    let service = service_fn(|mut request: Request<Incoming>| {
        copy_head(&mut request);
        request.extensions_mut().insert(connection.clone());
        router.clone().oneshot(request)
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(read_timeout).max_buf_size(MAX_HEAD_BYTES);
    let stream = pin!(stream);
    let mut stream = BadHeadStream::new(stream);
    {
        let mut exchange = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        // An error here is the client's: it went away, was too slow, or did not speak HTTP.
        if endpoint.closing.run_until_cancelled(exchange.as_mut()).await.is_none() {
            exchange.as_mut().graceful_shutdown();
            let _ = exchange.await;
        }
    }
    endpoint.closing.run_until_cancelled(stream.send_refusal()).await;
    endpoint.closing.run_until_cancelled(linger(stream)).await;
}

/// Closing a socket with bytes unread resets it, and a client that is still sending would lose its refusal.
async fn linger(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let discard = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(LINGER_TIMEOUT, discard).await;
}
