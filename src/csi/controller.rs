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
        match call.kind {
            CallKind::ControllerPublish => self.controller_publish(call, deadline).await,
            CallKind::ControllerUnpublish => self.controller_unpublish(call, deadline).await,
            CallKind::ControllerValidate => self.validate(call, deadline).await,
            CallKind::ControllerLocate => {
                let status = self.locate(call.external_id.clone(), deadline).await?;
                let mut answer = success();
                answer.published_node_ids = status.map(|status| status.node_ids);
                Ok(answer)
            }
            CallKind::ControllerCreate => self.create_volume(call, deadline).await,
            CallKind::ControllerDelete => {
                let request = DeleteVolumeRequest {
                    volume_id: call.external_id.clone(),
                    secrets: call.secrets.clone(),
                };
                self.call::<Empty>("Controller/DeleteVolume", request, deadline).await?;
                Ok(success())
            }
            CallKind::NodeUnpublish | CallKind::Unknown => {
                Err(Status::unimplemented("a controller takes no such call"))
            }
        }
    }

    async fn controller_publish(
        &self,
        call: &StorageCall,
        deadline: Instant,
    ) -> Result<StorageAnswer, Status> {
        let request = ControllerPublishRequest {
            volume_id: call.external_id.clone(),
            node_id: required_node_id(call)?,
            capability: capabilities(call).pop(),
            read_only: call.read_only,
            secrets: call.secrets.clone(),
            context: call.context.clone(),
        };
        let reply: StringMap = self.call("Controller/ControllerPublishVolume", request, deadline).await?;
        let mut answer = success();
        answer.context = reply.map;
        Ok(answer)
    }

    async fn controller_unpublish(
        &self,
        call: &StorageCall,
        deadline: Instant,
    ) -> Result<StorageAnswer, Status> {
        let request = ControllerUnpublishRequest {
            volume_id: call.external_id.clone(),
            node_id: required_node_id(call)?,
            secrets: call.secrets.clone(),
        };
        self.call::<Empty>("Controller/ControllerUnpublishVolume", request, deadline).await?;
        Ok(success())
    }

    async fn validate(&self, call: &StorageCall, deadline: Instant) -> Result<StorageAnswer, Status> {
        let request = ValidateRequest {
            volume_id: call.external_id.clone(),
            context: call.context.clone(),
            capabilities: capabilities(call),
            parameters: call.parameters.clone(),
            secrets: call.secrets.clone(),
        };
        let reply: ValidateResponse =
            self.call("Controller/ValidateVolumeCapabilities", request, deadline).await?;
        if reply.confirmed.is_some() {
            return Ok(success());
        }
        let reason = reply.message.trim();
        if !reason.is_empty() {
            return Err(Status::invalid_argument(format!("{NOT_CONFIRMED_BECAUSE} {reason}")));
        }
        // Not a refusal: Ceph RBD answers so for multi-node modes that it does serve.
        let mut answer = success();
        answer.message = UNCONFIRMED.into();
        Ok(answer)
    }

    async fn create_volume(&self, call: &StorageCall, deadline: Instant) -> Result<StorageAnswer, Status> {
        let mut answer = success();
        if let Some(source) = call.create.as_ref().and_then(SourceKind::of) {
            self.check_supports(source, deadline).await?;
            answer.source_supported = true;
        }
        let reply: CreateVolumeResponse =
            self.call("Controller/CreateVolume", create_request(call), deadline).await?;
        let Some(volume) = reply.volume.filter(|volume| !volume.id.is_empty()) else {
            return Err(Status::internal("the plugin named no volume"));
        };
        answer.external_id = volume.id;
        answer.context = volume.context;
        answer.capacity_bytes = volume.capacity_bytes.try_into().unwrap_or(0);
        answer.topologies = volume.topologies.into_iter().map(|topology| topology.map).collect();
        Ok(answer)
    }

    /// A plugin that lacks the capability may ignore the source, and create an empty volume.
    async fn check_supports(&self, source: SourceKind, deadline: Instant) -> Result<(), Status> {
        let (field, capability, name) = match source {
            SourceKind::Snapshot => ("snapshot_id", capability_types::SNAPSHOTS, "CREATE_DELETE_SNAPSHOT"),
            SourceKind::Clone => ("clone_id", capability_types::CLONES, "CLONE_VOLUME"),
        };
        let offered: CapabilitiesResponse =
            self.call("Controller/ControllerGetCapabilities", Empty {}, deadline).await?;
        if offered.has(capability) {
            return Ok(());
        }
        Err(Status::invalid_argument(format!(
            "{field} needs the capability {name}, which the plugin lacks; remove {field} to create an empty volume"
        )))
    }

    /// Where the volume is published, if the plugin says.
    async fn locate(&self, id: String, deadline: Instant) -> Result<Option<VolumeStatus>, Status> {
        let offered: CapabilitiesResponse =
            self.call("Controller/ControllerGetCapabilities", Empty {}, deadline).await?;
        // Without this capability, an empty list of nodes means nothing.
        if !offered.has(capability_types::PUBLISHED_NODES) {
            return Ok(None);
        }
        if offered.has(capability_types::GET_VOLUME) {
            let entry: VolumeEntry =
                self.call("Controller/ControllerGetVolume", IdMessage { id }, deadline).await?;
            return Ok(entry.status);
        }
        self.find_in_list(&id, deadline).await
    }

    async fn find_in_list(&self, id: &str, deadline: Instant) -> Result<Option<VolumeStatus>, Status> {
        let mut token = String::new();
        let mut restarts = 0;
        loop {
            let request = ListVolumesRequest { max_entries: PAGE_SIZE, token: token.clone() };
            let page =
                match self.call::<ListVolumesResponse>("Controller/ListVolumes", request, deadline).await {
                    Err(status) if status.code() == tonic::Code::Aborted && restarts < LIST_RESTARTS => {
                        token.clear();
                        restarts += 1;
                        continue;
                    }
                    page => page?,
                };
            let found = page
                .entries
                .into_iter()
                .find(|entry| entry.volume.as_ref().is_some_and(|volume| volume.id == id));
            if let Some(entry) = found {
                return Ok(entry.status);
            }
            if page.next_token.is_empty() || page.next_token == token {
                return Ok(None);
            }
            token = page.next_token;
        }
    }
}

