//! One check of a probe's target.
//!
//! The request is written straight to a socket, so there is no proxy, redirect or name lookup to turn off. Nothing of
//! the answer but its status code is kept.

use std::{io, net::IpAddr, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use unmoor_state::model::ProbeTarget;

use crate::agent::os::{
    address,
    clock::{self, Uptime},
};

/// The final status line must end within this many bytes.
const MAX_HEAD_BYTES: usize = 8 << 10;
/// Closing with an answer unread resets the connection, which servers log. So a short answer is read to its end.
const MAX_DISCARDED_BYTES: u64 = 64 << 10;
const MAX_DISCARD_TIME: Duration = Duration::from_millis(50);

#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error("{0} is not an address of this machine, and a probe may reach no other")]
    OtherMachine(IpAddr),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("{}", .0.kind())]
    Io(#[from] io::Error),
    #[error("the connection was closed with no answer")]
    Closed,
    #[error("the answer is not HTTP/1")]
    NotHttp,
    #[error("status {0}, and redirects are not followed")]
    Redirect(u16),
    #[error("status {0}")]
    Status(u16),
}

pub async fn check(target: &ProbeTarget, timeout: Duration) -> Result<(), CheckError> {
    let answer = clock::timeout_at(Uptime::now() + timeout, ask(target)).await;
    let (stream, status) = answer.ok_or(CheckError::Timeout(timeout))??;
    let Some(status) = status else { return Ok(()) };
    discard_rest(stream).await;
    match status {
        200..=299 => Ok(()),
        300..=399 => Err(CheckError::Redirect(status)),
        _ => Err(CheckError::Status(status)),
    }
}

/// Asked before each connection, since an address can move to another machine.
async fn ensure_on_this_machine(host: IpAddr) -> Result<(), CheckError> {
    if host.is_loopback() {
        return Ok(());
    }
    // Not `run_blocking`: behind a queue of writes to a slow disk, a check would time out.
    let is_own = tokio::task::spawn_blocking(move || address::is_own(host)).await.map_err(io::Error::from)?;
    if is_own { Ok(()) } else { Err(CheckError::OtherMachine(host)) }
}

