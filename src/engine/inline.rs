//! Runs an engine as tasks on the caller's thread and on tokio's clock, for a host's tests.

use std::{cell::Cell, sync::Arc, time::Duration};

use tokio::{
    runtime::{self, Handle},
    task::{LocalSet, spawn_local, yield_now},
    time::Instant,
};
use unmoor_actors::{ActorSet, EngineContext, VirtualClock, supervise_all};
use unmoor_state::model::Timestamp;

use super::{assembly::Parts, lifecycle::Lifecycle};

/// The time of day of a runtime's first inline engine, since 1970: the start of 2030.
const FIRST_START: Duration = Duration::from_secs(1_893_456_000);
/// How many turns the actors get to start before the test's body does.
const START_TURNS: usize = 16;

thread_local! {
    /// When this thread's latest runtime first ran an inline engine.
    static FIRST_STARTED: Cell<Option<(runtime::Id, Instant)>> = const { Cell::new(None) };
}

/// All inline engines of one runtime agree on the time of day, so it goes on from one to its restart.
pub(super) fn clock(runtime: &Handle) -> VirtualClock {
    let first_started = match FIRST_STARTED.get() {
        Some((id, first_started)) if id == runtime.id() => first_started,
        _ => Instant::now(),
    };
    FIRST_STARTED.set(Some((runtime.id(), first_started)));
    VirtualClock::starting_at(Timestamp::EPOCH + FIRST_START + first_started.elapsed())
}

/// Runs the engine for as long as `body` does. Its tasks are then dropped wherever they are, as by `kill -9`.
pub(super) async fn run<T>(parts: Parts, lifecycle: Arc<Lifecycle>, body: impl Future<Output = T>) -> T {
    let context = parts.context.clone();
    let _kill = Kill { lifecycle: lifecycle.clone(), context: context.clone() };
    let tasks = LocalSet::new();
    tasks.spawn_local(run_until_shutdown(parts, lifecycle));
    tasks
        .run_until(async {
            let_actors_start(&context).await;
            body.await
        })
        .await
}

async fn let_actors_start(context: &EngineContext) {
    for _ in 0..START_TURNS {
        if context.health().outages().is_empty() {
            return;
        }
        yield_now().await;
    }
}

async fn run_until_shutdown(Parts { writer, context }: Parts, lifecycle: Arc<Lifecycle>) {
    let writer = spawn_local(writer.run_as_task(async || {}));
    let actors = spawn_local(supervise_all(ActorSet::new(context.clone())));
    lifecycle.stopping().await;
    actors.abort();
    context.store.close();
    if writer.await.is_err() {
        tracing::error!("the store's writer had panicked");
    }
    lifecycle.finish_stop(Ok(()));
}

/// Tells the clones that outlive the test's body that the engine is gone.
struct Kill {
    lifecycle: Arc<Lifecycle>,
    context: Arc<EngineContext>,
}

impl Drop for Kill {
    fn drop(&mut self) {
        self.lifecycle.begin_stop();
        self.lifecycle.finish_stop(Ok(()));
        self.context.release_ports();
    }
}
