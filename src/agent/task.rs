//! Runs one task: starts it or takes it back, restarts it by its policy, and stops it.

use std::{path::PathBuf, sync::Arc};

use tokio::sync::watch;
use unmoor_state::{AllocId, limits};

use super::{
    Context,
    alloc::Orders,
    aside,
    clock::{self, TimeOfDay, Uptime, sleep},
    disk,
    keeper::{Ending, Exit},
    launch::{self, kill_for},
    process::Process,
    rules::Progress,
};
use crate::{
    files::create_private_dir,
    protocol::{EventReport, TaskSpec, TaskStatus},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Directive {
    /// Start nothing, but leave a running process be.
    Hold,
    Run,
    /// A prompt stop skips the shutdown delay.
    Stop {
        is_prompt: bool,
        is_fenced: bool,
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

impl TaskRunner {
    /// What was known of a task when the agent last ran, less what is no longer sure.
    pub fn saved(context: &Context, alloc: AllocId, task: &str) -> Progress {
        let dir = context.layout.task_state(alloc, task);
        let mut progress: Progress = disk::read(&dir.join(PROGRESS_FILE)).unwrap_or_default();
        if progress.is(TaskStatus::Running) && !Process::adopt(&dir).is_some_and(|process| process.is_alive())
        {
            progress.report.state = TaskStatus::Pending;
        }
        progress.resume_timers();
        let started = disk::read::<super::keeper::Started>(&dir.join(super::keeper::STARTED));
        progress.running_since =
            started.map(|started| started.uptime.unwrap_or(started.at.estimate_uptime()));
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
        if let Err(error) = aside(save).await {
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

    pub async fn run(mut self) {
        while !self.current().is(TaskStatus::Dead) {
            let process = match Process::adopt(&self.dir()) {
                Some(process) => process,
                None => match self.start().await {
                    Some(process) => process,
                    None => return,
                },
            };
            let exit = self.watch(&process).await;
            self.settle(exit).await;
            if let Err(error) = process.clear() {
                self.finish(
                    "Driver Failure",
                    format!("cannot clear away the last run: {error}"),
                    true,
                    false,
                )
                .await;
            }
        }
    }

    /// Waits until the task may start, and starts it. `None` means that the task has ended instead.
    async fn start(&mut self) -> Option<Process> {
        if let Some(restart_at) = self.current().timers.restart_at {
            clock::timeout_at(restart_at, self.directive.wait_for(|directive| directive.is_stop())).await;
        }
        let directive = *self.directive.wait_for(|directive| *directive != Directive::Hold).await.ok()?;
        if let Directive::Stop { is_fenced, is_failure, .. } = directive {
            self.finish("Killed", "Stopped while it was not running".into(), is_failure, is_fenced).await;
            return None;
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

    async fn watch(&self, process: &Process) -> Exit {
        if let Some(started) = process
            .started()
            .await
            .filter(|started| self.current().report.start_time != Some(started.at.for_report()))
        {
            self.record("Started", format!("Running as process {}", started.pid), |progress| {
                (progress.report.state, progress.report.start_time) =
                    (TaskStatus::Running, Some(started.at.for_report()));
                progress.running_since = Some(started.uptime.unwrap_or_else(Uptime::now));
            })
            .await;
        }
        let mut directive = self.directive.clone();
        let stop_is_due = async {
            directive.wait_for(|directive| directive.is_stop()).await.ok()?;
            tokio::select! {
                () = sleep(self.spec().shutdown_delay.get()) => {}
                _ = directive.wait_for(|directive| matches!(directive, Directive::Stop { is_prompt: true, .. })) => {}
            }
            Some(())
        };
        tokio::select! { biased; exit = process.ended() => return exit, Some(()) = stop_is_due => {} }
        let kill = kill_for(&self.spec());
        self.record(
            "Killing",
            format!("Sent {}; SIGKILL follows after {:?}", kill.signal, kill.timeout),
            |_| {},
        )
        .await;
        process.stop(&kill).await;
        process.ended().await
    }

    /// Decides what an exit means: the end of the task, or a restart.
    async fn settle(&self, Exit { ending, was_stopped, is_fenced }: Exit) {
        let is_done = ending == Ending::Code(0) && self.orders.borrow().spec.runs_to_completion;
        let (directive, is_told_to_stop) = (*self.directive.borrow(), self.orders.borrow().stop);
        let how = ending.to_string();
        let (kind, message, failed, is_fenced) = match (directive, &ending) {
            _ if is_done && !was_stopped => ("Terminated", how, false, false),
            _ if is_fenced => ("Killed", format!("Out of contact with the server: {how}"), false, true),
            (Directive::Stop { is_fenced, is_failure, .. }, _) => ("Killed", how, is_failure, is_fenced),
            // The stop was asked for before the agent restarted.
            _ if was_stopped && is_told_to_stop => ("Killed", how, false, false),
            (_, Ending::NotStarted(_)) => ("Driver Failure", how, true, false),
            _ => return self.restart(&how).await,
        };
        self.finish(kind, message, failed, is_fenced).await;
    }

    /// Sets the time of the next start, unless the policy allows none.
    async fn restart(&self, how: &str) {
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
