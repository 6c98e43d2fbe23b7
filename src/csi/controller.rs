//! Carries out a storage call at a plugin's controller.

use tokio::time::Instant;
use tonic::Status;
use unmoor_state::model::{Code, Labels, scrub};

use super::{Client, client::code_of, messages::*};
use crate::api::{
    CallKind, NewVolume, StorageAnswer, StorageCall,
    nodes::{NOT_CONFIRMED_BECAUSE, UNCONFIRMED},
};

const PAGE_SIZE: i32 = 500;
/// How often a listing starts over because the plugin dropped its token.
const LIST_RESTARTS: u32 = 3;

/// What a new volume is filled from.
enum SourceKind {
    Snapshot,
    Clone,
}

impl SourceKind {
    fn of(new: &NewVolume) -> Option<Self> {
        if !new.snapshot_id.is_empty() {
            return Some(Self::Snapshot);
        }
        (!new.clone_id.is_empty()).then_some(Self::Clone)
    }
}

impl Client {
    pub async fn control(&self, call: &StorageCall, deadline: Instant) -> StorageAnswer {
        self.perform(call, deadline).await.unwrap_or_else(|status| {
            StorageAnswer::new(code_of(&status), scrub(status.message(), &call.secrets, &call.mount_flags))
        })
    }

    async fn perform(&self, call: &StorageCall, deadline: Instant) -> Result<StorageAnswer, Status> {
        let (volume_id, node_id, secrets) =
            (call.external_id.clone(), call.external_node_id.clone(), call.secrets.clone());
        let mut capabilities: Vec<Capability> =
            call.modes.iter().map(|mode| Capability::new(mode, &call.fs_type, &call.mount_flags)).collect();
        let (mut answer, context) = (StorageAnswer::new(Code::Ok, ""), call.context.clone());
        match call.kind {
            CallKind::ControllerPublish | CallKind::ControllerUnpublish if node_id.is_empty() => {
                return Err(Status::invalid_argument(
                    "the call names no node, which CSI would read as every node",
                ));
            }
            CallKind::ControllerPublish => {
                let request = Attach {
                    volume_id,
                    node_id,
                    capability: capabilities.pop(),
                    read_only: call.read_only,
                    secrets,
                    context,
                };
                answer.context =
                    self.call::<Strings>("Controller/ControllerPublishVolume", request, deadline).await?.map;
            }
            CallKind::ControllerUnpublish => {
                self.call::<Empty>(
                    "Controller/ControllerUnpublishVolume",
                    Detach { volume_id, node_id, secrets },
                    deadline,
                )
                .await?;
            }
            CallKind::ControllerValidate => {
                let request = Validate {
                    volume_id,
                    context,
                    capabilities,
                    parameters: call.parameters.clone(),
                    secrets,
                };
                let reply: Validated =
                    self.call("Controller/ValidateVolumeCapabilities", request, deadline).await?;
                match (reply.confirmed, reply.message.trim()) {
                    (Some(_), _) => {}
                    // Not a refusal: Ceph RBD answers so for multi-node modes that it does serve.
                    (None, "") => answer.message = UNCONFIRMED.into(),
                    (None, reason) => {
                        return Err(Status::invalid_argument(format!("{NOT_CONFIRMED_BECAUSE} {reason}")));
                    }
                }
            }
            CallKind::ControllerLocate => {
                answer.published_node_ids =
                    self.locate(volume_id, deadline).await?.map(|status| status.node_ids)
            }
            CallKind::ControllerCreate => {
                if let Some(new) = &call.create
                    && let Some(source) = SourceKind::of(new)
                {
                    self.check_supports(source, deadline).await?;
                    answer.source_supported = true;
                }
                let reply: Created =
                    self.call("Controller/CreateVolume", creation(call, capabilities), deadline).await?;
                let volume = reply
                    .volume
                    .filter(|volume| !volume.id.is_empty())
                    .ok_or_else(|| Status::internal("the plugin named no volume"))?;
                (answer.external_id, answer.context) = (volume.id, volume.context);
                answer.capacity_bytes = volume.capacity_bytes.try_into().unwrap_or(0);
                answer.topologies = volume.topologies.into_iter().map(|topology| topology.map).collect();
            }
            CallKind::ControllerDelete => {
                self.call::<Empty>("Controller/DeleteVolume", Delete { volume_id, secrets }, deadline)
                    .await?;
            }
            CallKind::NodeUnpublish | CallKind::Unknown => {
                return Err(Status::unimplemented("a controller takes no such call"));
            }
        }
        Ok(answer)
    }

