//! The keeper: a process of its own that is a task's parent for one run.
//!
//! It collects the task's output and exit status, stops it when asked, and stops it unasked when
//! the node's lease runs out. None of that needs the agent, which may be dead or frozen.

use std::{
    fmt, fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::JoinHandle,
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{self, Pid, Signal, WaitOptions},
};
use serde::{Deserialize, Serialize};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::sleep,
};
use unmoor_state::Labels;

use super::{
    clock::{self, BOOT_ID, TimeOfDay, Uptime},
    disk, lease, logs,
};
use crate::protocol::LogRule;

pub const SUBCOMMAND: &str = "keeper";
pub(super) const LAUNCH: &str = "launch.json";
pub(super) const KILL: &str = "kill.json";
pub(super) const STARTED: &str = "started.json";
pub(super) const EXIT: &str = "exit.json";

/// Timers stand still during a suspend, so the lease is read at least this often.
const LEASE_CHECK: Duration = Duration::from_millis(250);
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

pub(super) struct Listed {
    pub pid: Pid,
    parent: i32,
    pub group: i32,
}

pub(super) fn processes() -> impl Iterator<Item = Listed> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(entry.path().join("stat")).ok()?;
        // After the name, which may hold anything, come the state, the parent and the group.
        let stat = String::from_utf8_lossy(&stat);
        let mut numbers = stat.rsplit_once(')')?.1.split_whitespace().skip(1).map(str::parse);
        Some(Listed { pid, parent: numbers.next()?.ok()?, group: numbers.next()?.ok()? })
    })
}

impl SelfFence {
    fn left(&self) -> Duration {
        lease::left(lease::read(&self.lease), self.after)
    }
}

#[allow(unsafe_code, reason = "only `pre_exec` can tie the child's life to the keeper's")]
fn spawn(launch: &Launch) -> io::Result<Child> {
    let output = || if launch.logs.is_some() { Stdio::piped() } else { Stdio::null() };
    let mut command = Command::new(&launch.command);
    command.args(&launch.args).envs(&launch.env).current_dir(&launch.work_dir).process_group(0);
    command.stdin(Stdio::null()).stdout(output()).stderr(output());
    // SAFETY: the closure makes one system call, which neither allocates nor takes a lock.
    unsafe { command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    command.spawn()
}

/// Runs the task that `dir` describes, and leaves its exit there.
pub async fn run(dir: &Path) -> io::Result<()> {
    let launch: Launch =
        disk::read(&dir.join(LAUNCH)).ok_or_else(|| io::Error::other("only the agent starts a keeper"))?;
    // Signals for the agent's terminal or group are not for the task, and its orphans become ours.
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    let mut keeping = Keeping {
        stop: signal(SignalKind::terminate())?,
        children: signal(SignalKind::child())?,
        ending: None,
    };
    // A signal that is handled here is back at its default in the task, even if the agent ignored it.
    for kind in [SignalKind::interrupt(), SignalKind::quit(), SignalKind::hangup()] {
        drop(signal(kind)?);
    }
    let not_started =
        |cause: String, is_fenced| Exit { ending: Ending::NotStarted(cause), was_stopped: false, is_fenced };
    let exit = if launch.self_fence.as_ref().is_some_and(|fence| fence.left().is_zero()) {
        not_started("It was not started".into(), true)
    } else {
        match spawn(&launch) {
            Ok(child) => keeping.keep(dir, &launch, child).await?,
            Err(error) => not_started(
                format!("Cannot run {} in {}: {error}", launch.command.display(), launch.work_dir.display()),
                false,
            ),
        }
    };
    disk::write(&dir.join(EXIT), &exit)
}

struct Keeping {
    stop: tokio::signal::unix::Signal,
    children: tokio::signal::unix::Signal,
    ending: Option<Ending>,
}

impl Keeping {
    async fn keep(&mut self, dir: &Path, launch: &Launch, mut child: Child) -> io::Result<Exit> {
        let (task, keeper) = (Pid::from_child(&child), process::getpid().as_raw_nonzero().get());
        let started = Started {
            keeper,
            pid: task.as_raw_nonzero().get(),
            boot_id: BOOT_ID.clone(),
            at: TimeOfDay::now(),
            uptime: Some(Uptime::now()),
        };
        disk::write(&dir.join(STARTED), &started)?;
        let pumps = launch
            .logs
            .as_ref()
            .map(|(start, rule)| logs::collect(&mut child, start, *rule))
            .unwrap_or_default();

        let (mut was_stopped, mut is_fenced) = (false, false);
        while self.reap(task) && self.ending.is_none() && !was_stopped {
            let left = launch.self_fence.as_ref().map(SelfFence::left);
            is_fenced = left.is_some_and(|left| left.is_zero());
            was_stopped = is_fenced
                || tokio::select! {
                    _ = self.stop.recv() => true,
                    _ = self.children.recv() => false,
                    () = sleep(left.unwrap_or_default().min(LEASE_CHECK)), if left.is_some() => false,
                };
        }
        if was_stopped {
            self.ask_to_stop(task, &disk::read(&dir.join(KILL)).unwrap_or_else(|| launch.kill.clone())).await;
        }
        // Whatever is left becomes our child once its parent is gone, even if it left the group.
        while self.reap(task) {
            for process in processes().filter(|process| process.parent == keeper) {
                let _ = process::kill_process(process.pid, Signal::KILL);
            }
            let _ = tokio::time::timeout(KILL_AGAIN, self.children.recv()).await;
        }
        let flushed = async {
            while !pumps.iter().all(JoinHandle::is_finished) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        let _ = tokio::time::timeout(LOG_FLUSH, flushed).await;
        Ok(Exit { ending: self.ending.take().unwrap_or(Ending::Vanished), was_stopped, is_fenced })
    }

    /// Signals the task's whole group, and waits for all of it to end or for the timeout.
    async fn ask_to_stop(&mut self, task: Pid, kill: &Kill) {
        let _ = process::kill_process_group(task, signal_named(&kill.signal));
        let ended = async {
            while self.reap(task) && process::test_kill_process_group(task).is_ok() {
                let _ = tokio::time::timeout(LEASE_CHECK, self.children.recv()).await;
            }
        };
        if clock::timeout_at(Uptime::now() + kill.timeout, ended).await.is_none() {
            let _ = process::kill_process_group(task, Signal::KILL);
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
