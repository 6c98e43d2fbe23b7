//! The back end for one server: a redb file, synced at every commit.

use std::{
    fs::File,
    path::{Path, PathBuf},
    thread,
};

use redb::{Database, ReadTransaction, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use unmoor_actors::{Backend, BackendError};
use unmoor_state::{Index, Key, Record};

use super::codec;
use crate::{Error, files};

const META: TableDefinition<&str, u64> = TableDefinition::new("meta");
const RECORDS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("records");

type Fallible<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub struct Redb {
    path: PathBuf,
    cache_bytes: usize,
    database: Option<Database>,
    /// redb's own lock lapses while the file is reopened after a failure. This one does not.
    _lock: File,
}

/// The index of the last commit, or `None` in a file that has had none. Refuses a newer format.
fn stored_index(read: &ReadTransaction) -> Fallible<Option<Index>> {
    let meta = match read.open_table(META) {
        Err(TableError::TableDoesNotExist(_)) => return Ok(None),
        other => other?,
    };
    codec::check_format(meta.get("format")?.ok_or("it has no format version")?.value())?;
    Ok(Some(meta.get("index")?.ok_or("it has no index")?.value()))
}

/// Decoding is most of a start's work, and allocations are most of the records, so two threads share those.
fn read_all(read: &ReadTransaction) -> Fallible<Vec<Record>> {
    const MIDDLE: &[u8] = b"a\xa0";
    let table = read.open_table(RECORDS)?;
    let decode = |is_first: bool| -> Fallible<Vec<Record>> {
        let entries = if is_first { table.range(..MIDDLE) } else { table.range(MIDDLE..) }?;
        entries.map(|entry| Ok(codec::decode(entry?.1.value())?)).collect()
    };
    thread::scope(|scope| {
        let rest = thread::Builder::new().spawn_scoped(scope, || decode(false))?;
        let mut records = decode(true)?;
        records.extend(rest.join().or(Err("the thread that read it has panicked"))??);
        Ok(records)
    })
}

impl Redb {
    /// Takes the directory. The file is opened by `load`.
    pub fn claim(dir: &Path, cache_bytes: usize) -> Result<Self, Error> {
        Ok(Self { _lock: files::claim_dir(dir)?, path: dir.join("state.redb"), cache_bytes, database: None })
    }

    fn reopen(&mut self) -> Fallible<(Index, Vec<Record>)> {
        self.database = None;
        let mut builder = Database::builder();
        builder.set_cache_size(self.cache_bytes);
        // Opening for writing changes the file, so look first. This fails if the file needs repair.
        if let Ok(database) = builder.open_read_only(&self.path) {
            stored_index(&database.begin_read()?)?;
        }
        let database = builder.create(&self.path)?;
        #[cfg(unix)]
        File::open(self.path.parent().unwrap_or(Path::new(".")))?.sync_all()?;
        let read = database.begin_read()?;
        let index = stored_index(&read)?;
        let records = if index.is_some() { read_all(&read)? } else { Vec::new() };
        self.database = Some(database);
        Ok((index.unwrap_or(0), records))
    }

    fn write(&self, index: Index, writes: &[(Key, Option<Record>)]) -> Fallible<()> {
        let write = self.database.as_ref().ok_or("it is not open")?.begin_write()?;
        {
            let (mut meta, mut records) = (write.open_table(META)?, write.open_table(RECORDS)?);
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
}

impl Backend for Redb {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        self.reopen().map_err(|error| BackendError(format!("cannot open {}: {error}", self.path.display())))
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        self.write(index, writes).map_err(|error| {
            BackendError(format!(
                "cannot write {}: {error}; check the disk's free space",
                self.path.display()
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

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
            prepare(&backend.path);
            let before = fs::read(&backend.path).unwrap();
            let error = backend.load().unwrap_err();
            assert!(error.0.contains(expected), "{error}");
            assert!(fs::read(&backend.path).unwrap() == before);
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
