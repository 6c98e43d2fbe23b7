//! Stopping an engine, for all of its clones.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::watch,
};

use crate::{
    api::{Error, StopOutcome},
    leader::term::Leadership,
};

/// Every thread that an engine starts has a name that begins with this.
const THREAD_PREFIX: &str = "unmoor-";

/// The threads of an engine.
pub(super) enum Threads {
    Alone(Leadership),
    /// As `Alone`, but the writer needs the host's runtime to finish a commit.
    OnHostStore(Leadership),
    #[cfg(feature = "etcd")]
    Several(crate::leader::etcd::Membership),
}

impl Threads {
    fn stop(self) -> Result<(), Error> {
        match self {
            Self::Alone(mut leadership) | Self::OnHostStore(mut leadership) => leadership.end(),
            #[cfg(feature = "etcd")]
            Self::Several(membership) => {
                drop(membership);
                Ok(())
            }
        }
    }

    /// Whether the threads may need the current one in order to end.
    fn depend_on_current_thread(&self) -> bool {
        if thread::current().name().is_some_and(|name| name.starts_with(THREAD_PREFIX)) {
            return true;
        }
        let is_only_runtime_thread = Handle::try_current()
            .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::CurrentThread);
        matches!(self, Self::OnHostStore(_)) && is_only_runtime_thread
    }
}

#[derive(Default)]
pub(super) struct Lifecycle {
    /// `None` once they are being stopped, and for an inline engine, whose tasks wait for [`Self::stopping`].
    threads: Mutex<Option<Threads>>,
    is_stopping: watch::Sender<bool>,
    outcome: watch::Sender<StopOutcome>,
    /// Ends the blocking queries of mounted routers.
    #[cfg(feature = "server")]
    pub closing: tokio_util::sync::CancellationToken,
    #[cfg(feature = "cli")]
    pub command_hooks: Arc<crate::hooks::CommandHooks>,
}

fn shut_down() -> Error {
    Error::unavailable("the engine has been shut down; open another")
}

impl Lifecycle {
    pub fn set_threads(&self, threads: Threads) {
        *self.threads.lock().unwrap_or_else(PoisonError::into_inner) = Some(threads);
    }

    pub fn check_running(&self) -> Result<(), Error> {
        if *self.is_stopping.borrow() {
            return Err(shut_down());
        }
        Ok(())
    }

    /// Resolves once the engine begins to stop, with the error for a call that this cuts short.
    pub async fn stopping(&self) -> Error {
        // The sender is in `self`, so the wait cannot fail.
        drop(self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await);
        shut_down()
    }

    /// Resolves once the engine has stopped.
    pub async fn stopped(&self) -> Result<(), Error> {
        drop(self.outcome().wait_for(Option::is_some).await);
        self.outcome.borrow().clone().unwrap_or(Ok(()))
    }

    pub fn outcome(&self) -> watch::Receiver<StopOutcome> {
        self.outcome.subscribe()
    }

    /// Refuses all later calls, and ends those that wait.
    pub fn begin_stop(&self) {
        self.is_stopping.send_replace(true);
        #[cfg(feature = "server")]
        self.closing.cancel();
    }

    pub fn finish_stop(&self, outcome: Result<(), Error>) {
        self.outcome.send_replace(Some(outcome));
    }

    /// Blocks until the threads have ended, unless another caller is stopping them.
    fn stop(&self) {
        self.begin_stop();
        let threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(threads) = threads {
            let outcome = threads.stop();
            // After the store has closed, so that the next start finds the outcome unknown, as after a crash.
            #[cfg(feature = "cli")]
            self.command_hooks.stop();
            self.finish_stop(outcome);
        }
    }

    fn has_threads(&self, test: impl FnOnce(&Threads) -> bool) -> bool {
        self.threads.lock().unwrap_or_else(PoisonError::into_inner).as_ref().is_some_and(test)
    }

    pub fn stop_in_background(self: &Arc<Self>) {
        self.begin_stop();
        if !self.has_threads(|_| true) {
            return;
        }
        let lifecycle = self.clone();
        if let Err(error) = thread::Builder::new().name("unmoor-stop".into()).spawn(move || lifecycle.stop())
        {
            tracing::warn!(%error, "cannot start a thread, so stopping the engine blocks this one");
            self.stop();
        }
    }
}

/// Stops the engine when its last clone is dropped.
pub(super) struct StopOnDrop(pub Arc<Lifecycle>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if self.0.has_threads(Threads::depend_on_current_thread) {
            self.0.stop_in_background();
        } else {
            self.0.stop();
        }
    }
}
