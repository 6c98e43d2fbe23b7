//! The agent's data directory.
//!
//! ```text
//! identity.json, lease.json
//! alloc/ID/alloc/{data,logs,tmp}, alloc/ID/TASK/{local,secrets,tmp}    what tasks see
//! state/ID/orders.json, state/ID/TASK.d/                               what the agent needs after a restart
//! ```

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use serde::{Serialize, de::DeserializeOwned};
use unmoor_state::AllocId;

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

    pub fn saved_allocs(&self) -> Vec<AllocId> {
        entries(&self.0.join("state")).iter().filter_map(|path| alloc_named_by(path)).collect()
    }
}

pub fn alloc_named_by(path: &Path) -> Option<AllocId> {
    path.file_name()?.to_str()?.parse().ok()
}

/// Whether a name from the server can stand for one directory, and no other place.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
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
