//! Small files of text, and a data directory that belongs to one process.

use std::{
    fs::{DirBuilder, File, TryLockError},
    io::{self, Read},
    path::Path,
};

use crate::{
    api::{Error, ErrorKind},
    text::decode,
};

const MAX_TEXT_BYTES: u64 = 1 << 20;

pub fn read_text(path: &Path) -> Result<String, Error> {
    let unreadable = |cause: String| Error::invalid(format!("cannot read {}: {cause}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| unreadable(error.to_string()))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        return Err(unreadable("it is over the limit of 1 MiB; check that it is the right file".into()));
    }
    decode(&bytes).map_err(unreadable)
}

/// Whether a name from outside can stand for one directory, and no other place.
#[cfg(feature = "cli")]
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
}

/// Creates a directory, and any missing parents, that only this user can enter.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    builder.recursive(true).create(path)
}

/// Creates the directory if need be, and holds it for as long as the returned file is open.
pub fn claim_dir(dir: &Path) -> Result<File, Error> {
    let unusable = |error: io::Error| {
        let dir = dir.display();
        Error::unavailable(format!(
            "cannot write to the data directory {dir}: {error}; fix that, or name another directory"
        ))
    };
    create_private_dir(dir).map_err(unusable)?;
    let lock = File::options().create(true).append(true).open(dir.join("lock")).map_err(unusable)?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::Error(error)) => Err(unusable(error)),
        Err(TryLockError::WouldBlock) => Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "{} is locked by another process; stop that one, or give this one its own data directory",
                dir.display()
            ),
        )),
    }
}
