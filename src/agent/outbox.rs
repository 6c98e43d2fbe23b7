//! The latest word on each allocation, and which of those the server has yet to hear.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::Notify;
use unmoor_state::AllocId;

use crate::protocol::AllocReport;

/// Keeps a request well below the server's limit on bodies.
const BATCH_TASKS: usize = 200;

#[derive(Default)]
pub struct Outbox {
    contents: Mutex<Contents>,
    bell: Notify,
}

#[derive(Default)]
struct Contents {
    latest: BTreeMap<AllocId, AllocReport>,
    unsent: BTreeSet<AllocId>,
    /// The server wants a report, even an empty one.
    is_owed: bool,
}

impl Outbox {
    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn put(&self, report: AllocReport) {
        let mut contents = self.lock();
        if contents.latest.get(&report.id) != Some(&report) {
            contents.unsent.insert(report.id);
            contents.latest.insert(report.id, report);
            self.bell.notify_one();
        }
    }

    pub fn forget(&self, id: AllocId) {
        self.lock().latest.remove(&id);
    }

    pub fn resend_all(&self) {
        let mut contents = self.lock();
        (contents.unsent, contents.is_owed) = (contents.latest.keys().copied().collect(), true);
        self.bell.notify_one();
    }

    /// Waits until there is something to send.
    pub async fn next_batch(&self) -> Vec<AllocReport> {
        loop {
            if let Some(batch) = self.take() {
                return batch;
            }
            self.bell.notified().await;
        }
    }

    fn take(&self) -> Option<Vec<AllocReport>> {
        let (mut contents, mut batch, mut tasks) = (self.lock(), Vec::new(), 0);
        while tasks < BATCH_TASKS
            && let Some(id) = contents.unsent.pop_first()
        {
            let Some(report) = contents.latest.get(&id) else { continue };
            tasks += report.task_states.as_ref().map_or(1, BTreeMap::len);
            batch.push(report.clone());
        }
        (std::mem::take(&mut contents.is_owed) || !batch.is_empty()).then_some(batch)
    }
}
