//! Gives a message to a request whose head cannot be read.
//!
//! Hyper refuses such a request by itself, with no body and no hook to add one. So its reply is held
//! back on the way to the socket, and ours is sent in its place.

use std::{
    io::{IoSlice, Result},
    pin::Pin,
    task::{Context, Poll},
};

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

struct Refusal {
    status_line: &'static str,
    message: &'static str,
}

const REFUSALS: [Refusal; 3] = [
    Refusal {
        status_line: "HTTP/1.1 414 URI Too Long\r\n",
        message: "the request's URL is over the limit of 64 KiB; name fewer nodes, or use a selector",
    },
    Refusal {
        status_line: "HTTP/1.1 431 Request Header Fields Too Large\r\n",
        message: "the request's head is over the limit of 64 KiB or 100 headers; shorten its URL or its headers",
    },
    Refusal {
        status_line: "HTTP/1.1 400 Bad Request\r\n",
        message: "the request is not valid HTTP/1.1; check its first line and its headers, and percent-encode its URL",
    },
];

/// What to send in place of these bytes, if they are hyper's own refusal. The router's errors all have a body.
fn replacement_for(bytes: &[u8]) -> Option<&'static Refusal> {
    let refusal = REFUSALS.iter().find(|refusal| bytes.starts_with(refusal.status_line.as_bytes()))?;
    let head = str::from_utf8(bytes).ok()?;
    let has_no_body = head.contains("\r\ncontent-length: 0\r\n") && head.ends_with("\r\n\r\n");
    has_no_body.then_some(refusal)
}

/// A connection that holds back hyper's own refusal.
pub struct BadHeadStream<S> {
    stream: S,
    held_back: Option<&'static Refusal>,
}

impl<S: AsyncWrite + Unpin> BadHeadStream<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, held_back: None }
    }

    /// Sends the refusal that was held back, if any. Call it once hyper is done with the connection.
    pub async fn send_refusal(&mut self) -> Result<()> {
        let Some(Refusal { status_line, message }) = self.held_back.take() else { return Ok(()) };
        let reply = format!(
            "{status_line}connection: close\r\ncontent-type: text/plain; charset=utf-8\r\ncontent-length: {}\r\n\r\n{message}",
            message.len()
        );
        self.stream.write_all(reply.as_bytes()).await
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for BadHeadStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for BadHeadStream<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<Result<usize>> {
        if let [bytes] = slices
            && let Some(refusal) = replacement_for(bytes)
        {
            self.held_back = Some(refusal);
            return Poll::Ready(Ok(bytes.len()));
        }
        Pin::new(&mut self.stream).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.held_back.is_some() {
            return Poll::Ready(Ok(()));
        }
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
