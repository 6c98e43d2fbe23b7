//! Gives the actors their thread, and replaces it if one of them never lets go of it.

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

use crate::{Crew, Hub, Role, SetAside};

/// A stuck thread cannot be stopped and keeps a core busy, so only this many are replaced.
const MOST_REPLACED: u32 = 3;
/// The timeout is counted in this many looks, so that a frozen process uses up only one.
const LOOKS: u32 = 10;
/// How long a shutdown waits for a pass to end before it leaves the thread behind.
const STOP_WAIT: Duration = Duration::from_secs(2);

/// Runs the actors until it is dropped.
pub struct Watchdog {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Watchdog {
    pub fn start(hub: Arc<Hub>) -> io::Result<Self> {
        let (stop, stopped) = crossbeam_channel::bounded(1);
        let shift = Shift::start(&hub)?;
        let thread = thread::Builder::new()
            .name("unmoor-watchdog".into())
            .spawn(move || watch(&hub, shift, &stopped))?;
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
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// One thread of actors.
struct Shift {
    crew: Arc<Crew>,
    /// Set by the thread whenever it gets round to it.
    pulse: Arc<AtomicBool>,
    /// Dropping this ends the shift.
    running: oneshot::Sender<()>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
    thread: JoinHandle<()>,
}

impl Shift {
    fn start(hub: &Arc<Hub>) -> io::Result<Self> {
        let (crew, pulse) = (Crew::new(hub.clone()), Arc::new(AtomicBool::new(false)));
        let ((running, dismissed), (ending, ended)) =
            (oneshot::channel(), crossbeam_channel::bounded::<()>(0));
        let (own_crew, own_pulse, hub) = (crew.clone(), pulse.clone(), hub.clone());
        let thread = thread::Builder::new().name("unmoor-actors".into()).spawn(move || {
            let _ending = ending;
            let beat = async {
                loop {
                    own_pulse.store(true, Ordering::Relaxed);

                    tokio::time::sleep(
                        (hub.settings().supervisor.ping_timeout / LOOKS / 2).min(Duration::from_secs(1)),
                    )
                    .await;
                }
            };
            actix::System::new().block_on(async {
                tokio::select! { biased; _ = dismissed => {}, () = own_crew.run() => {}, () = beat => {} }
            });
        })?;
        Ok(Self { crew, pulse, running, ended, thread })
    }

    fn end(self, wait: Duration) {
        self.crew.dismiss();
        drop(self.running);
        if self.ended.recv_timeout(wait) == Err(RecvTimeoutError::Disconnected) {
            let _ = self.thread.join();
        }
    }
}

fn watch(hub: &Arc<Hub>, mut shift: Shift, stop: &Receiver<()>) {
    let (timeout, mut missed) = (|| hub.settings().supervisor.ping_timeout, 0);
    while stop.recv_timeout(timeout() / LOOKS) == Err(RecvTimeoutError::Timeout) {
        missed = if shift.pulse.swap(false, Ordering::Relaxed) { 0 } else { missed + 1 };
        if missed < LOOKS {
            continue;
        }
        shift.end(Duration::ZERO);
        blame_stuck(hub, &format!("held the actors' thread for {:?}", timeout()));
        let abandoned = hub.abandoned_threads.fetch_add(1, Ordering::Relaxed) + 1;
        let Some(Ok(next)) = (abandoned <= MOST_REPLACED).then(|| Shift::start(hub)) else {
            return tracing::error!(abandoned, "no actors are running any more; restart the server");
        };
        (shift, missed) = (next, 0);
    }
    shift.end(STOP_WAIT);
}

/// The key that was being planned is not tried again, since each try could cost another thread.
fn blame_stuck(hub: &Hub, error: &str) {
    for role in Role::ALL {
        hub.board.with(role, |status| {
            (status.is_running, status.restarts) = (false, status.restarts + 1);
            status.last_failure = Some("shared a thread with an actor that was stuck".into());
            if let Some(subject) = status.current.take() {
                tracing::error!(actor = %role, %subject, "abandoning a thread: the actor {error}");
                status.last_failure = Some(error.into());
                status.set_aside.insert(subject, SetAside { error: error.into(), retry_at: None });
            }
        });
    }
}
