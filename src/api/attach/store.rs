//! The port to the host's own database.

use std::{collections::BTreeMap, sync::Arc};

#[cfg(doc)]
use crate::engine::Builder;

/// Keeps the engine's state in the host's own database. Give it to [`Builder::store`].
///
/// A store holds values by key, and one number: the highest [term](Builder::term) that has loaded, at first 0. Keys
/// have at most 64 bytes, from `a-z`, `0-9` and `-`. Values are opaque bytes. Give the engine a table or a prefix of
/// its own, and test the implementation with [`check_store`](super::check_store).
///
/// The engine makes one call at a time. After an error other than [`StoreError::Deposed`], or a panic, it refuses writes
/// and loads again until that works. So a commit that fails may have been stored, but must not be stored later.
pub trait Store: Send + Sync + 'static {
    /// In one transaction: refuses a term below the stored one with [`StoreError::Deposed`], stores `term`, and returns
    /// every key with its value.
    fn load(&self, term: u64) -> impl Future<Output = Result<BTreeMap<String, Vec<u8>>, StoreError>> + Send;

    /// In one transaction: refuses a term below the stored one with [`StoreError::Deposed`], and applies all the writes.
    /// `None` deletes a key. It returns `Ok` only once the writes are durable.
    fn commit(
        &self,
        term: u64,
        writes: BTreeMap<String, Option<Vec<u8>>>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;
}

impl<T: Store> Store for Arc<T> {
    fn load(&self, term: u64) -> impl Future<Output = Result<BTreeMap<String, Vec<u8>>, StoreError>> + Send {
        T::load(self, term)
    }

    fn commit(
        &self,
        term: u64,
        writes: BTreeMap<String, Option<Vec<u8>>>,
    ) -> impl Future<Output = Result<(), StoreError>> + Send {
        T::commit(self, term, writes)
    }
}

/// Why a call to a [`Store`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// A higher term has loaded the store, and the call changed nothing. The engine gives up for good.
    #[error("a higher term has loaded the store")]
    Deposed,
    /// Any other failure. The engine tries again.
    #[error(transparent)]
    Failed(Box<dyn std::error::Error + Send + Sync>),
}

impl StoreError {
    /// Wraps an error or a text, as in `.map_err(StoreError::failed)?`.
    pub fn failed(cause: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::Failed(cause.into())
    }
}
