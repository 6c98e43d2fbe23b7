//! Which entries of the history go to the webhook next. They go in order, and at least once.

use std::{sync::Arc, time::Duration};

use super::policy::Backoff;
use crate::model::{Applied, HistoryEntry, Outbox, Record, State, Timestamp, Txn};

/// So that a storm of events makes few messages.
const ENTRIES_PER_MESSAGE: usize = 20;
const RETRY: Backoff = Backoff { max: Duration::from_secs(300) };
/// Older news is not sent.
const GIVE_UP_AFTER: Duration = Duration::from_secs(24 * 3600);
/// A webhook that has just been configured is told only what has happened since the server began to start.
const FIRST_REACH: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub enum NotifyDecision {
    Wait { until: Option<Timestamp> },
    OpenOutbox,
    Send(Vec<Arc<HistoryEntry>>),
}

/// For a server that has a webhook.
pub fn decide_notification(state: &State, now: Timestamp) -> NotifyDecision {
    if state.may_have_older_servers() {
        return NotifyDecision::Wait { until: None };
    }
    let Some(outbox) = state.outbox() else { return NotifyDecision::OpenOutbox };
    if let Some(failing) = outbox.failing.as_ref().filter(|failing| now < failing.retry_at) {
        return NotifyDecision::Wait { until: Some(failing.retry_at) };
    }
    let unsent = state.notable_history_after(outbox.sent_through);
    let recent = unsent.filter(|entry| now < entry.at + GIVE_UP_AFTER);
    let entries: Vec<Arc<HistoryEntry>> = recent.take(ENTRIES_PER_MESSAGE).cloned().collect();
    if entries.is_empty() { NotifyDecision::Wait { until: None } } else { NotifyDecision::Send(entries) }
}

pub(super) fn open_outbox(txn: &mut Txn<'_>) -> Applied {
    if txn.outbox().is_none() {
        let last_old = txn.history().rfind(|entry| entry.at + FIRST_REACH < txn.now);
        let sent_through = last_old.map_or(0, |entry| entry.sequence);
        txn.put(Record::Outbox(Outbox { sent_through, failing: None }.into()));
    }
    Ok(Vec::new())
}

/// Records how the sending of the entries up to `through` has gone.
pub(super) fn note_sending(txn: &mut Txn<'_>, through: u64, failure: Option<&str>) -> Applied {
    let old = txn.outbox().cloned().unwrap_or_default();
    let outbox = match failure {
        None => Outbox { sent_through: old.sent_through.max(through), failing: None },
        Some(why) => Outbox {
            sent_through: old.sent_through,
            failing: Some(RETRY.after_failure(old.failing.as_ref(), why, txn.now)),
        },
    };
    txn.put(Record::Outbox(outbox.into()));
    Ok(Vec::new())
}
