//! The supervisor: restarts an actor that panics, exits or stops answering, and watches the nodes.
//!
//! actix's own `Supervisor` does not restart an actor after a panic, so each one runs as a task
//! whose end is awaited here.

mod liveness;
mod store_monitor;
mod watchdog;

use std::{any::Any, sync::Arc};

use actix::{Actor, AsyncContext, Context, Handler};
use liveness::Liveness;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
pub use watchdog::Watchdog;

use crate::{
    ActorGroup, ActorKind, ActorSet,
    crew::Probe,
    deadlines::DeadlineNotifier,
    inbox::Wake,
    watchers::{Collector, DeploymentWatcher, DrainWatcher, JobWatcher, Scheduler, VolumeWatcher, Worker},
};

/// A ping's timeout is counted in this many parts, so that a frozen process uses up only one.
const PING_PARTS: u32 = 4;

pub(crate) fn panic_text(payload: Box<dyn Any + Send>) -> String {
    let text =
        payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    format!("panicked: {}", text.unwrap_or("no message"))
}

/// Couriers outlive an actor, but not the crew.
struct Recall(Arc<ActorSet>);

impl Drop for Recall {
    fn drop(&mut self) {
        self.0.couriers.recall();
    }
}

pub(crate) async fn supervise(crew: Arc<ActorSet>, group: ActorGroup) {
    let _recall = (group == ActorGroup::Storage).then(|| Recall(crew.clone()));
    let mut keepers = JoinSet::new();
    if group == ActorGroup::Timing {
        let context = crew.context.clone();
        keepers.spawn_local(async move { store_monitor::monitor_store(&context).await });
    }
    for role in ActorKind::ALL.into_iter().filter(|role| role.group() == group) {
        let crew = crew.clone();
        match role {
            ActorKind::DrainWatcher => keepers.spawn_local(keep(crew, role, Worker::<DrainWatcher>::new)),
            ActorKind::JobWatcher => keepers.spawn_local(keep(crew, role, Worker::<JobWatcher>::new)),
            ActorKind::Scheduler => keepers.spawn_local(keep(crew, role, Worker::<Scheduler>::new)),
            ActorKind::VolumeWatcher => keepers.spawn_local(keep(crew, role, Worker::<VolumeWatcher>::new)),
            ActorKind::DeploymentWatcher => {
                keepers.spawn_local(keep(crew, role, Worker::<DeploymentWatcher>::new))
            }
            ActorKind::Collector => keepers.spawn_local(keep(crew, role, Worker::<Collector>::new)),
            ActorKind::DeadlineNotifier => keepers.spawn_local(keep(crew, role, DeadlineNotifier::new)),
            ActorKind::Liveness => keepers.spawn_local(keep(crew, role, Liveness::new)),
        };
    }
    keepers.join_all().await;
}

async fn keep<A>(crew: Arc<ActorSet>, role: ActorKind, build: fn(Arc<ActorSet>) -> A)
where
    A: Actor<Context = Context<A>> + Handler<Wake> + Handler<Probe>,
{
    let (context, mut failures) = (&crew.context, 0);
    while !crew.is_dismissed() {
        let started = Instant::now();
        context.board.with(role, |status| status.is_running = true);
        let failure = live(&crew, role, build(crew.clone())).await;
        if crew.is_dismissed() {
            return;
        }
        let rules = &context.settings().supervisor;
        failures = if started.elapsed() > rules.max_backoff { 1 } else { failures + 1 };
        let pause = context.board.with(role, |status| {
            (status.is_running, status.restarts, status.last_failure) =
                (false, status.restarts + 1, Some(failure.clone()));
            // When one key is to blame, the other keys should not pay for it with a long pause.
            status.current.take().map(|subject| status.blame(&subject, &failure, rules, context.clock.now()))
        });
        let pause = pause.unwrap_or(rules.backoff(failures));
        tracing::error!(actor = %role, ?pause, "restarting an actor that {failure}");
        sleep(pause).await;
    }
}

/// Runs an actor until it fails, and says how it did.
async fn live<A>(crew: &ActorSet, role: ActorKind, actor: A) -> String
where
    A: Actor<Context = Context<A>> + Handler<Wake> + Handler<Probe>,
{
    let (rules, ctx) = (|| crew.context.settings().supervisor.clone(), Context::<A>::new());
    let address = ctx.address();
    // Dropping the set ends the actor.
    let mut task = JoinSet::new();
    task.spawn_local(ctx.into_future(actor));
    crew.probes.lock().insert(role, address.clone().recipient());
    crew.inbox(role).attach(address.clone().recipient());
    let silence = async {
        'pings: loop {
            sleep(rules().ping_interval).await;
            let mut answer = std::pin::pin!(address.send(Probe(None)));
            for _ in 0..PING_PARTS {
                if timeout(rules().ping_timeout / PING_PARTS, &mut answer).await.is_ok() {
                    continue 'pings;
                }
            }
            return;
        }
    };
    tokio::select! {
        biased;
        end = task.join_next() => match end.and_then(|end| end.err()?.try_into_panic().ok()) {
            Some(payload) => panic_text(payload),
            None => "exited".into(),
        },
        () = silence => format!("answered no ping for {:?}", rules().ping_timeout),
    }
}
