//! The call that is due for an attachment: wait for permits, store the call, deliver it, store the answer.

use std::sync::Arc;

use tokio::time::Instant;
use unmoor_state::{
    model::{Attachment, AttachmentKey, CallKind, Code, NodeId, PendingCall, VolumeSpec},
    volume::{VolumeCommand, review},
};

use super::{
    call::StorageCall,
    dispatcher::{CsiDispatcher, Endpoint},
};
use crate::store::SubmitError;

struct DueCall {
    attachment: Arc<Attachment>,
    spec: Arc<VolumeSpec>,
    kind: CallKind,
    via: Option<NodeId>,
}

impl DueCall {
    fn find(csi: &CsiDispatcher, at: &AttachmentKey) -> Option<Self> {
        let state = csi.store.snapshot();
        let attachment = state.attachment(&at.volume, at.node)?.clone();
        let spec = state.volume(&at.volume)?.spec.clone();
        let rules = csi.settings.load().claim_rules(&state, &attachment.plugin);
        let (kind, via) = review(&state, &attachment, &rules, csi.clock.now()).call?;
        Some(Self { attachment, spec, kind, via })
    }

    fn endpoint(&self) -> Endpoint {
        let plugin = self.spec.plugin.clone();
        match (self.kind, self.via) {
            (CallKind::Unmount(_), Some(node)) => Endpoint::Node(plugin, node),
            _ => Endpoint::Controllers(plugin),
        }
    }
}

/// Does nothing if no call is due any more.
pub(crate) async fn run_due_call(csi: &CsiDispatcher, at: &AttachmentKey) -> Result<(), SubmitError> {
    let _volume_permit = csi.lock_volume(&at.volume).await;
    let Some(due) = DueCall::find(csi, at) else { return Ok(()) };
    let endpoint = due.endpoint();
    let endpoint_permit = csi.acquire_endpoint(&endpoint).await;
    // The wait may have been long.
    let Some(due) = DueCall::find(csi, at) else { return Ok(()) };
    if due.endpoint() != endpoint {
        return Ok(());
    }

    let node_name = due.attachment.site.name.clone();
    let kind = due.kind;
    let call = issue(csi, at, due).await?;
    let id = call.id;
    let Some(answer) = csi.deliver(call).await else { return Ok(()) };
    drop(endpoint_permit);
    match answer.code {
        Code::Ok => tracing::info!(node = &*node_name, "the {kind} is done"),
        code => tracing::warn!(node = &*node_name, %code, error = answer.message, "the {kind} failed"),
    }
    let answered = VolumeCommand::CallAnswered { at: at.clone(), call: id, answer: Box::new(answer) };
    csi.store.submit(answered).await?;
    Ok(())
}

/// Stores the call before it is sent, so that a new leader knows that the call may have had an effect.
async fn issue(csi: &CsiDispatcher, at: &AttachmentKey, due: DueCall) -> Result<StorageCall, SubmitError> {
    let DueCall { attachment, spec, kind, via } = due;
    let rules = csi.settings.load().claim_rules(&csi.store.snapshot(), &spec.plugin);
    let id = csi.ids.lock().fresh();
    let deadline = Instant::now() + rules.call_timeout;
    let call = PendingCall::new(id, kind, via, rules.call_timeout, csi.clock.now());
    let expires = call.expires;
    csi.store.submit(VolumeCommand::IssueCall { at: at.clone(), call, rules }).await?;
    Ok(StorageCall {
        id,
        kind,
        via,
        volume: at.volume.clone(),
        spec,
        attachment: Some(attachment),
        term: csi.term,
        deadline,
        expires,
    })
}
