//! `unmoor server --restore`: loads a snapshot into the back end before the engine starts.
//!
//! It never overwrites a cluster, and it acts once: the flag may be left in a unit file. The back end keeps a
//! receipt with the snapshot's path. It is the path and not the content, since a backup job may replace the file.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use unmoor_state::model::{Index, Record, State};

use super::{
    cache_bytes,
    data_dir::{DataDir, remove_if_present},
    redb::{OpenError, Redb},
    snapshot,
};
use crate::{
    api::{Error, ErrorKind},
    config::{Config, StoreConfig, StoreKind},
    store::etcd,
};

const RECEIPT: &str = "restored-from";
/// The lost store went on past the snapshot. A client that waits on one of those indexes must see a change.
const INDEX_GAP: Index = 1_000_000_000;

/// A snapshot file. It is read only if it is to be restored, so it may be deleted afterwards.
pub struct Source {
    path: PathBuf,
    max_mb: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Restored,
    AlreadyRestored,
}

impl Source {
    pub fn receipt(&self) -> &[u8] {
        self.path.as_os_str().as_encoded_bytes()
    }

    /// The state to start from.
    pub fn read(&self) -> Result<State, Error> {
        let name = self.path.display();
        let unreadable =
            |error| Error::invalid(format!("cannot read {name}: {error}; give --restore a snapshot file"));
        let file = fs::metadata(&self.path).map_err(unreadable)?;
        if !file.is_file() {
            return Err(unreadable(io::Error::other("it is not a regular file")));
        }
        if file.len() > self.max_mb << 20 {
            let limit = self.max_mb;
            return Err(Error::new(
                ErrorKind::TooLarge,
                format!(
                    "{name} is over the limit of {limit} MiB; check the file, or raise [http] max_snapshot_mb"
                ),
            ));
        }
        let (index, records) = snapshot::decode(&fs::read(&self.path).map_err(unreadable)?)
            .map_err(|error| Error::invalid(format!("{name}: {error}")))?;
        Ok(State::load(0, []).restored(index + INDEX_GAP, records))
    }
}

pub fn before_start(config: &Config, data_dir: &Path, file: &Path) -> Result<Outcome, Error> {
    let path = std::path::absolute(file)
        .map_err(|error| Error::invalid(format!("cannot use --restore {file:?}: {error}")))?;
    let source = Source { path, max_mb: config.http.max_snapshot_mb.get().into() };
    let (outcome, to_repeat) = match config.store.kind {
        StoreKind::Redb => (
            into_redb(&config.store, data_dir, &source)?,
            format!("first delete {}", data_dir.join(RECEIPT).display()),
        ),
        StoreKind::Etcd => {
            (etcd::restore::into_empty_prefix(&config.store, &source)?, "use another [store] prefix".into())
        }
        StoreKind::Memory => {
            return Err(Error::invalid(
                "the memory store keeps nothing, so --restore would roll the cluster back at every start; \
                 use the redb store, or start without the flag and run `unmoor snapshot restore FILE`",
            ));
        }
    };
    match outcome {
        Outcome::Restored => tracing::warn!(?file, "a snapshot was restored"),
        Outcome::AlreadyRestored => tracing::warn!(
            ?file,
            "--restore is ignored, since an earlier start has restored this file; remove the flag, \
             or to restore it again, {to_repeat}"
        ),
    }
    Ok(outcome)
}

/// Call this after a start without `--restore`: if the flag is given later, that is a new request.
pub fn forget(config: &StoreConfig, data_dir: &Path) {
    if config.kind == StoreKind::Redb
        && let Err(error) = remove_if_present(&data_dir.join(RECEIPT))
    {
        tracing::warn!(%error, "cannot delete {RECEIPT} from the data directory");
    }
}

/// Whether this is more than a server writes by itself, as when systemd has restarted it on an empty directory.
fn is_users_data(record: &Record) -> bool {
    match record {
        Record::Cluster(_) => false,
        // The default namespace, as it was made.
        Record::Namespace(namespace) => namespace.modify_index > 1,
        _ => true,
    }
}

fn check_replaceable(store: &mut Redb, data_dir: &Path) -> Result<(), Error> {
    let found = store.reopen();
    store.close();
    match found {
        Ok((_, records)) if records.iter().any(is_users_data) => Err(Error::new(
            ErrorKind::Conflict,
            format!(
                "{} already holds a cluster, so nothing was restored; to keep that cluster, start without \
                 --restore; to roll it back, do that and run `unmoor snapshot restore FILE`; to replace it, \
                 move the directory aside and start again",
                data_dir.display()
            ),
        )),
        Ok(_) | Err(OpenError::Missing) => Ok(()),
        Err(OpenError::Damaged(cause)) => {
            tracing::warn!("the store is damaged: {cause}");
            Ok(())
        }
        Err(error @ OpenError::Unusable(_)) => Err(Error::unavailable(store.cannot_open(&error))),
    }
}

/// The receipt is written while the draft exists, so renaming the draft completes both at once.
fn replace_store(
    store: &Redb,
    receipt_path: &Path,
    source: &Source,
    state: &State,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let dir = &store.dir;
    remove_if_present(receipt_path)?;
    dir.end_first_start()?;
    let writes: Vec<_> = state.records().map(|record| (record.key(), Some(record))).collect();
    store.write_draft(state.index(), &writes)?;
    if dir.store().try_exists()? {
        let kept = dir.keep_store_aside()?;
        tracing::warn!("the old store is kept as {}", kept.display());
    }
    let mut receipt = File::create(receipt_path)?;
    receipt.write_all(source.receipt())?;
    receipt.sync_all()?;
    Ok(dir.install_draft()?)
}

fn into_redb(config: &StoreConfig, data_dir: &Path, source: &Source) -> Result<Outcome, Error> {
    let receipt_path = data_dir.join(RECEIPT);
    let has_receipt = fs::read(&receipt_path).is_ok_and(|receipt| receipt == source.receipt());
    if has_receipt && !DataDir::claim_without_first_start(data_dir)?.draft().exists() {
        return Ok(Outcome::AlreadyRestored);
    }
    // Before the directory is touched, so that a bad file changes nothing.
    let state = source.read()?;
    let mut store = Redb::in_dir(DataDir::claim_without_first_start(data_dir)?, cache_bytes(config));
    check_replaceable(&mut store, data_dir)?;
    replace_store(&store, &receipt_path, source, &state)
        .map_err(|error| Error::unavailable(store.cannot_write(error)))?;
    Ok(Outcome::Restored)
}

#[cfg(test)]
mod tests;
