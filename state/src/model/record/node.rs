//! A machine.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::model::{
    BootId, Drain, DrainStatus, FleetMember, FleetPhase, HostNode, Index, Labels, LastDrain, Name, NodeEvent,
    NodeId, PluginInstance, Resources, SessionId, Timestamp,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub secret: SecretHash,
    /// The run of an agent that is this node. Agents need not have one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub session: Option<Arc<AgentSession>>,
    pub profile: Arc<Profile>,
    pub status: NodeStatus,
    pub status_since: Timestamp,
    /// When the brake caught this node. Set only while it is disconnected.
    pub braked_at: Option<Timestamp>,
    /// An operator declared the machine powered off, and it has not connected since.
    pub fenced: bool,
    pub eligible: bool,
    pub drain: Option<Drain>,
    pub last_drain: Option<LastDrain>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "turn")]
    pub fleet_member: Option<FleetMember>,
    /// Set in attached mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<HostNode>,
    pub events: Vec<NodeEvent>,
    pub create_index: Index,
    pub modify_index: Index,
}

impl Node {
    /// Whether new work may be placed here. A draining node is never eligible.
    pub fn takes_work(&self) -> bool {
        self.status == NodeStatus::Ready && self.eligible && self.profile.problem.is_empty()
    }

    /// The forgotten allocations that the node is still stopping, in its own words. A down node has none.
    pub fn unlisted_work(&self) -> Option<&str> {
        if self.status == NodeStatus::Down {
            return None;
        }
        self.profile.attributes.get(Profile::UNLISTED).map(String::as_str)
    }

    /// A fleet drain is going to drain it, so it gets work only if no other node has capacity.
    pub fn is_to_be_drained(&self) -> bool {
        self.fleet_member.is_some_and(|member| member.phase == FleetPhase::Waiting)
    }

    /// Its fleet drain's step must reboot it, and it has not reported a new boot.
    pub fn awaits_reboot(&self) -> bool {
        let Some(before) = self.fleet_member.and_then(|member| member.boot_before_step) else { return false };
        self.profile.boot().is_none_or(|boot| boot == before)
    }

    /// Its last drain was complete, and it has taken no work since.
    pub fn is_drained(&self) -> bool {
        let last = self.last_drain.as_ref().filter(|last| last.status == DrainStatus::Complete);
        last.is_some_and(|last| !last.is_outdated) && !self.eligible
    }

    /// It has taken itself out of service, and no operator has had a say since.
    pub fn has_drained_itself(&self) -> bool {
        self.last_drain
            .as_ref()
            .is_some_and(|last| last.meta.contains_key(LastDrain::OWN) && !last.is_outdated)
    }

    pub(crate) fn clear_self_drain_mark(&mut self) {
        if let Some(last) = &mut self.last_drain {
            last.meta.remove(LastDrain::OWN);
        }
    }

    /// Records a decision on whether the node takes work. In attached mode, the host is then asked to follow it.
    pub(crate) fn decide_eligibility(&mut self, eligible: bool) {
        if let Some(host) = &mut self.host {
            host.is_eligibility_pending |= self.eligible != eligible;
        }
        self.eligible = eligible;
    }

    pub(crate) fn set_status(&mut self, status: NodeStatus, now: Timestamp) {
        if self.status != status {
            self.status = status;
            self.status_since = now;
        }
    }
}

/// One run of an agent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentSession {
    pub id: SessionId,
    /// Names the boot and the data directory. Two agents never run at once with the same value. It may be empty.
    pub instance: String,
    /// It comes from a snapshot, so the agent may have restarted any number of times since.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_restored: bool,
}

/// What a node says about itself when it registers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub name: Name,
    /// What people call a host's node, whose `name` is the host's ID for it. It need not be unique.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alias: Option<Name>,
    pub datacenter: Name,
    pub class: String,
    pub attributes: Labels,
    pub meta: Labels,
    pub capacity: Resources,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub plugins: Vec<PluginInstance>,
    /// Why the node can take no new work, such as a full disk. Empty if it can.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub problem: String,
}

impl Profile {
    /// A node with this attribute takes only the work of the namespace that it names.
    pub const ONLY_NAMESPACE: &str = "unmoor.only_namespace";

    /// The node sets this attribute while it has a process or a mount of an allocation that the server has forgotten.
    pub const UNLISTED: &str = "unique.unmoor.unlisted";

    /// The name that people know, which selectors match and hooks are told.
    pub fn shown_name(&self) -> &Name {
        self.alias.as_ref().unwrap_or(&self.name)
    }

    /// The meta key comes first, for nodes whose attributes the operator cannot set.
    pub fn boot(&self) -> Option<BootId> {
        let text = self.meta.get("boot_id").or(self.attributes.get("unique.boot_id"))?;
        if text.is_empty() {
            return None;
        }
        Some(BootId(u64::from_be_bytes(*Sha256::digest(text).first_chunk()?)))
    }

    pub fn node_plugin(&self, id: &str) -> Option<&PluginInstance> {
        self.plugins.iter().find(|plugin| &*plugin.id == id && plugin.kind.mounts())
    }

    pub fn controller(&self, id: &str) -> Option<&PluginInstance> {
        self.plugins.iter().find(|plugin| &*plugin.id == id && plugin.kind.controls())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeStatus {
    /// Connected again after a disconnect, but it has not yet reported its allocations.
    Initializing,
    Ready,
    /// Silent, with work that is still given time: a `lost_after` window, or the brake.
    Disconnected,
    Down,
}

impl NodeStatus {
    pub fn is_connected(self) -> bool {
        matches!(self, Self::Initializing | Self::Ready)
    }
}

/// The SHA-256 of a secret. The secret itself is never stored.
#[derive(Clone, Copy, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SecretHash([u8; 32]);

impl SecretHash {
    /// No known secret has this hash.
    pub const NONE: Self = Self([0; 32]);

    pub fn of(secret: &str) -> Self {
        Self(Sha256::digest(secret).into())
    }

    /// Where to look for it. The time that a search takes tells only of this part of the hash.
    pub(crate) fn bucket(&self) -> [u8; 4] {
        [self.0[0], self.0[1], self.0[2], self.0[3]]
    }
}

impl PartialEq for SecretHash {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Debug for SecretHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretHash(..)")
    }
}
