//! A volume's tie to one node: the claims there, and how far the storage has been brought in line.
//!
//! It holds all that a release needs, so it outlives the node's record and the allocations'.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::model::{
    AllocId, CallId, Code, HostClaim, Index, JobKey, Labels, Modes, MountOptions, Name, NodeId, Stage,
    Timestamp, VolumeKey,
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AttachmentKey {
    pub volume: VolumeKey,
    pub node: NodeId,
}

impl fmt::Display for AttachmentKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "volume {} on node {}", self.volume, self.node)
    }
}

/// A node, as both sides name it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttachedNode {
    pub node: NodeId,
    pub name: Name,
    pub external_id: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attachment {
    pub volume: VolumeKey,
    pub site: AttachedNode,
    pub plugin: Name,
    pub modes: Modes,
    pub mount: MountOptions,
    /// The controller attaches it for reading only.
    pub read_only: bool,
    #[serde(rename = "link")]
    pub publish_state: PublishState,
    pub claims: BTreeMap<AllocId, Claim>,
    /// Claims that were freed while the node was lost. If it returns before the detach, it unmounts them first.
    pub unmounts: BTreeSet<AllocId>,
    /// Calls whose outcome is not known, oldest first.
    pub calls: Vec<PendingCall>,
    pub failure: Option<Failure>,
    /// Set while the node is down or purged.
    pub lost: Option<NodeLoss>,
    /// Publishing elsewhere does not wait for this detach.
    pub overridden: bool,
    /// Changes whenever the node starts using the volume afresh, so that it can tell a stale mount.
    pub epoch: Index,
    /// When a claim was last freed here, or else when this was made.
    pub freed_at: Timestamp,
    pub modified_at: Timestamp,
}

impl Attachment {
    pub fn key(&self) -> AttachmentKey {
        AttachmentKey { volume: self.volume.clone(), node: self.site.node }
    }

    /// No claim is left, but the detach is not confirmed.
    pub fn has_pending_detach(&self) -> bool {
        self.claims.is_empty() && !self.publish_state.needs_no_detach()
    }

    /// When the call of that kind that is out, with no answer yet, times out.
    pub fn awaited_until(&self, kind: CallKind, now: Timestamp) -> Option<Timestamp> {
        let latest = self.calls.iter().rfind(|call| call.kind == kind)?;
        (!latest.is_answered && now < latest.expires).then_some(latest.expires)
    }

    /// Until when a call of that kind may still land.
    pub fn in_doubt(&self, kind: CallKind, now: Timestamp) -> Option<Timestamp> {
        self.calls
            .iter()
            .filter(|call| call.kind == kind && now < call.expires)
            .map(|call| call.expires)
            .max()
    }
}

/// What is known of the controller's attachment. Doubt is stored before the call that causes it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PublishState {
    /// The plugin has no such step.
    NotNeeded,
    Detached,
    Attaching,
    Attached {
        context: Labels,
    },
    Detaching,
}

impl PublishState {
    pub fn needs_no_detach(&self) -> bool {
        matches!(self, Self::NotNeeded | Self::Detached)
    }

    pub fn is_usable(&self) -> bool {
        matches!(self, Self::NotNeeded | Self::Attached { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub job: JobKey,
    pub group: Name,
    #[serde(rename = "slot")]
    pub index: u32,
    pub writes: bool,
    /// The stage of a drain that waits for it.
    pub stage: Stage,
    pub phase: ClaimPhase,
    pub since: Timestamp,
    /// How long after its node is lost the allocation has surely stopped itself.
    pub self_fence: Option<Duration>,
    /// What an operator declared while the node was lost. The node's return cancels that.
    #[serde(rename = "word")]
    pub operator_override: Option<OperatorOverride>,
    /// Set in attached mode, where claims are not stored.
    #[serde(skip)]
    pub host: Option<HostClaim>,
}

impl Claim {
    /// The name of its allocation.
    pub fn name(&self) -> String {
        if let Some(host) = &self.host {
            return host.allocation.to_string();
        }
        format!("{}.{}[{}]", self.job.id, self.group, self.index)
    }
}

/// A claim only moves down this list. It is freed, and so deleted, once the detach allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClaimPhase {
    /// It shuts others out, but the node has not been given the volume.
    Reserved,
    Taken,
    NodeDetached,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OperatorOverride {
    /// Detach it, and free it once that is done.
    Detach,
    /// The machine is powered off.
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeLoss {
    pub since: Timestamp,
    /// It was purged while it still sent heartbeats, so it may be about to register again.
    #[serde(rename = "was_heard")]
    pub was_connected: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingCall {
    pub id: CallId,
    pub kind: CallKind,
    /// The node that carries it out; `None` for a controller that the host reaches.
    pub via: Option<NodeId>,
    pub expires: Timestamp,
    /// How long it was given. Format 2 and earlier did not store this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Duration>,
    /// The plugin has answered, but in a way that leaves open whether the storage still carries it out.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_answered: bool,
}

impl PendingCall {
    pub fn new(id: CallId, kind: CallKind, via: Option<NodeId>, timeout: Duration, now: Timestamp) -> Self {
        Self { id, kind, via, expires: now + timeout, timeout: Some(timeout), is_answered: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallKind {
    Publish,
    Unpublish,
    Unmount(AllocId),
    /// Asks where the volume is published.
    Locate,
    Validate,
    Create,
    Delete,
}

impl CallKind {
    /// Whether it could undo the opposite call by landing after it.
    pub fn is_harmful_when_late(self) -> bool {
        matches!(self, Self::Publish | Self::Unpublish)
    }
}

impl fmt::Display for CallKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Publish => "attach",
            Self::Unpublish => "detach",
            Self::Unmount(_) => "unmount",
            Self::Locate => "check of where it is attached",
            Self::Validate => "validation",
            Self::Create => "creation",
            Self::Delete => "deletion",
        })
    }
}

/// The last call that failed, until one succeeds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: CallKind,
    pub via: Option<NodeId>,
    pub code: Code,
    pub message: String,
    /// Failures of this step in a row.
    pub count: u32,
    pub at: Timestamp,
    /// The controller has since been asked where the volume is.
    pub located: bool,
    /// Something has changed, or an operator asked, so the next try need not wait.
    pub retry_now: bool,
}
