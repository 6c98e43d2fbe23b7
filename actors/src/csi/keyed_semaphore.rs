//! A semaphore for each key, which exists only while someone holds it or waits for it.

use std::{hash::Hash, sync::Arc};

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct KeyedSemaphore<K>(DashMap<K, Arc<Semaphore>>);

impl<K: Eq + Hash> Default for KeyedSemaphore<K> {
    fn default() -> Self {
        Self(DashMap::new())
    }
}

pub(super) struct Permit<'a, K: Eq + Hash> {
    semaphores: &'a KeyedSemaphore<K>,
    key: K,
    permit: Option<OwnedSemaphorePermit>,
}

impl<K: Eq + Hash + Clone> KeyedSemaphore<K> {
    /// Lets `limit` through at once, in the order in which they came.
    pub async fn acquire(&self, key: K, limit: usize) -> Permit<'_, K> {
        // Made first, so that it also cleans up after a wait that is cancelled.
        let mut guard = Permit { semaphores: self, key: key.clone(), permit: None };
        let semaphore = Arc::clone(&self.0.entry(key).or_insert_with(|| Arc::new(Semaphore::new(limit))));
        guard.permit = semaphore.acquire_owned().await.ok();
        guard
    }
}

impl<K: Eq + Hash> Drop for Permit<'_, K> {
    fn drop(&mut self) {
        self.permit = None;
        self.semaphores.0.remove_if(&self.key, |_, semaphore| Arc::strong_count(semaphore) == 1);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_semaphore_blocks_only_its_own_key_and_leaves_nothing_behind() {
        let semaphores = KeyedSemaphore::default();
        let first = semaphores.acquire("a", 1).await;
        assert!(timeout(Duration::from_secs(1), semaphores.acquire("a", 1)).await.is_err());
        drop(semaphores.acquire("b", 1).await);
        drop(first);
        assert!(semaphores.0.is_empty());
    }
}
