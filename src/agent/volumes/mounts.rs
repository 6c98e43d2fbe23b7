//! Mounts volumes through their node plugins.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::Duration,
};

use tokio::{
    sync::{OwnedMutexGuard, watch},
    time::Instant,
};
use tonic::Status;
use unmoor_state::model::{AllocId, Capability, Index, PluginInstance, PluginKind};

use super::mount_records::MountRecord;
use crate::{
    agent::{
        context::Context,
        local_state::layout::Digest,
        os::{blocking::run_blocking, clock::BOOT_ID, disk},
    },
    config::files::create_private_dir,
    csi::Client,
    wire::protocol::Grant,
};

/// Staging may have to check or format a file system.
pub const MOUNT_TIMEOUT: Duration = Duration::from_secs(120);
#[derive(Default)]
pub struct Mounts {
    /// Allocations whose processes may run, or are yet to.
    pub live: watch::Sender<BTreeSet<AllocId>>,
    locks: Mutex<BTreeMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
    /// Why the last sweep left a mount of that allocation in place.
    failures: Mutex<BTreeMap<AllocId, String>>,
}

impl Mounts {
    pub fn failures(&self) -> MutexGuard<'_, BTreeMap<AllocId, String>> {
        self.failures.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn failure_of(&self, alloc: AllocId) -> Option<String> {
        self.failures().get(&alloc).cloned()
    }
}

impl Context {
    /// A node plugin gets one call at a time for a volume.
    pub async fn lock_volume(&self, volume: &Digest) -> OwnedMutexGuard<()> {
        let lock = {
            let mut locks = self.mounts.locks.lock().unwrap_or_else(PoisonError::into_inner);
            locks.retain(|_, lock| lock.strong_count() > 0);
            let lock = locks.get(volume).and_then(Weak::upgrade).unwrap_or_default();
            locks.insert(volume.clone(), Arc::downgrade(&lock));
            lock
        };
        lock.lock_owned().await
    }

    pub fn node_plugin(&self, id: &str) -> Result<(PluginInstance, Client), Status> {
        self.plugins
            .find(id, PluginKind::mounts)
            .ok_or_else(|| Status::unavailable(format!("plugin {id} does not run on this node")))
    }

    pub fn is_live(&self, alloc: AllocId) -> bool {
        self.mounts.live.borrow().contains(&alloc)
    }

    pub async fn mount(&self, volume: &Digest, alloc: AllocId, grant: &Grant) -> Result<(), Status> {
        let _lock = self.lock_volume(volume).await;
        let deadline = Instant::now() + MOUNT_TIMEOUT;
        if !self.is_live(alloc) {
            return Err(Status::cancelled("the allocation has ended"));
        }
        self.undo_stale_mounts(volume, alloc, grant.epoch, deadline).await?;
        let (plugin, client) = self.node_plugin(&grant.plugin_id)?;
        if !plugin.healthy {
            return Err(Status::unavailable(format!(
                "plugin {} is not healthy: {}",
                plugin.id, plugin.description
            )));
        }

        let stages = plugin.capabilities.contains(&Capability::Stage);
        let staging = stages.then(|| self.layout.staging(volume));
        let target = self.layout.mount_point(volume, alloc);
        let record_path = self.layout.mount_record(volume, alloc);
        for dir in [record_path.parent(), target.parent(), staging.as_deref()].into_iter().flatten() {
            create_private_dir(dir)?;
        }
        let record = MountRecord {
            plugin: grant.plugin_id.clone(),
            external_id: grant.external_id.clone(),
            epoch: grant.epoch,
            stages,
            boot_id: BOOT_ID.clone(),
            is_complete: false,
            data_dir: Some(self.layout.root().into()),
        };
        let save = |record: MountRecord| {
            let path = record_path.clone();
            run_blocking(move || disk::write_durably(&path, &record))
        };

        // The record comes first, so that a crash from here on leaves no mount unknown.
        save(record.clone()).await?;
        if let Some(staging) = &staging {
            client.stage(grant, staging, deadline).await?;
        }
        client.publish(grant, staging.as_deref(), &target, deadline).await?;
        save(MountRecord { is_complete: true, ..record }).await?;
        Ok(())
    }

    /// Undoes other allocations' mounts of the volume that were granted in another epoch.
    async fn undo_stale_mounts(
        &self,
        volume: &Digest,
        alloc: AllocId,
        epoch: Index,
        deadline: Instant,
    ) -> Result<(), Status> {
        for other in self.layout.users_of(volume)?.into_iter().filter(|other| *other != alloc) {
            let is_stale = self.mount_record(volume, other).is_some_and(|record| record.epoch != epoch);
            if is_stale && let Err(status) = self.undo_mount(volume, other, None, deadline).await {
                return Err(Status::unavailable(format!(
                    "a stale mount of allocation {} must go first: {}",
                    other.short(),
                    status.message()
                )));
            }
        }
        Ok(())
    }
}
