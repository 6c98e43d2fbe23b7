//! The agent's data directory.
//!
//! ```text
//! identity.json, lease.json, lock
//! alloc/ID/alloc/{data,logs,tmp}, alloc/ID/TASK/{local,secrets,tmp}    what tasks see
//! state/ID/orders.json, state/ID/TASK.d/                               what the agent needs after a restart
//! csi/records/VOLUME.ID                                                what is or may be mounted
//! csi/staging/VOLUME, csi/mounts/VOLUME.ID, csi/TASK.sock              what plugins see
//! ```

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest as _, Sha256};
use unmoor_state::model::AllocId;

/// Room for any record that is written to a reserved draft.
const RESERVED_BYTES: usize = 1024;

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
        let own = if_present(fs::metadata(&self.0))?;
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
        (self.task_state(alloc, task) == dir).then(|| (alloc, task.into()))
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

    /// The mounts that have a record.
    pub fn try_mounts(&self) -> io::Result<Vec<(Digest, AllocId)>> {
        let mount = |path: &PathBuf| {
            let (volume, alloc) = path.file_name()?.to_str()?.split_once('.')?;
            Some((Digest(volume.into()), alloc.parse().ok()?))
        };
        Ok(list(&self.0.join("csi/records"))?.iter().filter_map(mount).collect())
    }

    /// Every mount point and staging directory, with or without a record.
    pub fn mount_dirs(&self) -> io::Result<Vec<(Digest, PathBuf)>> {
        let paths = [list(&self.0.join("csi/mounts"))?, list(&self.0.join("csi/staging"))?].concat();
        let with_volume = |path: PathBuf| Some((Digest(path.file_stem()?.to_str()?.into()), path));
        Ok(paths.into_iter().filter_map(with_volume).collect())
    }

    pub fn users_of(&self, volume: &Digest) -> io::Result<Vec<AllocId>> {
        Ok(self
            .try_mounts()?
            .into_iter()
            .filter(|(other, _)| other == volume)
            .map(|(_, alloc)| alloc)
            .collect())
    }

    pub fn saved_allocs(&self) -> io::Result<Vec<AllocId>> {
        Ok(try_entries(&self.0.join("state"))?.iter().filter_map(|path| alloc_named_by(path)).collect())
    }
}

pub fn alloc_named_by(path: &Path) -> Option<AllocId> {
    path.file_name()?.to_str()?.parse().ok()
}

/// Tells a missing file from every other failure.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    if_present(fs::read_dir(dir))?.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
}

/// The directories in a directory; none if it is missing.
pub fn try_entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(list(dir)?.into_iter().filter(|path| path.is_dir()).collect())
}

/// Whether `path` is known to no longer lead to that open file.
pub fn is_replaced(path: &Path, file: impl AsFd) -> bool {
    match (rustix::fs::stat(path), rustix::fs::fstat(file)) {
        (Ok(named), Ok(open)) => (named.st_dev, named.st_ino) != (open.st_dev, open.st_ino),
        (Err(error), _) => error == rustix::io::Errno::NOENT,
        (Ok(_), Err(_)) => false,
    }
}

/// Never recursive: whatever is in there may be a volume's data.
pub fn remove_mount_point(path: &Path) {
    let _ = if path.is_symlink() { fs::remove_file(path) } else { fs::remove_dir(path) };
}

/// `None` if the file is missing or damaged.
pub fn try_read<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    Ok(if_present(fs::read(path))?.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

/// For callers to whom a file that cannot be read is as good as none.
pub fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    try_read(path).ok()?
}

fn draft_of(path: &Path) -> PathBuf {
    path.with_extension("new")
}

/// It is not truncated first, which would give up the room that was reserved.
fn write_draft(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(draft_of(path))?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)?;
    Ok(file)
}

/// Sets room aside, so that the next write of this file works on a full disk.
pub fn reserve(path: &Path) -> io::Result<()> {
    write_draft(path, &[b' '; RESERVED_BYTES]).map(drop)
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    UntilReboot,
    PowerCut,
}

fn replace(path: &Path, value: &impl Serialize, durability: Durability) -> io::Result<()> {
    let bytes = serde_json::to_vec(value)?;
    let sync = |file: File| if durability == Durability::PowerCut { file.sync_all() } else { Ok(()) };
    match write_draft(path, &bytes).and_then(sync).and_then(|()| fs::rename(draft_of(path), path)) {
        Err(full) if matches!(full.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded) => {
            overwrite(path, bytes).and_then(sync).map_err(|_| full)
        }
        outcome => outcome,
    }
}

/// On a full disk, a file can still be rewritten within the blocks that it has.
fn overwrite(path: &Path, mut bytes: Vec<u8>) -> io::Result<File> {
    let mut file = File::options().write(true).open(path)?;
    let metadata = file.metadata()?;
    if bytes.len() as u64 > metadata.len().max(metadata.blocks() * 512) {
        return Err(io::ErrorKind::StorageFull.into());
    }
    // JSON may end in spaces, so a single write replaces all of the old text.
    bytes.resize(bytes.len().max(metadata.len() as usize), b' ');
    file.write_all(&bytes)?;
    Ok(file)
}

/// Replaces a file in one step. That is enough for what only matters until the machine restarts.
pub fn write(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, value, Durability::UntilReboot)
}

/// The same, for what must survive a power cut.
pub fn write_durably(path: &Path, value: &impl Serialize) -> io::Result<()> {
    replace(path, value, Durability::PowerCut)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}
