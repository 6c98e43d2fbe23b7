//! The port through which a host carries calls to storage plugins. These types are also the node protocol's.

use std::{collections::BTreeMap, fmt, pin::Pin, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::Instant;
use unmoor_state::model::{Answer, Capability, Code, Labels, Modes, PluginInstance, PluginKind, limits};

/// The warning for a validation that the plugin neither confirmed nor explained.
#[cfg(any(feature = "csi", feature = "server"))]
pub(crate) const UNCONFIRMED: &str =
    "it did not confirm the capabilities and gave no reason; check that the driver supports each of them";
/// Starts the message of a validation that the plugin refused. The plugin's reason follows.
#[cfg(any(feature = "csi", feature = "server"))]
pub(crate) const NOT_CONFIRMED_BECAUSE: &str = "it does not confirm these capabilities:";

/// An answer that is on its way.
pub type PendingAnswer = Pin<Box<dyn Future<Output = StorageAnswer> + Send>>;

/// Carries calls to storage plugins, in place of the nodes that would fetch them over HTTP.
pub trait Nodes: Send + Sync + 'static {
    /// The controllers that this reaches by itself. Calls for them name no node. Read once, at the start.
    fn controllers(&self) -> Vec<Controller> {
        Vec::new()
    }

    /// Starts a call, or returns `None` to leave it for its node to fetch.
    ///
    /// This must not block. The future runs on the engine's thread, and is dropped at the call's timeout;
    /// the call must not reach the plugin after that.
    fn call(&self, call: StorageCall) -> Option<PendingAnswer>;
}

/// A controller that the host reaches by itself.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Controller {
    /// The ID by which volumes name the plugin.
    pub plugin_id: String,
    /// The plugin's own name for itself.
    pub provider: String,
    /// The plugin's version.
    pub version: String,
    /// Any of `attach`, `attach-read-only`, `create` and `locate`.
    pub capabilities: Vec<String>,
}

/// What a call asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CallKind {
    /// CSI's `ValidateVolumeCapabilities`.
    ControllerValidate,
    /// CSI's `ControllerPublishVolume`. The answer's context goes to the node.
    ControllerPublish,
    /// CSI's `ControllerUnpublishVolume`.
    ControllerUnpublish,
    /// CSI's `NodeUnpublishVolume` for one allocation, and `NodeUnstageVolume` if it was the node's last user.
    NodeUnpublish,
    /// Where the volume is published. It needs the capability `locate`.
    ControllerLocate,
    /// CSI's `CreateVolume`. It needs the capability `create`.
    ControllerCreate,
    /// CSI's `DeleteVolume`. It needs the capability `create`.
    ControllerDelete,
    /// A kind from a newer server.
    #[default]
    #[serde(other)]
    Unknown,
}

/// One way of using a volume, in the spellings of Nomad's volume files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct VolumeMode {
    /// Such as `single-node-writer`.
    pub access_mode: String,
    /// `file-system` or `block-device`.
    pub attachment_mode: String,
}

impl VolumeMode {
    pub(crate) fn of(modes: Modes) -> Self {
        Self { access_mode: modes.access.spelling().into(), attachment_mode: modes.medium.spelling().into() }
    }
}

/// One call to a storage plugin. Its `Debug` leaves out the secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct StorageCall {
    /// What it asks for.
    pub kind: CallKind,
    /// The node that should carry it out, unless it is for one of [`Nodes::controllers`].
    #[serde(skip)]
    pub node_id: Option<String>,
    /// The plugin that it is for.
    #[serde(rename = "PluginID")]
    pub plugin_id: String,
    /// The volume's namespace.
    pub namespace: String,
    /// The volume's ID in that namespace.
    #[serde(rename = "VolumeID")]
    pub volume_id: String,
    /// The provider's ID of the volume.
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    /// The provider's ID of the node to attach to or detach from. Never empty for those calls.
    #[serde(rename = "ExternalNodeID")]
    pub external_node_id: String,
    /// The allocation to unmount for.
    #[serde(rename = "AllocID")]
    pub alloc_id: String,
    /// How long is left for it.
    #[serde(with = "nanoseconds")]
    pub timeout: Duration,
    /// The mode to attach in, or all modes to validate or create for.
    pub modes: Vec<VolumeMode>,
    /// Attach for reading only.
    pub read_only: bool,
    /// The file system's type, if one is asked for.
    #[serde(rename = "FSType")]
    pub fs_type: String,
    /// These may hold secrets.
    pub mount_flags: Vec<String>,
    /// The volume's secrets, for a controller's calls.
    pub secrets: BTreeMap<String, String>,
    /// The volume's parameters.
    pub parameters: BTreeMap<String, String>,
    /// The volume's context.
    pub context: BTreeMap<String, String>,
    /// What to create.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub create: Option<NewVolume>,
}

/// What is asked of a new volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct NewVolume {
    /// Creating the same name twice gives the same volume.
    pub name: String,
    /// 0 if any size will do.
    pub min_bytes: u64,
    /// 0 for no limit.
    pub max_bytes: u64,
    /// It must be reachable from one of these.
    pub required_topologies: Vec<BTreeMap<String, String>>,
    /// In order of preference.
    pub preferred_topologies: Vec<BTreeMap<String, String>>,
    /// The provider's ID of a snapshot to start from, or empty.
    #[serde(rename = "SnapshotID")]
    pub snapshot_id: String,
    /// The provider's ID of a volume to copy, or empty.
    #[serde(rename = "CloneID")]
    pub clone_id: String,
}

