//! The keeper: a process of its own that is a task's parent for one run.
//!
//! It collects the task's output and exit status, stops it when asked, and stops it unasked when
//! the node's lease runs out or the task's directory or identity is gone.
//! None of that needs the agent, which may be dead or frozen.

use std::{
    fmt, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::JoinHandle,
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{self, Pid, Resource, Rlimit, Signal, WaitOptions},
};
use serde::{Deserialize, Serialize};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use unmoor_state::model::{Labels, NodeId};

use super::{
    clock::{self, BOOT_ID, TimeOfDay, Uptime},
    disk, file_limit, identity,
    lease::{self, Hold},
    logs,
    mark::TaskMark,
    procfs,
};
use crate::wire::protocol::LogRule;

pub const SUBCOMMAND: &str = "keeper";
pub(super) const LOCK: &str = "lock";
pub(super) const LAUNCH: &str = "launch.json";
pub(super) const KILL: &str = "kill.json";
pub(super) const STARTED: &str = "started.json";
pub(super) const EXIT: &str = "exit.json";

/// The lease is read at least this often.
const LEASE_CHECK: Duration = Duration::from_millis(250);
const OWNER_CHECK: Duration = Duration::from_secs(1);
const WRITE_AGAIN: Duration = Duration::from_millis(250);
const KILL_AGAIN: Duration = Duration::from_millis(20);
/// A process outside the task may hold its output open, so the logs get only this long to end.
const LOG_FLUSH: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub command: PathBuf,
    pub args: Vec<String>,
    pub env: Labels,
    pub work_dir: PathBuf,
    /// The start of the log files' paths.
    pub logs: Option<(PathBuf, LogRule)>,
    pub kill: Kill,
    pub self_fence: Option<SelfFence>,
    /// Missing if release 0.2.0 wrote the file.
    #[serde(default)]
    pub owner: Option<Owner>,
    /// The task's soft limit on open files.
    #[serde(default)]
    pub open_files: Option<u64>,
}

/// What must stay in place for the task to go on.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub node: NodeId,
    pub identity: PathBuf,
    pub task_dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub struct SelfFence {
    pub lease: PathBuf,
    pub after: Duration,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Kill {
    pub signal: String,
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub struct Started {
    pub keeper: i32,
    /// Also the number of the task's process group.
    pub pid: i32,
    pub boot_id: String,
    pub at: TimeOfDay,
    /// Missing if a keeper of release 0.2.0 wrote the file.
    #[serde(default)]
    pub uptime: Option<Uptime>,
}

#[derive(Serialize, Deserialize)]
pub struct Exit {
    pub ending: Ending,
    pub was_stopped: bool,
    pub is_fenced: bool,
    /// It was stopped because its directory or its node's identity was gone.
    #[serde(default)]
    pub is_abandoned: bool,
}

impl Exit {
    pub fn of(ending: Ending) -> Self {
        Self { ending, was_stopped: false, is_fenced: false, is_abandoned: false }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Ending {
    Code(i32),
    Signal(i32),
    NotStarted(String),
    /// The keeper was killed, or the machine restarted.
    Vanished,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "Exit code {code}"),
            Self::Signal(signal) => write!(f, "Ended by signal {signal}"),
            Self::NotStarted(cause) => f.write_str(cause),
            Self::Vanished => f.write_str("Gone with no exit status, as after a restart of the machine"),
        }
    }
}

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
fn spawn(launch: &Launch) -> io::Result<Child> {
    let output = || if launch.logs.is_some() { Stdio::piped() } else { Stdio::null() };
    let mut command = Command::new(&launch.command);
    command.args(&launch.args).envs(&launch.env).current_dir(&launch.work_dir).process_group(0);
    command.stdin(Stdio::null()).stdout(output()).stderr(output());
    let mark = Rlimit {
        current: TaskMark::in_env(&launch.env).map(|mark| mark.number()),
        ..process::getrlimit(Resource::Locks)
    };
    let prepare = move || {
        // This fails under a hard limit. The task is then known by its environment alone.
        let _ = process::setrlimit(Resource::Locks, mark);
        Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
    };
    // SAFETY: the closure makes two system calls, which neither allocate nor take a lock.
    unsafe { command.pre_exec(prepare) };
    command.spawn()
}

/// Runs the task that `dir` describes, and leaves its exit there.
pub async fn run(dir: &Path) -> io::Result<()> {
    let not_from_agent = || io::Error::other("only the agent starts a keeper");
    let launch: Launch = disk::try_read(&dir.join(LAUNCH))?.ok_or_else(not_from_agent)?;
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
        hold: launch
            .self_fence
            .as_ref()
            .map(|fence| Hold::new(lease::read(&fence.lease, owner.node), fence.after)),
        stop: signal(SignalKind::terminate())?,
        children: signal(SignalKind::child())?,
        ending: None,
    };
    // A signal that is handled here is back at its default in the task, even if the agent ignored it.
    for which in [Signal::INT, Signal::QUIT, Signal::HUP, Signal::XFSZ] {
        drop(signal(SignalKind::from_raw(which.as_raw()))?);
    }
    let exit = if keeper.lapsed_at().is_some() {
        Exit { is_fenced: true, ..Exit::of(Ending::NotStarted("It was not started".into())) }
    } else {
        match spawn(&launch) {
            Ok(child) => keeper.keep(child).await,
            Err(error) => Exit::of(Ending::NotStarted(format!(
                "Cannot run {} in {}: {error}",
                launch.command.display(),
                launch.work_dir.display()
            ))),
        }
    };
    keeper.leave_exit(&exit).await;
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
enum StopCause {
    Asked,
    LeaseLapsed(Uptime),
    Abandoned,
}

struct Keeper<'a> {
    dir: &'a Path,
    launch: &'a Launch,
    owner: &'a Owner,
    hold: Option<Hold>,
    stop: tokio::signal::unix::Signal,
    children: tokio::signal::unix::Signal,
    ending: Option<Ending>,
}

