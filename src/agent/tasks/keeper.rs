//! The keeper: a process of its own that is a task's parent for one run.
//!
//! It collects the task's output and exit status, stops it when asked, and stops it unasked when
//! the node's lease expires or the task's directory or identity is gone.
//! None of that needs the agent, which may be dead or frozen.

use std::{
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    thread::JoinHandle,
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{self, Pid, Resource, Rlimit, Signal, WaitOptions},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};

use super::{
    keeper_files::{EXIT, Exit, ExitStatus, KILL, LAUNCH, LOCK, LaunchSpec, Owner, STARTED, Started},
    logs,
    task_marker::TaskMarker,
};
use crate::agent::{
    local_state::identity,
    os::{
        clock::{self, BOOT_ID, TimeOfDay, Uptime},
        disk, file_limit, procfs,
    },
    session::lease::{self, LeaseDeadline},
};

pub const SUBCOMMAND: &str = "keeper";

/// The lease is read at least this often.
const LEASE_CHECK: Duration = Duration::from_millis(250);
const OWNER_CHECK: Duration = Duration::from_secs(1);
const WRITE_RETRY: Duration = Duration::from_millis(250);
const KILL_RETRY: Duration = Duration::from_millis(20);
/// A process outside the task may hold its output open, so the logs get only this long to end.
const LOG_FLUSH: Duration = Duration::from_secs(2);

fn signal_named(name: &str) -> Signal {
    match name {
        "SIGTERM" => Signal::TERM,
        "SIGHUP" => Signal::HUP,
        "SIGQUIT" => Signal::QUIT,
        "SIGKILL" => Signal::KILL,
        "SIGUSR1" => Signal::USR1,
        "SIGUSR2" => Signal::USR2,
        "SIGABRT" => Signal::ABORT,
        "SIGWINCH" => Signal::WINCH,
        _ => Signal::INT,
    }
}

