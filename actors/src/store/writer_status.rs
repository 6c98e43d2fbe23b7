//! What one writer shares with those who wait for it and with its supervisor.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::watch;
use unmoor_state::{command::Command, liveness::NodeCommand, model::Timestamp};

/// A longer gap in which the server took no writes counts as an absence.
const LONGEST_GAP: Duration = Duration::from_secs(5);

/// Why nobody should wait for the writer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outage {
    /// It has been at one step for too long. This ends when the step does.
    Stalled(String),
    /// The engine has given up, until the process restarts.
    Failed(String),
}

impl Outage {
    pub fn into_text(self) -> String {
        match self {
            Self::Stalled(text) | Self::Failed(text) => text,
        }
    }
}

/// The settings that a takeover needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TakeoverRules {
    pub failover_ttl: Duration,
    pub call_timeout: Duration,
}

/// What must be applied before any other command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Takeover {
    /// The server was frozen or could not write, so nodes could not show that they are back.
    AfterAbsence,
    NewLeader,
}

#[derive(Default)]
struct TakeoverState {
    rules: Option<TakeoverRules>,
    due: Option<Takeover>,
    /// When the supervisor last found the store able to take writes.
    available_at: Option<Duration>,
}

#[derive(Default)]
pub(crate) struct WriterStatus {
    /// The cluster's time when the monotonic clock read zero. `None` for a store with no writer.
    pub(super) clock_origin: Mutex<Option<Timestamp>>,
    pub(super) outage: watch::Sender<Option<Outage>>,
    pub(super) is_closing: AtomicBool,
    /// Odd while the writer is at work.
    step: AtomicU64,
    /// How often it has stalled. A request from before a stall has been refused, and must not be applied.
    pub(super) stalls: AtomicU64,
    takeover: Mutex<TakeoverState>,
}

impl WriterStatus {
    /// Identifies the step that the writer is at, unless it is idle.
    pub fn current_step(&self) -> Option<u64> {
        Some(self.step.load(SeqCst)).filter(|step| step % 2 == 1)
    }

    pub(super) fn begin_step(&self) {
        self.step.fetch_add(1, SeqCst);
    }

    /// Returns whether that ended a stall.
    pub(super) fn end_step(&self) -> bool {
        self.step.fetch_add(1, SeqCst);
        self.outage.send_if_modified(|outage| outage.take_if(|it| matches!(it, Outage::Stalled(_))).is_some())
    }

    /// Refuses all waiting and new requests, if the writer is still at that step.
    pub fn declare_stalled(&self, step: u64, cause: String) {
        self.outage.send_if_modified(|outage| {
            if outage.is_some() || self.current_step() != Some(step) {
                return false;
            }
            tracing::error!("{cause}");
            self.stalls.fetch_add(1, SeqCst);
            *outage = Some(Outage::Stalled(cause));
            true
        });
    }

    /// The first rules that are set make a new leader's takeover due.
    pub fn set_takeover_rules(&self, rules: TakeoverRules) {
        let mut takeover = self.takeover.lock();
        if takeover.rules.replace(rules).is_none() {
            takeover.due = Some(Takeover::NewLeader);
        }
    }

    /// Notes that the store takes writes at this reading of the monotonic clock. Returns whether a takeover is due.
    pub fn note_available(&self, now: Duration) -> bool {
        let mut takeover = self.takeover.lock();
        if takeover.available_at.is_some_and(|then| now.saturating_sub(then) > LONGEST_GAP) {
            takeover.due = takeover.due.max(Some(Takeover::AfterAbsence));
        }
        takeover.available_at = Some(now);
        takeover.due.is_some()
    }

    /// Takes the takeover that is due. The writer requeues the takeover if it cannot store it.
    pub(super) fn take_takeover(&self, now: Duration) -> Option<Takeover> {
        let is_supervised = self.takeover.lock().available_at.is_some();
        if is_supervised {
            self.note_available(now);
        }
        self.takeover.lock().due.take()
    }

    pub(super) fn requeue_takeover(&self, takeover: Option<Takeover>) {
        let mut state = self.takeover.lock();
        state.due = state.due.max(takeover);
    }

    pub(super) fn commands_of(&self, takeover: Takeover) -> Vec<Command> {
        let Some(rules) = self.takeover.lock().rules else { return Vec::new() };
        let extend = Command::Node(NodeCommand::ExtendDisconnectWindows { at_least: rules.failover_ttl });
        match takeover {
            Takeover::AfterAbsence => vec![extend],
            Takeover::NewLeader => {
                vec![
                    Command::Node(NodeCommand::RestartSafetyWaits { call_timeout: rules.call_timeout }),
                    extend,
                ]
            }
        }
    }
}
