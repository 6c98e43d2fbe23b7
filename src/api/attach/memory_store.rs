//! A host's store for tests.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use super::{Store, StoreError};

/// A [`Store`] in memory, for tests. Clones share their contents, so a second engine carries on from a first.
#[derive(Clone, Default)]
pub struct MemoryStore(Arc<Mutex<Contents>>);

#[derive(Default)]
struct Contents {
    term: u64,
    values: BTreeMap<String, Vec<u8>>,
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::default()
    }

    fn lock_in(&self, term: u64) -> Result<MutexGuard<'_, Contents>, StoreError> {
        let contents = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if term < contents.term {
            return Err(StoreError::Deposed);
        }
        Ok(contents)
    }
}

impl Store for MemoryStore {
    async fn load(&self, term: u64) -> Result<BTreeMap<String, Vec<u8>>, StoreError> {
        let mut contents = self.lock_in(term)?;
        contents.term = term;
        Ok(contents.values.clone())
    }

    async fn commit(&self, term: u64, writes: BTreeMap<String, Option<Vec<u8>>>) -> Result<(), StoreError> {
        let mut contents = self.lock_in(term)?;
        for (key, value) in writes {
            match value {
                Some(value) => contents.values.insert(key, value),
                None => contents.values.remove(&key),
            };
        }
        Ok(())
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}
