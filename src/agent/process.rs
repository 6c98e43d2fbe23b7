//! The agent's hold on a keeper, through the files in the task's state directory.
//!
//! The lock file is locked before the keeper is spawned and handed to it, so there is no moment at
//! which a task runs and a restarted agent could miss it.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, Signal, kill_process, kill_process_group, pidfd_open};
use tokio::{io::unix::AsyncFd, process::Command, time::sleep};

use super::{
    clock::BOOT_ID,
    disk,
    keeper::{self, EXIT, Ending, Exit, KILL, Kill, LAUNCH, Launch, STARTED, Started},
};
use crate::files::create_private_dir;

const LOCK: &str = "lock";
/// A keeper takes a few milliseconds to start its task, and to exit.
const BRIEF: Duration = Duration::from_millis(2);
/// For kernels older than 5.3, which cannot wait for a process that is not a child.
const POLL: Duration = Duration::from_millis(100);

pub struct Process(PathBuf);

/// Becomes readable when the process exits.
#[allow(unsafe_code, reason = "tokio has no safe way to wait on a descriptor of this kind")]
fn exit_handle(process: Pid) -> Option<AsyncFd<OwnedFd>> {
    let descriptor = pidfd_open(process, PidfdFlags::empty()).ok()?;
    // SAFETY: an `OwnedFd` stays open and unchanged for as long as the `AsyncFd` owns it.
    unsafe { AsyncFd::register(descriptor) }.ok()
}

impl Process {
    /// The run that was last launched here, whether it still goes on or not.
    pub fn adopt(dir: &Path) -> Option<Self> {
        Some(Self(dir.into()))
            .filter(|process| process.is_alive() || dir.join(STARTED).exists() || dir.join(EXIT).exists())
    }

    pub fn launch(dir: &Path, launch: &Launch, env_denylist: &[String]) -> io::Result<Self> {
        create_private_dir(dir)?;
        disk::write(&dir.join(LAUNCH), launch)?;
        let lock = File::create(dir.join(LOCK))?;
        lock.lock()?;
        // This path still works after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("unmoor")
            .arg(keeper::SUBCOMMAND)
            .arg(dir)
            .stdin(lock)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        for name in env_denylist {
            command.env_remove(name);
        }
        let mut child = command.spawn()?;
        tokio::spawn(async move { child.wait().await });
        Ok(Self(dir.into()))
    }

    pub fn is_alive(&self) -> bool {
        let Ok(lock) = File::open(self.0.join(LOCK)) else { return false };
        // Closing alone would not unlock it while a child that is being spawned shares the descriptor.
        matches!(lock.try_lock_shared().inspect(|()| drop(lock.unlock())), Err(TryLockError::WouldBlock))
    }

    /// Waits until the task has started; `None` if it never did.
    pub async fn started(&self) -> Option<Started> {
        loop {
            let was_alive = self.is_alive();
            match disk::read(&self.0.join(STARTED)) {
                None if was_alive => sleep(BRIEF).await,
                started => return started,
            }
        }
    }

    /// The keeper's process ID, which is its own for as long as it holds the lock.
    async fn keeper(&self) -> Option<Pid> {
        Pid::from_raw(self.started().await?.keeper).filter(|_| self.is_alive())
    }

    pub async fn stop(&self, kill: &Kill) {
        // Without the file, the keeper goes by the figures that it was launched with.
        let _ = disk::write(&self.0.join(KILL), kill);
        if let Some(keeper) = self.keeper().await {
            let _ = kill_process(keeper, Signal::TERM);
        }
    }

    /// Waits until the task and all that it spawned are gone.
    pub async fn ended(&self) -> Exit {
        let handle = self.keeper().await.and_then(exit_handle);
        while self.is_alive() {
            match &handle {
                Some(handle) if handle.readable().await.is_ok() && !self.is_alive() => break,
                Some(_) => sleep(BRIEF).await,
                None => sleep(POLL).await,
            }
        }
        disk::read(&self.0.join(EXIT)).unwrap_or_else(|| {
            self.kill_orphans();
            Exit { ending: Ending::Vanished, was_stopped: false, is_fenced: false }
        })
    }

    /// The task dies with its keeper, but the rest of its group does not. The group's number may
    /// have been given out again, so a member must first be seen to carry this allocation's ID.
    fn kill_orphans(&self) {
        let started =
            disk::read::<Started>(&self.0.join(STARTED)).filter(|started| started.boot_id == *BOOT_ID);
        let Some((started, launch)) = started.zip(disk::read::<Launch>(&self.0.join(LAUNCH))) else { return };
        let Some(mark) = launch.env.get("NOMAD_ALLOC_ID").map(|id| format!("NOMAD_ALLOC_ID={id}")) else {
            return;
        };
        let is_ours = |pid: Pid| {
            let environment = fs::read(format!("/proc/{}/environ", pid.as_raw_nonzero())).unwrap_or_default();
            environment.split(|byte| *byte == 0).any(|entry| entry == mark.as_bytes())
        };
        if keeper::processes().any(|process| process.group == started.pid && is_ours(process.pid)) {
            let _ = Pid::from_raw(started.pid).map(|group| kill_process_group(group, Signal::KILL));
        }
    }

    /// Forgets the run, so that another can be launched.
    pub fn clear(self) -> io::Result<()> {
        let remove = |name| {
            fs::remove_file(self.0.join(name))
                .or_else(|error| (error.kind() == io::ErrorKind::NotFound).then_some(()).ok_or(error))
        };
        [KILL, STARTED, EXIT].into_iter().try_for_each(remove)
    }
}
