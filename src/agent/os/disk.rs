//! Reads and writes of the agent's files. A write is atomic, and still works on a full disk where it can.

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

/// Enough for any record that is written to reserved space.
const RESERVED_BYTES: usize = 1024;

/// Tells a missing file from every other failure.
pub fn if_present<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn list(dir: &Path) -> io::Result<Vec<PathBuf>> {
    if_present(fs::read_dir(dir))?.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
}

/// The directories in a directory; none if it is missing.
pub fn subdirs(dir: &Path) -> io::Result<Vec<PathBuf>> {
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

fn temp_path(path: &Path) -> PathBuf {
    path.with_extension("new")
}

/// The file is not truncated first, which would give up the space that was reserved.
fn write_temp(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let mut file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(temp_path(path))?;
    file.write_all(bytes)?;
    file.set_len(bytes.len() as u64)?;
    Ok(file)
}

/// Reserves space, so that the next write of this file works on a full disk.
pub fn reserve(path: &Path) -> io::Result<()> {
    write_temp(path, &[b' '; RESERVED_BYTES]).map(drop)
}

#[derive(Clone, Copy, PartialEq)]
enum Durability {
    UntilReboot,
    PowerCut,
}

fn replace(path: &Path, value: &impl Serialize, durability: Durability) -> io::Result<()> {
    let bytes = serde_json::to_vec(value)?;
    let sync = |file: File| if durability == Durability::PowerCut { file.sync_all() } else { Ok(()) };
    match write_temp(path, &bytes).and_then(sync).and_then(|()| fs::rename(temp_path(path), path)) {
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
