//! The latest commits, for those who follow the changes, and how long commits take.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::watch;
use unmoor_state::model::{Index, Record};

/// Older commits are dropped once this many changed records are held.
const KEPT_CHANGES: usize = 4096;

#[derive(Debug)]
pub struct Commit {
    /// The state's index before it, and after it.
    pub after: Index,
    pub index: Index,
    /// Each record as it was and as it is.
    pub changes: Vec<(Option<Record>, Option<Record>)>,
}

/// How many commits took at most each time, and all of them together.
#[derive(Clone, Debug)]
pub struct Histogram {
    pub buckets: [(Duration, u64); 10],
    pub count: u64,
    pub sum: Duration,
}

pub(super) struct Journal {
    commits: watch::Sender<(VecDeque<Arc<Commit>>, usize)>,
    pub times: Mutex<Histogram>,
}

impl Default for Journal {
    fn default() -> Self {
        let buckets = [250, 500, 1000, 2500, 5000, 10_000, 25_000, 100_000, 500_000, 2_500_000]
            .map(|micros| (Duration::from_micros(micros), 0));
        Self {
            commits: watch::Sender::default(),
            times: Mutex::new(Histogram { buckets, count: 0, sum: Duration::ZERO }),
        }
    }
}

impl Journal {
    pub fn add(&self, commit: Commit) {
        self.commits.send_modify(|(commits, size)| {
            while *size > KEPT_CHANGES {
                *size -= commits.pop_front().map_or(*size, |old| old.changes.len());
            }
            *size += commit.changes.len();
            commits.push_back(Arc::new(commit));
        });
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

    pub async fn next(&self, after: Index) -> Arc<Commit> {
        let mut commits = self.commits.subscribe();
        loop {
            let next = {
                let (commits, _) = &*commits.borrow_and_update();
                commits.get(commits.partition_point(|commit| commit.index <= after)).cloned()
            };
            if let Some(next) = next {
                return next;
            }
            // The sender is in `self`, so it cannot be gone.
            let _ = commits.changed().await;
        }
    }
}
