//! A storage plugin. Its health and counts are not stored: they are derived from the nodes.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use crate::model::{AllocId, Index, Labels, Name, Timestamp};

/// What must be remembered of a plugin while none of its instances runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    pub id: Name,
    pub provider: String,
    pub version: String,
    pub controller_required: bool,
    /// As its latest healthy controller gave them.
    pub capabilities: BTreeSet<Capability>,
    /// The host program reaches a controller by itself, with no node.
    pub hosted: bool,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

impl Plugin {
    pub fn can(&self, capability: Capability) -> bool {
        self.capabilities.contains(&capability)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Capability {
    Attach,
    AttachReadOnly,
    Create,
    /// It can say on which nodes a volume is published.
    Locate,
    Stage,
}

impl Capability {
    pub const SPELLINGS: [(&str, Self); 5] = [
        ("attach", Self::Attach),
        ("attach-read-only", Self::AttachReadOnly),
        ("create", Self::Create),
        ("locate", Self::Locate),
        ("stage", Self::Stage),
    ];

    pub fn spelling(self) -> &'static str {
        Self::SPELLINGS[self as usize].0
    }

    /// Those among the names that this version knows.
    pub fn named(names: &[String]) -> BTreeSet<Self> {
        let known = Self::SPELLINGS.into_iter().filter(|(known, _)| names.iter().any(|name| name == known));
        known.map(|(_, capability)| capability).collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum PluginKind {
    Controller,
    Node,
    Monolith,
}

impl PluginKind {
    pub const SPELLINGS: [(&str, Self); 3] =
        [("controller", Self::Controller), ("node", Self::Node), ("monolith", Self::Monolith)];

    pub fn spelling(self) -> &'static str {
        Self::SPELLINGS[self as usize].0
    }

    pub fn controls(self) -> bool {
        self != Self::Node
    }

    pub fn mounts(self) -> bool {
        self != Self::Controller
    }
}

/// A node's account of a plugin that runs on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PluginInstance {
    pub id: Name,
    pub kind: PluginKind,
    pub healthy: bool,
    pub description: String,
    pub provider: String,
    pub version: String,
    pub controller_required: bool,
    pub capabilities: BTreeSet<Capability>,
    /// The provider's name for the node.
    pub external_node: String,
    /// 0 means no limit.
    pub max_volumes: u64,
    pub topology: Labels,
    pub alloc: Option<AllocId>,
}

impl PluginInstance {
    /// A healthy instance that can do nothing optional.
    pub fn new(id: &str, kind: PluginKind, external_node: &str) -> Self {
        Self {
            id: id.into(),
            kind,
            healthy: true,
            description: String::new(),
            provider: String::new(),
            version: String::new(),
            controller_required: kind.controls(),
            capabilities: BTreeSet::new(),
            external_node: external_node.into(),
            max_volumes: 0,
            topology: Labels::new(),
            alloc: None,
        }
    }
}

/// A task's `csi_plugin` block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PluginTask {
    pub id: Name,
    pub kind: PluginKind,
    /// The task fails if the plugin has not been healthy this long after its start.
    pub health_timeout: Duration,
}
