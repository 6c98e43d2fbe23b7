//! Every time at which an actor wants to look at a key again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use indexmap::IndexMap;
use parking_lot::Mutex;
use unmoor_state::model::Timestamp;

use super::{actor::ActorName, key::ReconcileKey};

/// The actor that fires the deadlines. Every list of actors must have it.
pub(crate) const DEADLINE_NOTIFIER: ActorName = ActorName("deadline-notifier");

/// The deadlines of one actor.
#[derive(Default)]
struct Deadlines {
    by_time: BTreeSet<(Timestamp, ReconcileKey)>,
    by_key: BTreeMap<ReconcileKey, Timestamp>,
}

impl Deadlines {
    /// Deadlines less than `window` after the first fire together, at the last of them.
    fn fires_at(&self, window: Duration) -> Option<Timestamp> {
        let (first, _) = self.by_time.first()?;
        let coalesced = self.by_time.iter().map(|(at, _)| *at).take_while(|at| *at < *first + window);
        Some(coalesced.last().unwrap_or(*first))
    }

    fn pop_due(&mut self, now: Timestamp) -> Option<ReconcileKey> {
        let (first, _) = self.by_time.first()?;
        if now < *first {
            return None;
        }
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}

/// At most one deadline for each owner and key. The queue outlives a restart of the notifier.
pub(crate) struct DeadlineQueue(Mutex<IndexMap<ActorName, Deadlines>>);

pub(crate) struct Fired {
    pub keys: Vec<(ActorName, ReconcileKey)>,
    pub next_at: Option<Timestamp>,
}

impl DeadlineQueue {
    /// Deadlines that are due together fire in the order of `owners`.
    pub fn new(owners: impl IntoIterator<Item = ActorName>) -> Self {
        Self(Mutex::new(owners.into_iter().map(|owner| (owner, Deadlines::default())).collect()))
    }

    /// Sets, moves or clears a deadline. Returns whether that changed anything.
    pub fn set(&self, owner: ActorName, key: &ReconcileKey, at: Option<Timestamp>) -> bool {
        let mut by_owner = self.0.lock();
        let deadlines = by_owner.entry(owner).or_default();
        let old = deadlines.by_key.remove(key);
        if let Some(old) = old {
            deadlines.by_time.remove(&(old, key.clone()));
        }
        if let Some(at) = at {
            deadlines.by_key.insert(key.clone(), at);
            deadlines.by_time.insert((at, key.clone()));
        }
        old != at
    }

    /// Whether the owner is about to be told of this key.
    pub fn is_due(&self, owner: ActorName, key: &ReconcileKey, by: Timestamp) -> bool {
        let by_owner = self.0.lock();
        by_owner.get(&owner).and_then(|deadlines| deadlines.by_key.get(key)).is_some_and(|at| *at <= by)
    }

    /// Removes the deadlines that are due. `window_of` says how far an owner's deadlines may be coalesced.
    pub fn take_due(&self, now: Timestamp, window_of: impl Fn(ActorName) -> Duration) -> Fired {
        let mut keys = Vec::new();
        let mut next_times = Vec::new();
        for (owner, deadlines) in self.0.lock().iter_mut() {
            let window = window_of(*owner);
            if deadlines.fires_at(window).is_some_and(|at| at <= now) {
                while let Some(key) = deadlines.pop_due(now) {
                    keys.push((*owner, key));
                }
            }
            next_times.extend(deadlines.fires_at(window));
        }
        Fired { keys, next_at: next_times.into_iter().min() }
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::model::IdSource;

    use super::*;

    /// When the deadlines fire, in milliseconds, and how many fire then.
    fn batches(window_ms: u64, deadlines_ms: &[u64]) -> Vec<(u128, usize)> {
        let owner = ActorName("watcher");
        let window_of = |_| Duration::from_millis(window_ms);
        let queue = DeadlineQueue::new([owner]);
        let mut ids = IdSource::new(0);
        for deadline in deadlines_ms {
            let node = ReconcileKey::Node(ids.fresh());
            queue.set(owner, &node, Some(Timestamp::from_nanos(1)));
            queue.set(owner, &node, Some(Timestamp::EPOCH + Duration::from_millis(*deadline)));
        }
        let mut batches = Vec::new();
        let mut next_at = queue.take_due(Timestamp::from_nanos(1), window_of).next_at;
        while let Some(now) = next_at {
            let fired = queue.take_due(now, window_of);
            batches.push((now.since(Timestamp::EPOCH).as_millis(), fired.keys.len()));
            next_at = fired.next_at;
        }
        batches
    }

    #[test]
    fn deadlines_fire_on_time_unless_asked_to_coalesce() {
        assert_eq!(batches(0, &[10, 5, 10]), [(5, 1), (10, 2)]);
        assert_eq!(batches(100, &[5, 10, 20, 100, 350, 360]), [(100, 4), (360, 2)]);
    }
}