/// Connects, and for an HTTP probe also gets the status.
async fn ask(target: &ProbeTarget) -> Result<(TcpStream, Option<u16>), CheckError> {
    ensure_on_this_machine(target.address.ip()).await?;
    let mut stream = TcpStream::connect(target.address).await?;
    // With no listener, the kernel may pick the target's port as the source, and connect the socket to itself.
    if stream.local_addr()? == target.address {
        return Err(CheckError::Io(io::ErrorKind::ConnectionRefused.into()));
    }
    let Some(path) = &target.path else { return Ok((stream, None)) };
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: {}\r\nUser-Agent: unmoor-probe\r\nAccept: */*\r\nConnection: close\r\n\r\n",
        target.address
    );
    stream.write_all(request.as_bytes()).await?;
    let status = read_status(&mut stream).await?;
    Ok((stream, Some(status)))
}

async fn read_status(stream: &mut TcpStream) -> Result<u16, CheckError> {
    let mut head = vec![0; MAX_HEAD_BYTES];
    let mut length = 0;
    while length < MAX_HEAD_BYTES {
        match stream.read(&mut head[length..]).await? {
            0 if length == 0 => return Err(CheckError::Closed),
            0 => break,
            count => length += count,
        }
        if let Some(status) = final_status(&head[..length])? {
            return Ok(status);
        }
    }
    Err(CheckError::NotHttp)
}

/// The status of the first response that is not an interim one. `None` if that has not arrived yet.
fn final_status(received: &[u8]) -> Result<Option<u16>, CheckError> {
    let mut lines = received.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n"));
    while let Some(line) = lines.next() {
        let status = parse_status_line(line).ok_or(CheckError::NotHttp)?;
        if status >= 200 {
            return Ok(Some(status));
        }
        // The headers of an interim response end at an empty line.
        lines.find(|line| line.trim_ascii().is_empty());
    }
    Ok(None)
}

fn parse_status_line(line: &[u8]) -> Option<u16> {
    let mut words = line.trim_ascii_end().split(|byte| *byte == b' ');
    if !matches!(words.next()?, b"HTTP/1.0" | b"HTTP/1.1") {
        return None;
    }
    let status = str::from_utf8(words.next()?).ok()?.parse().ok()?;
    (100..=999).contains(&status).then_some(status)
}

async fn discard_rest(stream: TcpStream) {
    let mut rest = stream.take(MAX_DISCARDED_BYTES);
    let deadline = Uptime::now() + MAX_DISCARD_TIME;
    clock::timeout_at(deadline, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await;
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[derive(Clone, Copy)]
    enum Then {
        Close,
        Hang,
        Flood(&'static str),
    }

    async fn check_against(answer: &'static str, then: Then, timeout: Duration) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let target = ProbeTarget { address: listener.local_addr().unwrap(), path: Some("/health".into()) };
        let server = tokio::spawn(async move {
            let (mut stream, _) = listener.accept().await.unwrap();
            let _ = stream.read(&mut [0; 1024]).await;
            let _ = stream.write_all(answer.as_bytes()).await;
            match then {
                Then::Close => {}
                Then::Hang => std::future::pending().await,
                Then::Flood(text) => while stream.write_all(text.repeat(100).as_bytes()).await.is_ok() {},
            }
        });
        let outcome = check(&target, timeout).await;
        server.abort();
        outcome.map_or_else(|error| error.to_string(), |()| "pass".into())
    }

    #[tokio::test]
    async fn only_2xx_passes_and_no_answer_holds_a_check_up() {
        let not_http = "the answer is not HTTP/1";
        let cases = [
            ("HTTP/1.1 200 OK\r\n\r\n", Then::Close, "pass"),
            ("HTTP/1.0 204\n", Then::Hang, "pass"),
            ("HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\nHTTP/1.1 299 \r\n", Then::Close, "pass"),
            ("HTTP/1.1 200 OK\r\n\r\n", Then::Flood("x"), "pass"),
            (
                "HTTP/1.1 302 Found\r\nLocation: /\r\n\r\n",
                Then::Close,
                "status 302, and redirects are not followed",
            ),
            ("HTTP/1.1 503 Busy\r\n\r\n", Then::Close, "status 503"),
            ("", Then::Close, "the connection was closed with no answer"),
            ("HTTP/1.1 200", Then::Close, not_http),
            ("HTTP/1.1 2000 OK\r\n", Then::Close, not_http),
            ("SSH-2.0\r\n", Then::Hang, not_http),
            ("", Then::Flood("x"), not_http),
            ("", Then::Flood("HTTP/1.1 100 Continue\r\n\r\n"), not_http),
        ];
        for (answer, then, expected) in cases {
            assert_eq!(check_against(answer, then, Duration::from_secs(30)).await, expected, "{answer:?}");
        }
        assert_eq!(check_against("", Then::Hang, Duration::from_millis(100)).await, "no answer within 100ms");
    }

    /// This reads the kernel's tables, and connects to nothing.
    #[tokio::test]
    async fn only_the_machines_own_addresses_are_allowed() {
        for own in [[127, 1, 2, 3].into(), address::detect()] {
            ensure_on_this_machine(own).await.unwrap();
        }
        for other in ["203.0.113.77", "2001:db8::77"] {
            let verdict = ensure_on_this_machine(other.parse().unwrap()).await;
            assert!(matches!(verdict, Err(CheckError::OtherMachine(_))), "{other}");
        }
    }

    #[tokio::test]
    async fn a_tcp_probe_passes_only_once_the_port_listens() {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let target = ProbeTarget { address: socket.local_addr().unwrap(), path: None };
        let timeout = Duration::from_secs(30);
        assert_eq!(check(&target, timeout).await.unwrap_err().to_string(), "connection refused");
        let _listener = socket.listen(1).unwrap();
        check(&target, timeout).await.unwrap();
    }
}
