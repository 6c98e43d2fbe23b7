//! Runs one task: starts it or takes it back, restarts it by its policy, and stops it.

use std::{io, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use tokio::sync::watch;
use unmoor_state::model::{AllocId, limits};

use super::{
    Context,
    alloc::Orders,
    aside,
    clock::{self, TimeOfDay, Uptime, sleep},
    disk,
    keeper::{Ending, Exit, Kill},
    launch::{self, kill_for},
    lease,
    process::Process,
    rules::Progress,
};
use crate::{
    config::files::create_private_dir,
    wire::protocol::{EventReport, TaskSpec, TaskStatus},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Directive {
    /// Start nothing, but leave a running process be.
    Hold,
    Run,
    /// A prompt stop skips the shutdown delay.
    Stop {
        is_prompt: bool,
        /// When the lease lapsed, if that is the cause.
        fenced_at: Option<Uptime>,
        /// The allocation could not be set up.
        is_failure: bool,
    },
}

impl Directive {
    fn is_stop(self) -> bool {
        matches!(self, Self::Stop { .. })
    }
}

pub struct TaskRunner {
    pub context: Arc<Context>,
    pub alloc: AllocId,
    /// Its place in `progress`.
    pub at: usize,
    pub first_spec: TaskSpec,
    pub orders: watch::Receiver<Orders>,
    pub directive: watch::Receiver<Directive>,
    pub progress: watch::Sender<Vec<Progress>>,
}

const PROGRESS_FILE: &str = "progress.json";
/// The type of the event that says why an end cannot be reported yet.
pub const STOP_UNVERIFIED: &str = "Stop Unverified";
const LOOK_AGAIN: Duration = Duration::from_secs(1);
/// How long a keeper gets, beyond the kill timeout, before the agent kills the task itself.
const KEEPER_GRACE: Duration = Duration::from_secs(3);

impl TaskRunner {
    /// What was known of a task when the agent last ran, less what is no longer sure.
    pub fn saved(context: &Context, alloc: AllocId, task: &str) -> Progress {
        let dir = context.layout.task_state(alloc, task);
        let mut progress: Progress = disk::read(&dir.join(PROGRESS_FILE)).unwrap_or_default();
        progress.resume_timers();
        if progress.is(TaskStatus::Running) {
            match Process::adopt(&context.layout, alloc, task) {
                Ok(Some(process)) if process.has_keeper().unwrap_or(false) => {
                    progress.running_since = process.running_since();
                }
                // Pending is not an end. The task's runner looks again.
                _ => progress.report.state = TaskStatus::Pending,
            }
        }
        progress
    }

    fn dir(&self) -> PathBuf {
        self.context.layout.task_state(self.alloc, &self.first_spec.name)
    }

    /// The restart policy and the way to stop can change while the task runs.
    fn spec(&self) -> TaskSpec {
        let orders = self.orders.borrow();
        orders
            .spec
            .tasks
            .iter()
            .find(|task| task.name == self.first_spec.name)
            .unwrap_or(&self.first_spec)
            .clone()
    }

    fn current(&self) -> Progress {
        self.progress.borrow()[self.at].clone()
    }

    /// Adds an event with the change that it stands for, and saves both before anyone hears of them.
    async fn record(&self, kind: &str, message: String, change: impl FnOnce(&mut Progress)) {
        tracing::info!(
            alloc = self.alloc.short(),
            job = self.orders.borrow().job_id,
            task = self.first_spec.name,
            "{kind}: {message}"
        );
        let (mut progress, dir) = (self.current(), self.dir());
        let events = &mut progress.report.events;
        events.drain(..events.len().saturating_sub(limits::EVENTS - 1));
        events.push(EventReport {
            r#type: kind.into(),
            time: TimeOfDay::now().for_report(),
            display_message: message,
        });
        change(&mut progress);
        // Finished work must not run again, even after a power cut.
        let write = if progress.is(TaskStatus::Dead) { disk::write_durably } else { disk::write };
        let saved = progress.clone();
        let save = move || create_private_dir(&dir).and_then(|()| write(&dir.join(PROGRESS_FILE), &saved));
        if !self.context.has_lost_directory()
            && let Err(error) = aside(save).await
        {
            tracing::error!(%error, "cannot write {}", self.dir().join(PROGRESS_FILE).display());
        }
        self.progress.send_modify(|tasks| tasks[self.at] = progress);
    }

    async fn finish(&self, kind: &str, message: String, failed: bool, is_fenced: bool) {
        self.record(kind, message, |progress| {
            (progress.report.state, progress.report.finish_time) =
                (TaskStatus::Dead, Some(TimeOfDay::now().for_report()));
            (progress.report.failed, progress.is_fenced) = (failed, is_fenced);
        })
        .await;
    }

    /// Says why the task stays open, unless that is the last thing that was said.
    async fn report_unverified(&self, reason: &io::Error) {
        let message = format!("Cannot verify that the task has ended: {reason}");
        if self.current().report.events.last().is_none_or(|last| last.display_message != message) {
            self.record(STOP_UNVERIFIED, message, |_| {}).await;
        }
    }

    /// Tries until it works: an error in looking says nothing about the task.
    async fn until_known<T, F: Future<Output = io::Result<T>>>(&self, look: impl Fn() -> F) -> T {
        loop {
            match look().await {
                Ok(known) => return known,
                Err(error) => self.report_unverified(&error).await,
            }
            sleep(LOOK_AGAIN).await;
        }
    }

    pub async fn run(mut self) {
        if self.current().is(TaskStatus::Dead) {
            return;
        }
        let adopt = || async { Process::adopt(&self.context.layout, self.alloc, &self.first_spec.name) };
        let mut adopted = self.until_known(adopt).await;
        loop {
            let process = match adopted.take() {
                Some(process) => process,
                None => match self.start().await {
                    Some(process) => process,
                    None => return,
                },
            };
            self.note_start(&process).await;
            let exit = self.watch(&process).await;
            self.settle(exit).await;
            // The last run's exit stays on disk, in case the disk was too full to record the end.
            if self.current().is(TaskStatus::Dead) {
                return;
            }
            if let Err(error) = process.clear() {
                let message = format!("cannot clear away the last run: {error}");
                return self.finish("Driver Failure", message, true, false).await;
            }
        }
    }

    /// Waits until the task may start, and starts it. `None` means that the task has ended instead.
    async fn start(&mut self) -> Option<Process> {
        if let Some(restart_at) = self.current().timers.restart_at {
            clock::timeout_at(restart_at, self.directive.wait_for(|directive| directive.is_stop())).await;
        }
        let directive = loop {
            let directive = *self.directive.wait_for(|directive| *directive != Directive::Hold).await.ok()?;
            if directive.is_stop() || !self.context.has_lost_identity() {
                break directive;
            }
            sleep(LOOK_AGAIN).await;
        };
        if let Directive::Stop { fenced_at, is_failure, .. } = directive {
            self.finish("Killed", "Stopped while it was not running".into(), is_failure, fenced_at.is_some())
                .await;
            return None;
        }
        let unresolved = Vec::from_iter(launch::unresolved_references(&self.context, &self.spec()));
        if !unresolved.is_empty() {
            let message = format!(
                "This node has no value for {}; the task gets the text as written",
                unresolved.join(", ")
            );
            self.record("Unresolved Reference", message, |_| {}).await;
        }
        let (context, alloc, orders) = (self.context.clone(), self.alloc, self.orders.borrow().clone());
        let (spec, dir) = (self.spec(), self.dir());
        let launched = aside(move || {
            Process::launch(
                &dir,
                &launch::prepare(&context, alloc, &orders, &spec)?,
                &context.config.env_denylist,
            )
        })
        .await;
        if let Err(error) = &launched {
            self.finish("Setup Failure", error.to_string(), true, false).await;
        }
        launched.ok()
    }

    async fn note_start(&self, process: &Process) {
        let Some(started) = self.until_known(|| process.started()).await else { return };
        let start_time = Some(started.at.for_report());
        let running_since = Some(process.running_since().unwrap_or_else(Uptime::now));
        let change = |progress: &mut Progress| {
            progress.report.state = TaskStatus::Running;
            progress.report.start_time = start_time;
            progress.running_since = running_since;
        };
        if self.current().report.start_time != start_time {
            self.record("Started", format!("Running as process {}", started.pid), change).await;
        } else if process.has_keeper().unwrap_or(false) {
            self.progress.send_modify(|tasks| change(&mut tasks[self.at]));
        }
    }

    /// Waits for the order to stop and for the shutdown delay. Returns how to stop the task.
    async fn stop_is_due(&self) -> Kill {
        let mut directive = self.directive.clone();
        if directive.wait_for(|directive| directive.is_stop()).await.is_err() {
            return std::future::pending().await;
        }
        tokio::select! {
            () = sleep(self.spec().shutdown_delay.get()) => {}
            _ = directive.wait_for(|directive| matches!(directive, Directive::Stop { is_prompt: true, .. })) => {}
        }
        let mut kill = kill_for(&self.spec());
        if let Directive::Stop { fenced_at: Some(at), .. } = *directive.borrow() {
            kill.timeout = lease::time_to_stop(at, Uptime::now(), kill.timeout);
        }
        if kill.timeout.is_zero() {
            kill.signal = "SIGKILL".into();
        }
        kill
    }

    /// Stops the task when that is due, and returns once all its processes are known to be gone.
    async fn watch(&self, process: &Process) -> Exit {
        let mut stop_is_due = pin!(self.stop_is_due());
        let mut look_at = Uptime::BOOT;
        let mut overdue_at: Option<Uptime> = None;
        loop {
            let ended = async move {
                clock::sleep_until(look_at).await;
                process.ended().await
            };
            tokio::select! {
                biased;
                outcome = ended => match outcome {
                    Ok(exit) => return exit,
                    Err(error) => {
                        // The task's main process has died with its keeper, so it must not count as healthy.
                        if matches!(process.has_keeper(), Ok(false)) {
                            self.progress.send_modify(|tasks| tasks[self.at].running_since = None);
                        }
                        self.report_unverified(&error).await;
                        look_at = Uptime::now() + LOOK_AGAIN;
                    }
                },
                kill = &mut stop_is_due, if overdue_at.is_none() => {
                    let message = format!("Sent {}; SIGKILL follows after {:?}", kill.signal, kill.timeout);
                    self.record("Killing", message, |_| {}).await;
                    process.stop(&kill);
                    overdue_at = Some(Uptime::now() + kill.timeout + KEEPER_GRACE);
                }
                () = clock::sleep_until(overdue_at.unwrap_or_default()), if overdue_at.is_some() => {
                    if let Err(error) = process.kill().await {
                        self.report_unverified(&error).await;
                    }
                    overdue_at = Some(Uptime::now() + KEEPER_GRACE);
                }
            }
        }
    }

    /// Decides what an exit means: the end of the task, or a restart.
    async fn settle(&self, Exit { ending, was_stopped, is_fenced, is_abandoned }: Exit) {
        let is_done = ending == Ending::Code(0) && self.orders.borrow().spec.runs_to_completion;
        let (directive, is_told_to_stop) = (*self.directive.borrow(), self.orders.borrow().stop);
        let how = if is_abandoned {
            format!("Stopped, since its directory or the node's identity was deleted: {ending}")
        } else {
            ending.to_string()
        };
        let (kind, message, failed, is_fenced) = match (directive, &ending) {
            _ if is_done && !was_stopped => ("Terminated", how, false, false),
            _ if is_fenced => ("Killed", format!("Out of contact with the server: {how}"), false, true),
            (Directive::Stop { fenced_at, is_failure, .. }, _) => {
                ("Killed", how, is_failure, fenced_at.is_some())
            }
            // The stop was asked for before the agent restarted.
            _ if was_stopped && is_told_to_stop => ("Killed", how, false, false),
            (_, Ending::NotStarted(_)) => ("Driver Failure", how, true, false),
            _ => return self.restart(&how).await,
        };
        self.finish(kind, message, failed, is_fenced).await;
    }

    /// Sets the time of the next start, unless the policy allows none.
    async fn restart(&self, how: &str) {
        self.record("Terminated", how.into(), |progress| progress.running_since = None).await;
        let (mut restarts, now) = (self.current().timers.restarts, Uptime::now());
        let Some(at) = restarts.after_exit(&self.spec().restart, now) else {
            return self
                .finish("Not Restarting", format!("{how}, with no restart attempt left"), true, false)
                .await;
        };
        self.record("Restarting", format!("{how}; it starts again in {:?}", at.since(now)), |progress| {
            (progress.report.state, progress.report.restarts) =
                (TaskStatus::Pending, progress.report.restarts + 1);
            (progress.timers.restarts, progress.timers.restart_at) = (restarts, Some(at));
        })
        .await;
    }
}
