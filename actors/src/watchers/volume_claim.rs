//! The volume-claim watcher: attaches what is claimed, and releases what no longer is.
//!
//! - **Woken by:** `Change::Attachment`, `Claimants`, `Controllers`; the end of a CSI call; and the deadline
//!   notifier, when a retry is due or a safety wait ends.
//! - **Sends:** `VolumeCommand::AdvanceClaims` to the store. It also starts CSI calls, each of which sends
//!   `VolumeCommand::IssueCall` and then `VolumeCommand::CallAnswered`.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_state::{
    model::{AttachmentKey, ClaimBlocker, Name, Refusal, State},
    scheduler::Draft,
    volume::{VolumeCommand, review},
};

use crate::runtime::{ActorGroup, ActorName, Change, PlanContext, Planned, ReconcileKey, Watcher};

pub const NAME: ActorName = ActorName("volume-claim-watcher");

#[derive(Clone, Default)]
pub(crate) struct VolumeClaimWatcher {
    /// By plugin, the attachments that wait for the plugin to have a controller.
    waiting_for_controller: BTreeMap<Name, BTreeSet<AttachmentKey>>,
}

impl Watcher for VolumeClaimWatcher {
    const NAME: ActorName = NAME;
    const GROUP: ActorGroup = ActorGroup::Storage;

    fn keys_woken_by(state: &State, change: Change<'_>) -> Vec<ReconcileKey> {
        match change {
            Change::Attachment(at) => attachment_and_its_waiters(state, at),
            Change::Claimants(node) => state
                .attachments_on(node)
                .map(|attachment| ReconcileKey::Attachment(attachment.key()))
                .collect(),
            Change::Controllers(plugin) => vec![ReconcileKey::Plugin(plugin.clone())],
            _ => Vec::new(),
        }
    }

    fn all_keys(state: &State) -> Vec<ReconcileKey> {
        state.attachments().map(|attachment| ReconcileKey::Attachment(attachment.key())).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        key: &ReconcileKey,
        context: &PlanContext<'_>,
    ) -> Result<Planned, Refusal> {
        Ok(match key {
            ReconcileKey::Attachment(at) => self.plan_attachment(draft, at, context),
            ReconcileKey::Plugin(plugin) => {
                let waiting = self.waiting_for_controller.remove(plugin).unwrap_or_default();
                Planned::follow_up(waiting.into_iter().map(ReconcileKey::Attachment))
            }
            _ => Planned::nothing(),
        })
    }
}

/// Once an attachment has no claims, other nodes may be waiting for its detach.
fn attachment_and_its_waiters(state: &State, at: &AttachmentKey) -> Vec<ReconcileKey> {
    let mut keys = vec![ReconcileKey::Attachment(at.clone())];
    if state.attachment(&at.volume, at.node).is_none_or(|attachment| attachment.claims.is_empty()) {
        for node in state.volume_tally(&at.volume).attaching.iter().copied() {
            keys.push(ReconcileKey::Attachment(AttachmentKey { node, ..at.clone() }));
        }
    }
    keys
}

impl VolumeClaimWatcher {
    fn plan_attachment(
        &mut self,
        draft: &Draft<'_>,
        at: &AttachmentKey,
        context: &PlanContext<'_>,
    ) -> Planned {
        let Some(attachment) = draft.state.attachment(&at.volume, at.node) else { return Planned::nothing() };
        let node = &*attachment.site.name;
        let rules = (context.claim_rules)(&attachment.plugin);
        let review = review(&draft.state, attachment, &rules, draft.now);
        if review.can_be_deleted || !review.free.is_empty() {
            if !context.is_dry_run {
                for alloc in &review.free {
                    tracing::info!(node, alloc = alloc.short(), "the claim is free");
                }
            }
            return Planned::submit_and_recheck(
                VolumeCommand::AdvanceClaims { at: at.clone(), rules },
                draft.now,
            );
        }
        if let Some(ClaimBlocker::NoController { plugin }) = review.call_blocker {
            let is_new = self.waiting_for_controller.entry(plugin.clone()).or_default().insert(at.clone());
            if is_new && !context.is_dry_run {
                tracing::warn!(node, %plugin, "waiting for a healthy controller");
            }
        }
        let mut planned = Planned::wait_until(review.revisit_at);
        if review.call.is_some() {
            planned.csi_call = Some(at.clone());
        }
        planned
    }
}