fn success() -> StorageAnswer {
    StorageAnswer::new(Code::Ok, "")
}

fn required_node_id(call: &StorageCall) -> Result<String, Status> {
    if call.external_node_id.is_empty() {
        return Err(Status::invalid_argument("the call names no node, which CSI would read as every node"));
    }
    Ok(call.external_node_id.clone())
}

fn capabilities(call: &StorageCall) -> Vec<Capability> {
    call.modes.iter().map(|mode| Capability::new(mode, &call.fs_type, &call.mount_flags)).collect()
}

fn create_request(call: &StorageCall) -> CreateVolumeRequest {
    let new = call.create.clone().unwrap_or_default();
    let bytes = |count: u64| count.try_into().unwrap_or(i64::MAX);
    let named = |id: String| (!id.is_empty()).then_some(IdMessage { id });
    let listed = |all: Vec<Labels>| all.into_iter().map(|map| StringMap { map }).collect::<Vec<_>>();
    let source = VolumeContentSource { snapshot: named(new.snapshot_id), volume: named(new.clone_id) };
    let topologies = TopologyRequirement {
        required: listed(new.required_topologies),
        preferred: listed(new.preferred_topologies),
    };
    let has_source = source.snapshot.is_some() || source.volume.is_some();
    let has_topologies = !topologies.required.is_empty() || !topologies.preferred.is_empty();
    CreateVolumeRequest {
        name: new.name,
        capacity: (new.min_bytes > 0 || new.max_bytes > 0)
            .then(|| CapacityRange { min: bytes(new.min_bytes), max: bytes(new.max_bytes) }),
        capabilities: capabilities(call),
        parameters: call.parameters.clone(),
        secrets: call.secrets.clone(),
        source: has_source.then_some(source),
        topologies: has_topologies.then_some(topologies),
    }
}
