//! The volumes that are mounted on this machine.
//!
//! A mount is recorded on disk before the plugin hears of it, and the record goes only once it is undone.
//! So whenever the agent is killed, the next one finds all that has to be cleaned up.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedMutexGuard, watch},
    time::{Instant, sleep},
};
use tonic::Status;
use unmoor_state::model::{AllocId, Capability, Index, PluginInstance, PluginKind};

use super::{
    Context,
    alloc::Orders,
    aside,
    clock::BOOT_ID,
    disk::{self, Digest},
    mount_table, process,
};
use crate::{
    config::files::create_private_dir,
    csi::{Client, code_of},
    wire::protocol::Grant,
};

/// Staging may have to check or format a file system.
const TIMEOUT: Duration = Duration::from_secs(120);
const SWEEP_AGAIN: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    plugin: String,
    external_id: String,
    epoch: Index,
    stages: bool,
    boot_id: String,
    is_complete: bool,
    /// The data directory whose agent made the mount. Missing if that was of release 0.2.0.
    #[serde(default)]
    data_dir: Option<PathBuf>,
}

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

#[derive(Default)]
pub struct Mounts {
    /// Allocations whose processes may run, or are yet to.
    pub live: watch::Sender<BTreeSet<AllocId>>,
    locks: Mutex<BTreeMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
    /// Why the last sweep left a mount of that allocation in place.
    failures: Mutex<BTreeMap<AllocId, String>>,
}

impl Mounts {
    fn failures(&self) -> MutexGuard<'_, BTreeMap<AllocId, String>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn failure_of(&self, alloc: AllocId) -> Option<String> {
        self.failures().get(&alloc).cloned()
    }
}

