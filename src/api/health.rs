//! Whether the engine works, and what each of its actors has done.

use std::time::SystemTime;

use unmoor_actors::EngineContext;
use unmoor_state::model::State;

use super::system_time;

/// What `/v1/agent/health` shows.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Health {
    /// The engine as a whole can work. Lesser problems may exist all the same.
    pub is_ok: bool,
    /// For a person: all that is wrong, the worst first.
    pub problems: Vec<String>,
    /// This engine takes calls: it leads, or is the only one, and has not ended.
    pub is_leader: bool,
    /// It has been shut down or deposed, or has given up, and will not work again. Open another.
    pub has_ended: bool,
    /// The engine is attached, and takes no action until its next sync. It is not ok meanwhile.
    pub awaits_sync: bool,
    /// Why writes are failing, if they are.
    pub store_fault: Option<String>,
    /// The threads that were left behind in an endless loop. Each uses a core until the process ends.
    pub abandoned_threads: u32,
    /// The nodes that the brake holds.
    pub braked_nodes: usize,
    /// Each actor, in the order in which they start.
    pub actors: Vec<ActorStatus>,
}

/// One of the supervised actors. The counts begin when the engine starts to lead.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ActorStatus {
    /// As in logs and metrics.
    pub name: String,
    /// Otherwise it is starting or waits to restart, or the engine does not lead.
    pub is_running: bool,
    /// Its restarts after a panic, an exit or a missed ping.
    pub restarts: u64,
    /// What went wrong last.
    pub last_failure: Option<String>,
    /// Its passes over dirty keys.
    pub passes: u64,
    /// The passes that the rate limiter held back.
    pub limiter_waits: u64,
    /// The missed wake-ups that the resync found. Each is a fault in unmoor.
    pub resync_found: u64,
    /// The keys that wait for a pass.
    pub dirty_keys: usize,
    /// The most keys that have waited at once.
    pub peak_dirty_keys: usize,
    /// The keys that keep failing.
    pub set_aside: Vec<SetAside>,
}

/// A key that an actor skips, so that the others can go on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SetAside {
    /// The node, job or other subject, as in logs.
    pub key: String,
    /// How it fails.
    pub error: String,
    /// `None` if it is not tried again until the engine restarts.
    pub retry_at: Option<SystemTime>,
}

impl ActorStatus {
    pub(crate) fn all(context: &EngineContext, state: &State, health: &unmoor_actors::Health) -> Vec<Self> {
        let mut actors = Vec::new();
        for (name, status) in &health.actors {
            let set_aside = status.set_aside.iter().map(|(key, entry)| SetAside {
                key: key.to_string(),
                error: entry.error.clone(),
                retry_at: entry.retry_at.map(|at| system_time(state, at)),
            });
            actors.push(Self {
                name: name.to_string(),
                is_running: status.is_running,
                restarts: status.restarts,
                last_failure: status.last_failure.clone(),
                passes: status.passes,
                limiter_waits: status.limited,
                resync_found: status.resync_found,
                dirty_keys: context.dirty_keys(*name),
                peak_dirty_keys: status.peak_queue,
                set_aside: set_aside.collect(),
            });
        }
        actors
    }
}

impl Health {
    /// The same report for an engine that has ended for that cause.
    pub(crate) fn ended(mut self, cause: String) -> Self {
        for actor in &mut self.actors {
            actor.is_running = false;
        }
        Self { is_ok: false, is_leader: false, has_ended: true, problems: vec![cause], ..self }
    }
}
