//! What happens when a watcher panics, exits or stops answering pings.
//!
//! 1. Only that actor stops. Its plans that were not yet submitted are lost, and nothing stored is affected.
//! 2. Its status shows the cause and counts a restart. Health reports the actor as not running.
//! 3. If the actor was planning a key, the failure counts against that key. After `set_aside_after` failures in a
//!    row the key is skipped for `retry_set_aside`, so that the other keys go on.
//! 4. The supervisor waits: `min_backoff` at first, doubling with each failure in a row up to `max_backoff`.
//! 5. A new actor starts with no memory, and plans all of its keys from the stored state. The work queue, the
//!    deadlines and the CSI calls in flight are kept outside the actor, so none of them is lost.
//!
//! The settings are those of the `[supervisor]` section. An actor that never yields its thread blocks this code too;
//! the watchdog then replaces the thread.
//!
//! actix's own `Supervisor` does not restart an actor after a panic, so each actor runs as a task whose end is
//! awaited here.

use std::{pin::pin, sync::Arc, time::Duration};

use actix::Recipient;
use futures_util::future::join_all;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use super::store_monitor::monitor_store;
use crate::{
    panics::panic_text,
    runtime::{ActorGroup, ActorName, ActorSet, ActorSpec, EngineContext, Probe},
};

/// A ping's timeout is counted in this many parts, so that a frozen process uses up only one.
const PING_PARTS: u32 = 4;

/// Runs every group of actors on this one thread, as [`supervise_group`] does.
pub async fn supervise_all(actors: Arc<ActorSet>) {
    join_all(ActorGroup::ALL.map(|group| supervise_group(actors.clone(), group))).await;
}

/// Runs a group of actors until the future is dropped or the engine gives up. It needs a `LocalSet`.
pub async fn supervise_group(actors: Arc<ActorSet>, group: ActorGroup) {
    let _abort_calls = (group == ActorGroup::Storage).then(|| AbortCalls(actors.clone()));
    let mut supervisors = JoinSet::new();
    if group == ActorGroup::Timing {
        let context = actors.context.clone();
        supervisors.spawn_local(async move { monitor_store(&context).await });
    }
    for spec in actors.context.actors.iter().filter(|spec| spec.group == group) {
        supervisors.spawn_local(restart_on_failure(actors.clone(), *spec));
    }
    let _mark_stopped = MarkStopped { actors: actors.clone(), group };
    tokio::select! {
        biased;
        _ = actors.context.store.until_given_up() => {}
        _ = supervisors.join_all() => {}
    }
}

/// Shows a group's actors as not running once the group ends, unless another generation is taking over.
struct MarkStopped {
    actors: Arc<ActorSet>,
    group: ActorGroup,
}

impl Drop for MarkStopped {
    fn drop(&mut self) {
        let context = &self.actors.context;
        if self.actors.is_retired() && context.store.why_given_up().is_none() {
            return;
        }
        for spec in context.actors.iter().filter(|spec| spec.group == self.group) {
            context.statuses.update(spec.name, |status| status.is_running = false);
        }
    }
}

/// Calls to plugins, to the host and to hooks outlive an actor, but not its group.
struct AbortCalls(Arc<ActorSet>);

impl Drop for AbortCalls {
    fn drop(&mut self) {
        self.0.csi_tasks.abort_all();
        self.0.host_tasks.abort_all();
        self.0.hook_tasks.abort_all();
    }
}

async fn restart_on_failure(actors: Arc<ActorSet>, spec: ActorSpec) {
    let context = &actors.context;
    let mut failures_in_a_row = 0;
    while !actors.is_retired() {
        let started = Instant::now();
        context.statuses.update(spec.name, |status| status.is_running = true);
        let failure = run_until_failure(&actors, spec).await;
        if actors.is_retired() {
            return;
        }
        if started.elapsed() > context.settings().supervisor.max_backoff {
            failures_in_a_row = 0;
        }
        failures_in_a_row += 1;
        let pause = record_restart(context, spec.name, &failure, failures_in_a_row);
        tracing::error!(actor = %spec.name, ?pause, "restarting an actor that {failure}");
        sleep(pause).await;
    }
}

/// Starts the actor, and returns how it failed.
async fn run_until_failure(actors: &Arc<ActorSet>, spec: ActorSpec) -> String {
    let mut actor = (spec.spawn)(actors.clone());
    actors.probes.lock().insert(spec.name, actor.probe.clone());
    actors.queue(spec.name).attach(actor.wake);
    tokio::select! {
        biased;
        end = actor.task.join_next() => match end {
            Some(Err(error)) if error.is_panic() => panic_text(error.into_panic()),
            _ => "exited".into(),
        },
        () = ping_until_unanswered(&actors.context, &actor.probe) => {
            format!("answered no ping for {:?}", actors.context.settings().supervisor.ping_timeout)
        }
    }
}

async fn ping_until_unanswered(context: &EngineContext, actor: &Recipient<Probe>) {
    loop {
        let interval = context.settings().supervisor.ping_interval;
        sleep(interval).await;
        if !answers_ping(context, actor).await {
            return;
        }
    }
}

async fn answers_ping(context: &EngineContext, actor: &Recipient<Probe>) -> bool {
    let mut answer = pin!(actor.send(Probe(None)));
    for _ in 0..PING_PARTS {
        let part = context.settings().supervisor.ping_timeout / PING_PARTS;
        if timeout(part, &mut answer).await.is_ok() {
            return true;
        }
    }
    false
}

/// Returns the pause before the restart.
fn record_restart(
    context: &EngineContext,
    actor: ActorName,
    failure: &str,
    failures_in_a_row: u32,
) -> Duration {
    let settings = &context.settings().supervisor;
    context.statuses.update(actor, |status| {
        status.is_running = false;
        status.restarts += 1;
        status.last_failure = Some(failure.into());
        match status.current_key.take() {
            // The pause follows this key's own failures, so that one bad key does not slow the others for long.
            Some(key) => status.record_failure(&key, failure, settings, context.clock.now()),
            None => settings.backoff(failures_in_a_row),
        }
    })
}
