//! How an actor learns that there is work: a set of dirty keys and at most one message in flight.

use std::collections::{BTreeSet, VecDeque};

use actix::Recipient;
use parking_lot::Mutex;
use unmoor_state::model::{Changes, State, Topic};

use super::{
    actor::{ActorName, Wake},
    change::{Change, KeysWokenBy},
    key::ReconcileKey,
};
use crate::store::Listener;

/// The work queues of one generation of actors. The store tells them of each commit.
pub(crate) struct WorkQueues(Vec<Subscriber>);

struct Subscriber {
    name: ActorName,
    keys_woken_by: KeysWokenBy,
    queue: WorkQueue,
}

impl WorkQueues {
    pub fn new(actors: impl Iterator<Item = (ActorName, KeysWokenBy)>) -> Self {
        Self(
            actors
                .map(|(name, keys_woken_by)| Subscriber { name, keys_woken_by, queue: WorkQueue::default() })
                .collect(),
        )
    }

    pub fn get(&self, actor: ActorName) -> Option<&WorkQueue> {
        self.0.iter().find(|subscriber| subscriber.name == actor).map(|subscriber| &subscriber.queue)
    }
}

impl Listener for WorkQueues {
    fn changed(&self, state: &State, changes: &Changes) {
        // Every watcher waits for a sync.
        if changes.topics.contains(&Topic::HostFeed) {
            return self.reloaded();
        }
        for change in Change::list(state, changes) {
            for subscriber in &self.0 {
                let keys = (subscriber.keys_woken_by)(state, change);
                if !keys.is_empty() {
                    subscriber.queue.mark(keys);
                }
            }
        }
    }

    fn reloaded(&self) {
        for subscriber in &self.0 {
            subscriber.queue.ask_rescan();
        }
    }
}

#[derive(Default)]
pub(crate) struct WorkQueue(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// Oldest first, so that a busy key cannot starve the others.
    order: VecDeque<ReconcileKey>,
    dirty: BTreeSet<ReconcileKey>,
    wants_rescan: bool,
    actor: Option<Recipient<Wake>>,
    /// A wake is on its way or being handled.
    is_awake: bool,
}

impl Contents {
    fn wake(&mut self) {
        if self.is_awake {
            return;
        }
        if let Some(actor) = &self.actor {
            actor.do_send(Wake);
            self.is_awake = true;
        }
    }
}

impl WorkQueue {
    /// Hands the queue to a new actor, which knows nothing and so must look at all of its keys.
    pub fn attach(&self, actor: Recipient<Wake>) {
        let mut contents = self.0.lock();
        contents.actor = Some(actor);
        contents.is_awake = false;
        contents.wants_rescan = true;
        contents.wake();
    }

    pub fn mark(&self, keys: impl IntoIterator<Item = ReconcileKey>) {
        let mut contents = self.0.lock();
        for key in keys {
            if contents.dirty.insert(key.clone()) {
                contents.order.push_back(key);
                contents.wake();
            }
        }
    }

    /// Wakes the actor with no key.
    pub fn wake(&self) {
        self.0.lock().wake();
    }

    pub fn is_idle(&self) -> bool {
        let contents = self.0.lock();
        contents.order.is_empty() && !contents.wants_rescan
    }

    pub fn ask_rescan(&self) {
        let mut contents = self.0.lock();
        contents.wants_rescan = true;
        contents.wake();
    }

    pub fn take_rescan(&self) -> bool {
        std::mem::take(&mut self.0.lock().wants_rescan)
    }

    /// Takes the oldest keys. Read the snapshot after this, so that it shows what made them dirty.
    pub fn take(&self, most: usize) -> Vec<ReconcileKey> {
        let contents = &mut *self.0.lock();
        let taken: Vec<ReconcileKey> = contents.order.drain(..most.min(contents.order.len())).collect();
        for key in &taken {
            contents.dirty.remove(key);
        }
        taken
    }

    /// Ends a pass, and wakes the actor again if there is more to do.
    pub fn finish_pass(&self) {
        let mut contents = self.0.lock();
        contents.is_awake = false;
        if contents.wants_rescan || !contents.order.is_empty() {
            contents.wake();
        }
    }

    pub fn len(&self) -> usize {
        self.0.lock().order.len()
    }
}
