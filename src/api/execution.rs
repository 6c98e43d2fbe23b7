//! Where an engine runs, and so where the host's futures do.

use tokio::runtime::Handle;

use super::Error;

#[derive(Clone, Debug)]
pub enum Execution {
    /// On threads of its own. The host's futures run on `host_runtime`, which only `Builder::open` gives.
    Threads { host_runtime: Option<Handle> },
    /// As tasks on the caller's thread and on tokio's clock, under `Builder::test`. Nothing may use another thread.
    Inline,
}

/// `None` until the engine has stopped. An error means that its store could not be closed.
pub type StopOutcome = Option<Result<(), Error>>;
