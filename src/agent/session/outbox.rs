//! The latest report on each allocation, and which of those have yet to be sent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::sync::Notify;
use unmoor_state::model::AllocId;

use crate::{agent::os::clock::Uptime, wire::protocol::AllocReport};

/// Keeps a request well below the server's limit on bodies.
const BATCH_TASKS: usize = 200;

/// A sequence number counts the uptime in these low bits, in steps of 100 µs. That lasts 55 years.
const UPTIME_BITS: u32 = 44;

/// Rises across restarts with nothing written to disk, and across reboots with the identity's generation.
fn sequence(generation: u64, now: Uptime, last: u64) -> u64 {
    let steps = (now.since(Uptime::BOOT).as_micros() / 100) as u64;
    generation.saturating_mul(1 << UPTIME_BITS).saturating_add(steps).max(last.saturating_add(1))
}

pub struct Outbox {
    generation: u64,
    contents: Mutex<Contents>,
    notify: Notify,
}

#[derive(Default)]
struct Contents {
    latest: BTreeMap<AllocId, AllocReport>,
    unsent: BTreeSet<AllocId>,
    /// The server wants a report, even an empty one.
    is_report_due: bool,
    last_sequence: u64,
}

impl Outbox {
    pub fn new(generation: u64) -> Self {
        Self { generation, contents: Mutex::default(), notify: Notify::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn put(&self, report: AllocReport) {
        let mut contents = self.lock();
        if contents.latest.get(&report.id) != Some(&report) {
            contents.unsent.insert(report.id);
            contents.latest.insert(report.id, report);
            self.notify.notify_one();
        }
    }

    pub fn has_report(&self, id: AllocId) -> bool {
        self.lock().latest.contains_key(&id)
    }

    pub fn forget(&self, id: AllocId) {
        self.lock().latest.remove(&id);
    }

    pub fn resend_all(&self) {
        let mut contents = self.lock();
        contents.unsent = contents.latest.keys().copied().collect();
        contents.is_report_due = true;
        self.notify.notify_one();
    }

    /// Waits until there is something to send.
    pub async fn next_batch(&self) -> Vec<AllocReport> {
        loop {
            if let Some(batch) = self.take() {
                return batch;
            }
            self.notify.notified().await;
        }
    }

    fn take(&self) -> Option<Vec<AllocReport>> {
        let mut contents = self.lock();
        let mut batch = Vec::new();
        let mut tasks = 0;
        contents.last_sequence = sequence(self.generation, Uptime::now(), contents.last_sequence);
        while tasks < BATCH_TASKS
            && let Some(id) = contents.unsent.pop_first()
        {
            let Some(report) = contents.latest.get(&id) else { continue };
            tasks += report.task_states.as_ref().map_or(1, BTreeMap::len);
            batch.push(AllocReport { sequence: Some(contents.last_sequence), ..report.clone() });
        }
        (std::mem::take(&mut contents.is_report_due) || !batch.is_empty()).then_some(batch)
    }
}

#[cfg(test)]
mod tests {
    use unmoor_state::testing::secs;

    use super::*;

    #[test]
    fn sequence_numbers_rise_within_a_run_after_a_restart_and_after_a_reboot() {
        let ten_years = Uptime::BOOT + secs(10 * 365 * 86_400);
        let first = sequence(1, ten_years, 0);
        let at_once = sequence(1, ten_years, first);
        let restarted = sequence(1, ten_years + secs(1), 0);
        let rebooted = sequence(2, Uptime::BOOT + secs(1), 0);
        assert!(first < at_once && at_once < restarted && restarted < rebooted);
    }
}
