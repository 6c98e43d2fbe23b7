//! Keeps following a drain while the server restarts.

use super::progress::ProgressDisplay;
use crate::client::{Client, ClientError};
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
    let began = Instant::now();
    let mut has_warned = false;
    loop {
        match client.send(request()).await {
            Err(error) if error.is_transient() && began.elapsed() < SERVER_TIMEOUT => {
                if !has_warned {
                    has_warned = true;
                    display.log(&format!("waiting for the server: {error}"));
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
            reply => return reply,
        }
    }
}
