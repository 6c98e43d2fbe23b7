//! A node plugin's four calls.

use std::path::Path;

use tokio::time::Instant;
use tonic::Status;

use super::{
    Client,
    messages::{Capability, Empty, NodePublishRequest, NodeStageRequest, NodeUnmountRequest},
};
use crate::wire::protocol::Grant;

fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

fn capability(grant: &Grant) -> Option<Capability> {
    Some(Capability::new(&grant.mode, &grant.fs_type, &grant.mount_flags))
}

impl Client {
    pub async fn stage(&self, grant: &Grant, staging: &Path, deadline: Instant) -> Result<(), Status> {
        let request = NodeStageRequest {
            volume_id: grant.external_id.clone(),
            publish_context: grant.publish_context.clone(),
            staging_path: text(staging),
            capability: capability(grant),
            secrets: grant.secrets.clone(),
            context: grant.context.clone(),
        };
        self.call::<Empty>("Node/NodeStageVolume", request, deadline).await.map(drop)
    }

    pub async fn publish(
        &self,
        grant: &Grant,
        staging: Option<&Path>,
        target: &Path,
        deadline: Instant,
    ) -> Result<(), Status> {
        let request = NodePublishRequest {
            volume_id: grant.external_id.clone(),
            publish_context: grant.publish_context.clone(),
            staging_path: staging.map(text).unwrap_or_default(),
            target_path: text(target),
            capability: capability(grant),
            read_only: grant.read_only,
            secrets: grant.secrets.clone(),
            context: grant.context.clone(),
        };
        self.call::<Empty>("Node/NodePublishVolume", request, deadline).await.map(drop)
    }

    pub async fn unpublish(&self, volume_id: &str, target: &Path, deadline: Instant) -> Result<(), Status> {
        self.undo("Node/NodeUnpublishVolume", volume_id, target, deadline).await
    }

    pub async fn unstage(&self, volume_id: &str, staging: &Path, deadline: Instant) -> Result<(), Status> {
        self.undo("Node/NodeUnstageVolume", volume_id, staging, deadline).await
    }

    /// NOT_FOUND is passed on. Only the mount table can say whether it means that nothing is mounted.
    async fn undo(
        &self,
        method: &str,
        volume_id: &str,
        path: &Path,
        deadline: Instant,
    ) -> Result<(), Status> {
        self.call::<Empty>(
            method,
            NodeUnmountRequest { volume_id: volume_id.into(), path: text(path) },
            deadline,
        )
        .await
        .map(drop)
    }
}
