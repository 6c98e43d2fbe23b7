//! Unmounts volumes, and verifies each unmount against the kernel's mount table.

use std::{collections::BTreeMap, convert::Infallible, fs, io, path::Path, time::Duration};

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tonic::Status;
use unmoor_state::model::AllocId;

use super::{mount_records::MountRecord, mounts::MOUNT_TIMEOUT};
use crate::{
    agent::{
        context::Context,
        local_state::{
            desired::DesiredAlloc,
            layout::{Digest, Layout},
        },
        os::{clock::BOOT_ID, disk, mount_table},
    },
    csi::{Client, code_of},
};

const SWEEP_RETRY: Duration = Duration::from_secs(5);

/// What a plugin needs to be told to undo a mount.
pub struct MountSource {
    pub plugin: String,
    pub external_id: String,
}

/// Whatever the plugin answered, a path is unmounted only if the mount table agrees.
fn verify_unmounted(answer: Result<(), Status>, path: &Path) -> Result<(), Status> {
    let answer = match answer {
        Ok(()) => "OK",
        Err(status) if status.code() == tonic::Code::NotFound => "NOT_FOUND",
        Err(status) => return Err(status),
    };
    if let Some(point) = mount_table::mounts_under(path)?.first() {
        return Err(Status::failed_precondition(format!(
            "the plugin answered {answer}, but {} is still mounted; unmount it on the node",
            point.display()
        )));
    }
    disk::remove_mount_point(path);
    Ok(())
}

