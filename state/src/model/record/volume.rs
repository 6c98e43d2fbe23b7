//! A volume: a disk that a storage plugin provides, and what a job asks of one.

use std::{collections::BTreeSet, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::model::{AttachedNode, DEFAULT_NAMESPACE, Index, Labels, Name, Timestamp};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct VolumeKey {
    pub namespace: Name,
    pub id: Name,
}

impl VolumeKey {
    pub fn new(namespace: &str, id: &str) -> Self {
        Self { namespace: namespace.into(), id: id.into() }
    }
}

impl fmt::Display for VolumeKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            DEFAULT_NAMESPACE => write!(f, "{}", self.id),
            namespace => write!(f, "{namespace}/{}", self.id),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub key: VolumeKey,
    pub spec: Arc<VolumeSpec>,
    /// Until then, a call to destroy the storage may land, so nothing may claim it.
    pub deleting_until: Option<Timestamp>,
    /// Nodes whose publish was never answered. A plugin may carry one out long after.
    pub suspects: Vec<AttachedNode>,
    /// The latest overrides of the rules, oldest first.
    pub events: Vec<VolumeEvent>,
    pub created_at: Timestamp,
    pub modified_at: Timestamp,
    pub create_index: Index,
    pub modify_index: Index,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeEvent {
    pub at: Timestamp,
    pub index: Index,
    pub what: String,
    pub by: String,
    pub reason: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeSpec {
    pub name: String,
    /// The provider's name for it.
    pub external_id: String,
    pub plugin: Name,
    pub capabilities: BTreeSet<Modes>,
    pub mount: MountOptions,
    pub secrets: Hidden<Labels>,
    pub parameters: Labels,
    pub context: Labels,
    /// It can be reached from the nodes that have all the segments of any one of these. None means everywhere.
    pub topologies: Vec<Labels>,
    pub capacity_bytes: u64,
    pub request: Provisioning,
}

impl VolumeSpec {
    pub fn reaches(&self, segments: &Labels) -> bool {
        self.topologies.is_empty() || self.topologies.iter().any(|topology| has_segments(segments, topology))
    }

    /// A plugin's words, less any secret that it repeats.
    pub fn scrub(&self, text: &str) -> String {
        scrub(text, &self.secrets.0, &self.mount.flags.0)
    }
}

/// Whether `segments` has all of `wanted`. CSI ignores the letter case of keys, but not of values.
fn has_segments(segments: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(wanted_key, wanted_value)| {
        segments.iter().any(|(key, value)| key.eq_ignore_ascii_case(wanted_key) && value == wanted_value)
    })
}

/// The text without the secrets' values, and without the mount flags that carry a value.
pub fn scrub(text: &str, secrets: &Labels, mount_flags: &[String]) -> String {
    let pairs = mount_flags
        .iter()
        .flat_map(|flag| flag.split(','))
        .filter_map(|flag| Some((flag, flag.split_once('=')?.1)));
    // A value as short as that of `vers=4` would be found all over any text.
    let of_flags = pairs.flat_map(|(flag, value)| [flag, if value.len() < 4 { "" } else { value }]);
    let mut hidden: Vec<&str> = secrets.values().map(String::as_str).chain(of_flags).collect();
    hidden.retain(|secret| !secret.is_empty());
    // The longest first, since one may contain another.
    hidden.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let mut clean = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        if let Some(secret) = hidden.iter().find(|secret| rest.starts_with(**secret)) {
            clean.push_str("[REDACTED]");
            rest = &rest[secret.len()..];
        } else {
            clean.push(next);
            rest = &rest[next.len_utf8()..];
        }
    }
    clean
}

/// What is asked of the provider when it creates a volume.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Provisioning {
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub required: Vec<Labels>,
    pub preferred: Vec<Labels>,
    pub snapshot_id: String,
    pub clone_id: String,
}

impl Provisioning {
    pub fn requires_same_topologies(&self, other: &Self) -> bool {
        let is_same = |(ours, theirs)| has_segments(ours, theirs) && has_segments(theirs, ours);
        self.required.len() == other.required.len() && self.required.iter().zip(&other.required).all(is_same)
    }

    /// Whether the volume starts from a snapshot or from another volume, instead of empty.
    pub fn has_source(&self) -> bool {
        !self.snapshot_id.is_empty() || !self.clone_id.is_empty()
    }
}

/// A value that no log may show.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Hidden<T>(pub T);