impl Context {
    /// A node plugin gets one call at a time for a volume.
    async fn lock_volume(&self, volume: &Digest) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.mounts.locks.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(volume).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(volume.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    fn node_plugin(&self, id: &str) -> Result<(PluginInstance, Client), Status> {
        self.plugins
            .find(id, PluginKind::mounts)
            .ok_or_else(|| Status::unavailable(format!("plugin {id} does not run on this node")))
    }

    fn mount_record(&self, volume: &Digest, alloc: AllocId) -> Option<Record> {
        disk::read(&self.layout.mount_record(volume, alloc))
    }

    fn is_live(&self, alloc: AllocId) -> bool {
        self.mounts.live.borrow().contains(&alloc)
    }

    pub fn is_mounted(&self, volume: &Digest, alloc: AllocId) -> bool {
        let Some(record) = self.mount_record(volume, alloc) else { return false };
        record.is_complete
            && record.boot_id == *BOOT_ID
            && !matches!(self.foreign_owner(&record, alloc), Ok(Some(_)))
    }

    /// The data directory that this record was copied from, if the mount was made there and may still be live.
    fn foreign_owner(&self, record: &Record, alloc: AllocId) -> io::Result<Option<PathBuf>> {
        if record.boot_id != *BOOT_ID {
            return Ok(None);
        }
        match &record.data_dir {
            Some(dir) => Ok(self.layout.is_other_than(dir)?.then(|| dir.clone())),
            None => process::foreign_owner(&self.layout, alloc),
        }
    }

    /// A record of release 0.2.0 names no directory, and the allocation's records that do are removed sooner.
    pub fn label_foreign_mount_records(&self) -> io::Result<()> {
        for (volume, alloc) in self.layout.try_mounts()? {
            if let Some(record) = self.mount_record(&volume, alloc)
                && record.data_dir.is_none()
                && let Some(owner) = self.foreign_owner(&record, alloc)?
            {
                disk::write(
                    &self.layout.mount_record(&volume, alloc),
                    &Record { data_dir: Some(owner), ..record },
                )?;
            }
        }
        Ok(())
    }

    /// Drops the records of mounts that are another agent's. Returns how many of this agent's own are left.
    pub fn drop_foreign_mount_records(&self) -> io::Result<usize> {
        let mut own = 0;
        for (volume, alloc) in self.layout.try_mounts()? {
            match self.mount_record(&volume, alloc) {
                Some(record) if self.foreign_owner(&record, alloc)?.is_some() => {
                    fs::remove_file(self.layout.mount_record(&volume, alloc))?;
                }
                _ => own += 1,
            }
        }
        Ok(own)
    }

    /// Whether the kernel shows a mount that the sweep has yet to undo for this allocation.
    pub fn has_live_mount(&self, alloc: AllocId) -> io::Result<bool> {
        for (volume, _) in self.layout.try_mounts()?.iter().filter(|(_, user)| *user == alloc) {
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
    pub fn owes_unmount(&self, plugin: &str) -> bool {
        let is_leaving = |alloc| {
            !self.is_live(alloc)
                || disk::read::<Orders>(&self.layout.orders(alloc)).is_none_or(|orders| orders.stop)
        };
        let mut mounts = self.layout.try_mounts().unwrap_or_default().into_iter();
        mounts.any(|(volume, alloc)| {
            self.mount_record(&volume, alloc).is_some_and(|record| record.plugin == plugin)
                && is_leaving(alloc)
        })
    }

    pub async fn mount(&self, volume: &Digest, alloc: AllocId, grant: &Grant) -> Result<(), Status> {
        let (_turn, layout) = (self.lock_volume(volume).await, &self.layout);
        let deadline = Instant::now() + TIMEOUT;
        if !self.is_live(alloc) {
            return Err(Status::cancelled("the allocation has ended"));
        }
        for other in layout.users_of(volume)?.into_iter().filter(|other| *other != alloc) {
            if self.mount_record(volume, other).is_some_and(|record| record.epoch != grant.epoch) {
                self.undo_mount(volume, other, None, deadline).await.map_err(|status| {
                    Status::unavailable(format!(
                        "a stale mount of allocation {} must go first: {}",
                        other.short(),
                        status.message()
                    ))
                })?;
            }
        }
        let (plugin, client) = self.node_plugin(&grant.plugin_id)?;
        if !plugin.healthy {
            return Err(Status::unavailable(format!(
                "plugin {} is not healthy: {}",
                plugin.id, plugin.description
            )));
        }
        let (stages, path) =
            (plugin.capabilities.contains(&Capability::Stage), layout.mount_record(volume, alloc));
        let record = Record {
            plugin: grant.plugin_id.clone(),
            external_id: grant.external_id.clone(),
            epoch: grant.epoch,
            stages,
            boot_id: BOOT_ID.clone(),
            is_complete: false,
            data_dir: Some(layout.root().into()),
        };
        let (staging, target) = (layout.staging(volume), layout.mount_point(volume, alloc));
        [path.parent(), target.parent(), stages.then_some(&*staging)]
            .into_iter()
            .flatten()
            .try_for_each(create_private_dir)?;
        let save = |record: Record| {
            let path = path.clone();
            aside(move || disk::write_durably(&path, &record))
        };
        save(record.clone()).await?;
        if stages {
            client.stage(grant, &staging, deadline).await?;
        }
        client.publish(grant, stages.then_some(&staging), &target, deadline).await?;
        Ok(save(Record { is_complete: true, ..record }).await?)
    }

    /// Succeeds if there is nothing to undo. `named` stands in for a record that is gone.
    pub async fn unmount(
        &self,
        volume: &Digest,
        alloc: AllocId,
        named: Option<MountSource>,
        deadline: Instant,
    ) -> Result<(), Status> {
        let _turn = self.lock_volume(volume).await;
        self.undo_mount(volume, alloc, named, deadline).await
    }

    async fn undo_mount(
        &self,
        volume: &Digest,
        alloc: AllocId,
        named: Option<MountSource>,
        deadline: Instant,
    ) -> Result<(), Status> {
        if self.is_live(alloc) {
            return Err(Status::failed_precondition("the allocation has not ended"));
        }
        let path = self.layout.mount_record(volume, alloc);
        if !path.try_exists()? {
            return match named {
                Some(source) if self.is_in_mount_table(volume, alloc)? => {
                    let stages = self.layout.staging(volume).try_exists()?;
                    self.call_plugin_to_unmount(volume, alloc, &source, stages, deadline).await
                }
                _ => Ok(()),
            };
        }
        let record: Record = disk::try_read(&path)?.ok_or_else(|| {
            Status::data_loss(format!("{} is damaged; unmount by hand, then delete it", path.display()))
        })?;
        if let Some(owner) = self.foreign_owner(&record, alloc)? {
            if disk::Layout::new(owner.clone()).mount_record(volume, alloc).try_exists()? {
                return Err(Status::failed_precondition(format!(
                    "the mount belongs to the agent of {}",
                    owner.display()
                )));
            }
        } else if record.boot_id == *BOOT_ID || self.node_plugin(&record.plugin).is_ok() {
            // Otherwise there is no plugin to ask, and no need: no mount outlives a restart of the machine.
            let source = MountSource { plugin: record.plugin, external_id: record.external_id };
            self.call_plugin_to_unmount(volume, alloc, &source, record.stages, deadline).await?;
        }
        disk::remove_mount_point(&self.layout.mount_point(volume, alloc));
        disk::if_present(fs::remove_file(path))?;
        Ok(())
    }

    async fn call_plugin_to_unmount(
        &self,
        volume: &Digest,
        alloc: AllocId,
        source: &MountSource,
        stages: bool,
        deadline: Instant,
    ) -> Result<(), Status> {
        let (_, client) = self.node_plugin(&source.plugin)?;
        let target = self.layout.mount_point(volume, alloc);
        verify_unmounted(client.unpublish(&source.external_id, &target, deadline).await, &target)?;
        if stages && self.is_last_user(volume, alloc)? {
            let staging = self.layout.staging(volume);
            verify_unmounted(client.unstage(&source.external_id, &staging, deadline).await, &staging)?;
        }
        Ok(())
    }

    /// Unmounts what ended allocations have left, whether or not the server still knows of it.
    pub async fn sweep_mounts(&self) -> Infallible {
        let (mut live, mut plugins) = (self.mounts.live.subscribe(), self.plugins.known.subscribe());
        loop {
            let is_clean = self.sweep_once().await.unwrap_or(false);
            tokio::select! {
                _ = live.changed() => {}
                _ = plugins.changed(), if !is_clean => {}
                () = sleep(SWEEP_AGAIN), if !is_clean => {}
            }
        }
    }

    /// Returns whether nothing is left.
    async fn sweep_once(&self) -> io::Result<bool> {
        let left = self.layout.try_mounts()?.into_iter().filter(|(_, alloc)| !self.is_live(*alloc));
        let sweeps = left.map(|(volume, alloc)| async move {
            let status = self.unmount(&volume, alloc, None, Instant::now() + TIMEOUT).await.err()?;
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
