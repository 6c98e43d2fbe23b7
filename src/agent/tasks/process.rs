//! The agent's handle to one run of a task, through its keeper and the files in its state directory.
//!
//! The lock file is locked before the keeper is spawned and handed to it, so there is no moment at
//! which a task runs and a restarted agent could miss it. Whatever fails here is an error, never an exit.

use std::{
    fs::{self, File, TryLockError},
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::OnceLock,
    time::Duration,
};

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open};
use tokio::io::unix::AsyncFd;
use unmoor_state::model::AllocId;

use super::{
    keeper,
    keeper_files::{EXIT, Exit, ExitStatus, KILL, KillPolicy, LAUNCH, LOCK, LaunchSpec, STARTED, Started},
    task_marker::TaskMarker,
};
use crate::{
    agent::{
        local_state::layout::Layout,
        os::{
            blocking::run_blocking,
            clock::{BOOT_ID, Uptime, sleep},
            disk, file_limit,
            procfs::{self, ProcessInfo},
        },
    },
    config::files::create_private_dir,
};

/// A keeper takes a few milliseconds to start its task, and to exit.
const SHORT_WAIT: Duration = Duration::from_millis(5);
/// For when no descriptor is to spare, and for kernels older than 5.3.
const POLL: Duration = Duration::from_millis(500);
/// A process that outlasts SIGKILL by this long is reported.
const KILL_WAIT: Duration = Duration::from_secs(2);

pub struct Process {
    dir: PathBuf,
    marker: TaskMarker,
    /// The state directory is a copy, and the run belongs to the agent of the original.
    is_foreign: bool,
    /// Kept in memory, since the directory may be deleted under a running task.
    keeper: OnceLock<ProcessInfo>,
    child: Option<Child>,
}

/// Becomes readable when the process exits.
#[allow(unsafe_code, reason = "tokio has no safe way to wait on a descriptor of this kind")]
fn exit_handle(process: Pid) -> Option<AsyncFd<OwnedFd>> {
    let descriptor = pidfd_open(process, PidfdFlags::empty()).ok()?;
    // SAFETY: an `OwnedFd` stays open and unchanged for as long as the `AsyncFd` owns it.
    unsafe { AsyncFd::register(descriptor) }.ok()
}

fn launch_marker(dir: &Path) -> io::Result<Option<TaskMarker>> {
    Ok(disk::try_read::<LaunchSpec>(&dir.join(LAUNCH))?.and_then(|launch| TaskMarker::in_env(&launch.env)))
}

/// The data directory whose agent started this allocation, if that is another one on this machine.
pub fn foreign_owner(layout: &Layout, alloc: AllocId) -> io::Result<Option<PathBuf>> {
    for dir in disk::subdirs(&layout.alloc_state_dir(alloc))? {
        let Some(marker) = launch_marker(&dir)? else { continue };
        if let Some(root) = Layout::root_of_shared_dir(&marker.alloc_dir)
            && layout.is_other_than(root)?
        {
            return Ok(Some(root.into()));
        }
    }
    Ok(None)
}

impl Process {
    /// The run that was last launched here, whether it still goes on or not.
    pub fn adopt(layout: &Layout, alloc: AllocId, task: &str) -> io::Result<Option<Self>> {
        let dir = layout.task_state_dir(alloc, task);
        let expected = TaskMarker { alloc_dir: layout.shared_dir(alloc), task: task.into() };
        let marker = launch_marker(&dir)?.unwrap_or(expected);
        let is_foreign = match Layout::root_of_shared_dir(&marker.alloc_dir) {
            Some(root) => layout.is_other_than(root)?,
            None => false,
        };
        let process = Self { dir, marker, is_foreign, keeper: OnceLock::new(), child: None };
        Ok(process.was_launched()?.then_some(process))
    }

    fn was_launched(&self) -> io::Result<bool> {
        if self.is_locked()? {
            return Ok(true);
        }
        Ok(self.dir.join(STARTED).try_exists()? || self.dir.join(EXIT).try_exists()?)
    }

    pub fn launch(dir: &Path, launch: &LaunchSpec, env_denylist: &[String]) -> io::Result<Self> {
        let marker =
            TaskMarker::in_env(&launch.env).ok_or_else(|| io::Error::other("the task has no marker"))?;
        create_private_dir(dir)?;
        disk::write(&dir.join(LAUNCH), launch)?;
        // If the disk fills up, a task that has finished must still be known to have done so.
        disk::reserve(&dir.join(STARTED))?;
        disk::reserve(&dir.join(EXIT))?;
        let lock = File::create(dir.join(LOCK))?;
        lock.lock()?;
        // This path still works after an upgrade has replaced the binary.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("unmoor").arg(keeper::SUBCOMMAND).arg(dir);
        command.stdin(lock).stdout(Stdio::null()).stderr(Stdio::null());
        for name in env_denylist {
            command.env_remove(name);
        }
        let child = command.spawn()?;
        let keeper = match procfs::inspect(Pid::from_child(&child)) {
            Ok(Some(keeper)) => OnceLock::from(keeper),
            _ => OnceLock::new(),
        };
        Ok(Self { dir: dir.into(), marker, is_foreign: false, keeper, child: Some(child) })
    }

