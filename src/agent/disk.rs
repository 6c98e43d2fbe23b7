//! The agent's data directory.
//!
//! ```text
//! identity.json, lease.json
//! alloc/ID/alloc/{data,logs,tmp}, alloc/ID/TASK/{local,secrets,tmp}    what tasks see
//! state/ID/orders.json, state/ID/TASK.d/                               what the agent needs after a restart
//! csi/records/VOLUME.ID                                                what is or may be mounted
//! csi/staging/VOLUME, csi/mounts/VOLUME.ID, csi/TASK.sock              what plugins see
//! ```

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};
use unmoor_state::AllocId;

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

    pub fn alloc_state(&self, id: AllocId) -> PathBuf {
        self.0.join("state").join(id.to_string())
    }

    pub fn orders(&self, id: AllocId) -> PathBuf {
        self.alloc_state(id).join("orders.json")
    }

    pub fn task_state(&self, id: AllocId, task: &str) -> PathBuf {
        self.alloc_state(id).join(format!("{task}.d"))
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

    pub fn mounts(&self) -> Vec<(Digest, AllocId)> {
        let mount = |entry: fs::DirEntry| {
            let name = entry.file_name().into_string().ok()?;
            let (volume, alloc) = name.split_once('.')?;
            Some((Digest(volume.into()), alloc.parse().ok()?))
        };
        fs::read_dir(self.0.join("csi/records")).into_iter().flatten().flatten().filter_map(mount).collect()
    }

    pub fn users_of(&self, volume: &Digest) -> Vec<AllocId> {
        self.mounts().into_iter().filter(|(other, _)| other == volume).map(|(_, alloc)| alloc).collect()
    }

    pub fn saved_allocs(&self) -> Vec<AllocId> {
        entries(&self.0.join("state")).iter().filter_map(|path| alloc_named_by(path)).collect()
    }
}

pub fn alloc_named_by(path: &Path) -> Option<AllocId> {
    path.file_name()?.to_str()?.parse().ok()
}

/// The directories in a directory; none if it is missing.
pub fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir)
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
        .collect()
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn replace(path: &Path, value: &impl Serialize, sync: bool) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    if sync {
        file.sync_all()?;
    }
    fs::rename(draft, path)
}

/// Replaces a file in one step. That is enough for what only matters until the machine restarts.
pub fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, value, false)
}

/// The same, for what must survive a power cut.
pub fn write_durably(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, value, true)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}
