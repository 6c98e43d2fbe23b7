//! The latest events in order, and the readers' places among them.
//!
//! Events are numbered within one run of the engine. The store's index would not do: most commits have no event, one may
//! have many, and the index can go back at a restart.

use std::{
    collections::VecDeque,
    fmt,
    pin::pin,
    str::FromStr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::{Notify, watch};
use unmoor_actors::{Follower, Store};
use unmoor_state::model::{Changes, State};
use uuid::Uuid;

use super::{
    Error, Event, StopOutcome,
    events::{of_change, of_drained_nodes},
    host_events::of_host_change,
};
#[cfg(doc)]
use crate::engine::Engine;

/// A commit's events are dropped once this many have come after them.
const KEPT_EVENTS: u64 = 4096;

/// A place between two events, for [`Engine::events_after`]. It holds for one run of one engine.
///
/// Its text is opaque, and can be parsed again, so it can serve as the ID of a server-sent event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cursor {
    run: Uuid,
    /// The number of the next event.
    next: u64,
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.run.simple(), self.next)
    }
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let (run, next) = text.split_once('.')?;
            Some(Self { run: run.parse().ok()?, next: next.parse().ok()? })
        };
        parse().ok_or_else(|| Error::invalid("that is not a cursor; take one from `Engine::snapshot`"))
    }
}

/// The events of one commit.
struct Batch {
    /// The number of its first event.
    first: u64,
    events: VecDeque<Event>,
}

impl Batch {
    fn end(&self) -> u64 {
        self.first + self.events.len() as u64
    }

    fn get(&self, number: u64) -> Option<&Event> {
        self.events.get(number.checked_sub(self.first)?.try_into().ok()?)
    }
}

struct Latest {
    /// The state after the last event.
    state: Arc<State>,
    batches: VecDeque<Arc<Batch>>,
}

impl Latest {
    fn start(&self) -> u64 {
        self.batches.front().map_or(0, |batch| batch.first)
    }

    fn end(&self) -> u64 {
        self.batches.back().map_or(0, |batch| batch.end())
    }
}

pub(crate) struct EventLog {
    /// Random even in a seeded test, where a restart may otherwise look like the run before it.
    run: Uuid,
    latest: Mutex<Latest>,
    /// Unlike a `watch`, it wakes readers in a fixed order, so that a seeded test repeats.
    added: Notify,
}

enum Found {
    Batch(Arc<Batch>),
    /// The reader goes on from this cursor.
    Gap(Cursor),
    Nothing,
}

impl EventLog {
    pub fn new(state: Arc<State>) -> Self {
        let latest = Mutex::new(Latest { state, batches: VecDeque::new() });
        Self { run: Uuid::new_v4(), latest, added: Notify::new() }
    }

    fn lock(&self) -> MutexGuard<'_, Latest> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The latest state, and the place after the events that led to it.
    pub fn now(&self) -> (Arc<State>, Cursor) {
        let latest = self.lock();
        (latest.state.clone(), Cursor { run: self.run, next: latest.end() })
    }

    fn add(&self, state: &Arc<State>, events: VecDeque<Event>) {
        let mut latest = self.lock();
        latest.state = state.clone();
        if events.is_empty() {
            return;
        }
        let batch = Batch { first: latest.end(), events };
        // The new batch does not count, so that a very large one pushes out none that a reader has yet to wake for.
        while latest.batches.front().is_some_and(|oldest| batch.first - oldest.end() >= KEPT_EVENTS) {
            latest.batches.pop_front();
        }
        latest.batches.push_back(Arc::new(batch));
        drop(latest);
        self.added.notify_waiters();
    }

    fn find(&self, cursor: Cursor) -> Found {
        let latest = self.lock();
        if cursor.run != self.run || !(latest.start()..=latest.end()).contains(&cursor.next) {
            return Found::Gap(Cursor { run: self.run, next: latest.start() });
        }
        let position = latest.batches.partition_point(|batch| batch.end() <= cursor.next);
        latest.batches.get(position).cloned().map_or(Found::Nothing, Found::Batch)
    }
}

impl Follower for EventLog {
    fn committed(&self, state: &Arc<State>, changes: &Changes) {
        let old = self.lock().state.clone();
        if Arc::ptr_eq(&old, state) {
            return;
        }
        let mut events = VecDeque::new();
        for key in &changes.records {
            if state.is_attached() {
                of_host_change(&old, state, key, &mut events);
            } else {
                of_change(&(old.record(key), state.record(key)), &mut events);
            }
        }
        of_drained_nodes(&old, state, &changes.records, &mut events);
        self.add(state, events);
    }

    fn reloaded(&self, state: &Arc<State>) {
        let has_changed = self.lock().state.index() != state.index();
        self.add(state, has_changed.then_some(Event::Missed).into_iter().collect());
    }
}

/// The events from some moment on, in the order of their commits. A slow reader holds nothing up.
pub struct Events {
    log: Arc<EventLog>,
    store: Store,
    stop_outcome: watch::Receiver<StopOutcome>,
    cursor: Cursor,
    /// The commit that is being read, which the log may have dropped meanwhile.
    batch: Option<Arc<Batch>>,
}

impl Events {
    pub(crate) fn new(
        log: Arc<EventLog>,
        store: Store,
        stop_outcome: watch::Receiver<StopOutcome>,
        cursor: Cursor,
    ) -> Self {
        Self { log, store, stop_outcome, cursor, batch: None }
    }

    /// The place after the last event that [`Self::next`] has given.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// Waits for the next one, or gives `None` once the engine has stopped or given up. Cancelling it loses nothing.
    pub async fn next(&mut self) -> Option<Event> {
        let log = self.log.clone();
        loop {
            let mut added = pin!(log.added.notified());
            added.as_mut().enable();
            if let Some(event) = self.take() {
                return Some(event);
            }
            tokio::select! {
                biased;
                () = added => continue,
                _ = self.stop_outcome.wait_for(Option::is_some) => {}
                _ = self.store.until_given_up() => {}
            }
            // The last commit may have come just before the end.
            return self.take();
        }
    }

    fn take(&mut self) -> Option<Event> {
        let batch = match self.batch.take() {
            Some(batch) => batch,
            None => match self.log.find(self.cursor) {
                Found::Batch(batch) => batch,
                Found::Gap(cursor) => {
                    self.cursor = cursor;
                    return Some(Event::Missed);
                }
                Found::Nothing => return None,
            },
        };
        let event = batch.get(self.cursor.next)?.clone();
        self.cursor.next += 1;
        if self.cursor.next < batch.end() {
            self.batch = Some(batch);
        }
        Some(event)
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Events").field("cursor", &self.cursor).finish_non_exhaustive()
    }
}
