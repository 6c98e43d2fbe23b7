//! The back end for one server: a redb file, synced at every commit.

use std::{
    fs, io,
    ops::Bound,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    thread,
};

use redb::{
    Database, DatabaseError, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError,
};
use unmoor_actors::{Backend, BackendError};
use unmoor_state::model::{Index, Interner, Key, Record};

use super::{
    codec,
    data_dir::{DataDir, remove_if_present},
};
use crate::api::Error;

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");
const RECOVERY: &str = "start the server with `--restore FILE` to load a snapshot, \
    or give it an empty data directory to start a new cluster";

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("it is missing, though this directory has been used; put the file back, {RECOVERY}")]
    Missing,
    #[error("it is damaged ({0}); {RECOVERY}")]
    Damaged(String),
    /// The file may be sound: its format is newer, or the machine has failed to read it.
    #[error("{0}")]
    Unusable(String),
}

impl<E: Into<redb::Error>> From<E> for OpenError {
    fn from(error: E) -> Self {
        use io::ErrorKind::{InvalidData, UnexpectedEof};
        match error.into() {
            redb::Error::Io(error) if !matches!(error.kind(), InvalidData | UnexpectedEof) => {
                Self::Unusable(format!("{error}; check the disk, its free space and the file's permissions"))
            }
            redb::Error::DatabaseAlreadyOpen => {
                Self::Unusable("another process has it open; stop that".into())
            }
            error => Self::Damaged(error.to_string()),
        }
    }
}

fn damaged(cause: &str) -> OpenError {
    OpenError::Damaged(cause.into())
}

pub struct Redb {
    // Before `dir`, so that the file is closed while the directory is still locked.
    database: Option<Database>,
    pub(super) dir: DataDir,
    cache_bytes: usize,
}

/// The index of the last commit, or `None` in a file that has had none. Refuses a newer format.
fn stored_index(read: &ReadTransaction) -> Result<Option<Index>, OpenError> {
    let meta = match read.open_table(META) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(None),
        other => other?,
    };
    let format = meta.get("format")?.ok_or_else(|| damaged("it has no format version"))?;
    codec::check_format(format.value()).map_err(OpenError::Unusable)?;
    Ok(Some(meta.get("index")?.ok_or_else(|| damaged("it has no index"))?.value()))
}

fn decode_row(key: &[u8], value: &[u8]) -> Result<Record, OpenError> {
    let record = codec::decode(value).map_err(OpenError::Damaged)?;
    if codec::encode_key(&record.key()) != key {
        return Err(damaged("a record is under another's key"));
    }
    Ok(record)
}

/// Decoding is most of a start's work, and allocations are most of the records, so two threads share those.
fn read_all(read: &ReadTransaction) -> Result<Vec<Record>, OpenError> {
    const MIDDLE: &[u8] = b"a\xa0";
    let table = read.open_table(RECORDS)?;
    let decode = |keys: (Bound<&[u8]>, Bound<&[u8]>)| -> Result<Vec<Record>, OpenError> {
        let entries = table.range(keys)?;
        let mut interner = Interner::default();
        entries
            .map(|entry| {
                let (key, value) = entry?;
                Ok(interner.intern(decode_row(key.value(), value.value())?))
            })
            .collect()
    };
    thread::scope(|scope| {
        let rest = thread::Builder::new()
            .spawn_scoped(scope, || decode((Bound::Included(MIDDLE), Bound::Unbounded)))?;
        let mut records = decode((Bound::Unbounded, Bound::Excluded(MIDDLE)))?;
        records.extend(rest.join().map_err(|_| damaged("redb cannot make sense of it"))??);
        Ok(records)
    })
}

fn write(database: &Database, index: Index, writes: &[(Key, Option<Record>)]) -> Fallible<()> {
    let write = database.begin_write()?;
    {
        let mut meta = write.open_table(META)?;
        let mut records = write.open_table(RECORDS)?;
        let format = meta.get("format")?.map_or(0, |stored| stored.value());
        meta.insert(
            "format",
            format.max(codec::format_of(writes.iter().filter_map(|(_, record)| record.as_ref()))),
        )?;
        meta.insert("index", index)?;
        for (key, record) in writes {
            let key = codec::encode_key(key);
            match record {
                Some(record) => records.insert(&*key, &*codec::encode(record)?)?,
                None => records.remove(&*key)?,
            };
        }
    }
    Ok(write.commit()?)
}

impl Redb {
    /// Takes the directory. The file is opened by `load`.
    pub fn claim(dir: &Path, cache_bytes: usize) -> Result<Self, Error> {
        Ok(Self::in_dir(DataDir::claim(dir)?, cache_bytes))
    }

    pub(super) fn in_dir(dir: DataDir, cache_bytes: usize) -> Self {
        Self { database: None, dir, cache_bytes }
    }

    fn builder(&self) -> redb::Builder {
        let mut builder = Database::builder();
        builder.set_cache_size(self.cache_bytes);
        builder
    }

    /// Writes a whole store under the draft's name, and syncs it.
    pub(super) fn write_draft(&self, index: Index, writes: &[(Key, Option<Record>)]) -> Fallible<()> {
        remove_if_present(&self.dir.draft())?;
        let database = self.builder().create(self.dir.draft())?;
        write(&database, index, writes)?;
        database.close()?;
        Ok(self.dir.sync()?)
    }

