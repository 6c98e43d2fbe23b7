//! The record on disk of each mount.
//!
//! A mount is recorded before the plugin is called, and the record is removed only once the mount is undone.
//! So whenever the agent is killed, the next one finds all that has to be cleaned up.

use std::{fs, io, path::PathBuf};

use serde::{Deserialize, Serialize};
use unmoor_state::model::{AllocId, Index};

use crate::agent::{
    context::Context,
    local_state::layout::Digest,
    os::{clock::BOOT_ID, disk},
    tasks::process,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct MountRecord {
    pub plugin: String,
    pub external_id: String,
    pub epoch: Index,
    pub stages: bool,
    pub boot_id: String,
    pub is_complete: bool,
    /// The data directory whose agent made the mount. Missing if that was of release 0.2.0.
    #[serde(default)]
    pub data_dir: Option<PathBuf>,
}

impl Context {
    pub fn mount_record(&self, volume: &Digest, alloc: AllocId) -> Option<MountRecord> {
        disk::read(&self.layout.mount_record(volume, alloc))
    }

    pub fn is_mounted(&self, volume: &Digest, alloc: AllocId) -> bool {
        let Some(record) = self.mount_record(volume, alloc) else { return false };
        if !record.is_complete {
            return false;
        }
        // No mount outlives a restart of the machine.
        if record.boot_id != *BOOT_ID {
            return false;
        }
        !matches!(self.foreign_owner(&record, alloc), Ok(Some(_)))
    }

    /// The data directory that this record was copied from, if the mount was made there and may still be live.
    pub fn foreign_owner(&self, record: &MountRecord, alloc: AllocId) -> io::Result<Option<PathBuf>> {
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
        for (volume, alloc) in self.layout.recorded_mounts()? {
            if let Some(record) = self.mount_record(&volume, alloc)
                && record.data_dir.is_none()
                && let Some(owner) = self.foreign_owner(&record, alloc)?
            {
                disk::write(
                    &self.layout.mount_record(&volume, alloc),
                    &MountRecord { data_dir: Some(owner), ..record },
                )?;
            }
        }
        Ok(())
    }

    /// Drops the records of mounts that are another agent's. Returns how many of this agent's own are left.
    pub fn drop_foreign_mount_records(&self) -> io::Result<usize> {
        let mut own = 0;
        for (volume, alloc) in self.layout.recorded_mounts()? {
            match self.mount_record(&volume, alloc) {
                Some(record) if self.foreign_owner(&record, alloc)?.is_some() => {
                    fs::remove_file(self.layout.mount_record(&volume, alloc))?;
                }
                _ => own += 1,
            }
        }
        Ok(own)
    }
}
