//! Finds a process that can still write to a volume, for the detach of `--strict`.
//!
//! Removing a link takes nothing from a process that has a file open, so the detach has to wait for its end.

use std::{
    collections::BTreeSet,
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

const OWNER_MAY_WRITE: u32 = 0o200;

/// Which open files show that a process belongs to the node. All nodes of a provider share one machine.
#[derive(Clone, Copy)]
pub enum OpenFiles {
    /// No other node has the volume.
    All,
    /// Other nodes only read it.
    Writable,
    /// The files could be another node's.
    None,
}

/// Returns the ID of a process that was given one of the node's `mounts`, or has files in `volume` open.
///
/// It sees only the processes that the plugin's user may inspect.
pub fn find_user(volume: &Path, mounts: &BTreeSet<String>, counted: OpenFiles) -> io::Result<Option<u32>> {
    let volume = volume.canonicalize()?;
    for entry in fs::read_dir("/proc")? {
        let entry = entry?;
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let process = entry.path();
        if was_given_mount(&process, mounts)? || has_open_files(&process, &volume, counted)? {
            return Ok(Some(pid));
        }
    }
    Ok(None)
}

/// Turns the errors of a process that has ended, or is another user's, into `None`.
fn if_visible<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) => {
            Ok(None)
        }
        Err(error) if error.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => Ok(None),
        Err(error) => Err(error),
    }
}

/// A task finds its volume through a variable, and can open it again for as long as it runs.
fn was_given_mount(process: &Path, mounts: &BTreeSet<String>) -> io::Result<bool> {
    let environment = if_visible(fs::read(process.join("environ")))?.unwrap_or_default();
    let environment = String::from_utf8_lossy(&environment);
    let mut variables = environment.split('\0').filter_map(|variable| variable.split_once('='));
    Ok(variables.any(|(_, value)| mounts.contains(value)))
}

fn has_open_files(process: &Path, volume: &Path, counted: OpenFiles) -> io::Result<bool> {
    let links = match counted {
        OpenFiles::None => return Ok(false),
        OpenFiles::Writable => writable(descriptors(process)?)?,
        OpenFiles::All => [descriptors(process)?, vec![process.join("cwd")]].concat(),
    };
    for link in links {
        if if_visible(fs::read_link(link))?.is_some_and(|file| file.starts_with(volume)) {
            return Ok(true);
        }
    }
    Ok(false)
}

fn descriptors(process: &Path) -> io::Result<Vec<PathBuf>> {
    let listing =
        fs::read_dir(process.join("fd")).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    Ok(if_visible(listing)?.unwrap_or_default())
}

/// The permissions of a descriptor's link tell how the file was opened.
fn writable(descriptors: Vec<PathBuf>) -> io::Result<Vec<PathBuf>> {
    let mut writable = Vec::new();
    for descriptor in descriptors {
        let link = if_visible(fs::symlink_metadata(&descriptor))?;
        if link.is_some_and(|link| link.permissions().mode() & OWNER_MAY_WRITE != 0) {
            writable.push(descriptor);
        }
    }
    Ok(writable)
}
