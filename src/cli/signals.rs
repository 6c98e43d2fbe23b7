//! Signals: SIGHUP reloads the configuration, and SIGINT or SIGTERM stops the process.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use crate::text::printable;

static HAS_ARRIVED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Call this before anything else, even parsing the arguments: until then, SIGHUP ends the process.
///
/// Other commands still end when their terminal closes.
pub fn catch_in_daemons() {
    let is_daemon =
        std::env::args_os().nth(1).is_some_and(|command| command == "server" || command == "agent");
    if is_daemon {
        // If this fails, so does `on_hangup`, which reports it.
        let _ = signal_hook::flag::register(signal_hook::consts::SIGHUP, HAS_ARRIVED.clone());
    }
}

/// Calls `reload` at each SIGHUP, and at once if one has arrived during start-up.
pub fn on_hangup(reload: impl Fn() -> anyhow::Result<()>) -> io::Result<impl Future<Output = ()>> {
    let mut hangups = signal(SignalKind::hangup())?;
    let is_pending = HAS_ARRIVED.swap(false, SeqCst);
    let reload_and_log = move || match reload() {
        Ok(()) => tracing::info!("reloaded the configuration"),
        Err(error) => {
            tracing::error!(
                "reload failed, so the old configuration stays in force: {}",
                printable(&format!("{error:#}"))
            );
        }
    };
    Ok(async move {
        if is_pending {
            reload_and_log();
        }
        while hangups.recv().await.is_some() {
            reload_and_log();
        }
        std::future::pending().await
    })
}

/// Catches SIGINT and SIGTERM from now on, and resolves at the first of them.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
    })
}

/// Makes a file size limit fail the write, as a full disk does, instead of killing the process.
pub fn catch_file_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(Signal::XFSZ.as_raw())).map(drop)
}