    /// A plugin that lacks the capability may ignore the source, and create an empty volume.
    async fn check_supports(&self, source: SourceKind, deadline: Instant) -> Result<(), Status> {
        let (field, capability, name) = match source {
            SourceKind::Snapshot => ("snapshot_id", offers::SNAPSHOTS, "CREATE_DELETE_SNAPSHOT"),
            SourceKind::Clone => ("clone_id", offers::CLONES, "CLONE_VOLUME"),
        };
        let offered: Offers = self.call("Controller/ControllerGetCapabilities", Empty {}, deadline).await?;
        if offered.has(capability) {
            return Ok(());
        }
        Err(Status::invalid_argument(format!(
            "{field} needs the capability {name}, which the plugin lacks; remove {field} to create an empty volume"
        )))
    }

    /// Where the volume is published, if the plugin says.
    async fn locate(&self, id: String, deadline: Instant) -> Result<Option<Published>, Status> {
        let offered: Offers = self.call("Controller/ControllerGetCapabilities", Empty {}, deadline).await?;
        // Without this capability, an empty list of nodes means nothing.
        if !offered.has(offers::PUBLISHED_NODES) {
            return Ok(None);
        }
        if offered.has(offers::GET_VOLUME) {
            return Ok(self
                .call::<Entry>("Controller/ControllerGetVolume", Named { id }, deadline)
                .await?
                .status);
        }
        let (mut token, mut restarts) = (String::new(), 0);
        loop {
            let page = match self
                .call::<Page>(
                    "Controller/ListVolumes",
                    List { max_entries: PAGE_SIZE, token: token.clone() },
                    deadline,
                )
                .await
            {
                Err(status) if status.code() == tonic::Code::Aborted && restarts < LIST_RESTARTS => {
                    (token, restarts) = (String::new(), restarts + 1);
                    continue;
                }
                page => page?,
            };
            let found = page
                .entries
                .into_iter()
                .find(|entry| entry.volume.as_ref().is_some_and(|volume| volume.id == id));
            if found.is_some() || page.next_token.is_empty() || page.next_token == token {
                return Ok(found.and_then(|entry| entry.status));
            }
            token = page.next_token;
        }
    }
}

fn creation(call: &StorageCall, capabilities: Vec<Capability>) -> Create {
    let new = call.create.clone().unwrap_or_default();
    let bytes = |count: u64| count.try_into().unwrap_or(i64::MAX);
    let named = |id: String| (!id.is_empty()).then_some(Named { id });
    let listed = |all: Vec<Labels>| all.into_iter().map(|map| Strings { map }).collect::<Vec<_>>();
    let source = Source { snapshot: named(new.snapshot_id), volume: named(new.clone_id) };
    let topologies =
        Topologies { required: listed(new.required_topologies), preferred: listed(new.preferred_topologies) };
    Create {
        name: new.name,
        capacity: (new.min_bytes > 0 || new.max_bytes > 0)
            .then(|| Range { min: bytes(new.min_bytes), max: bytes(new.max_bytes) }),
        capabilities,
        parameters: call.parameters.clone(),
        secrets: call.secrets.clone(),
        source: Some(source).filter(|it| it.snapshot.is_some() || it.volume.is_some()),
        topologies: Some(topologies).filter(|it| !it.required.is_empty() || !it.preferred.is_empty()),
    }
}
