//! Cleans up what an earlier agent left in a data directory, without contacting a server.

use std::{fs, path::Path, time::Duration};

use super::{desired, identity::Identity, layout::Layout, orphans};
use crate::agent::{
    Agent, Assignments, Options,
    os::disk,
    tasks::{keeper_files::KillPolicy, process},
};

/// Whether the directory has records of work, but no longer the identity of the node that ran it.
pub fn has_work_without_identity(data_dir: &Path) -> bool {
    let layout = Layout::new(data_dir.into());
    let has_allocs = layout.saved_allocs().is_ok_and(|allocs| !allocs.is_empty());
    let has_mounts = layout.recorded_mounts().is_ok_and(|mounts| !mounts.is_empty());
    (has_allocs || has_mounts) && matches!(layout.identity().try_exists(), Ok(false))
}

/// Stops and unmounts what this directory's node runs, then deletes its identity. No server is asked.
///
/// If the directory is a copy, the original's tasks and mounts are left alone.
pub async fn discard_identity(options: Options) -> anyhow::Result<()> {
    let mut agent = Agent::open_as(options, |_, _| Ok(Identity::random()))?;
    let context = agent.context.clone();
    let layout = &context.layout;
    tracing::warn!("stopping the tasks of the old identity, to join as a new node");
    context.drop_foreign_mount_records()?;
    for (alloc, mut desired) in std::mem::take(&mut agent.saved) {
        if process::foreign_owner(layout, alloc)?.is_none() {
            // The lease is not this identity's, but its expiry is no reason to skip the graceful stop.
            desired.spec.stop_on_client_after = None;
            desired.stop = true;
            agent.saved.push((alloc, desired));
        }
    }
    let assignments = Assignments::new(None);
    agent.manage_allocs_during(&assignments, agent.stop_everything(&assignments)).await;

    for alloc in layout.saved_allocs()? {
        disk::if_present(fs::remove_dir_all(layout.alloc_state_dir(alloc)))?;
    }
    for (volume, alloc) in layout.recorded_mounts()? {
        disk::if_present(fs::remove_file(layout.mount_record(&volume, alloc)))?;
    }
    orphans::remove(&context).await;
    disk::if_present(fs::remove_file(layout.lease()))?;
    disk::if_present(fs::remove_file(layout.identity()))?;
    // The lock goes with the last holder of the context, and the cancelled runners may still hold it.
    Ok(context.lock.unlock()?)
}

/// Kills every task that an agent left in this directory, as a power cut would, and waits for that.
pub async fn kill_tasks(data_dir: &Path) {
    let layout = Layout::new(data_dir.into());
    for (alloc, desired) in desired::load_saved(&layout).unwrap_or_default() {
        for task in &desired.spec.tasks {
            let Ok(Some(process)) = process::Process::adopt(&layout, alloc, &task.name) else { continue };
            let _ = process.started().await;
            process.stop(&KillPolicy { signal: "SIGKILL".into(), timeout: Duration::ZERO });
            let _ = process.ended().await;
        }
    }
}
