//! Runs one task: starts or adopts its process, restarts it by its policy, and stops it.

use std::{io, path::PathBuf, pin::pin, sync::Arc, time::Duration};

use tokio::sync::watch;
use unmoor_state::model::{AllocId, limits};

use super::{
    keeper_files::{Exit, ExitStatus, KillPolicy},
    launch::{self, kill_policy},
    process::Process,
    task_state::{TaskState, event_now},
};
use crate::{
    agent::{
        context::Context,
        local_state::desired::DesiredAlloc,
        os::{
            blocking::run_blocking,
            clock::{self, TimeOfDay, Uptime, sleep},
            disk,
        },
        session::lease,
    },
    config::files::create_private_dir,
    wire::protocol::{TaskSpec, TaskStatus},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Directive {
    /// Start nothing, but leave a running process alone.
    Wait,
    Run,
    Stop {
        /// The task's `shutdown_delay` does not apply.
        skips_delay: bool,
        /// When the lease expired, if that is the cause.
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

#[derive(Clone, Copy)]
struct Outcome {
    failed: bool,
    is_fenced: bool,
}

impl Outcome {
    const COMPLETE: Self = Self { failed: false, is_fenced: false };
    const FAILED: Self = Self { failed: true, is_fenced: false };
    const FENCED: Self = Self { failed: false, is_fenced: true };
}

pub struct TaskRunner {
    pub context: Arc<Context>,
    pub alloc: AllocId,
    /// This task's index in `task_states`.
    pub index: usize,
    pub first_spec: TaskSpec,
    pub desired: watch::Receiver<DesiredAlloc>,
    pub directive: watch::Receiver<Directive>,
    pub task_states: watch::Sender<Vec<TaskState>>,
}

const PROGRESS_FILE: &str = "progress.json";
/// The type of the event that says why an end cannot be reported yet.
pub const STOP_UNVERIFIED: &str = "Stop Unverified";
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long a keeper gets, beyond the kill timeout, before the agent kills the task itself.
const KEEPER_GRACE: Duration = Duration::from_secs(3);

impl TaskRunner {
    /// What was known of a task when the agent last ran, less what is no longer sure.
    pub fn saved(context: &Context, alloc: AllocId, task: &str) -> TaskState {
        let dir = context.layout.task_state_dir(alloc, task);
        let mut state: TaskState = disk::read(&dir.join(PROGRESS_FILE)).unwrap_or_default();
        state.resume_timers();
        if state.is(TaskStatus::Running) {
            match Process::adopt(&context.layout, alloc, task) {
                Ok(Some(process)) if process.has_keeper().unwrap_or(false) => {
                    state.running_since = process.running_since();
                }
                // Pending is not an end. The task's runner looks again.
                _ => state.report.state = TaskStatus::Pending,
            }
        }
        state
    }

    fn dir(&self) -> PathBuf {
        self.context.layout.task_state_dir(self.alloc, &self.first_spec.name)
    }

    /// The restart policy and the way to stop can change while the task runs.
    fn spec(&self) -> TaskSpec {
        let desired = self.desired.borrow();
        desired
            .spec
            .tasks
            .iter()
            .find(|task| task.name == self.first_spec.name)
            .unwrap_or(&self.first_spec)
            .clone()
    }

    fn current(&self) -> TaskState {
        self.task_states.borrow()[self.index].clone()
    }

    /// Adds an event with the change that it stands for, and saves both before they are reported.
    async fn record(&self, kind: &str, message: String, change: impl FnOnce(&mut TaskState)) {
        tracing::info!(
            alloc = self.alloc.short(),
            job = self.desired.borrow().job_id,
            task = self.first_spec.name,
            "{kind}: {message}"
        );
        let mut state = self.current();
        let dir = self.dir();
        let events = &mut state.report.events;
        events.drain(..events.len().saturating_sub(limits::EVENTS - 1));
        events.push(event_now(kind, message));
        change(&mut state);
        // Finished work must not run again, even after a power cut.
        let write = if state.is(TaskStatus::Dead) { disk::write_durably } else { disk::write };
        let saved = state.clone();
        let save = move || create_private_dir(&dir).and_then(|()| write(&dir.join(PROGRESS_FILE), &saved));
        if !self.context.has_lost_directory()
            && let Err(error) = run_blocking(save).await
        {
            tracing::error!(%error, "cannot write {}", self.dir().join(PROGRESS_FILE).display());
        }
        self.task_states.send_modify(|tasks| tasks[self.index] = state);
    }

    async fn finish(&self, kind: &str, message: String, outcome: Outcome) {
        self.record(kind, message, |state| {
            state.report.state = TaskStatus::Dead;
            state.report.finish_time = Some(TimeOfDay::now().for_report());
            state.report.failed = outcome.failed;
            state.is_fenced = outcome.is_fenced;
        })
        .await;
    }

    /// Records why the task's end cannot be reported yet, unless the last event says so already.
    async fn report_unverified(&self, reason: &io::Error) {
        let message = format!("Cannot verify that the task has ended: {reason}");
        if self.current().report.events.last().is_none_or(|last| last.display_message != message) {
            self.record(STOP_UNVERIFIED, message, |_| {}).await;
        }
    }

    /// A failure to inspect the task says nothing about whether it runs, so there is no limit on retries.
    async fn retry_until_ok<T, F: Future<Output = io::Result<T>>>(&self, attempt: impl Fn() -> F) -> T {
        loop {
            match attempt().await {
                Ok(known) => return known,
                Err(error) => self.report_unverified(&error).await,
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn run(mut self) {
        if self.current().is(TaskStatus::Dead) {
            return;
        }
        let adopt = || async { Process::adopt(&self.context.layout, self.alloc, &self.first_spec.name) };
        let mut adopted = self.retry_until_ok(adopt).await;
        loop {
            let process = match adopted.take() {
                Some(process) => process,
                None => match self.start().await {
                    Some(process) => process,
                    None => return,
                },
            };
            self.record_start(&process).await;
            let exit = self.watch(&process).await;
            self.handle_exit(exit).await;
            // The last run's exit stays on disk, in case the disk was too full to record the end.
            if self.current().is(TaskStatus::Dead) {
                return;
            }
            if let Err(error) = process.clear() {
                let message = format!("cannot remove the files of the last run: {error}");
                return self.finish("Driver Failure", message, Outcome::FAILED).await;
            }
        }
    }

    /// Waits until the task may start, and starts it. `None` means that the task has ended instead.
    async fn start(&mut self) -> Option<Process> {
        if let Some(restart_at) = self.current().timers.restart_at {
            clock::timeout_at(restart_at, self.directive.wait_for(|directive| directive.is_stop())).await;
        }
        let directive = loop {
            let directive = *self.directive.wait_for(|directive| *directive != Directive::Wait).await.ok()?;
            if directive.is_stop() || !self.context.has_lost_identity() {
                break directive;
            }
            sleep(RETRY_INTERVAL).await;
        };
        if let Directive::Stop { fenced_at, is_failure, .. } = directive {
            let outcome = Outcome { failed: is_failure, is_fenced: fenced_at.is_some() };
            self.finish("Killed", "Stopped while it was not running".into(), outcome).await;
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
        let context = self.context.clone();
        let alloc = self.alloc;
        let desired = self.desired.borrow().clone();
        let spec = self.spec();
        let dir = self.dir();
        let launched = run_blocking(move || {
            let launch = launch::prepare(&context, alloc, &desired, &spec)?;
            Process::launch(&dir, &launch, &context.config.env_denylist)
        })
        .await;
        if let Err(error) = &launched {
            self.finish("Setup Failure", error.to_string(), Outcome::FAILED).await;
        }
        launched.ok()
    }

    async fn record_start(&self, process: &Process) {
        let Some(started) = self.retry_until_ok(|| process.started()).await else { return };
        let start_time = Some(started.at.for_report());
        let running_since = Some(process.running_since().unwrap_or_else(Uptime::now));
        let change = |state: &mut TaskState| {
            state.report.state = TaskStatus::Running;
            state.report.start_time = start_time;
            state.running_since = running_since;
        };
        if self.current().report.start_time != start_time {
            self.record("Started", format!("Running as process {}", started.pid), change).await;
        } else if process.has_keeper().unwrap_or(false) {
            self.task_states.send_modify(|tasks| change(&mut tasks[self.index]));
        }
    }

    /// Waits for the stop directive and for the shutdown delay. Returns how to stop the task.
    async fn stop_is_due(&self) -> KillPolicy {
        let mut directive = self.directive.clone();
        if directive.wait_for(|directive| directive.is_stop()).await.is_err() {
            return std::future::pending().await;
        }
        tokio::select! {
            () = sleep(self.spec().shutdown_delay.get()) => {}
            _ = directive.wait_for(|directive| matches!(directive, Directive::Stop { skips_delay: true, .. })) => {}
        }
        let mut kill = kill_policy(&self.spec());
        if let Directive::Stop { fenced_at: Some(at), .. } = *directive.borrow() {
            kill.timeout = lease::remaining_kill_timeout(at, Uptime::now(), kill.timeout);
        }
        if kill.timeout.is_zero() {
            kill.signal = "SIGKILL".into();
        }
        kill
    }

    /// Stops the task when that is due, and returns once all its processes are known to be gone.
    async fn watch(&self, process: &Process) -> Exit {
        let mut stop_is_due = pin!(self.stop_is_due());
        let mut check_at = Uptime::BOOT;
        let mut overdue_at: Option<Uptime> = None;
        loop {
            let ended = async move {
                clock::sleep_until(check_at).await;
                process.ended().await
            };
            tokio::select! {
                biased;
                outcome = ended => match outcome {
                    Ok(exit) => return exit,
                    Err(error) => {
                        // The task's main process has died with its keeper, so it must not count as healthy.
                        if matches!(process.has_keeper(), Ok(false)) {
                            self.task_states.send_modify(|tasks| tasks[self.index].running_since = None);
                        }
                        self.report_unverified(&error).await;
                        check_at = Uptime::now() + RETRY_INTERVAL;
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
    async fn handle_exit(&self, exit: Exit) {
        let cause = if exit.is_abandoned {
            format!("Stopped, since its directory or the node's identity was deleted: {}", exit.ending)
        } else {
            exit.ending.to_string()
        };
        let has_succeeded = exit.ending == ExitStatus::Code(0) && !exit.was_stopped;
        if has_succeeded && self.desired.borrow().spec.runs_to_completion {
            return self.finish("Terminated", cause, Outcome::COMPLETE).await;
        }
        if exit.is_fenced {
            let message = format!("Out of contact with the server: {cause}");
            return self.finish("Killed", message, Outcome::FENCED).await;
        }
        let directive = *self.directive.borrow();
        if let Directive::Stop { fenced_at, is_failure, .. } = directive {
            let outcome = Outcome { failed: is_failure, is_fenced: fenced_at.is_some() };
            return self.finish("Killed", cause, outcome).await;
        }
        // The stop was asked for before the agent restarted.
        if exit.was_stopped && self.desired.borrow().stop {
            return self.finish("Killed", cause, Outcome::COMPLETE).await;
        }
        if matches!(exit.ending, ExitStatus::NotStarted(_)) {
            return self.finish("Driver Failure", cause, Outcome::FAILED).await;
        }
        self.restart(&cause).await;
    }

    /// Sets the time of the next start, unless the policy allows none.
    async fn restart(&self, cause: &str) {
        self.record("Terminated", cause.into(), |state| state.running_since = None).await;
        let mut restarts = self.current().timers.restarts;
        let now = Uptime::now();
        let Some(at) = restarts.after_exit(&self.spec().restart, now) else {
            let message = format!("{cause}, with no restart attempt left");
            return self.finish("Not Restarting", message, Outcome::FAILED).await;
        };
        self.record("Restarting", format!("{cause}; it starts again in {:?}", at.since(now)), |state| {
            state.report.state = TaskStatus::Pending;
            state.report.restarts += 1;
            state.timers.restarts = restarts;
            state.timers.restart_at = Some(at);
        })
        .await;
    }
}
