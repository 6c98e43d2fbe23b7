//! What each actor is doing and what has gone wrong with it. This outlives the actors.

use std::{collections::BTreeMap, time::Duration};

use dashmap::DashMap;
use unmoor_state::model::Timestamp;

use crate::{ActorKind, ReconcileKey, SupervisorSettings};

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
    /// The key that it is planning for at this moment, which takes the blame for a panic.
    pub(crate) current: Option<ReconcileKey>,
    strikes: BTreeMap<ReconcileKey, u32>,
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
    pub(crate) fn blame(
        &mut self,
        subject: &ReconcileKey,
        error: &str,
        rules: &SupervisorSettings,
        now: Timestamp,
    ) -> Duration {
        let strikes = self.strikes.entry(subject.clone()).or_default();
        *strikes = strikes.saturating_add(1).min(rules.set_aside_after.get());
        if *strikes == rules.set_aside_after.get() {
            tracing::error!(%subject, error, "set aside after repeated failures");
            let retry_at = Some(now + rules.retry_set_aside);
            self.set_aside.insert(subject.clone(), SetAside { error: error.into(), retry_at });
        }
        rules.backoff(*strikes)
    }

    pub(crate) fn acquit(&mut self, subject: &ReconcileKey) {
        self.strikes.remove(subject);
        self.set_aside.remove(subject);
    }
}

#[derive(Default)]
pub(crate) struct StatusRegistry(DashMap<ActorKind, ActorStatus>);

impl StatusRegistry {
    /// `change` must not touch the board itself: it runs under the map's lock.
    pub fn with<T>(&self, role: ActorKind, change: impl FnOnce(&mut ActorStatus) -> T) -> T {
        change(&mut self.0.entry(role).or_default())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    /// Why writes are failing, if they are.
    pub store_fault: Option<String>,
    /// Threads that were left behind in an endless loop. Each uses a core until the server restarts.
    pub abandoned_threads: u32,
    pub actors: BTreeMap<ActorKind, ActorStatus>,
}

impl Health {
    /// What keeps the engine as a whole from working. A key that is set aside does not.
    pub fn outages(&self) -> Vec<String> {
        let stopped = self.actors.iter().filter(|(_, status)| !status.is_running).map(|(role, status)| {
            format!("{role} is not running: {}", status.last_failure.as_deref().unwrap_or("it is starting"))
        });
        self.store_fault
            .iter()
            .map(|fault| format!("the store cannot take writes: {fault}"))
            .chain(stopped)
            .collect()
    }
}
