//! The latest commits, for those who follow the changes, and how long commits take.

use std::{
    any::Any,
    collections::VecDeque,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use unmoor_state::model::{Index, Record};

/// Older commits are dropped once this many changed records are held.
const KEPT_CHANGES: usize = 4096;
/// Followers that pause are told to catch up each time that this many more have come.
const CHANGES_PER_REMINDER: usize = KEPT_CHANGES / 8;

#[derive(Debug)]
pub struct Commit {
    /// The state's index before it, and after it.
    pub after: Index,
    pub index: Index,
    /// Each record as it was and as it is.
    pub changes: Vec<(Option<Record>, Option<Record>)>,
    /// What the first follower has made of it, for the others to use.
    pub encoded: OnceLock<Box<dyn Any + Send + Sync>>,
}

#[derive(Default)]
struct Held {
    commits: VecDeque<Arc<Commit>>,
    /// The changed records in those, and in all commits so far.
    changes: usize,
    changes_ever: usize,
}

/// How many commits took at most each time, and all of them together.
#[derive(Clone, Debug)]
pub struct Histogram {
    pub buckets: [(Duration, u64); 10],
    pub count: u64,
    pub sum: Duration,
}

pub(super) struct Journal {
    commits: watch::Sender<Held>,
    pub filling_up: Notify,
    pub times: Mutex<Histogram>,
}

impl Default for Journal {
    fn default() -> Self {
        let buckets = [250, 500, 1000, 2500, 5000, 10_000, 25_000, 100_000, 500_000, 2_500_000]
            .map(|micros| (Duration::from_micros(micros), 0));
        Self {
            commits: watch::Sender::default(),
            filling_up: Notify::new(),
            times: Mutex::new(Histogram { buckets, count: 0, sum: Duration::ZERO }),
        }
    }
}

impl Journal {
    pub fn add(&self, after: Index, index: Index, changes: Vec<(Option<Record>, Option<Record>)>) {
        let mut is_reminder_due = false;
        self.commits.send_modify(|held| {
            while held.changes > KEPT_CHANGES {
                held.changes -= held.commits.pop_front().map_or(held.changes, |old| old.changes.len());
            }
            is_reminder_due =
                held.changes_ever % CHANGES_PER_REMINDER + changes.len() >= CHANGES_PER_REMINDER;
            held.changes += changes.len();
            held.changes_ever = held.changes_ever.wrapping_add(changes.len());
            held.commits.push_back(Arc::new(Commit { after, index, changes, encoded: OnceLock::new() }));
        });
        if is_reminder_due {
            self.filling_up.notify_waiters();
        }
    }

    pub fn time(&self, took: Duration) {
        let mut times = self.times.lock();
        for (limit, count) in &mut times.buckets {
            if took <= *limit {
                *count += 1;
            }
        }
        times.count += 1;
        times.sum += took;
    }

    pub async fn after(&self, index: Index) -> Vec<Arc<Commit>> {
        let mut commits = self.commits.subscribe();
        loop {
            let later: Vec<Arc<Commit>> = {
                let held = &commits.borrow_and_update().commits;
                held.range(held.partition_point(|commit| commit.index <= index)..).cloned().collect()
            };
            if !later.is_empty() {
                return later;
            }
            // The sender is in `self`, so it cannot be gone.
            let _ = commits.changed().await;
        }
    }
}
