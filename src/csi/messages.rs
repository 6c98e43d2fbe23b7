//! The messages of CSI 1 that unmoor uses, with only the fields that it uses.
//!
//! Calls whose messages have the same fields under the same numbers share a type. `spec_test.rs` compares
//! them all with the specification.

use std::fmt;

use prost::Message;
use unmoor_state::model::{Access, AttachmentMode, Labels};

use crate::api::VolumeMode;

/// `ServiceCapability` types of `GetPluginCapabilities`, `ControllerGetCapabilities` and `NodeGetCapabilities`.
pub mod capability_types {
    pub const CONTROLLER_SERVICE: i32 = 1;

    pub const CREATE_DELETE: i32 = 1;
    pub const PUBLISH_UNPUBLISH: i32 = 2;
    pub const LIST_VOLUMES: i32 = 3;
    pub const SNAPSHOTS: i32 = 5;
    pub const CLONES: i32 = 7;
    pub const PUBLISH_READONLY: i32 = 8;
    pub const PUBLISHED_NODES: i32 = 10;
    pub const GET_VOLUME: i32 = 12;

    pub const STAGE_UNSTAGE: i32 = 1;
}

#[derive(Clone, Message)]
pub struct Empty {}

#[derive(Clone, Message)]
pub struct PluginInfo {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub version: String,
}

#[derive(Clone, Message)]
pub struct ProbeResponse {
    /// Missing means ready.
    #[prost(message, optional, tag = 1)]
    pub ready: Option<bool>,
}

#[derive(Clone, Message)]
pub struct CapabilitiesResponse {
    #[prost(message, repeated, tag = 1)]
    pub all: Vec<ServiceCapability>,
}

#[derive(Clone, Message)]
pub struct ServiceCapability {
    #[prost(message, optional, tag = 1)]
    pub kind: Option<EnumValue>,
}

/// A message that holds one enum.
#[derive(Clone, Message)]
pub struct EnumValue {
    #[prost(int32, tag = 1)]
    pub number: i32,
}

impl CapabilitiesResponse {
    pub fn has(&self, number: i32) -> bool {
        self.all.iter().flat_map(|offer| &offer.kind).any(|kind| kind.number == number)
    }
}

#[derive(Clone, Message)]
pub struct NodeInfo {
    #[prost(string, tag = 1)]
    pub node_id: String,
    #[prost(int64, tag = 2)]
    pub max_volumes: i64,
    #[prost(message, optional, tag = 3)]
    pub topology: Option<StringMap>,
}

/// A topology, or the reply to a controller's publish.
#[derive(Clone, Message)]
pub struct StringMap {
    #[prost(btree_map = "string, string", tag = 1)]
    pub map: Labels,
}

/// A volume or a snapshot.
#[derive(Clone, Message)]
pub struct IdMessage {
    #[prost(string, tag = 1)]
    pub id: String,
}

#[derive(Clone, Message)]
pub struct Capability {
    #[prost(message, optional, tag = 1)]
    pub block: Option<Empty>,
    #[prost(message, optional, tag = 2)]
    pub mount: Option<Mount>,
    #[prost(message, optional, tag = 3)]
    pub access: Option<EnumValue>,
}

