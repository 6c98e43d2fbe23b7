//! Keeps blocking work off the agent's main thread.

use std::io;

use super::file_limit;

/// Runs work that waits for the disk or for a new process on another thread.
///
/// The main thread sends the heartbeats, and a burst of such work would have a live node declared lost.
pub async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let _permit = file_limit::acquire_permit().await;
    tokio::task::spawn_blocking(work).await?
}
