//! A queue for each key, which exists only while someone is in it.

use std::{hash::Hash, sync::Arc};

use dashmap::DashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct Gates<K>(DashMap<K, Arc<Semaphore>>);

impl<K: Eq + Hash> Default for Gates<K> {
    fn default() -> Self {
        Self(DashMap::new())
    }
}

pub(super) struct Pass<'a, K: Eq + Hash> {
    gates: &'a Gates<K>,
    key: K,
    permit: Option<OwnedSemaphorePermit>,
}

impl<K: Eq + Hash + Clone> Gates<K> {
    /// Lets `width` through at once, in the order in which they came.
    pub async fn enter(&self, key: K, width: usize) -> Pass<'_, K> {
        // Made first, so that it also cleans up after a wait that is cancelled.
        let mut pass = Pass { gates: self, key: key.clone(), permit: None };
        let gate = Arc::clone(&self.0.entry(key).or_insert_with(|| Arc::new(Semaphore::new(width))));
        pass.permit = gate.acquire_owned().await.ok();
        pass
    }
}

impl<K: Eq + Hash> Drop for Pass<'_, K> {
    fn drop(&mut self) {
        self.permit = None;
        self.gates.0.remove_if(&self.key, |_, gate| Arc::strong_count(gate) == 1);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_full_gate_holds_only_its_own_key_and_leaves_nothing_behind() {
        let gates = Gates::default();
        let first = gates.enter("a", 1).await;
        assert!(timeout(Duration::from_secs(1), gates.enter("a", 1)).await.is_err());
        drop(gates.enter("b", 1).await);
        drop(first);
        assert!(gates.0.is_empty());
    }
}
