//! The files of a server's data directory, and how a new store is put in place.
//!
//! | File | Meaning |
//! |---|---|
//! | `lock` | Held by the running server. It also shows that the directory has been used |
//! | `first-start` | The directory has never had a store. Made before `lock`, and removed once there is one |
//! | `state.redb` | The store. It gets this name only when it is whole and synced |
//! | `state.redb.new` | A store that is being written |
//! | `state.redb.kept-N` | A store that was damaged or replaced. Never read or deleted |
//! | `last-commit` | The index of an acknowledged commit. It is not synced, so it may lag |
//! | `restored-from` | The snapshot that `--restore` has loaded here |

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use unmoor_state::model::Index;

use crate::{api::Error, config::files};

const FIRST_START: &str = "first-start";
const LAST_COMMIT: &str = "last-commit";

pub struct DataDir {
    path: PathBuf,
    /// redb's own lock lapses while its file is reopened after a failure. This one does not.
    _lock: File,
}

pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

fn sync_dir(path: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(path)?.sync_all() } else { Ok(()) }
}

fn mark_if_unused(path: &Path) -> io::Result<()> {
    files::create_private_dir(path)?;
    if path.join("lock").try_exists()? || path.join("state.redb").is_symlink() {
        return Ok(());
    }
    if path.join("state.redb").try_exists()? {
        return Ok(());
    }
    File::create(path.join(FIRST_START))?;
    sync_dir(path)
}

impl DataDir {
    /// Creates the directory if need be, and locks it. A new cluster may start in one that was never used.
    pub fn claim(path: &Path) -> Result<Self, Error> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        mark_if_unused(path).map_err(|error| {
            Error::unavailable(format!(
                "cannot write to the data directory {}: {error}; fix that, or name another directory",
                path.display()
            ))
        })?;
        Self::claim_without_first_start(path)
    }

    /// As [`Self::claim`], but if no store is put in place, later starts refuse the directory.
    pub fn claim_without_first_start(path: &Path) -> Result<Self, Error> {
        Ok(Self { _lock: files::claim_dir(path)?, path: path.into() })
    }

    pub fn store(&self) -> PathBuf {
        self.path.join("state.redb")
    }

    pub fn draft(&self) -> PathBuf {
        self.path.join("state.redb.new")
    }

    pub fn sync(&self) -> io::Result<()> {
        sync_dir(&self.path)
    }

    pub fn is_first_start(&self) -> io::Result<bool> {
        Ok(self.path.join(FIRST_START).try_exists()? && !self.store().try_exists()?)
    }

    pub fn end_first_start(&self) -> io::Result<()> {
        remove_if_present(&self.path.join(FIRST_START))?;
        self.sync()
    }

    /// Makes the draft the store, in one step.
    pub fn install_draft(&self) -> io::Result<()> {
        remove_if_present(&self.path.join(LAST_COMMIT))?;
        self.sync()?;
        fs::rename(self.draft(), self.store())?;
        self.sync()
    }

    /// Moves the store to a name that is not taken, and returns that.
    pub fn keep_store_aside(&self) -> io::Result<PathBuf> {
        let mut number = 1;
        loop {
            let kept = self.path.join(format!("state.redb.kept-{number}"));
            if !kept.try_exists()? {
                fs::rename(self.store(), &kept)?;
                self.sync()?;
                return Ok(kept);
            }
            number += 1;
        }
    }

    /// The store has had a commit with this index. 0 if that is not known.
    pub fn last_commit(&self) -> Index {
        let text = files::read_text(&self.path.join(LAST_COMMIT)).unwrap_or_default();
        text.trim().parse().unwrap_or(0)
    }

    /// Call this only once the commit is synced.
    pub fn note_commit(&self, index: Index) -> io::Result<()> {
        // Overwritten in place at a fixed width, so that a crash never finds the file empty.
        let path = self.path.join(LAST_COMMIT);
        let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
        io::Write::write_all(&mut file, format!("{index:020}\n").as_bytes())
    }
}