impl fmt::Debug for StorageCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StorageCall")
            .field("kind", &self.kind)
            .field("external_id", &self.external_id)
            .field("external_node_id", &self.external_node_id)
            .finish_non_exhaustive()
    }
}

/// What came of a call.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
#[non_exhaustive]
pub struct StorageAnswer {
    /// A gRPC status name, such as `OK` or `UNAVAILABLE`. Anything else counts as `UNKNOWN`.
    pub code: String,
    /// Shown to operators, less any of the volume's secrets. With an `OK` to a validation, it is a warning.
    pub message: String,
    /// Of a publish, its publish context. Of a creation, the volume's context.
    pub context: BTreeMap<String, String>,
    /// Of [`CallKind::ControllerLocate`]: the provider's IDs of the nodes. `None` confirms nothing.
    #[serde(rename = "PublishedNodeIDs")]
    pub published_node_ids: Option<Vec<String>>,
    /// Of a creation: the provider's ID of the volume.
    #[serde(rename = "ExternalID")]
    pub external_id: String,
    /// Of a creation: its size.
    pub capacity_bytes: u64,
    /// Of a creation: where it can be reached from. Empty means everywhere.
    pub topologies: Vec<BTreeMap<String, String>>,
    /// Of a creation from a snapshot or a clone: the plugin has that capability. Without this, the operator
    /// is warned that the volume may be empty.
    pub source_supported: bool,
}

impl StorageAnswer {
    /// An answer with that gRPC status name, such as `OK`.
    pub fn new(code: impl ToString, message: impl Into<String>) -> Self {
        Self { code: code.to_string(), message: message.into(), ..Self::default() }
    }

    pub(crate) fn checked(self) -> Answer {
        let size =
            |labels: &Labels| labels.iter().map(|(key, value)| key.len() + value.len() + 1).sum::<usize>();
        match Code::named(&self.code) {
            None => {
                Answer::failed(Code::Unknown, format!("{:?} is no gRPC status: {}", self.code, self.message))
            }
            Some(_) if size(&self.context) > limits::LABEL_BYTES => {
                Answer::failed(Code::Internal, "the plugin's context is over the limit of 128 KiB")
            }
            Some(code) => Answer {
                code,
                message: self.message,
                context: self.context,
                published_on: self.published_node_ids,
                external_id: self.external_id,
                capacity_bytes: self.capacity_bytes,
                topologies: self.topologies,
                was_not_sent: false,
                source_supported: self.source_supported,
            },
        }
    }
}

impl StorageCall {
    pub(crate) fn of(call: &unmoor_actors::StorageCall) -> Self {
        use unmoor_state::model::CallKind::*;
        let spec = &call.spec;
        let request = &spec.request;
        let attachment = call.attachment.as_deref();
        let common = Self {
            node_id: call.via.map(|node| node.to_string()),
            plugin_id: spec.plugin.to_string(),
            namespace: call.volume.namespace.to_string(),
            volume_id: call.volume.id.to_string(),
            external_id: spec.external_id.clone(),
            external_node_id: attachment.map(|it| it.site.external_id.clone()).unwrap_or_default(),
            timeout: call.deadline.saturating_duration_since(Instant::now()),
            ..Self::default()
        };
        let kind = match call.kind {
            Unmount(alloc) => {
                return Self { kind: CallKind::NodeUnpublish, alloc_id: alloc.to_string(), ..common };
            }
            Locate => return Self { kind: CallKind::ControllerLocate, ..common },
            Publish => CallKind::ControllerPublish,
            Unpublish => CallKind::ControllerUnpublish,
            Validate => CallKind::ControllerValidate,
            Create => CallKind::ControllerCreate,
            Delete => CallKind::ControllerDelete,
        };
        let mount = attachment.map_or(&spec.mount, |it| &it.mount);
        let modes =
            attachment.map_or_else(|| spec.capabilities.iter().copied().collect(), |it| vec![it.modes]);
        Self {
            kind,
            modes: modes.into_iter().map(VolumeMode::of).collect(),
            read_only: attachment.is_some_and(|it| it.read_only),
            fs_type: mount.fs_type.clone(),
            mount_flags: mount.flags.0.clone(),
            secrets: spec.secrets.0.clone(),
            parameters: spec.parameters.clone(),
            context: spec.context.clone(),
            create: (call.kind == Create).then(|| NewVolume {
                name: spec.name.clone(),
                min_bytes: request.min_bytes,
                max_bytes: request.max_bytes,
                required_topologies: request.required.clone(),
                preferred_topologies: request.preferred.clone(),
                snapshot_id: request.snapshot_id.clone(),
                clone_id: request.clone_id.clone(),
            }),
            ..common
        }
    }
}

impl Controller {
    pub(crate) fn instance(self) -> PluginInstance {
        PluginInstance {
            provider: self.provider,
            version: self.version,
            capabilities: Capability::named(&self.capabilities),
            ..PluginInstance::new(&self.plugin_id, PluginKind::Controller, "")
        }
    }
}

/// A host's implementations, as the actors' port. The first that takes a call has it.
pub(crate) struct HostNodes(pub Vec<Arc<dyn Nodes>>);

impl unmoor_actors::Nodes for HostNodes {
    fn deliver(
        &self,
        call: &unmoor_actors::StorageCall,
    ) -> Option<Pin<Box<dyn Future<Output = Answer> + Send>>> {
        let pending = self.0.iter().find_map(|nodes| nodes.call(StorageCall::of(call)))?;
        Some(Box::pin(async { pending.await.checked() }))
    }
}

mod nanoseconds {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(span: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i64(unmoor_state::model::nanos(*span))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        u64::deserialize(deserializer).map(Duration::from_nanos)
    }
}