impl Keeper<'_> {
    /// Reads the lease. Returns when it ran out, if it has.
    fn lapsed_at(&mut self) -> Option<Uptime> {
        let fence = self.launch.self_fence.as_ref()?;
        let hold = self.hold.as_mut()?;
        let now = Uptime::now();
        hold.extend(lease::read(&fence.lease, self.owner.node), fence.after);
        (hold.ends_at() <= now).then_some(hold.ends_at())
    }

    /// The lock is this process's standard input. Without it in place, no agent can find the task.
    fn has_lost_state_dir(&self) -> bool {
        disk::is_replaced(&self.dir.join(LOCK), io::stdin())
    }

    fn is_abandoned(&self) -> bool {
        self.has_lost_state_dir()
            || identity::is_gone(&self.owner.identity, self.owner.node)
            || matches!(self.owner.task_dir.try_exists(), Ok(false))
    }

    /// Returns once every descendant is gone.
    async fn keep(&mut self, mut child: Child) -> Exit {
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
            return Exit::of(Ending::NotStarted(format!("Cannot record the start: {error}")));
        }
        let pumps = match &self.launch.logs {
            Some((start, rule)) => logs::collect(&mut child, start, *rule),
            None => Vec::new(),
        };

        let cause = self.watch(task).await;
        if let Some(cause) = cause {
            self.stop_task(task, cause).await;
        }
        self.kill_descendants(task).await;
        let flushed = async {
            while !pumps.iter().all(JoinHandle::is_finished) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        clock::timeout_at(Uptime::now() + LOG_FLUSH, flushed).await;
        Exit {
            ending: self.ending.take().unwrap_or(Ending::Vanished),
            was_stopped: cause.is_some(),
            is_fenced: matches!(cause, Some(StopCause::LeaseLapsed(_))),
            is_abandoned: cause == Some(StopCause::Abandoned),
        }
    }

    /// Waits until the task has to be stopped. `None` means that it has exited by itself.
    async fn watch(&mut self, task: Pid) -> Option<StopCause> {
        let interval =
            self.launch.self_fence.as_ref().map_or(OWNER_CHECK, |fence| LEASE_CHECK.min(fence.after / 3));
        let mut is_asked = false;
        while self.reap(task) && self.ending.is_none() {
            // The lease goes first, since a lapse may leave no time for a graceful stop.
            if let Some(at) = self.lapsed_at() {
                return Some(StopCause::LeaseLapsed(at));
            }
            if is_asked {
                return Some(StopCause::Asked);
            }
            if self.is_abandoned() {
                return Some(StopCause::Abandoned);
            }
            let next_check = Uptime::now() + interval;
            let wake_at = self.hold.map_or(next_check, |hold| hold.ends_at().min(next_check));
            tokio::select! {
                _ = self.stop.recv() => is_asked = true,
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
            StopCause::LeaseLapsed(at) => lease::time_to_stop(at, now, kill.timeout),
            StopCause::Asked | StopCause::Abandoned => kill.timeout,
        };
        if !timeout.is_zero() {
            let _ = process::kill_process_group(task, signal_named(&kill.signal));
        }
        let deadline = now + timeout;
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
            let _ = tokio::time::timeout(KILL_AGAIN, self.children.recv()).await;
        }
    }

    /// Without its exit on disk, a task that has finished would run again. So this waits for a full disk.
    async fn leave_exit(&mut self, exit: &Exit) {
        while !self.has_lost_state_dir() && disk::write(&self.dir.join(EXIT), exit).is_err() {
            if exit.was_stopped || matches!(exit.ending, Ending::NotStarted(_)) {
                return;
            }
            if tokio::time::timeout(WRITE_AGAIN, self.stop.recv()).await.is_ok() {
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
                        .map(Ending::Code)
                        .or(status.terminating_signal().map(Ending::Signal));
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }
}
