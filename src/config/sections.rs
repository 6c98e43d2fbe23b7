//! The sections of the configuration that are not the actors' own.

use std::num::NonZeroU32;

use serde::Deserialize;
use unmoor_state::{Labels, PluginInstance, PluginKind, Profile, limits};

/// A dotted key, and what its value must be.
type Problem = Option<(&'static str, &'static str)>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    pub kind: StoreKind,
    pub cache_mb: NonZeroU32,
    pub queue_size: NonZeroU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoreKind {
    Redb,
    Memory,
}

impl Default for StoreConfig {
    fn default() -> Self {
        let count = |number| NonZeroU32::new(number).expect("a default is above zero");
        Self { kind: StoreKind::Redb, cache_mb: count(16), queue_size: count(8192) }
    }
}

impl StoreConfig {
    pub(super) fn problem(&self) -> Problem {
        (self.queue_size.get() > 1_000_000).then_some(("store.queue_size", "must be at most 1000000"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    pub allowed_hosts: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AclConfig {
    enabled: bool,
}

impl AclConfig {
    pub(super) fn problem(&self) -> Problem {
        self.enabled.then_some((
            "acl.enabled",
            "must be false: this version has no access control, so keep it on loopback",
        ))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentConfig {
    pub datacenter: String,
    pub class: String,
    pub meta: Labels,
    /// MHz; 0 means what the machine has.
    pub cpu: u64,
    /// 0 means what the machine has.
    pub memory_mb: u64,
    pub keep_ended_allocs: usize,
    pub env_denylist: Vec<String>,
    pub csi_plugins: Vec<PluginConfig>,
}

/// A storage plugin that runs on the machine, outside of any job.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PluginConfig {
    pub id: String,
    #[serde(rename = "type")]
    pub kind: PluginType,
    /// The path of its socket, with or without `unix://`.
    pub endpoint: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PluginType {
    Controller,
    Node,
    Monolith,
}

impl PluginType {
    pub fn kind(self) -> PluginKind {
        match self {
            Self::Controller => PluginKind::Controller,
            Self::Node => PluginKind::Node,
            Self::Monolith => PluginKind::Monolith,
        }
    }
}

impl Default for AgentConfig {
    fn default() -> Self {
        let env_denylist = [
            "NOMAD_TOKEN",
            "CONSUL_TOKEN",
            "CONSUL_HTTP_TOKEN",
            "VAULT_TOKEN",
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "GOOGLE_APPLICATION_CREDENTIALS",
            "GITHUB_TOKEN",
        ];
        Self {
            datacenter: "dc1".into(),
            class: String::new(),
            meta: Labels::new(),
            cpu: 0,
            memory_mb: 0,
            keep_ended_allocs: 50,
            env_denylist: env_denylist.map(String::from).into(),
            csi_plugins: Vec::new(),
        }
    }
}

impl AgentConfig {
    pub(super) fn problem(&self) -> Problem {
        let is_name = |text: &str| {
            text.len() <= limits::NAME_BYTES && !text.contains(|c: char| c.is_control() || c == '*')
        };
        let plugins = self
            .csi_plugins
            .iter()
            .map(|plugin| PluginInstance::new(&plugin.id, plugin.kind.kind(), ""))
            .collect();
        let with_plugins =
            Profile { name: "node".into(), datacenter: "dc1".into(), plugins, ..Profile::default() };
        let is_socket =
            |plugin: &PluginConfig| plugin.endpoint.trim_start_matches("unix://").starts_with('/');
        let checks = [
            (
                with_plugins.problems().is_empty(),
                "agent.csi_plugins",
                "takes up to 32 plugins, each once, with an id of 1 to 128 bytes and no slash",
            ),
            (
                self.csi_plugins.iter().all(is_socket),
                "agent.csi_plugins",
                "needs each endpoint to be the absolute path of a Unix socket",
            ),
            (
                !self.datacenter.is_empty() && is_name(&self.datacenter),
                "agent.datacenter",
                "must be a name of 1 to 128 bytes, with no `*`",
            ),
            (is_name(&self.class), "agent.class", "must be at most 128 bytes, with no `*`"),
            (self.cpu <= limits::RESOURCE, "agent.cpu", "is too large; it is in MHz"),
            (self.memory_mb <= limits::RESOURCE, "agent.memory_mb", "is too large; it is in MiB"),
        ];
        checks.into_iter().find(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }
}
