//! Orphans: processes and mounts that came from this data directory, but that it no longer has a record of.

use std::{
    collections::BTreeSet,
    io,
    path::{Component, Path},
    process::Command,
    sync::Arc,
    time::Duration,
};

use rustix::process::{Signal, getpid};
use unmoor_state::model::AllocId;

use super::{
    desired::DesiredAlloc,
    layout::{Digest, Layout},
};
use crate::agent::{
    context::Context,
    os::{
        blocking::run_blocking,
        clock::{Uptime, sleep},
        disk, mount_table,
        procfs::{self, ProcessInfo},
    },
    tasks::{
        keeper,
        keeper_files::LAUNCH,
        task_marker::{ALLOC_DIR_VARIABLE, TASK_NAME_VARIABLE},
    },
};

const RECHECK: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// Returns once all of them are gone. No server can ask for that, since none is told of them.
pub async fn remove(context: &Arc<Context>) {
    let mut log_at = Uptime::BOOT;
    loop {
        let context = context.clone();
        let pass =
            run_blocking(move || stop_processes(&context.layout).and_then(|()| unmount(&context.layout)));
        let Err(reason) = pass.await else { return };
        if log_at <= Uptime::now() {
            tracing::warn!("waiting for work whose records are gone from the data directory: {reason}");
            log_at = Uptime::now() + LOG_INTERVAL;
        }
        sleep(RECHECK).await;
    }
}

/// Succeeds only if there was nothing left to stop.
fn stop_processes(layout: &Layout) -> io::Result<()> {
    let mut all = procfs::list()?;
    all.retain(|process| process.pid != getpid());
    let mut keepers = Vec::new();
    let mut tasks = Vec::new();
    for process in &all {
        if let Some((alloc, task)) = task_of_keeper(layout, process)? {
            if is_unrecorded(layout, process, alloc, &task)? {
                keepers.push(*process);
            }
        } else if let Some((alloc, task)) = task_of_process(layout, process)?
            && is_unrecorded(layout, process, alloc, &task)?
        {
            tasks.push(*process);
        }
    }
    // A keeper stops its task gracefully. What has no keeper is killed.
    let with_keeper = procfs::with_descendants(keepers.clone(), &all);
    let mut without_keeper = procfs::with_descendants(tasks, &all);
    without_keeper.retain(|process| !with_keeper.contains(process));
    for keeper in &keepers {
        keeper.signal(Signal::TERM);
        keeper.signal(Signal::CONT);
    }
    for process in &without_keeper {
        process.signal(Signal::KILL);
    }
    let remaining = [with_keeper, without_keeper].concat();
    if remaining.is_empty() {
        return Ok(());
    }
    Err(io::Error::other(format!("stopping {}", procfs::describe(&remaining))))
}

/// The task that the process is the keeper of, if it is a keeper from this path.
fn task_of_keeper(layout: &Layout, process: &ProcessInfo) -> io::Result<Option<(AllocId, String)>> {
    Ok(match &process.arguments()?[..] {
        [program, subcommand, dir] if program == "unmoor" && subcommand == keeper::SUBCOMMAND => {
            layout.task_of_state(Path::new(dir))
        }
        _ => None,
    })
}

/// The task that the process belongs to, if it was started from this path.
fn task_of_process(layout: &Layout, process: &ProcessInfo) -> io::Result<Option<(AllocId, String)>> {
    let environment = process.environment()?;
    let alloc =
        environment.get(ALLOC_DIR_VARIABLE).and_then(|dir| layout.alloc_of_shared_dir(Path::new(dir)));
    Ok(alloc.zip(environment.get(TASK_NAME_VARIABLE).map(String::from)))
}

fn is_unrecorded(layout: &Layout, process: &ProcessInfo, alloc: AllocId, task: &str) -> io::Result<bool> {
    let has_record = disk::try_read::<DesiredAlloc>(&layout.desired_file(alloc))?.is_some();
    if has_record && layout.task_state_dir(alloc, task).join(LAUNCH).try_exists()? {
        return Ok(false);
    }
    // In a container, the same path may be the data directory of another agent.
    let relative = layout.root().components().filter(|part| *part != Component::RootDir);
    let data_dir_of_process = relative.fold(process.root(), |path, part| path.join(part));
    Ok(!layout.is_other_than(&data_dir_of_process)?)
}

/// Without a record, neither the plugin nor the volume is known, so the kernel is asked directly.
fn unmount(layout: &Layout) -> io::Result<()> {
    let mut known: BTreeSet<Digest> =
        layout.recorded_mounts()?.into_iter().map(|(volume, _)| volume).collect();
    for alloc in layout.saved_allocs()? {
        if let Some(desired) = disk::try_read::<DesiredAlloc>(&layout.desired_file(alloc))? {
            known
                .extend(desired.volumes.iter().map(|volume| Digest::of(&desired.spec.namespace, &volume.id)));
        }
    }
    for (volume, path) in layout.mount_dirs()? {
        if known.contains(&volume) {
            continue;
        }
        for point in mount_table::mounts_under(&path)? {
            let failed =
                |cause: &str| io::Error::other(format!("cannot unmount {}: {cause}", point.display()));
            let output =
                Command::new("umount").arg(&point).output().map_err(|error| failed(&error.to_string()))?;
            if !output.status.success() {
                return Err(failed(String::from_utf8_lossy(&output.stderr).trim()));
            }
        }
        disk::remove_mount_point(&path);
    }
    Ok(())
}
