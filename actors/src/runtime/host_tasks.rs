//! Runs each call to the host as a task of its own, so that a slow one holds up neither an actor nor another call.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use unmoor_state::model::{Intent, IntentId};

use super::{actor::ActorName, actor_set::ActorSet, key::ReconcileKey};
use crate::store::SubmitError;

/// The pause after the store has refused a write.
const STORE_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct HostTasks {
    in_flight: Mutex<BTreeSet<IntentId>>,
    tasks: Mutex<JoinSet<()>>,
}

impl HostTasks {
    pub fn is_in_flight(&self, intent: &Intent) -> bool {
        self.in_flight.lock().contains(&intent.id)
    }

    pub fn abort_all(&self) {
        self.tasks.lock().abort_all();
    }
}

/// Starts the call that is due for the intent, unless one is in flight. `owner` is woken when the call ends.
pub(super) fn start_host_call(actors: &Arc<ActorSet>, owner: ActorName, intent: Arc<Intent>) {
    if !actors.host_tasks.in_flight.lock().insert(intent.id) {
        return;
    }
    let task = HostCallTask { actors: actors.clone(), owner, intent };
    let mut tasks = actors.host_tasks.tasks.lock();
    while tasks.try_join_next().is_some() {}
    tasks.spawn_local(task.run());
}

struct HostCallTask {
    actors: Arc<ActorSet>,
    owner: ActorName,
    intent: Arc<Intent>,
}

impl HostCallTask {
    async fn run(self) {
        match self.actors.context.host.run_due_call(&self.intent.key(), self.intent.id).await {
            Ok(()) | Err(SubmitError::Refused(_)) => {}
            Err(_) => sleep(STORE_RETRY).await,
        }
    }
}

impl Drop for HostCallTask {
    /// Has the watcher look again when the task ends, however it ends.
    fn drop(&mut self) {
        self.actors.host_tasks.in_flight.lock().remove(&self.intent.id);
        self.actors.queue(self.owner).mark([ReconcileKey::Node(self.intent.node)]);
    }
}
