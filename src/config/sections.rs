//! The sections of the configuration that are not the actors' own.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use unmoor_state::model::{Labels, PluginInstance, PluginKind, Profile, limits};

use super::TomlFile;
use crate::api::Error;

/// The agent looks at each of these files twice a second.
const MAX_META_FILES: usize = 64;

pub(super) const fn count(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).expect("a default is above zero")
}

/// A dotted key, and what its value must be.
pub(super) type Problem = Option<(&'static str, &'static str)>;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    pub allowed_hosts: Vec<String>,
    pub max_connections: NonZeroU32,
    pub max_blocking_queries: NonZeroU32,
    pub requests_per_second: NonZeroU32,
    #[serde(with = "humantime_serde")]
    pub read_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub write_timeout: Duration,
    pub max_snapshot_mb: NonZeroU32,
    pub ui: bool,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            allowed_hosts: Vec::new(),
            max_connections: count(4096),
            max_blocking_queries: count(2048),
            requests_per_second: count(10_000),
            read_timeout: Duration::from_secs(30),
            write_timeout: Duration::from_secs(30),
            max_snapshot_mb: count(4096),
            ui: true,
        }
    }
}

impl HttpConfig {
    pub(super) fn problem(&self) -> Problem {
        let is_wrong = |(_, span): &(&str, Duration)| {
            !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(span)
        };
        let spans = [("http.read_timeout", self.read_timeout), ("http.write_timeout", self.write_timeout)];
        spans.into_iter().find(is_wrong).map(|(key, _)| (key, "must be from 100ms to 1h"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AclConfig {
    pub enabled: bool,
    pub bootstrap_reset: u64,
}

/// An empty path means none.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TlsConfig {
    pub cert_file: String,
    pub key_file: String,
    pub ca_file: String,
    pub verify_clients: bool,
}

impl TlsConfig {
    pub(super) fn problem(&self) -> Problem {
        if self.cert_file.is_empty() != self.key_file.is_empty() {
            return Some(("tls.cert_file", "and key_file go together; give both"));
        }
        let has_files = !self.ca_file.is_empty() && !self.cert_file.is_empty();
        if self.verify_clients && !has_files {
            return Some(("tls.verify_clients", "needs cert_file, key_file and ca_file"));
        }
        None
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogConfig {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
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
    /// Each key is in the node's meta, as `true`, while its file exists.
    pub meta_if_exists: BTreeMap<String, PathBuf>,
    /// MHz; 0 means what the machine has.
    pub cpu: u64,
    /// 0 means what the machine has.
    pub memory_mb: u64,
    pub keep_ended_allocs: usize,
    /// Zero means that SIGTERM leaves the tasks running.
    #[serde(with = "humantime_serde")]
    pub drain_on_shutdown: Duration,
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
            meta_if_exists: BTreeMap::new(),
            cpu: 0,
            memory_mb: 0,
            keep_ended_allocs: 50,
            drain_on_shutdown: Duration::ZERO,
            env_denylist: env_denylist.map(String::from).into(),
            csi_plugins: Vec::new(),
        }
    }
}

impl AgentConfig {
    /// Refuses a bad entry of `meta_if_exists` with its own key and line, which a [`Problem`] cannot give.
    pub(super) fn check_meta_files(file: &TomlFile) -> Result<(), Error> {
        #[derive(Deserialize)]
        struct AgentSection {
            agent: AgentConfig,
        }
        // Whatever else is wrong with the file is reported when all of it is read.
        let Ok(AgentSection { agent }) = file.parse() else { return Ok(()) };
        match agent.bad_meta_file() {
            Some((key, problem)) => Err(file.error_for_entry("agent.meta_if_exists", key, problem)),
            None => Ok(()),
        }
    }

    /// The first entry of `meta_if_exists` that is wrong, and what is wrong with it.
    fn bad_meta_file(&self) -> Option<(&str, &'static str)> {
        self.meta_if_exists
            .iter()
            .find_map(|(key, path)| Some((key.as_str(), self.meta_file_problem(key, path)?)))
    }

    fn meta_file_problem(&self, key: &str, path: &Path) -> Option<&'static str> {
        let has_plain_characters = key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        if !has_plain_characters || !(1..=limits::NAME_BYTES).contains(&key.len()) {
            return Some("needs a key of 1 to 128 letters, digits, `_`, `-` and `.`");
        }
        if self.meta.contains_key(key) {
            return Some("must not repeat a key of `agent.meta`; remove one of the two");
        }
        if !path.is_absolute() || path.as_os_str().as_encoded_bytes().contains(&0) {
            return Some("needs an absolute path, such as \"/run/reboot-required\"");
        }
        None
    }

    /// Whether the server would accept the node's meta with all the files there.
    fn has_room_for_meta_files(&self) -> bool {
        let mut meta = self.meta.clone();
        meta.extend(self.meta_if_exists.keys().map(|key| (key.clone(), "true".into())));
        let fullest = Profile { name: "node".into(), datacenter: "dc1".into(), meta, ..Profile::default() };
        self.meta_if_exists.is_empty() || fullest.problems().is_empty()
    }

    pub(super) fn problem(&self) -> Problem {
        if let Some((_, problem)) = self.bad_meta_file() {
            return Some(("agent.meta_if_exists", problem));
        }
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
            (self.meta_if_exists.len() <= MAX_META_FILES, "agent.meta_if_exists", "takes up to 64 files"),
            (
                self.has_room_for_meta_files(),
                "agent.meta",
                "must be valid meta of at most 1024 entries and 128 KiB, with the keys of `meta_if_exists`",
            ),
            (is_name(&self.class), "agent.class", "must be at most 128 bytes, with no `*`"),
            (self.drain_on_shutdown.as_secs() <= 86_400, "agent.drain_on_shutdown", "must be at most 24h"),
            (self.cpu <= limits::RESOURCE, "agent.cpu", "is too large; it is in MHz"),
            (self.memory_mb <= limits::RESOURCE, "agent.memory_mb", "is too large; it is in MiB"),
        ];
        checks.into_iter().find(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }
}