#[allow(unsafe_code, reason = "only `pre_exec` can tie the child's life to the keeper's, and mark it")]
fn spawn(launch: &LaunchSpec) -> io::Result<Child> {
    let output = || if launch.logs.is_some() { Stdio::piped() } else { Stdio::null() };
    let mut command = Command::new(&launch.command);
    command.args(&launch.args).envs(&launch.env).current_dir(&launch.work_dir).process_group(0);
    command.stdin(Stdio::null()).stdout(output()).stderr(output());
    let marker = Rlimit {
        current: TaskMarker::in_env(&launch.env).map(|marker| marker.number()),
        ..process::getrlimit(Resource::Locks)
    };
    let prepare = move || {
        // This fails under a hard limit. The task is then known by its environment alone.
        let _ = process::setrlimit(Resource::Locks, marker);
        Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes two system calls, which neither allocate nor take a lock.
    unsafe { command.pre_exec(prepare) };
    command.spawn()
}

/// Runs the task that `dir` describes, and leaves its exit there.
pub async fn run(dir: &Path) -> io::Result<()> {
    let not_from_agent = || io::Error::other("only the agent starts a keeper");
    let launch: LaunchSpec = disk::try_read(&dir.join(LAUNCH))?.ok_or_else(not_from_agent)?;
    let owner = launch.owner.as_ref().ok_or_else(not_from_agent)?;
    // Signals for the agent's terminal or group are not for the task, and its orphans become ours.
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    if let Some(limit) = launch.open_files {
        file_limit::restore(limit);
    }
    let mut keeper = Keeper {
        dir,
        launch: &launch,
        owner,
        lease_deadline: launch
            .self_fence
            .as_ref()
            .map(|fence| LeaseDeadline::new(lease::read(&fence.lease, owner.node), fence.after)),
        stop: signal(SignalKind::terminate())?,
        children: signal(SignalKind::child())?,
        ending: None,
    };
    // A signal that is handled here is back at its default in the task, even if the agent ignored it.
    for which in [Signal::INT, Signal::QUIT, Signal::HUP, Signal::XFSZ] {
        drop(signal(SignalKind::from_raw(which.as_raw()))?);
    }
    let exit = if keeper.expired_at().is_some() {
        Exit { is_fenced: true, ..Exit::of(ExitStatus::NotStarted("It was not started".into())) }
    } else {
        match spawn(&launch) {
            Ok(child) => keeper.supervise(child).await,
            Err(error) => Exit::of(ExitStatus::NotStarted(format!(
                "Cannot run {} in {}: {error}",
                launch.command.display(),
                launch.work_dir.display()
            ))),
        }
    };
    keeper.write_exit(&exit).await;
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum StopCause {
    Requested,
    LeaseExpired(Uptime),
    Abandoned,
}

struct Keeper<'a> {
    dir: &'a Path,
    launch: &'a LaunchSpec,
    owner: &'a Owner,
    lease_deadline: Option<LeaseDeadline>,
    stop: tokio::signal::unix::Signal,
    children: tokio::signal::unix::Signal,
    ending: Option<ExitStatus>,
}

impl Keeper<'_> {
    /// Reads the lease. Returns when it expired, if it has.
    fn expired_at(&mut self) -> Option<Uptime> {
        let fence = self.launch.self_fence.as_ref()?;
        let lease_deadline = self.lease_deadline.as_mut()?;
        let now = Uptime::now();
        lease_deadline.extend(lease::read(&fence.lease, self.owner.node), fence.after);
        (lease_deadline.expires_at() <= now).then_some(lease_deadline.expires_at())
    }

    /// The lock is this process's standard input. Without it in place, no agent can find the task.
    fn has_lost_state_dir(&self) -> bool {
        disk::is_replaced(&self.dir.join(LOCK), io::stdin())
    }

    fn is_abandoned(&self) -> bool {
        if self.has_lost_state_dir() {
            return true;
        }
        if identity::is_gone(&self.owner.identity, self.owner.node) {
            return true;
        }
        matches!(self.owner.task_dir.try_exists(), Ok(false))
    }

    /// Returns once every descendant is gone.
    async fn supervise(&mut self, mut child: Child) -> Exit {
        let task = Pid::from_child(&child);
        let started = Started {
            keeper: process::getpid().as_raw_nonzero().get(),
            pid: task.as_raw_nonzero().get(),
            boot_id: BOOT_ID.clone(),
            at: TimeOfDay::now(),
            uptime: Some(Uptime::now()),
        };
        if let Err(error) = disk::write(&self.dir.join(STARTED), &started) {
            self.kill_descendants(task).await;
            return Exit::of(ExitStatus::NotStarted(format!("Cannot record the start: {error}")));
        }
        let collectors = match &self.launch.logs {
            Some((start, rule)) => logs::collect(&mut child, start, *rule),
            None => Vec::new(),
        };

        let cause = self.wait_for_stop_cause(task).await;
        if let Some(cause) = cause {
            self.stop_task(task, cause).await;
        }
        self.kill_descendants(task).await;
        let flushed = async {
            while !collectors.iter().all(JoinHandle::is_finished) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        clock::timeout_at(Uptime::now() + LOG_FLUSH, flushed).await;
        Exit {
            ending: self.ending.take().unwrap_or(ExitStatus::Vanished),
            was_stopped: cause.is_some(),
            is_fenced: matches!(cause, Some(StopCause::LeaseExpired(_))),
            is_abandoned: cause == Some(StopCause::Abandoned),
        }
    }

    /// Waits until the task has to be stopped. `None` means that it has exited by itself.
    async fn wait_for_stop_cause(&mut self, task: Pid) -> Option<StopCause> {
        let interval =
            self.launch.self_fence.as_ref().map_or(OWNER_CHECK, |fence| LEASE_CHECK.min(fence.after / 3));
        let mut is_stop_requested = false;
        while self.reap(task) && self.ending.is_none() {
            // The lease goes first, since an expiry may leave no time for a graceful stop.
            if let Some(at) = self.expired_at() {
                return Some(StopCause::LeaseExpired(at));
            }
            if is_stop_requested {
                return Some(StopCause::Requested);
            }
            if self.is_abandoned() {
                return Some(StopCause::Abandoned);
            }
            let next_check = Uptime::now() + interval;
            let wake_at = self
                .lease_deadline
                .map_or(next_check, |lease_deadline| lease_deadline.expires_at().min(next_check));
            tokio::select! {
                _ = self.stop.recv() => is_stop_requested = true,
                _ = self.children.recv() => {}
                () = clock::sleep_exactly_until(wake_at) => {}
            }
        }
        None
    }

    /// Signals the task's whole group, and waits for all of it to end or for the timeout.
    async fn stop_task(&mut self, task: Pid, cause: StopCause) {
        let kill = disk::read(&self.dir.join(KILL)).unwrap_or_else(|| self.launch.kill.clone());
        let now = Uptime::now();
        let timeout = match cause {
            StopCause::LeaseExpired(at) => lease::remaining_kill_timeout(at, now, kill.timeout),
            StopCause::Requested | StopCause::Abandoned => kill.timeout,
        };
        if !timeout.is_zero() {
            let _ = process::kill_process_group(task, signal_named(&kill.signal));
        }
        let deadline = now + timeout;
        // The test succeeds for as long as the group has a member.
        while self.reap(task) && process::test_kill_process_group(task).is_ok() {
            if deadline <= Uptime::now() {
                let _ = process::kill_process_group(task, Signal::KILL);
                return;
            }
            let wake_at = deadline.min(Uptime::now() + LEASE_CHECK);
            tokio::select! {
                _ = self.children.recv() => {}
                () = clock::sleep_exactly_until(wake_at) => {}
            }
        }
    }

    /// Whatever is left becomes our child once its parent is gone, even if it left the group.
    async fn kill_descendants(&mut self, task: Pid) {
        let keeper = process::getpid().as_raw_nonzero().get();
        while self.reap(task) {
            // The kernel says when no child is left, so a scan that fails is only tried again.
            let all = procfs::list().unwrap_or_default();
            let children = all.iter().copied().filter(|process| process.parent == keeper).collect();
            for descendant in procfs::with_descendants(children, &all) {
                descendant.signal(Signal::KILL);
            }
            let _ = tokio::time::timeout(KILL_RETRY, self.children.recv()).await;
        }
    }

    /// Without its exit on disk, a task that has finished would run again. So this waits for a full disk.
    async fn write_exit(&mut self, exit: &Exit) {
        while !self.has_lost_state_dir() && disk::write(&self.dir.join(EXIT), exit).is_err() {
            if exit.was_stopped || matches!(exit.ending, ExitStatus::NotStarted(_)) {
                return;
            }
            if tokio::time::timeout(WRITE_RETRY, self.stop.recv()).await.is_ok() {
                return;
            }
        }
    }

    /// Collects the children that have ended. Returns whether any are left.
    fn reap(&mut self, task: Pid) -> bool {
        loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == task => {
                    self.ending = status
                        .exit_status()
                        .map(ExitStatus::Code)
                        .or(status.terminating_signal().map(ExitStatus::Signal));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }
}
