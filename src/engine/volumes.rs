//! Calls about volumes and their claims.

use std::sync::Arc;

use unmoor_actors::OnConflict;
use unmoor_state::{
    attached::HostCommand,
    model::{AttachmentKey, VolumeKey},
    volume::VolumeCommand,
};

use super::Engine;
use crate::api::{
    Error, ErrorKind, Grant, Volume,
    lookup::{self, alloc_id, volume_key},
};

const HOST_OWNS_VOLUMES: &str =
    "its host owns the volumes, and describes their attachments with `Engine::observe`";

impl Engine {
    /// Adds or changes a volume. The plugin is not asked whether it exists.
    pub async fn register_volume(&self, volume: Volume) -> Result<(), Error> {
        self.require_standalone("register_volume", HOST_OWNS_VOLUMES)?;
        let key = volume_key(&volume.id);
        self.submit(VolumeCommand::Register(vec![(key, Arc::new(volume.into_spec()))])).await
    }

    /// Forgets a volume that is free. The disk is left as it is.
    pub async fn deregister_volume(&self, id: &str) -> Result<(), Error> {
        self.require_standalone("deregister_volume", HOST_OWNS_VOLUMES)?;
        self.submit(VolumeCommand::Deregister { volume: volume_key(id), force: false }).await
    }

    /// Has the volume detached from a node whose work has ended, or that is lost and surely does not write.
    ///
    /// This is the approval that `release = "manual"` waits for. [`Event::ClaimFreed`](crate::api::Event::ClaimFreed) follows.
    pub async fn detach(&self, volume: &str, node: &str) -> Result<(), Error> {
        let at = self.attachment_key(volume, node).await?;
        if self.state()?.is_attached() {
            return self.submit(HostCommand::ApproveRelease { at }).await;
        }
        let audit = self.audit("Engine::detach");
        self.submit(VolumeCommand::Detach { at, audit }).await
    }

    /// Frees the volume's claims on a node whatever the plugin says. If that node still writes, the data may be corrupted.
    pub async fn force_release(&self, volume: &str, node: &str, reason: &str) -> Result<(), Error> {
        self.require_standalone(
            "force_release",
            "call `Engine::fence` if the machine is off, or detach the volume and observe that",
        )?;
        let at = self.attachment_key(volume, node).await?;
        let audit = self.audit(reason);
        self.submit(VolumeCommand::ForceRelease { at, alloc: None, audit }).await
    }

    /// Claims a volume for an allocation, and waits until any other holder has let go and it is attached to the node.
    ///
    /// It fails with [`ErrorKind::Conflict`] once the allocation is no longer meant to run.
    pub async fn claim(&self, node: &str, alloc: &str, volume: &str) -> Result<Grant, Error> {
        self.require_standalone("claim", HOST_OWNS_VOLUMES)?;
        let node = self.node_id(node)?;
        let alloc = alloc_id(alloc)?;
        let state = self
            .while_leading(|context| async move {
                context.nodes.claim(node, alloc, volume, OnConflict::Wait).await
            })
            .await?;
        let grant = state.map_err(Error::unsubmitted)?.and_then(|state| {
            let key = VolumeKey::new(&state.alloc(alloc)?.job.namespace, volume);
            Some(Grant::of(state.attachment(&key, node)?))
        });
        grant.ok_or_else(|| {
            Error::new(ErrorKind::Internal, "a granted volume has no attachment; please report this")
        })
    }

    /// Finds the volume's attachment on a node, which may have been purged.
    async fn attachment_key(&self, volume: &str, node: &str) -> Result<AttachmentKey, Error> {
        let (node, _) = lookup::machine(&*self.observed_state().await?, node, lookup::CAREFUL_PREFIX)?;
        Ok(AttachmentKey { volume: volume_key(volume), node })
    }
}
