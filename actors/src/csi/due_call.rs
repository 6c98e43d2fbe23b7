//! A courier sees one call through: it waits its turn, stores the call, delivers it and stores the answer.
//!
//! It is a task of its own, so a slow plugin holds up no actor and a restarted actor loses no answer.

use std::{collections::BTreeSet, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{task::JoinSet, time::Instant};
use tracing::Instrument;
use unmoor_state::{
    model::{Attachment, AttachmentKey, CallKind, Code, NodeId, PendingCall, VolumeSpec},
    volume::{VolumeCommand, review},
};

use super::StorageCall;
use crate::{ActorKind, ActorSet, EngineContext, ReconcileKey, SubmitError, supervisor::panic_text};

/// The pause after the store has refused a write.
const STORE_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Couriers {
    out: Mutex<BTreeSet<AttachmentKey>>,
    tasks: Mutex<JoinSet<()>>,
}

impl Couriers {
    pub fn is_out(&self, at: &AttachmentKey) -> bool {
        self.out.lock().contains(at)
    }

    pub fn recall(&self) {
        self.tasks.lock().abort_all();
    }
}

/// Has the watcher look again when the courier ends, however it does.
struct Errand(Arc<ActorSet>, AttachmentKey);

impl Errand {
    fn clear_failures(&self) {
        let subject = ReconcileKey::Attachment(self.1.clone());
        self.0.context.board.with(ActorKind::VolumeWatcher, |status| status.acquit(&subject));
    }

    /// Counts it against the attachment, as for a watcher's panic. Returns the pause before the next try.
    fn record_panic(&self, error: &str) -> Duration {
        let context = &self.0.context;
        let subject = ReconcileKey::Attachment(self.1.clone());
        tracing::error!(%subject, "a call to a storage plugin {error}");
        let rules = &context.settings().supervisor;
        let pause = context.board.with(ActorKind::VolumeWatcher, |status| {
            status.last_failure = Some(format!("the call for {subject} {error}"));
            status.blame(&subject, error, rules, context.clock.now())
        });
        pause.max(STORE_RETRY)
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.couriers.out.lock().remove(&self.1);
        self.0.inbox(ActorKind::VolumeWatcher).mark([ReconcileKey::Attachment(self.1.clone())]);
    }
}

impl ActorSet {
    /// Sends a courier for the call that is due there, unless one is out already.
    pub(crate) fn send_courier(self: &Arc<Self>, at: AttachmentKey) {
        if !self.couriers.out.lock().insert(at.clone()) {
            return;
        }
        let (errand, mut tasks) = (Errand(self.clone(), at), self.couriers.tasks.lock());
        while tasks.try_join_next().is_some() {}
        tasks.spawn_local(async move {
            let errand = errand;
            let span = tracing::error_span!("call", volume = %errand.1.volume, node_id = %errand.1.node);
            let carried =
                AssertUnwindSafe(carry(&errand.0.context, &errand.1).instrument(span)).catch_unwind().await;
            match carried {
                Ok(Ok(()) | Err(SubmitError::Refused(_))) => errand.clear_failures(),
                Ok(Err(_)) => tokio::time::sleep(STORE_RETRY).await,
                Err(payload) => tokio::time::sleep(errand.record_panic(&panic_text(payload))).await,
            }
        });
    }
}

struct Due {
    attachment: Arc<Attachment>,
    spec: Arc<VolumeSpec>,
    kind: CallKind,
    via: Option<NodeId>,
}

impl Due {
    fn at(context: &EngineContext, at: &AttachmentKey) -> Option<Self> {
        let state = context.store.snapshot();
        let (attachment, spec) =
            (state.attachment(&at.volume, at.node)?.clone(), state.volume(&at.volume)?.spec.clone());
        let (kind, via) =
            review(&state, &attachment, &context.claim_rules(&attachment.plugin), context.clock.now()).call?;
        Some(Self { attachment, spec, kind, via })
    }

    fn lane(&self) -> Option<NodeId> {
        self.via.filter(|_| matches!(self.kind, CallKind::Unmount(_)))
    }
}

async fn carry(context: &EngineContext, at: &AttachmentKey) -> Result<(), SubmitError> {
    let _turn = context.calls.volumes.enter(at.volume.clone(), 1).await;
    let Some(first) = Due::at(context, at) else { return Ok(()) };
    let lane = context.enter_lane(&first.spec.plugin, first.lane()).await;
    // The wait may have been long.
    let Some(Due { attachment, spec, kind, via }) =
        Due::at(context, at).filter(|due| due.lane() == first.lane())
    else {
        return Ok(());
    };

    let (rules, id) = (context.claim_rules(&spec.plugin), context.ids.lock().fresh());
    let deadline = Instant::now() + rules.call_timeout;
    let call = PendingCall::new(id, kind, via, rules.call_timeout, context.clock.now());
    let expires = call.expires;
    context.store.submit(VolumeCommand::IssueCall { at: at.clone(), call, rules }).await?;
    let (volume, node) = (at.volume.clone(), attachment.site.name.clone());
    let call = StorageCall {
        id,
        kind,
        via,
        volume,
        spec,
        attachment: Some(attachment),
        term: context.term,
        deadline,
        expires,
    };
    let Some(answer) = context.deliver(call).await else { return Ok(()) };
    drop(lane);
    match answer.code {
        Code::Ok => tracing::info!(node = &*node, "the {kind} is done"),
        code => {
            tracing::warn!(node = &*node, %code, error = answer.message, "the {kind} failed")
        }
    }
    context
        .store
        .submit(VolumeCommand::CallAnswered { at: at.clone(), call: id, answer: Box::new(answer) })
        .await
        .map(drop)
}
