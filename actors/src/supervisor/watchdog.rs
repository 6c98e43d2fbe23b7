//! Gives each group of actors its thread, and replaces the threads if an actor never lets go of one.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use tokio::sync::oneshot;

use super::restart::supervise_group;
use crate::runtime::{ActorGroup, ActorSet, EngineContext, SetAside};

/// A stuck thread cannot be stopped and keeps a core busy, so only this many are replaced.
const MOST_REPLACED: u32 = 3;
/// The timeout is counted in this many checks, so that a frozen process uses up only one.
const CHECKS: u32 = 10;
/// How long a shutdown waits for a pass to end before it leaves the thread behind.
const STOP_WAIT: Duration = Duration::from_secs(2);

/// Runs the actors until it is dropped.
pub struct Watchdog {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(context: Arc<EngineContext>) -> io::Result<Self> {
        let (stop, stopped) = crossbeam_channel::bounded(1);
        let threads = ActorThreads::start(&context)?;
        let thread = thread::Builder::new()
            .name("unmoor-watchdog".into())
            .spawn(move || watch(&context, threads, &stopped))?;
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Whether it has given up, so that no actor runs.
    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Either error means that the thread has ended already.
        let _ = self.stop.send(());
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// The thread of one group.
struct ActorThread {
    group: ActorGroup,
    /// Set by the thread whenever it gets round to it.
    is_responsive: Arc<AtomicBool>,
    /// How many checks in a row have not found that set.
    missed_checks: u32,
    /// Dropping this asks the thread to end.
    keep_running: Option<oneshot::Sender<()>>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
    thread: JoinHandle<()>,
}

impl ActorThread {
    fn start(actor_set: Arc<ActorSet>, group: ActorGroup) -> io::Result<Self> {
        let is_responsive = Arc::new(AtomicBool::new(false));
        let (keep_running, stop) = oneshot::channel();
        let (ending, ended) = crossbeam_channel::bounded::<()>(0);
        let show_responsiveness = show_responsiveness(actor_set.context.clone(), is_responsive.clone());
        let name = format!("unmoor-{group:?}").to_lowercase();
        let thread = thread::Builder::new().name(name).spawn(move || {
            let _ending = ending;
            actix::System::new().block_on(async {
                tokio::select! {
                    biased;
                    _ = stop => {}
                    () = supervise_group(actor_set, group) => {}
                    () = show_responsiveness => {}
                }
            });
        })?;
        Ok(Self { group, is_responsive, missed_checks: 0, keep_running: Some(keep_running), ended, thread })
    }

    fn check(&mut self) {
        let is_responsive = self.is_responsive.swap(false, Ordering::Relaxed);
        self.missed_checks = if is_responsive { 0 } else { self.missed_checks + 1 };
    }

    fn is_stuck(&self) -> bool {
        self.missed_checks >= CHECKS
    }
}

async fn show_responsiveness(context: Arc<EngineContext>, is_responsive: Arc<AtomicBool>) {
    loop {
        is_responsive.store(true, Ordering::Relaxed);
        let twice_per_check = context.settings().supervisor.ping_timeout / CHECKS / 2;
        tokio::time::sleep(twice_per_check.min(Duration::from_secs(1))).await;
    }
}

/// One generation of actors, on their threads.
struct ActorThreads {
    actor_set: Arc<ActorSet>,
    threads: Vec<ActorThread>,
}

impl ActorThreads {
    fn start(context: &Arc<EngineContext>) -> io::Result<Self> {
        let actor_set = ActorSet::new(context.clone());
        let threads = ActorGroup::ALL.into_iter().map(|group| ActorThread::start(actor_set.clone(), group));
        Ok(Self { threads: threads.collect::<io::Result<_>>()?, actor_set })
    }

    /// Leaves behind any thread that is stuck, or does not end soon.
    fn end(mut self) {
        self.actor_set.retire();
        for thread in &mut self.threads {
            thread.keep_running = None;
        }
        for thread in self.threads.into_iter().filter(|thread| !thread.is_stuck()) {
            if thread.ended.recv_timeout(STOP_WAIT) == Err(RecvTimeoutError::Disconnected) {
                let _ = thread.thread.join();
            }
        }
    }
}

fn watch(context: &Arc<EngineContext>, mut actors: ActorThreads, stop: &Receiver<()>) {
    let timeout = || context.settings().supervisor.ping_timeout;
    while stop.recv_timeout(timeout() / CHECKS) == Err(RecvTimeoutError::Timeout) {
        if context.store.why_given_up().is_some() {
            break;
        }
        for thread in &mut actors.threads {
            thread.check();
        }
        let Some(stuck) = actors.threads.iter().find(|thread| thread.is_stuck()).map(|thread| thread.group)
        else {
            continue;
        };
        actors.end();
        record_stuck_thread(context, stuck, &format!("held the actors' thread for {:?}", timeout()));
        let abandoned = context.statuses.record_abandoned_thread();
        if abandoned > MOST_REPLACED {
            return context.store.give_up(format!(
                "the engine has given up, since its actors got stuck {abandoned} times; see the log, and restart it"
            ));
        }
        match ActorThreads::start(context) {
            Ok(next) => actors = next,
            Err(error) => {
                return context.store.give_up(format!(
                    "the engine has given up, since it cannot start a thread ({error}); restart it"
                ));
            }
        }
    }
    actors.end();
}

/// The key that was being planned is not tried again, since each try could cost another thread.
fn record_stuck_thread(context: &EngineContext, stuck: ActorGroup, error: &str) {
    for actor in context.actors {
        context.statuses.update(actor.name, |status| {
            status.is_running = false;
            status.restarts += 1;
            status.last_failure = Some("was restarted along with an actor that was stuck".into());
            if let Some(key) = status.current_key.take()
                && actor.group == stuck
            {
                tracing::error!(actor = %actor.name, subject = %key, "abandoning a thread: the actor {error}");
                status.last_failure = Some(error.into());
                status.set_aside.insert(key, SetAside { error: error.into(), retry_at: None });
            }
        });
    }
}
