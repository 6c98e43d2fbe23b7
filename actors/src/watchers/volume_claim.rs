//! The volume-claim watcher: attaches what is claimed, and releases what no longer is.

use std::collections::{BTreeMap, BTreeSet};

use unmoor_state::{
    command::Command,
    model::{AttachmentKey, ClaimBlocker, Name, Refusal, State},
    scheduler::Draft,
    volume::{VolumeCommand, review},
};

use super::{Planned, RECHECK, Watcher};
use crate::{ActorKind, EngineContext, ReconcileKey};

#[derive(Clone, Default)]
pub(crate) struct VolumeWatcher {
    /// By plugin, the attachments that wait for it to have a controller.
    stranded: BTreeMap<Name, BTreeSet<AttachmentKey>>,
}

impl Watcher for VolumeWatcher {
    const ROLE: ActorKind = ActorKind::VolumeWatcher;

    fn share(state: &State) -> Vec<ReconcileKey> {
        state.attachments().map(|attachment| ReconcileKey::Attachment(attachment.key())).collect()
    }

    fn plan(
        &mut self,
        draft: &mut Draft<'_>,
        subject: &ReconcileKey,
        context: &EngineContext,
    ) -> Result<Planned, Refusal> {
        let at = match subject {
            ReconcileKey::Attachment(at) => at,
            ReconcileKey::Plugin(plugin) => {
                let follow_ups = self
                    .stranded
                    .remove(plugin)
                    .into_iter()
                    .flatten()
                    .map(ReconcileKey::Attachment)
                    .collect();
                return Ok(Planned { follow_ups, ..Planned::default() });
            }
            _ => return Ok(Planned::default()),
        };
        let Some(attachment) = draft.state.attachment(&at.volume, at.node) else {
            return Ok(Planned::default());
        };
        let rules = context.claim_rules(&attachment.plugin);
        let review = review(&draft.state, attachment, &rules, draft.now);
        if review.is_over || !review.free.is_empty() {
            for alloc in &review.free {
                tracing::info!(node = &*attachment.site.name, alloc = alloc.short(), "the claim is free");
            }
            let command = Some(Command::Volume(VolumeCommand::AdvanceClaims { at: at.clone(), rules }));
            return Ok(Planned { command, revisit_at: Some(draft.now + RECHECK), ..Planned::default() });
        }
        if let Some(ClaimBlocker::NoController { plugin }) = review.link
            && self.stranded.entry(plugin.clone()).or_default().insert(at.clone())
        {
            tracing::warn!(node = &*attachment.site.name, %plugin, "waiting for a healthy controller");
        }
        Ok(Planned {
            revisit_at: review.revisit_at,
            courier: review.call.map(|_| at.clone()),
            ..Planned::default()
        })
    }
}
