//! Runs each hook and each notification as a task of its own, so that a slow one holds up no actor.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};

use super::{actor::ActorName, actor_set::ActorSet, key::ReconcileKey};
use crate::{hooks::HookTask, store::SubmitError};

/// The pause after the store has failed a write.
const STORE_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct HookTasks {
    in_flight: Mutex<BTreeSet<HookTask>>,
    tasks: Mutex<JoinSet<()>>,
}

impl HookTasks {
    pub fn is_in_flight(&self, task: HookTask) -> bool {
        self.in_flight.lock().contains(&task)
    }

    pub fn abort_all(&self) {
        self.tasks.lock().abort_all();
    }
}

/// Starts the task, unless it is in flight. `owner` plans `key` again when the task ends.
pub(super) fn start_hook_task(actors: &Arc<ActorSet>, owner: ActorName, key: &ReconcileKey, task: HookTask) {
    if !actors.hook_tasks.in_flight.lock().insert(task) {
        return;
    }
    let running = RunningTask { actors: actors.clone(), owner, key: key.clone(), task };
    let mut tasks = actors.hook_tasks.tasks.lock();
    while tasks.try_join_next().is_some() {}
    tasks.spawn_local(running.run());
}

struct RunningTask {
    actors: Arc<ActorSet>,
    owner: ActorName,
    key: ReconcileKey,
    task: HookTask,
}

impl RunningTask {
    async fn run(self) {
        match self.actors.context.hooks.run(self.task).await {
            Ok(()) => {}
            // The task and its watcher disagree, so an immediate repeat could spin.
            Err(SubmitError::Refused(_)) => sleep(STORE_RETRY / 10).await,
            Err(_) => sleep(STORE_RETRY).await,
        }
    }
}

impl Drop for RunningTask {
    /// Has the watcher look again when the task ends, however it ends.
    fn drop(&mut self) {
        self.actors.hook_tasks.in_flight.lock().remove(&self.task);
        self.actors.queue(self.owner).mark([self.key.clone()]);
    }
}
