//! The limit on open files, of which the agent uses one for each task if it can spare them.

use std::sync::{LazyLock, OnceLock};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{Semaphore, SemaphorePermit};

static INHERITED: OnceLock<Option<u64>> = OnceLock::new();

/// A quarter of the limit. The rest is for connections, files and starting tasks.
static SPARE: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(limit() / 4));
static PERMITS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new((limit() / 32).clamp(2, 64)));

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(1 << 20) as usize
}

fn set_soft_limit(current: Option<u64>) {
    // With a lower limit than was asked for, the agent polls more.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..getrlimit(Resource::Nofile) });
}

pub fn raise() {
    let limit = getrlimit(Resource::Nofile);
    INHERITED.get_or_init(|| limit.current);
    set_soft_limit(limit.maximum);
}

/// The limit that the agent was started with. Tasks get it back, since `select` breaks above 1,024.
pub fn inherited() -> Option<u64> {
    INHERITED.get().copied().flatten()
}

pub fn restore(inherited: u64) {
    set_soft_limit(Some(inherited));
}

/// The right to open a few files for a moment. A burst of starts would otherwise use up the limit.
pub async fn acquire_permit() -> Option<SemaphorePermit<'static>> {
    PERMITS.acquire().await.ok()
}

/// The right to keep a file open for as long as a task runs.
pub fn take_spare() -> Option<SemaphorePermit<'static>> {
    SPARE.try_acquire().ok()
}
