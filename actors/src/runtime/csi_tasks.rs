//! Runs each call to a storage plugin as a task of its own, so that a slow plugin holds up no actor and a restarted
//! actor loses no answer.

use std::{collections::BTreeSet, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::sleep};
use tracing::Instrument;
use unmoor_state::model::AttachmentKey;

use super::{actor::ActorName, actor_set::ActorSet, key::ReconcileKey};
use crate::{csi::run_due_call, panics::panic_text, store::SubmitError};

/// The pause after the store has refused a write.
const STORE_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct CsiTasks {
    in_flight: Mutex<BTreeSet<AttachmentKey>>,
    tasks: Mutex<JoinSet<()>>,
}

impl CsiTasks {
    pub fn is_in_flight(&self, at: &AttachmentKey) -> bool {
        self.in_flight.lock().contains(at)
    }

    pub fn abort_all(&self) {
        self.tasks.lock().abort_all();
    }
}

/// Starts the call that is due for the attachment, unless one is in flight. `owner` is woken when the call ends.
pub(super) fn start_csi_call(actors: &Arc<ActorSet>, owner: ActorName, at: AttachmentKey) {
    if !actors.csi_tasks.in_flight.lock().insert(at.clone()) {
        return;
    }
    let task = CsiCallTask { actors: actors.clone(), owner, at };
    let mut tasks = actors.csi_tasks.tasks.lock();
    while tasks.try_join_next().is_some() {}
    tasks.spawn_local(task.run());
}

struct CsiCallTask {
    actors: Arc<ActorSet>,
    owner: ActorName,
    at: AttachmentKey,
}

impl CsiCallTask {
    fn key(&self) -> ReconcileKey {
        ReconcileKey::Attachment(self.at.clone())
    }

    async fn run(self) {
        let context = &self.actors.context;
        let span = tracing::error_span!("call", volume = %self.at.volume, node_id = %self.at.node);
        let call = run_due_call(&context.csi, &self.at).instrument(span);
        match AssertUnwindSafe(call).catch_unwind().await {
            Ok(Ok(()) | Err(SubmitError::Refused(_))) => {
                context.statuses.clear_failures(self.owner, &self.key())
            }
            Ok(Err(_)) => sleep(STORE_RETRY).await,
            Err(payload) => sleep(self.record_panic(&panic_text(payload))).await,
        }
    }

    /// Counts the panic against the attachment, as for a watcher's panic. Returns the pause before the next try.
    fn record_panic(&self, error: &str) -> Duration {
        let context = &self.actors.context;
        let key = self.key();
        tracing::error!(subject = %key, "a call to a storage plugin {error}");
        let settings = context.settings();
        let pause = context.statuses.update(self.owner, |status| {
            status.last_failure = Some(format!("the call for {key} {error}"));
            status.record_failure(&key, error, &settings.supervisor, context.clock.now())
        });
        pause.max(STORE_RETRY)
    }
}

impl Drop for CsiCallTask {
    /// Has the watcher look again when the task ends, however it ends.
    fn drop(&mut self) {
        self.actors.csi_tasks.in_flight.lock().remove(&self.at);
        self.actors.queue(self.owner).mark([self.key()]);
    }
}