impl<T> fmt::Debug for Hidden<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[REDACTED]")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MountOptions {
    pub fs_type: String,
    pub flags: Hidden<Vec<String>>,
}

impl MountOptions {
    /// These options, with what they leave unset taken from `defaults`.
    pub fn or(&self, defaults: &Self) -> Self {
        Self {
            fs_type: if self.fs_type.is_empty() { &defaults.fs_type } else { &self.fs_type }.clone(),
            flags: if self.flags.0.is_empty() { &defaults.flags } else { &self.flags }.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Modes {
    pub access: Access,
    pub medium: AttachmentMode,
}

impl fmt::Display for Modes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} as {}", self.access.spelling(), self.medium.spelling())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    SingleNodeWriter,
    SingleNodeReader,
    MultiNodeReader,
    MultiNodeSingleWriter,
    MultiNodeMultiWriter,
}

impl Access {
    /// In the order of CSI's numbers for them, from 1.
    pub const SPELLINGS: [(&str, Self); 5] = [
        ("single-node-writer", Self::SingleNodeWriter),
        ("single-node-reader-only", Self::SingleNodeReader),
        ("multi-node-reader-only", Self::MultiNodeReader),
        ("multi-node-single-writer", Self::MultiNodeSingleWriter),
        ("multi-node-multi-writer", Self::MultiNodeMultiWriter),
    ];

    pub fn spelling(self) -> &'static str {
        Self::SPELLINGS[self as usize].0
    }

    pub fn is_single_node(self) -> bool {
        matches!(self, Self::SingleNodeWriter | Self::SingleNodeReader)
    }

    pub fn is_read_only(self) -> bool {
        matches!(self, Self::SingleNodeReader | Self::MultiNodeReader)
    }

    /// Whether a claim of this kind shuts out a second one like it.
    pub fn excludes(self, writes: bool) -> bool {
        self.is_single_node() || (writes && self == Self::MultiNodeSingleWriter)
    }
}

/// Nomad's attachment mode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum AttachmentMode {
    FileSystem,
    BlockDevice,
}

impl AttachmentMode {
    pub const SPELLINGS: [(&str, Self); 2] =
        [("file-system", Self::FileSystem), ("block-device", Self::BlockDevice)];

    pub fn spelling(self) -> &'static str {
        Self::SPELLINGS[self as usize].0
    }
}

/// A group's `volume` block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeRequest {
    pub name: Name,
    pub source: Name,
    /// Each allocation has its own volume, named as the source with its index in brackets.
    pub per_alloc: bool,
    pub modes: Modes,
    pub read_only: bool,
    pub mount: MountOptions,
}

impl VolumeRequest {
    /// A request to be the one writer of a file system.
    pub fn new(name: &str, source: &str) -> Self {
        Self {
            name: name.into(),
            source: source.into(),
            per_alloc: false,
            modes: Modes { access: Access::SingleNodeWriter, medium: AttachmentMode::FileSystem },
            read_only: false,
            mount: MountOptions::default(),
        }
    }

    pub fn key(&self, namespace: &Name, index: u32) -> VolumeKey {
        let id =
            if self.per_alloc { format!("{}[{index}]", self.source).into() } else { self.source.clone() };
        VolumeKey { namespace: namespace.clone(), id }
    }

    /// Whether its claim shuts out a second one like it.
    pub fn is_exclusive(&self) -> bool {
        self.modes.access.excludes(!self.read_only)
    }
}

/// A task's `volume_mount` block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMount {
    /// The name of one of the group's requests.
    pub volume: Name,
    pub destination: String,
    pub read_only: bool,
}

impl VolumeMount {
    /// The parts of a destination within the task's directory, or `None` if it names no free place there.
    pub fn parts(destination: &str) -> Option<Vec<&str>> {
        let parts: Vec<&str> = destination.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
        let is_taken = matches!(parts[..], [] | ["local" | "secrets" | "tmp"]);
        (!is_taken && !parts.contains(&"..")).then_some(parts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_cut_out_of_a_plugins_words() {
        let secrets = Labels::from([
            ("a".into(), "sésame".into()),
            ("b".into(), "sésame-2".into()),
            ("c".into(), "".into()),
        ]);
        let flags = ["noatime".into(), "ro,password=x".into(), "key=swordfish".into()];
        assert_eq!(
            scrub("sésame-2 or sésame: noatime,password=x swordfish", &secrets, &flags),
            "[REDACTED] or [REDACTED]: noatime,[REDACTED] [REDACTED]"
        );
    }
}