impl Capability {
    pub fn new(mode: &VolumeMode, fs_type: &str, flags: &[String]) -> Self {
        let is_block = mode.attachment_mode == AttachmentMode::BlockDevice.spelling();
        let number = Access::SPELLINGS
            .iter()
            .position(|(name, _)| *name == mode.access_mode)
            .map_or(0, |at| at as i32 + 1);
        Self {
            block: is_block.then_some(Empty {}),
            mount: (!is_block).then(|| Mount { fs_type: fs_type.into(), flags: flags.into() }),
            access: Some(EnumValue { number }),
        }
    }
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct Mount {
    #[prost(string, tag = 1)]
    pub fs_type: String,
    #[prost(string, repeated, tag = 2)]
    pub flags: Vec<String>,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct CreateVolumeRequest {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(message, optional, tag = 2)]
    pub capacity: Option<CapacityRange>,
    #[prost(message, repeated, tag = 3)]
    pub capabilities: Vec<Capability>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub parameters: Labels,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Labels,
    #[prost(message, optional, tag = 6)]
    pub source: Option<VolumeContentSource>,
    #[prost(message, optional, tag = 7)]
    pub topologies: Option<TopologyRequirement>,
}

#[derive(Clone, Message)]
pub struct CapacityRange {
    #[prost(int64, tag = 1)]
    pub min: i64,
    #[prost(int64, tag = 2)]
    pub max: i64,
}

#[derive(Clone, Message)]
pub struct VolumeContentSource {
    #[prost(message, optional, tag = 1)]
    pub snapshot: Option<IdMessage>,
    #[prost(message, optional, tag = 2)]
    pub volume: Option<IdMessage>,
}

#[derive(Clone, Message)]
pub struct TopologyRequirement {
    #[prost(message, repeated, tag = 1)]
    pub required: Vec<StringMap>,
    #[prost(message, repeated, tag = 2)]
    pub preferred: Vec<StringMap>,
}

#[derive(Clone, Message)]
pub struct Volume {
    #[prost(int64, tag = 1)]
    pub capacity_bytes: i64,
    #[prost(string, tag = 2)]
    pub id: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub context: Labels,
    #[prost(message, repeated, tag = 5)]
    pub topologies: Vec<StringMap>,
}

#[derive(Clone, Message)]
pub struct CreateVolumeResponse {
    #[prost(message, optional, tag = 1)]
    pub volume: Option<Volume>,
}

/// The reply to `ControllerGetVolume`, or an entry of `ListVolumes`.
#[derive(Clone, Message)]
pub struct VolumeEntry {
    #[prost(message, optional, tag = 1)]
    pub volume: Option<Volume>,
    #[prost(message, optional, tag = 2)]
    pub status: Option<VolumeStatus>,
}

#[derive(Clone, Message)]
pub struct VolumeStatus {
    #[prost(string, repeated, tag = 1)]
    pub node_ids: Vec<String>,
}

#[derive(Clone, Message)]
pub struct ListVolumesRequest {
    #[prost(int32, tag = 1)]
    pub max_entries: i32,
    #[prost(string, tag = 2)]
    pub token: String,
}

#[derive(Clone, Message)]
pub struct ListVolumesResponse {
    #[prost(message, repeated, tag = 1)]
    pub entries: Vec<VolumeEntry>,
    #[prost(string, tag = 2)]
    pub next_token: String,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct DeleteVolumeRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub secrets: Labels,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ControllerPublishRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub node_id: String,
    #[prost(message, optional, tag = 3)]
    pub capability: Option<Capability>,
    #[prost(bool, tag = 4)]
    pub read_only: bool,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Labels,
    #[prost(btree_map = "string, string", tag = 6)]
    pub context: Labels,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ControllerUnpublishRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub node_id: String,
    #[prost(btree_map = "string, string", tag = 3)]
    pub secrets: Labels,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct ValidateRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub context: Labels,
    #[prost(message, repeated, tag = 3)]
    pub capabilities: Vec<Capability>,
    #[prost(btree_map = "string, string", tag = 4)]
    pub parameters: Labels,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Labels,
}

#[derive(Clone, Message)]
pub struct ValidateResponse {
    #[prost(message, optional, tag = 1)]
    pub confirmed: Option<Confirmed>,
    #[prost(string, tag = 2)]
    pub message: String,
}

#[derive(Clone, Message)]
pub struct Confirmed {
    #[prost(message, repeated, tag = 2)]
    pub capabilities: Vec<Capability>,
}

#[cfg(feature = "cli")]
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct NodeStageRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub publish_context: Labels,
    #[prost(string, tag = 3)]
    pub staging_path: String,
    #[prost(message, optional, tag = 4)]
    pub capability: Option<Capability>,
    #[prost(btree_map = "string, string", tag = 5)]
    pub secrets: Labels,
    #[prost(btree_map = "string, string", tag = 6)]
    pub context: Labels,
}

#[cfg(feature = "cli")]
#[derive(Clone, Message)]
#[prost(skip_debug)]
pub struct NodePublishRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(btree_map = "string, string", tag = 2)]
    pub publish_context: Labels,
    #[prost(string, tag = 3)]
    pub staging_path: String,
    #[prost(string, tag = 4)]
    pub target_path: String,
    #[prost(message, optional, tag = 5)]
    pub capability: Option<Capability>,
    #[prost(bool, tag = 6)]
    pub read_only: bool,
    #[prost(btree_map = "string, string", tag = 7)]
    pub secrets: Labels,
    #[prost(btree_map = "string, string", tag = 8)]
    pub context: Labels,
}

/// `NodeUnpublishVolume` or `NodeUnstageVolume`.
#[cfg(feature = "cli")]
#[derive(Clone, Message)]
pub struct NodeUnmountRequest {
    #[prost(string, tag = 1)]
    pub volume_id: String,
    #[prost(string, tag = 2)]
    pub path: String,
}

macro_rules! hide {
    ($($message:ident),*) => {$(
        impl fmt::Debug for $message {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

hide!(
    Mount,
    CreateVolumeRequest,
    DeleteVolumeRequest,
    ControllerPublishRequest,
    ControllerUnpublishRequest,
    ValidateRequest
);
#[cfg(feature = "cli")]
hide!(NodeStageRequest, NodePublishRequest);