    fn is_locked(&self) -> io::Result<bool> {
        let Some(lock) = disk::if_present(File::open(self.dir.join(LOCK)))? else { return Ok(false) };
        match lock.try_lock_shared() {
            // Closing alone would not unlock it while a child that is being spawned shares the descriptor.
            Ok(()) => lock.unlock().map(|()| false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn has_keeper(&self) -> io::Result<bool> {
        if self.is_foreign {
            return Ok(false);
        }
        match self.keeper.get() {
            Some(keeper) => keeper.is_alive(),
            None => self.is_locked(),
        }
    }

    fn read_started(&self) -> io::Result<Option<Started>> {
        disk::try_read(&self.dir.join(STARTED))
    }

    /// When the run began, if that is known.
    pub fn running_since(&self) -> Option<Uptime> {
        let started = self.read_started().ok()??;
        started.uptime.or_else(|| Some(procfs::inspect(Pid::from_raw(started.keeper)?).ok()??.started_at))
    }

    /// Waits until the task has started; `None` if it never did here.
    pub async fn started(&self) -> io::Result<Option<Started>> {
        if self.is_foreign {
            return Ok(None);
        }
        loop {
            let had_keeper = self.has_keeper()?;
            if let Some(started) = self.read_started()? {
                self.identify_keeper(&started)?;
                return Ok(Some(started));
            }
            if !had_keeper || !self.dir.join(LOCK).try_exists()? {
                return Ok(None);
            }
            sleep(SHORT_WAIT).await;
        }
    }

    /// The ID in the file is the keeper's own for as long as the keeper holds the lock.
    fn identify_keeper(&self, started: &Started) -> io::Result<()> {
        let Some(pid) = Pid::from_raw(started.keeper) else { return Ok(()) };
        if let Some(keeper) = procfs::inspect(pid)?
            && self.is_locked()?
        {
            self.keeper.get_or_init(|| keeper);
        }
        Ok(())
    }

    pub fn stop(&self, kill: &KillPolicy) {
        let Some(keeper) = self.keeper.get() else { return };
        // Without the file, the keeper goes by the figures that it was launched with.
        let _ = disk::write(&self.dir.join(KILL), kill);
        keeper.signal(Signal::TERM);
    }

    /// Kills the task without the help of its keeper, which may be frozen.
    pub async fn kill(&self) -> io::Result<()> {
        if let Some(keeper) = self.keeper.get() {
            keeper.signal(Signal::TERM);
            keeper.signal(Signal::CONT);
        }
        self.kill_marked().await
    }

    /// Waits until the task and all that it spawned are gone. An error says why that is not certain.
    pub async fn ended(&self) -> io::Result<Exit> {
        self.wait_for_keeper().await?;
        // A keeper writes this file only once it has no descendant left.
        if let Some(exit) = disk::try_read(&self.dir.join(EXIT))? {
            return Ok(exit);
        }
        self.kill_marked().await?;
        Ok(Exit::of(ExitStatus::Vanished))
    }

    async fn wait_for_keeper(&self) -> io::Result<()> {
        let spare = file_limit::take_spare();
        let handle = match (&spare, self.keeper.get()) {
            (Some(_), Some(keeper)) => exit_handle(keeper.pid),
            _ => None,
        };
        while self.has_keeper()? {
            match &handle {
                Some(handle) => {
                    let _ready = handle.readable().await?;
                    if self.has_keeper()? {
                        sleep(SHORT_WAIT).await;
                    }
                }
                None => sleep(POLL).await,
            }
        }
        Ok(())
    }

    /// Kills every process that carries the task's marker. Succeeds only once two scans in a row find none.
    async fn kill_marked(&self) -> io::Result<()> {
        let started = self.read_started()?;
        // No process outlives a restart of the machine.
        if started.as_ref().is_some_and(|started| started.boot_id != *BOOT_ID) {
            return Ok(());
        }
        let keeper = started.map(|started| started.keeper).or(self.keeper.get().map(ProcessInfo::id));
        let report_at = Uptime::now() + KILL_WAIT;
        // A process that forks and exits during a scan can hide its child from that one scan.
        let mut empty_scans = 0;
        while empty_scans < 2 {
            let marker = self.marker.clone();
            let remaining = run_blocking(move || marker.find(keeper)).await?;
            if remaining.is_empty() {
                empty_scans += 1;
                continue;
            }
            empty_scans = 0;
            let names = procfs::describe(&remaining);
            if self.is_foreign {
                return Err(io::Error::other(format!(
                    "the task runs as {names} for the agent whose data directory this one is a copy of"
                )));
            }
            for process in &remaining {
                process.signal(Signal::KILL);
            }
            if report_at <= Uptime::now() {
                return Err(io::Error::other(format!(
                    "SIGKILL has not ended {names}; look for a hung disk or mount, or for a change of user"
                )));
            }
            sleep(SHORT_WAIT * 4).await;
        }
        Ok(())
    }

    /// Forgets the run, so that another can be launched.
    pub fn clear(&self) -> io::Result<()> {
        for name in [KILL, STARTED, EXIT] {
            disk::if_present(fs::remove_file(self.dir.join(name)))?;
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Collects a keeper that has exited. One that still runs is meant to outlive the agent.
        if let Some(child) = &mut self.child {
            let _ = child.try_wait();
        }
    }
}
