//! What each actor is doing and what has gone wrong with it. This outlives the actors.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use dashmap::DashMap;
use indexmap::IndexMap;
use unmoor_state::model::Timestamp;

use super::{actor::ActorName, key::ReconcileKey};
use crate::settings::SupervisorSettings;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ActorStatus {
    pub is_running: bool,
    pub restarts: u64,
    /// What caused the last restart.
    pub last_failure: Option<String>,
    pub passes: u64,
    /// Passes that the limiter held back.
    pub limited: u64,
    /// Keys that needed work although nothing had woken the actor for them. Each is a fault in unmoor.
    pub resync_found: u64,
    /// The most keys that were dirty at once.
    pub peak_queue: usize,
    pub set_aside: BTreeMap<ReconcileKey, SetAside>,
    /// The key that the actor is planning at this moment. A panic counts against this key.
    pub(crate) current_key: Option<ReconcileKey>,
    failures: BTreeMap<ReconcileKey, u32>,
}

/// A key that keeps failing, and is skipped so that the others can go on.
#[derive(Clone, Debug, PartialEq)]
pub struct SetAside {
    pub error: String,
    /// `None` if it is not tried again until the server restarts.
    pub retry_at: Option<Timestamp>,
}

impl ActorStatus {
    /// Counts a failure against a key, and returns the pause before it may be tried again.
    pub(crate) fn record_failure(
        &mut self,
        key: &ReconcileKey,
        error: &str,
        settings: &SupervisorSettings,
        now: Timestamp,
    ) -> Duration {
        let failures = self.failures.entry(key.clone()).or_default();
        *failures = failures.saturating_add(1).min(settings.set_aside_after.get());
        if *failures == settings.set_aside_after.get() {
            tracing::error!(subject = %key, error, "set aside after repeated failures");
            let retry_at = Some(now + settings.retry_set_aside);
            self.set_aside.insert(key.clone(), SetAside { error: error.into(), retry_at });
        }
        settings.backoff(*failures)
    }
}

#[derive(Default)]
pub(crate) struct StatusRegistry {
    actors: DashMap<ActorName, ActorStatus>,
    abandoned_threads: AtomicU32,
}

impl StatusRegistry {
    /// `change` must not touch the registry itself: it runs under the map's lock.
    pub fn update<T>(&self, actor: ActorName, change: impl FnOnce(&mut ActorStatus) -> T) -> T {
        change(&mut self.actors.entry(actor).or_default())
    }

    pub fn get(&self, actor: ActorName) -> ActorStatus {
        self.actors.get(&actor).map(|status| status.clone()).unwrap_or_default()
    }

    pub fn is_set_aside(&self, actor: ActorName, key: &ReconcileKey) -> bool {
        self.actors.get(&actor).is_some_and(|status| status.set_aside.contains_key(key))
    }

    pub fn clear_failures(&self, actor: ActorName, key: &ReconcileKey) {
        self.update(actor, |status| {
            status.failures.remove(key);
            status.set_aside.remove(key);
        });
    }

    pub fn abandoned_threads(&self) -> u32 {
        self.abandoned_threads.load(Ordering::Relaxed)
    }

    /// Returns how many threads have been abandoned, this one included.
    pub fn record_abandoned_thread(&self) -> u32 {
        self.abandoned_threads.fetch_add(1, Ordering::Relaxed) + 1
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    /// Why writes are failing, if they are.
    pub store_fault: Option<String>,
    /// Threads that were left behind in an endless loop. Each uses a core until the server restarts.
    pub abandoned_threads: u32,
    pub actors: IndexMap<ActorName, ActorStatus>,
}

impl Health {
    /// What keeps the engine as a whole from working. A key that is set aside does not.
    pub fn outages(&self) -> Vec<String> {
        let mut outages = Vec::new();
        if let Some(fault) = &self.store_fault {
            outages.push(format!("the store cannot take writes: {fault}"));
        }
        for (actor, status) in &self.actors {
            if !status.is_running {
                let default =
                    if self.store_fault.is_some() { "the store has failed" } else { "it is starting" };
                let cause = status.last_failure.as_deref().unwrap_or(default);
                outages.push(format!("{actor} is not running: {cause}"));
            }
        }
        outages
    }
}
