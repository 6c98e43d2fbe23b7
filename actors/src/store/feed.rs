//! The way of a host's observations to the writer. They wait in a queue, so that the host's call never waits for a commit.

use std::{collections::BTreeSet, mem};

use parking_lot::{Mutex, MutexGuard};
use unmoor_state::{
    attached::{Inventory, Observation, project_changes, project_observations},
    model::{Changes, FeedGap, Key, Stamp, State},
};

/// Past this many waiting observations the feed counts as broken.
pub const MAX_QUEUED_OBSERVATIONS: usize = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeedError {
    Overflow,
    /// A later sync, or a break in the feed, came while the listing was being read.
    Superseded,
    /// A sync since the last break had this higher version.
    OlderThan(u64),
}

/// Identifies one sync, from its beginning until its listing has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyncTicket(u64);

enum Item {
    Observation(Observation),
    Break,
    Listing(Box<Inventory>),
}

#[derive(Default)]
struct Queue {
    items: Vec<Item>,
    latest_sync: u64,
    /// The version of that sync. 0 if it had none, or the feed has broken since.
    latest_version: u64,
    /// While a listing is being read, the observations since. They are newer, and so are applied again after it.
    since_sync: Option<Vec<Observation>>,
}

impl Queue {
    fn break_feed(&mut self) {
        self.since_sync = None;
        self.latest_version = 0;
        // What is queued before a break would be replaced by the next sync anyway.
        self.items = vec![Item::Break];
    }
}

pub struct Feed {
    queue: Mutex<Queue>,
    inventory: Mutex<Inventory>,
    latest_gap: Mutex<Option<FeedGap>>,
    wake_writer: Box<dyn Fn() + Send + Sync>,
}

impl Feed {
    pub(super) fn new(inventory: Inventory, wake_writer: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            queue: Mutex::default(),
            inventory: Mutex::new(inventory),
            latest_gap: Mutex::default(),
            wake_writer: Box::new(wake_writer),
        }
    }

    /// The observation must have passed its check.
    pub fn observe(&self, observation: Observation) -> Result<(), FeedError> {
        let mut queue = self.queue.lock();
        let replayed = queue.since_sync.as_ref().map_or(0, Vec::len);
        if queue.items.len().max(replayed) >= MAX_QUEUED_OBSERVATIONS {
            drop(queue);
            self.break_feed();
            return Err(FeedError::Overflow);
        }
        if let Some(since_sync) = &mut queue.since_sync {
            since_sync.push(observation.clone());
        }
        let was_empty = queue.items.is_empty();
        queue.items.push(Item::Observation(observation));
        drop(queue);
        if was_empty {
            (self.wake_writer)();
        }
        Ok(())
    }

    pub fn break_feed(&self) {
        self.queue.lock().break_feed();
        (self.wake_writer)();
    }

    /// `version` is 0 unless the listing has one. A refusal changes nothing.
    pub fn begin_sync(&self, version: u64) -> Result<SyncTicket, FeedError> {
        let mut queue = self.queue.lock();
        if version != 0 && version < queue.latest_version {
            return Err(FeedError::OlderThan(queue.latest_version));
        }
        queue.latest_version = version;
        queue.latest_sync += 1;
        queue.since_sync = Some(Vec::new());
        Ok(SyncTicket(queue.latest_sync))
    }

    pub fn finish_sync(&self, ticket: SyncTicket, listing: Inventory) -> Result<(), FeedError> {
        let mut queue = self.queue.lock();
        let since_sync = if queue.latest_sync == ticket.0 { queue.since_sync.take() } else { None };
        let since_sync = since_sync.ok_or(FeedError::Superseded)?;
        queue.items.push(Item::Listing(Box::new(listing)));
        queue.items.extend(since_sync.into_iter().map(Item::Observation));
        drop(queue);
        (self.wake_writer)();
        Ok(())
    }

    /// For a listing that could not be read. The host has something that the engine cannot see, so the feed breaks.
    pub fn fail_sync(&self, ticket: SyncTicket) {
        let mut queue = self.queue.lock();
        if queue.latest_sync == ticket.0 {
            queue.break_feed();
        }
        drop(queue);
        (self.wake_writer)();
    }

    /// This holds up the writer, so keep it briefly. It may be ahead of the latest snapshot.
    pub fn inventory(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock()
    }

    /// The latest time without a sync, which may be over. `None` until the writer's first step.
    pub fn latest_gap(&self) -> Option<FeedGap> {
        *self.latest_gap.lock()
    }

    /// Moves what is queued into the inventory.
    pub(super) fn take_in(&self) {
        let items = mem::take(&mut self.queue.lock().items);
        let mut inventory = self.inventory();
        for item in items {
            match item {
                Item::Observation(observation) => {
                    if let Err(error) = inventory.observe(observation) {
                        tracing::error!("the feed is broken: {error}");
                    }
                }
                Item::Break => inventory.break_feed(),
                Item::Listing(listing) => inventory.replace_with(*listing),
            }
        }
    }

    pub(super) fn project_observations(&self, state: &mut State, stamp: Stamp, changes: &mut Changes) {
        let mut inventory = self.inventory();
        let dirty = inventory.take_dirty();
        let now = stamp.now;
        let was_synced = state.is_attached() && !state.awaits_sync();
        project_observations(state, &inventory, &dirty, stamp, changes);
        let mut latest_gap = self.latest_gap.lock();
        if latest_gap.is_none() || (was_synced && state.awaits_sync()) {
            *latest_gap = Some(FeedGap { since: now, follows_a_sync: was_synced });
        }
    }

    pub(super) fn project_changes(
        &self,
        state: &mut State,
        written: &BTreeSet<Key>,
        stamp: Stamp,
        changes: &mut Changes,
    ) {
        project_changes(state, &self.inventory(), written, stamp, changes);
    }
}
