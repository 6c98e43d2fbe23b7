//! The back end that keeps records in memory.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use unmoor_state::model::{Index, Key, Record};

use super::{Backend, BackendError};

/// Clones share their contents, so a second writer can pick up where a first one stopped.
#[derive(Clone, Debug, Default)]
pub struct Memory(Arc<Mutex<(Index, BTreeMap<Key, Record>)>>);

impl Backend for Memory {
    fn load(&mut self) -> Result<(Index, Vec<Record>), BackendError> {
        let (index, records) = &*self.0.lock();
        Ok((*index, records.values().cloned().collect()))
    }

    fn commit(&mut self, index: Index, writes: &[(Key, Option<Record>)]) -> Result<(), BackendError> {
        let (stored_index, records) = &mut *self.0.lock();
        *stored_index = index;
        for (key, record) in writes {
            match record {
                Some(record) => records.insert(key.clone(), record.clone()),
                None => records.remove(key),
            };
        }
        Ok(())
    }
}
