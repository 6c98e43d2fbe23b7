//! Runs the host's code so that whatever it does, it holds up nothing but its own call.

use std::{
    collections::{HashMap, hash_map::Entry},
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::{Pin, pin},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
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
    model::{HostAnswer, HostCallKind, Intent, IntentId, IntentKind, Name},
};

use super::{Action, Orchestrator, orchestrator::reason_text};

/// Each kind of call has threads of its own, so that calls which block cannot hold up a more urgent kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pool {
    Fences,
    /// Cordons, uncordons and inspections.
    Nodes,
    /// Forced removals, and the releases that they may wait for.
    Forced,
    Graceful,
}

impl Pool {
    const ALL: [Self; 4] = [Self::Fences, Self::Nodes, Self::Forced, Self::Graceful];

    fn of(kind: HostCallKind, intent: &Intent) -> Self {
        if kind == HostCallKind::Inspect {
            return Self::Nodes;
        }
        match &intent.kind {
            IntentKind::Fence => Self::Fences,
            IntentKind::Cordon | IntentKind::Uncordon | IntentKind::ConfirmEmpty => Self::Nodes,
            IntentKind::ReleaseClaim { .. } => Self::Forced,
            IntentKind::Remove(removal) if removal.cause.is_forced() => Self::Forced,
            IntentKind::Remove(_) => Self::Graceful,
        }
    }

    /// The most calls that run at once. A further one waits for a thread, within its time-out.
    fn threads(self) -> usize {
        match self {
            Self::Fences | Self::Nodes => 128,
            Self::Forced => 256,
            Self::Graceful => 512,
        }
    }
}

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
        intent: &Arc<Intent>,
        term: u64,
    ) -> Pin<Box<dyn Future<Output = CallResult>>> {
        let action = match kind {
            HostCallKind::Perform => Action::of(intent, term),
            HostCallKind::Inspect => None,
        };
        let call = catching_panics(call(self.orchestrator.clone(), action, intent.node_name.clone()));
        let call = async move { call.await.unwrap_or_else(|panic| failed(&panic)) };
        match self.threads.clone() {
            Some(threads) => Box::pin(threads.run(intent.clone(), Pool::of(kind, intent), call)),
            None => Box::pin(call),
        }
    }

    fn running_calls(&self) -> Vec<Arc<Intent>> {
        self.threads.as_ref().map_or(Vec::new(), |threads| threads.busy().values().cloned().collect())
    }
}

fn failed(error: &str) -> CallResult {
    CallResult::Answered(HostAnswer::Failed { error: reason_text(error) })
}

/// Performs the action, or inspects the node if there is none.
async fn call(orchestrator: Arc<impl Orchestrator>, action: Option<Action>, node: Name) -> CallResult {
    let result = match action {
        Some(action) => orchestrator.perform(action).await.map(|answer| CallResult::Answered(answer.0)),
        None => orchestrator.inspect(&node).await.map(|listed| {
            CallResult::Listed(Listing::of(&node, listed.into_iter().map(|observation| observation.0)))
        }),
    };
    result.unwrap_or_else(|error| failed(&error.to_string()))
}

/// An error has the panic's text.
pub(crate) async fn catching_panics<T>(call: impl Future<Output = T>) -> Result<T, String> {
    let mut call = pin!(call);
    poll_fn(|cx| match catch_unwind(AssertUnwindSafe(|| call.as_mut().poll(cx))) {
        Ok(poll) => poll.map(Ok),
        Err(payload) => Poll::Ready(Err(panic_text(payload))),
    })
    .await
}

/// A task on the host's runtime could block that, and with it every other call. So each call gets a thread.
struct CallThreads {
    runtime: Handle,
    free: HashMap<Pool, Arc<Semaphore>>,
    /// A call that blocks keeps its thread past its time-out. Its intent gets no second one.
    busy: Mutex<HashMap<IntentId, Arc<Intent>>>,
}

impl CallThreads {
    fn new(runtime: Handle) -> Self {
        let free = Pool::ALL.map(|pool| (pool, Arc::new(Semaphore::new(pool.threads())))).into();
        Self { runtime, free, busy: Mutex::default() }
    }

    fn busy(&self) -> MutexGuard<'_, HashMap<IntentId, Arc<Intent>>> {
        self.busy.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Dropping this future drops the call, as soon as the call yields.
    async fn run(
        self: Arc<Self>,
        intent: Arc<Intent>,
        pool: Pool,
        call: impl Future<Output = CallResult> + Send + 'static,
    ) -> CallResult {
        let Some(busy) = BusyIntent::new(self.clone(), intent) else {
            return failed("an earlier call for it still blocks its thread");
        };
        let permit = self.free[&pool].clone().acquire_owned().await;
        let (mut sender, result) = oneshot::channel();
        let run = move || {
            let ended = self.runtime.block_on(async {
                tokio::select! {
                    biased;
                    () = sender.closed() => None,
                    result = call => Some(result),
                }
            });
            // Before the answer, which may lead to the next call at once.
            drop((busy, permit));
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

/// Marks an intent as having a call, until it is dropped.
struct BusyIntent {
    threads: Arc<CallThreads>,
    id: IntentId,
}

impl BusyIntent {
    fn new(threads: Arc<CallThreads>, intent: Arc<Intent>) -> Option<Self> {
        let id = intent.id;
        match threads.busy().entry(id) {
            Entry::Occupied(_) => return None,
            Entry::Vacant(free) => free.insert(intent),
        };
        Some(Self { threads, id })
    }
}

impl Drop for BusyIntent {
    fn drop(&mut self) {
        self.threads.busy().remove(&self.id);
    }
}
