//! Where things are in the agent's data directory.
//!
//! ```text
//! identity.json, lease.json, lock
//! alloc/ID/alloc/{data,logs,tmp}, alloc/ID/TASK/{local,secrets,tmp}    what tasks see
//! state/ID/{orders,probe}.json, state/ID/TASK.d/                       what the agent needs after a restart
//! csi/records/VOLUME.ID                                                what is or may be mounted
//! csi/staging/VOLUME, csi/mounts/VOLUME.ID, csi/TASK.sock              what plugins see
//! ```

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use sha2::{Digest as _, Sha256};
use unmoor_state::model::AllocId;

use crate::agent::os::disk;

/// Stands in a path for a name that may hold anything.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(String);

impl Digest {
    pub fn of(scope: &str, name: &str) -> Self {
        let hash = Sha256::new().chain_update(scope).chain_update([0]).chain_update(name).finalize();
        Self(hash[..16].iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

pub struct Layout(PathBuf);

impl Layout {
    pub fn new(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// Whether `root` exists, and is not this directory under another name.
    pub fn is_other_than(&self, root: &Path) -> io::Result<bool> {
        let other = match fs::metadata(root) {
            Ok(other) => other,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Ok(true),
            Err(error) => return Err(error),
        };
        let own = disk::if_present(fs::metadata(&self.0))?;
        Ok(own.is_none_or(|own| (own.dev(), own.ino()) != (other.dev(), other.ino())))
    }

    pub fn lock(&self) -> PathBuf {
        self.0.join("lock")
    }

    pub fn write_probe(&self) -> PathBuf {
        self.0.join("probe")
    }

    pub fn identity(&self) -> PathBuf {
        self.0.join("identity.json")
    }

    pub fn lease(&self) -> PathBuf {
        self.0.join("lease.json")
    }

    pub fn allocs(&self) -> PathBuf {
        self.0.join("alloc")
    }

    pub fn alloc(&self, id: AllocId) -> PathBuf {
        self.allocs().join(id.to_string())
    }

    /// What an allocation's tasks know as `NOMAD_ALLOC_DIR`.
    pub fn shared_dir(&self, id: AllocId) -> PathBuf {
        self.alloc(id).join("alloc")
    }

    pub fn root_of_shared_dir(dir: &Path) -> Option<&Path> {
        dir.ancestors().nth(3)
    }

    pub fn alloc_of_shared_dir(&self, dir: &Path) -> Option<AllocId> {
        alloc_named_by(dir.parent()?).filter(|id| self.shared_dir(*id) == dir)
    }

    pub fn task_of_state(&self, dir: &Path) -> Option<(AllocId, String)> {
        let alloc = alloc_named_by(dir.parent()?)?;
        let task = dir.file_name()?.to_str()?.strip_suffix(".d")?;
        (self.task_state_dir(alloc, task) == dir).then(|| (alloc, task.into()))
    }

    pub fn alloc_state_dir(&self, id: AllocId) -> PathBuf {
        self.0.join("state").join(id.to_string())
    }

    pub fn desired_file(&self, id: AllocId) -> PathBuf {
        self.alloc_state_dir(id).join("orders.json")
    }

    pub fn probe_record(&self, id: AllocId) -> PathBuf {
        self.alloc_state_dir(id).join("probe.json")
    }

    pub fn task_state_dir(&self, id: AllocId, task: &str) -> PathBuf {
        self.alloc_state_dir(id).join(format!("{task}.d"))
    }

    pub fn mount_record(&self, volume: &Digest, alloc: AllocId) -> PathBuf {
        self.0.join(format!("csi/records/{}.{alloc}", volume.0))
    }

    pub fn mount_point(&self, volume: &Digest, alloc: AllocId) -> PathBuf {
        self.0.join(format!("csi/mounts/{}.{alloc}", volume.0))
    }

    pub fn staging(&self, volume: &Digest) -> PathBuf {
        self.0.join("csi/staging").join(&volume.0)
    }

    /// Short, since the path of a socket can have only about a hundred bytes.
    pub fn plugin_socket(&self, alloc: AllocId, task: &str) -> PathBuf {
        self.0.join(format!("csi/{}.sock", &Digest::of(&alloc.to_string(), task).0[..12]))
    }

    /// The mounts that have a record.
    pub fn recorded_mounts(&self) -> io::Result<Vec<(Digest, AllocId)>> {
        let mount = |path: &PathBuf| {
            let (volume, alloc) = path.file_name()?.to_str()?.split_once('.')?;
            Some((Digest(volume.into()), alloc.parse().ok()?))
        };
        Ok(disk::list(&self.0.join("csi/records"))?.iter().filter_map(mount).collect())
    }

    /// Every mount point and staging directory, with or without a record.
    pub fn mount_dirs(&self) -> io::Result<Vec<(Digest, PathBuf)>> {
        let paths =
            [disk::list(&self.0.join("csi/mounts"))?, disk::list(&self.0.join("csi/staging"))?].concat();
        let with_volume = |path: PathBuf| Some((Digest(path.file_stem()?.to_str()?.into()), path));
        Ok(paths.into_iter().filter_map(with_volume).collect())
    }

    pub fn users_of(&self, volume: &Digest) -> io::Result<Vec<AllocId>> {
        Ok(self
            .recorded_mounts()?
            .into_iter()
            .filter(|(other, _)| other == volume)
            .map(|(_, alloc)| alloc)
            .collect())
    }

    pub fn saved_allocs(&self) -> io::Result<Vec<AllocId>> {
        Ok(disk::subdirs(&self.0.join("state"))?.iter().filter_map(|path| alloc_named_by(path)).collect())
    }
}

pub fn alloc_named_by(path: &Path) -> Option<AllocId> {
    path.file_name()?.to_str()?.parse().ok()
}
