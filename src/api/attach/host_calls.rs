//! Runs the host's code so that whatever it does, it holds up nothing but its own call.

use std::{
    collections::HashMap,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    sync::{Arc, Mutex, PoisonError},
    task::Poll,
    thread,
};

use tokio::{
    runtime::Handle,
    sync::{Semaphore, oneshot},
};
use unmoor_actors::{Host, panics::panic_text};
use unmoor_state::{
    attached::{CallResult, Listing},
    model::{HostAnswer, HostCallKind, Intent, IntentKey},
};

use super::{Action, Orchestrator, orchestrator::reason_text};

/// The most calls that run at once. A further one waits for a thread, within its time-out.
const MAX_THREADS: usize = 1024;
/// A call that blocks keeps its thread past its time-out, so one target may have only this many.
const MAX_THREADS_PER_TARGET: usize = 4;

/// Makes the [`Host`] once it is known where the engine runs. With no runtime, calls run on the engine's own thread.
pub(crate) type HostFactory = Box<dyn FnOnce(Option<Handle>) -> Arc<dyn Host> + Send + Sync>;

pub(crate) fn host_factory(orchestrator: impl Orchestrator) -> HostFactory {
    Box::new(|runtime| {
        let threads = runtime.map(|runtime| Arc::new(CallThreads::new(runtime)));
        Arc::new(HostCalls { orchestrator: Arc::new(orchestrator), threads })
    })
}

struct HostCalls<O> {
    orchestrator: Arc<O>,
    threads: Option<Arc<CallThreads>>,
}

impl<O: Orchestrator> Host for HostCalls<O> {
    fn call(
        &self,
        kind: HostCallKind,
        intent: &Intent,
        term: u64,
    ) -> Pin<Box<dyn Future<Output = CallResult>>> {
        let action = match kind {
            HostCallKind::Perform => Action::of(intent, term),
            HostCallKind::Inspect => None,
        };
        let call = catching_panics(call(self.orchestrator.clone(), action, intent.node_name.clone()));
        match self.threads.clone() {
            Some(threads) => Box::pin(threads.run(intent.key(), call)),
            None => Box::pin(call),
        }
    }
}

fn failed(error: &str) -> CallResult {
    CallResult::Answered(HostAnswer::Failed { error: reason_text(error) })
}

/// Performs the action, or inspects the node if there is none.
async fn call(orchestrator: Arc<impl Orchestrator>, action: Option<Action>, node: Arc<str>) -> CallResult {
    let result = match action {
        Some(action) => orchestrator.perform(action).await.map(|answer| CallResult::Answered(answer.0)),
        None => orchestrator.inspect(&node).await.map(|listed| {
            CallResult::Listed(Listing::of(&node, listed.into_iter().map(|observation| observation.0)))
        }),
    };
    result.unwrap_or_else(|error| failed(&error.to_string()))
}

async fn catching_panics(call: impl Future<Output = CallResult>) -> CallResult {
    let mut call = pin!(call);
    poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(cx))) {
        Ok(poll) => poll,
        Err(payload) => Poll::Ready(failed(&panic_text(payload))),
    })
    .await
}

/// A task on the host's runtime could block that, and with it every other call. So each call gets a thread.
struct CallThreads {
    runtime: Handle,
    free: Arc<Semaphore>,
    by_target: Mutex<HashMap<IntentKey, usize>>,
}

impl CallThreads {
    fn new(runtime: Handle) -> Self {
        Self { runtime, free: Arc::new(Semaphore::new(MAX_THREADS)), by_target: Mutex::default() }
    }

    /// Dropping this future drops the call, as soon as the call yields.
    async fn run(
        self: Arc<Self>,
        key: IntentKey,
        call: impl Future<Output = CallResult> + Send + 'static,
    ) -> CallResult {
        let Some(counted) = CountedThread::new(self.clone(), key) else {
            return failed("earlier calls for it still block their threads");
        };
        let permit = self.free.clone().acquire_owned().await;
        let (mut sender, result) = oneshot::channel();
        let run = move || {
            let _held = (counted, permit);
            let ended = self.runtime.block_on(async {
                tokio::select! {
                    biased;
                    () = sender.closed() => None,
                    result = call => Some(result),
                }
            });
            if let Some(result) = ended {
                // The call may have timed out just now.
                let _ = sender.send(result);
            }
        };
        if let Err(error) = thread::Builder::new().name("unmoor-host-call".into()).spawn(run) {
            return failed(&format!("cannot start a thread: {error}"));
        }
        result.await.unwrap_or_else(|_| failed("its thread has ended without an answer"))
    }
}

/// Counts one thread against its target, until it is dropped.
struct CountedThread {
    threads: Arc<CallThreads>,
    key: IntentKey,
}

impl CountedThread {
    fn new(threads: Arc<CallThreads>, key: IntentKey) -> Option<Self> {
        let mut by_target = threads.by_target.lock().unwrap_or_else(PoisonError::into_inner);
        let count = by_target.entry(key.clone()).or_default();
        if *count >= MAX_THREADS_PER_TARGET {
            return None;
        }
        *count += 1;
        drop(by_target);
        Some(Self { threads, key })
    }
}

impl Drop for CountedThread {
    fn drop(&mut self) {
        let mut by_target = self.threads.by_target.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(count) = by_target.remove(&self.key).filter(|count| *count > 1) {
            by_target.insert(self.key.clone(), count - 1);
        }
    }
}
