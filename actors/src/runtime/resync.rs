//! The resync: a slow look at all of a watcher's keys, which catches a missed wake-up.
//!
//! It runs only while the watcher has nothing else to do, and its plans are thrown away. A key that needs work is
//! a suspect, since its wake-up may be on its way. One that still needs it a moment later, and has not been planned
//! meanwhile, was missed.

use std::{collections::BTreeSet, time::Duration};

use super::key::ReconcileKey;

/// Far longer than a wake-up takes to follow its change.
pub(super) const CONFIRM_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Resync {
    unchecked: Vec<ReconcileKey>,
    suspects: BTreeSet<ReconcileKey>,
    /// The unchecked keys are the suspects of the first look.
    is_confirming: bool,
}

impl Resync {
    pub fn begin(&mut self, keys: Vec<ReconcileKey>) {
        *self = Self { unchecked: keys, ..Self::default() };
    }

    /// Begins the second look.
    pub fn confirm(&mut self) {
        self.unchecked = self.suspects.iter().cloned().collect();
        self.is_confirming = true;
    }

    pub fn next_key(&mut self) -> Option<ReconcileKey> {
        self.unchecked.pop()
    }

    pub fn has_unchecked_keys(&self) -> bool {
        !self.unchecked.is_empty()
    }

    pub fn needs_second_look(&self) -> bool {
        !self.is_confirming && !self.suspects.is_empty()
    }

    /// The watcher has been woken for this key.
    pub fn was_planned(&mut self, key: &ReconcileKey) {
        self.suspects.remove(key);
    }

    /// Notes that the key needs work. Returns whether that shows a missed wake-up.
    pub fn needs_work(&mut self, key: &ReconcileKey) -> bool {
        if self.is_confirming {
            return self.suspects.remove(key);
        }
        self.suspects.insert(key.clone());
        false
    }
}