    fn create_at_first_start(&self) -> Fallible<()> {
        if self.dir.is_first_start()? {
            self.write_draft(0, &[])?;
            self.dir.install_draft()?;
        }
        Ok(self.dir.end_first_start()?)
    }

    /// Opens the file once the checksum of every page in use holds. By default redb checks them only after a crash.
    fn open_verified(&self) -> Result<Database, OpenError> {
        let path = self.dir.store();
        match fs::metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(OpenError::Missing),
            Ok(file) if file.len() == 0 => return Err(damaged("it is empty")),
            other => other?,
        };
        // Opening for writing changes the file, so look first.
        match self.builder().set_check_integrity_on_open(true).open_read_only(&path) {
            Err(DatabaseError::RepairAborted) => return self.open_after_crash(),
            looked => stored_index(&looked?.begin_read()?)?,
        };
        Ok(self.builder().open(&path)?)
    }

    /// redb takes damage to the last commit for a commit that the crash cut short, and goes back to the one before.
    fn open_after_crash(&self) -> Result<Database, OpenError> {
        let database = self.builder().set_check_integrity_on_open(true).open(self.dir.store())?;
        let found = stored_index(&database.begin_read()?)?.unwrap_or(0);
        let acknowledged = self.dir.last_commit();
        if found >= acknowledged {
            return Ok(database);
        }
        // The repaired file looks sound, so the next start would accept it.
        let kept = self.dir.keep_store_aside()?;
        Err(OpenError::Damaged(format!(
            "it ends at index {found}, but index {acknowledged} was acknowledged; it is now {}, \
             and renaming it back accepts that loss",
            kept.display()
        )))
    }

    fn open_and_read(&mut self) -> Result<(Index, Vec<Record>), OpenError> {
        let database = self.open_verified()?;
        let read = database.begin_read()?;
        let index = stored_index(&read)?;
        let records = if index.is_some() { read_all(&read)? } else { Vec::new() };
        self.database = Some(database);
        Ok((index.unwrap_or(0), records))
    }

    pub(super) fn reopen(&mut self) -> Result<(Index, Vec<Record>), OpenError> {
        self.close();
        catch_unwind(AssertUnwindSafe(|| self.open_and_read()))
            .unwrap_or_else(|_| Err(damaged("redb cannot make sense of it")))
    }

    pub(super) fn close(&mut self) {
        self.database = None;
    }

    pub(super) fn cannot_open(&self, error: &OpenError) -> String {
        format!("cannot open {}: {error}", self.dir.store().display())
    }

    pub(super) fn cannot_write(&self, error: impl std::fmt::Display) -> String {
        format!("cannot write {}: {error}; check the disk's free space", self.dir.store().display())
    }

    /// Stores the host's term, and refuses one below the stored term. Call this after `load`.
    pub(super) fn take_term(&self, term: u64) -> Result<(), Error> {
        let highest = self.raise_term(term).map_err(|error| Error::unavailable(self.cannot_write(error)))?;
        if term < highest {
            return Err(super::stale_term(term));
        }
        Ok(())
    }

    /// Returns the term that was stored before.
    fn raise_term(&self, term: u64) -> Fallible<u64> {
        let write = self.database.as_ref().ok_or("it is not open")?.begin_write()?;
        let stored = write.open_table(META)?.get("term")?.map_or(0, |stored| stored.value());
        if stored < term {
            write.open_table(META)?.insert("term", term)?;
            write.commit()?;
        }
        Ok(stored)
    }

    fn note_commit(&self, index: Index) {
        // The commit is stored all the same. A note that lags only detects less.
        if let Err(error) = self.dir.note_commit(index) {
            tracing::debug!(%error, "cannot note the last commit");
        }
    }
}

impl Backend for Redb {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        self.create_at_first_start().map_err(|error| BackendError(self.cannot_write(error)))?;
        let (index, records) = self.reopen().map_err(|error| BackendError(self.cannot_open(&error)))?;
        self.note_commit(index);
        Ok((index, records))
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let database =
            self.database.as_ref().ok_or_else(|| BackendError(self.cannot_write("it is not open")))?;
        write(database, index, writes).map_err(|error| BackendError(self.cannot_write(error)))?;
        self.note_commit(index);
        Ok(())
    }
}

#[cfg(test)]
#[cfg(feature = "server")]
mod damage_tests;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newer_format_or_a_foreign_file_is_refused_and_left_untouched() {
        let newer = |path: &Path| {
            let database = Database::create(path).unwrap();
            let write = database.begin_write().unwrap();
            write.open_table(META).unwrap().insert("format", codec::FORMAT + 1).unwrap();
            write.commit().unwrap();
        };
        let foreign = |path: &Path| fs::write(path, "something else entirely ".repeat(999)).unwrap();
        for (prepare, expected) in
            [(&newer as &dyn Fn(&Path), "run the newer version"), (&foreign, "cannot open")]
        {
            let dir = tempfile::tempdir().unwrap();
            let mut backend = Redb::claim(dir.path(), 1 << 20).unwrap();
            prepare(&backend.dir.store());
            let before = fs::read(backend.dir.store()).unwrap();
            let error = backend.load().unwrap_err();
            assert!(error.0.contains(expected), "{error}");
            assert!(fs::read(backend.dir.store()).unwrap() == before);
        }
    }

    #[test]
    fn a_second_user_of_the_directory_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let _first = Redb::claim(dir.path(), 1 << 20).unwrap();
        assert!(
            Redb::claim(dir.path(), 1 << 20).err().unwrap().to_string().contains("locked by another process")
        );
    }
}
