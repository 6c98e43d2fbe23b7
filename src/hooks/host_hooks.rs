//! Runs a function of the host's as a hook, so that whatever it does, it holds up nothing but its own run.

use std::{pin::Pin, sync::Arc, thread};

use tokio::{runtime::Handle, sync::oneshot, time::timeout};
use unmoor_actors::PendingHook;
use unmoor_state::model::HookOutcome;

use super::end_of;
use crate::api::{
    Execution, HookCall,
    attach::{BoxError, catching_panics},
};

type Pending = Pin<Box<dyn Future<Output = Result<String, BoxError>> + Send>>;

#[derive(Clone)]
pub struct HostHook(Arc<dyn Fn(HookCall) -> Pending + Send + Sync>);

impl HostHook {
    pub fn new<F>(hook: impl Fn(HookCall) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, BoxError>> + Send + 'static,
    {
        Self(Arc::new(move |call| Box::pin(hook(call))))
    }

    pub(super) fn run(&self, call: &unmoor_actors::HookCall, execution: &Execution) -> PendingHook {
        let limit = call.timeout();
        let run = self.clone().outcome(HookCall::of(call));
        let run: PendingHook = match execution {
            Execution::Threads { host_runtime: Some(runtime) } => {
                Box::pin(on_own_thread(runtime.clone(), run))
            }
            _ => Box::pin(run),
        };
        Box::pin(async move {
            let timed_out =
                || HookOutcome::failed(format!("it timed out after {}", humantime::format_duration(limit)));
            timeout(limit, run).await.unwrap_or_else(|_| timed_out())
        })
    }

    async fn outcome(self, call: HookCall) -> HookOutcome {
        match catching_panics(async move { (self.0)(call).await }).await {
            Ok(Ok(output)) => HookOutcome { failure: None, output: end_of(&output) },
            Ok(Err(error)) => HookOutcome::failed(error.to_string()),
            Err(panic) => HookOutcome::failed(panic),
        }
    }
}

/// Dropping this future drops the run, as soon as the run yields.
async fn on_own_thread(
    runtime: Handle,
    run: impl Future<Output = HookOutcome> + Send + 'static,
) -> HookOutcome {
    let (mut sender, outcome) = oneshot::channel();
    let run_until_dropped = move || {
        runtime.block_on(async {
            tokio::select! {
                biased;
                () = sender.closed() => {}
                outcome = run => drop(sender.send(outcome)),
            }
        });
    };
    if let Err(error) = thread::Builder::new().name("unmoor-hook".into()).spawn(run_until_dropped) {
        return HookOutcome::failed(format!("cannot start a thread: {error}"));
    }
    outcome.await.unwrap_or_else(|_| HookOutcome::failed("its thread has ended without an outcome"))
}
