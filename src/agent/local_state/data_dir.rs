//! Watches the data directory: whether it is still this agent's, and whether it takes writes.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::Duration,
};

use super::{identity, layout::Layout};
use crate::agent::{
    context::Context,
    os::{
        blocking::run_blocking,
        clock::{BOOT_ID, sleep},
        disk,
    },
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// Somewhat more than it takes to start a task.
const PROBE_BYTES: usize = 64 << 10;

/// Names this boot and this very directory: a copy of it has another lock file.
pub fn instance(lock: &File) -> io::Result<String> {
    let metadata = lock.metadata()?;
    Ok(format!("{}/{}/{}", *BOOT_ID, metadata.dev(), metadata.ino()))
}

/// Why no new task can start here; empty if one can.
pub fn write_problem(layout: &Layout) -> String {
    let written = fs::write(layout.write_probe(), vec![b' '; PROBE_BYTES]);
    let _ = fs::remove_file(layout.write_probe());
    match written {
        Ok(()) => String::new(),
        Err(error) => format!("the disk of the agent's data directory takes no writes: {error}"),
    }
}

impl Context {
    /// Whether the directory was deleted. Its path may be another agent's by now, so nothing is written there.
    pub fn has_lost_directory(&self) -> bool {
        disk::is_replaced(&self.layout.lock(), &self.lock)
    }

    pub fn has_lost_identity(&self) -> bool {
        self.has_lost_directory() || identity::is_gone(&self.layout.identity(), self.id)
    }

    pub fn set_problem(&self, problem: String) {
        if *self.problem.borrow() == problem {
            return;
        }
        if problem.is_empty() {
            tracing::info!("the data directory takes writes again");
        } else {
            tracing::error!("this node takes no new work: {problem}");
        }
        self.problem.send_replace(problem);
    }
}

/// Keeps the node's problem and its saved identity up to date.
/// Returns once the directory or the identity is gone.
pub async fn watch(context: &Arc<Context>) {
    let mut registration_state = context.registration_state.subscribe();
    loop {
        tokio::select! { () = sleep(CHECK_INTERVAL) => {}, _ = registration_state.changed() => {} }
        if context.has_lost_identity() {
            return;
        }
        // A failure is tried again, and the probe gives its cause.
        let _ = context.identity.save().await;
        let probing = context.clone();
        if let Ok(problem) = run_blocking(move || Ok(write_problem(&probing.layout))).await {
            context.set_problem(problem);
        }
    }
}
