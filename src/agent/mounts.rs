//! The volumes that are mounted on this machine.
//!
//! A mount is recorded on disk before the plugin hears of it, and the record goes only once it is undone.
//! So whenever the agent is killed, the next one finds all that has to be cleaned up.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    fs,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{OwnedMutexGuard, watch},
    time::{Instant, sleep},
};
use tonic::Status;
use unmoor_state::{AllocId, Capability, Index, PluginInstance, PluginKind};

use super::{
    Context,
    alloc::Orders,
    aside,
    clock::BOOT_ID,
    disk::{self, Digest},
};
use crate::{csi::Client, files::create_private_dir, protocol::Grant};

/// Staging may have to check or format a file system.
const TIMEOUT: Duration = Duration::from_secs(120);
const SWEEP_AGAIN: Duration = Duration::from_secs(10);

#[derive(Clone, Serialize, Deserialize)]
struct Record {
    plugin: String,
    external_id: String,
    epoch: Index,
    stages: bool,
    boot_id: String,
    is_complete: bool,
}

#[derive(Default)]
pub struct Mounts {
    /// Allocations whose processes may run, or are yet to.
    pub live: watch::Sender<BTreeSet<AllocId>>,
    locks: Mutex<BTreeMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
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
        self.mount_record(volume, alloc)
            .is_some_and(|record| record.is_complete && record.boot_id == *BOOT_ID)
    }

    /// Whether work that has ended, or was told to, still has a mount of that plugin's.
    pub fn owes_unmount(&self, plugin: &str) -> bool {
        let is_leaving = |alloc| {
            !self.is_live(alloc)
                || disk::read::<Orders>(&self.layout.orders(alloc)).is_none_or(|orders| orders.stop)
        };
        let mut mounts = self.layout.mounts().into_iter();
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
        for other in layout.users_of(volume).into_iter().filter(|other| *other != alloc) {
            if self.mount_record(volume, other).is_some_and(|record| record.epoch != grant.epoch) {
                self.undo_mount(volume, other, deadline).await.map_err(|status| {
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

    /// Succeeds if there is nothing to undo.
    pub async fn unmount(&self, volume: &Digest, alloc: AllocId, deadline: Instant) -> Result<(), Status> {
        let _turn = self.lock_volume(volume).await;
        self.undo_mount(volume, alloc, deadline).await
    }

    async fn undo_mount(&self, volume: &Digest, alloc: AllocId, deadline: Instant) -> Result<(), Status> {
        let (layout, path) = (&self.layout, self.layout.mount_record(volume, alloc));
        if self.is_live(alloc) {
            return Err(Status::failed_precondition("the allocation has not ended"));
        }
        if !path.try_exists()? {
            return Ok(());
        }
        let record = self.mount_record(volume, alloc);
        let record = record.ok_or_else(|| {
            Status::data_loss(format!("{} is damaged; unmount by hand, then delete it", path.display()))
        })?;
        let target = layout.mount_point(volume, alloc);
        match self.node_plugin(&record.plugin) {
            // No mount outlives a restart of the machine.
            Err(_) if record.boot_id != *BOOT_ID => {}
            plugin => {
                let (_, client) = plugin?;
                client.unpublish(&record.external_id, &target, deadline).await?;
                if record.stages && layout.users_of(volume) == [alloc] {
                    client.unstage(&record.external_id, &layout.staging(volume), deadline).await?;
                    let _ = fs::remove_dir(layout.staging(volume));
                }
            }
        }
        // Never recursive: whatever is in there may be the volume's data.
        let _ = fs::remove_dir(target);
        Ok(fs::remove_file(path)?)
    }

    /// Unmounts what ended allocations have left, whether or not the server still knows of it.
    pub async fn sweep_mounts(&self) -> Infallible {
        let (mut live, mut plugins) = (self.mounts.live.subscribe(), self.plugins.known.subscribe());
        loop {
            let left = self.layout.mounts().into_iter().filter(|(_, alloc)| !self.is_live(*alloc));
            let sweeps = left.map(|(volume, alloc)| async move {
                let undone = self.unmount(&volume, alloc, Instant::now() + TIMEOUT).await;
                undone.inspect_err(|status| tracing::warn!(alloc = alloc.short(), code = ?status.code(), "cannot unmount a volume yet")).is_ok()
            });
            let is_clean = join_all(sweeps).await.into_iter().all(|is_done| is_done);
            tokio::select! {
                _ = live.changed() => {}
                _ = plugins.changed(), if !is_clean => {}
                () = sleep(SWEEP_AGAIN), if !is_clean => {}
            }
        }
    }
}