impl Context {
    /// Whether the kernel shows a mount that the sweep has yet to undo for this allocation.
    pub fn has_live_mount(&self, alloc: AllocId) -> io::Result<bool> {
        for (volume, _) in self.layout.recorded_mounts()?.iter().filter(|(_, user)| *user == alloc) {
            if self.is_in_mount_table(volume, alloc)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_in_mount_table(&self, volume: &Digest, alloc: AllocId) -> io::Result<bool> {
        if !mount_table::mounts_under(&self.layout.mount_point(volume, alloc))?.is_empty() {
            return Ok(true);
        }
        Ok(self.is_last_user(volume, alloc)?
            && !mount_table::mounts_under(&self.layout.staging(volume))?.is_empty())
    }

    fn is_last_user(&self, volume: &Digest, alloc: AllocId) -> io::Result<bool> {
        Ok(self.layout.users_of(volume)?.iter().all(|user| *user == alloc))
    }

    /// Whether work that has ended, or was told to, still has a mount of that plugin's.
    pub fn has_pending_unmount(&self, plugin: &str) -> bool {
        let is_leaving = |alloc| {
            !self.is_live(alloc)
                || disk::read::<DesiredAlloc>(&self.layout.desired_file(alloc))
                    .is_none_or(|desired| desired.stop)
        };
        let mut mounts = self.layout.recorded_mounts().unwrap_or_default().into_iter();
        mounts.any(|(volume, alloc)| {
            self.mount_record(&volume, alloc).is_some_and(|record| record.plugin == plugin)
                && is_leaving(alloc)
        })
    }

    /// Succeeds if there is nothing to undo. `fallback` stands in for a record that is gone.
    pub async fn unmount(
        &self,
        volume: &Digest,
        alloc: AllocId,
        fallback: Option<MountSource>,
        deadline: Instant,
    ) -> Result<(), Status> {
        let _lock = self.lock_volume(volume).await;
        self.undo_mount(volume, alloc, fallback, deadline).await
    }

    /// The caller must hold the volume's lock.
    pub async fn undo_mount(
        &self,
        volume: &Digest,
        alloc: AllocId,
        fallback: Option<MountSource>,
        deadline: Instant,
    ) -> Result<(), Status> {
        if self.is_live(alloc) {
            return Err(Status::failed_precondition("the allocation has not ended"));
        }
        let path = self.layout.mount_record(volume, alloc);
        if !path.try_exists()? {
            let Some(source) = fallback else { return Ok(()) };
            return self.undo_unrecorded_mount(volume, alloc, &source, deadline).await;
        }
        let record: MountRecord = disk::try_read(&path)?.ok_or_else(|| {
            Status::data_loss(format!("{} is damaged; unmount by hand, then delete it", path.display()))
        })?;
        if let Some(owner) = self.foreign_owner(&record, alloc)? {
            if Layout::new(owner.clone()).mount_record(volume, alloc).try_exists()? {
                return Err(Status::failed_precondition(format!(
                    "the mount belongs to the agent of {}",
                    owner.display()
                )));
            }
        } else if self.needs_plugin_to_unmount(&record) {
            let source = MountSource { plugin: record.plugin, external_id: record.external_id };
            let client = self.unpublish(volume, alloc, &source, deadline).await?;
            if record.stages {
                self.unstage_if_unused(&client, volume, alloc, &source, deadline).await?;
            }
        }
        disk::remove_mount_point(&self.layout.mount_point(volume, alloc));
        disk::if_present(fs::remove_file(path))?;
        Ok(())
    }

    /// No mount outlives a restart of the machine, so after one the plugin is called only if it runs.
    fn needs_plugin_to_unmount(&self, record: &MountRecord) -> bool {
        record.boot_id == *BOOT_ID || self.node_plugin(&record.plugin).is_ok()
    }

    async fn undo_unrecorded_mount(
        &self,
        volume: &Digest,
        alloc: AllocId,
        source: &MountSource,
        deadline: Instant,
    ) -> Result<(), Status> {
        if !self.is_in_mount_table(volume, alloc)? {
            return Ok(());
        }
        let is_staged = self.layout.staging(volume).try_exists()?;
        let client = self.unpublish(volume, alloc, source, deadline).await?;
        if is_staged {
            self.unstage_if_unused(&client, volume, alloc, source, deadline).await?;
        }
        Ok(())
    }

    /// Returns the plugin's client, so that the unstage goes to the same instance.
    async fn unpublish(
        &self,
        volume: &Digest,
        alloc: AllocId,
        source: &MountSource,
        deadline: Instant,
    ) -> Result<Client, Status> {
        let (_, client) = self.node_plugin(&source.plugin)?;
        let target = self.layout.mount_point(volume, alloc);
        verify_unmounted(client.unpublish(&source.external_id, &target, deadline).await, &target)?;
        Ok(client)
    }

    async fn unstage_if_unused(
        &self,
        client: &Client,
        volume: &Digest,
        alloc: AllocId,
        source: &MountSource,
        deadline: Instant,
    ) -> Result<(), Status> {
        if !self.is_last_user(volume, alloc)? {
            return Ok(());
        }
        let staging = self.layout.staging(volume);
        verify_unmounted(client.unstage(&source.external_id, &staging, deadline).await, &staging)
    }

    /// Unmounts what ended allocations have left, whether or not the server still knows of it.
    pub async fn sweep_mounts(&self) -> Infallible {
        let mut live = self.mounts.live.subscribe();
        let mut plugins = self.plugins.known.subscribe();
        loop {
            let is_clean = self.sweep_once().await.unwrap_or(false);
            tokio::select! {
                _ = live.changed() => {}
                _ = plugins.changed(), if !is_clean => {}
                () = sleep(SWEEP_RETRY), if !is_clean => {}
            }
        }
    }

    /// Returns whether nothing is left.
    async fn sweep_once(&self) -> io::Result<bool> {
        let left = self.layout.recorded_mounts()?.into_iter().filter(|(_, alloc)| !self.is_live(*alloc));
        let sweeps = left.map(|(volume, alloc)| async move {
            let status = self.unmount(&volume, alloc, None, Instant::now() + MOUNT_TIMEOUT).await.err()?;
            tracing::warn!(alloc = alloc.short(), code = ?status.code(), "cannot unmount a volume yet");
            let reason = format!("A volume is still mounted: {}: {}", code_of(&status), status.message());
            Some((alloc, reason))
        });
        let failures: BTreeMap<AllocId, String> = join_all(sweeps).await.into_iter().flatten().collect();
        let is_clean = failures.is_empty();
        *self.mounts.failures() = failures;
        Ok(is_clean)
    }
}
