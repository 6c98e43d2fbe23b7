//! Commands of attached mode. Each asks the planners again, so one from an old snapshot does no harm.

use std::sync::Arc;

use super::{
    calls::{self, CallResult},
    intents::{self, IntentRules},
    moves,
};
use crate::model::{
    Applied, AttachmentKey, HistoryEvent, Intent, IntentId, IntentKey, JobKey, NodeId, OperatorOverride,
    Refusal, Txn,
};

#[derive(Clone, Debug)]
pub enum HostCommand {
    /// Stores an intent for each allocation of the job that may leave its draining node now.
    Move {
        job: JobKey,
    },
    /// Stores the other intents that the node needs, and drops those that are over.
    Reconcile {
        node: NodeId,
        rules: IntentRules,
    },
    /// Refused unless the intent is due to be sent.
    BeginCall {
        key: IntentKey,
        id: IntentId,
        rules: IntentRules,
    },
    EndCall {
        sent: Arc<Intent>,
        result: Box<CallResult>,
        rules: IntentRules,
    },
    /// An operator says that a lost node no longer writes to the volume.
    ApproveRelease {
        at: AttachmentKey,
    },
}

impl HostCommand {
    pub(crate) fn apply(&self, txn: &mut Txn<'_>) -> Applied {
        match self {
            Self::Move { job } => {
                moves::start_moves(txn, job);
                Ok(Vec::new())
            }
            Self::Reconcile { node, rules } => intents::reconcile(txn, *node, rules),
            Self::BeginCall { key, id, rules } => calls::begin(txn, key, *id, rules),
            Self::EndCall { sent, result, rules } => calls::end(txn, sent, result, rules),
            Self::ApproveRelease { at } => approve_release(txn, at),
        }
    }
}

fn approve_release(txn: &mut Txn<'_>, at: &AttachmentKey) -> Applied {
    if txn.attachment(&at.volume, at.node).is_none_or(|attachment| attachment.lost.is_none()) {
        return Err(Refusal::Conflict(format!(
            "volume {} has no claim there that a lost node holds; a live node's volume is the host's to detach",
            at.volume
        )));
    }
    let what = format!("Release of volume {} approved", at.volume.id);
    txn.record_event(
        HistoryEvent::ClaimOverridden { namespace: at.volume.namespace.clone(), what },
        &[at.node],
        None,
    );
    txn.edit_attachment(at, |attachment| {
        for claim in attachment.claims.values_mut() {
            claim.operator_override.get_or_insert(OperatorOverride::Detach);
        }
    });
    Ok(Vec::new())
}
