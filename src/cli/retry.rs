//! Keeps following a drain while the server restarts.

use super::{output::eprint, progress::ProgressDisplay};
use crate::client::{Client, ClientError};
use reqwest::StatusCode;
use serde::de::DeserializeOwned;
use std::time::{Duration, Instant};

const SERVER_TIMEOUT: Duration = Duration::from_secs(600);
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Repeats an idempotent request until the server answers, or `SERVER_TIMEOUT` has passed.
pub async fn send_with_retry<T: DeserializeOwned>(
    client: &Client,
    display: &ProgressDisplay,
    request: impl Fn() -> reqwest::RequestBuilder,
) -> Result<(T, u64), ClientError> {
    send_while(client, request, ClientError::is_transient, |line| display.log(line)).await
}

/// Repeats a drain's start while the server is busy, or while Nomad is away.
pub async fn start_with_retry<T: DeserializeOwned>(
    client: &Client,
    request: impl Fn() -> reqwest::RequestBuilder,
) -> Result<(T, u64), ClientError> {
    let may_repeat = |error: &ClientError| {
        error.status() == Some(StatusCode::TOO_MANY_REQUESTS)
            || (client.is_serverless() && error.is_transient())
    };
    send_while(client, request, may_repeat, |line| eprint(line)).await
}

async fn send_while<T: DeserializeOwned>(
    client: &Client,
    request: impl Fn() -> reqwest::RequestBuilder,
    may_repeat: impl Fn(&ClientError) -> bool,
    warn: impl Fn(&str),
) -> Result<(T, u64), ClientError> {
    let began = Instant::now();
    let mut has_warned = false;
    loop {
        match client.send(request()).await {
            Err(error) if may_repeat(&error) && began.elapsed() < SERVER_TIMEOUT => {
                if !has_warned {
                    has_warned = true;
                    warn(&format!("waiting for the server: {error}"));
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            reply => return reply,
        }
    }
}
