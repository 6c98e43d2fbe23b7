//! The `[store]` section.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;

use super::sections::{Problem, count};

/// An empty text means none.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreConfig {
    pub kind: StoreKind,
    pub cache_mb: NonZeroU32,
    pub queue_size: NonZeroU32,
    pub endpoints: Vec<String>,
    pub prefix: String,
    pub advertise: String,
    #[serde(with = "humantime_serde")]
    pub lease_ttl: Duration,
    pub ca_file: String,
    pub cert_file: String,
    pub key_file: String,
    pub username: String,
    pub password_file: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StoreKind {
    Redb,
    Memory,
    Etcd,
}

impl Default for StoreConfig {
    fn default() -> Self {
        Self {
            kind: StoreKind::Redb,
            cache_mb: count(2),
            queue_size: count(8192),
            endpoints: Vec::new(),
            prefix: "/unmoor/".into(),
            advertise: String::new(),
            lease_ttl: Duration::from_secs(3),
            ca_file: String::new(),
            cert_file: String::new(),
            key_file: String::new(),
            username: String::new(),
            password_file: String::new(),
        }
    }
}

fn is_host_and_port(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
    text.len() <= 260
        && text.chars().all(is_plain)
        && text.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
}

impl StoreConfig {
    pub(super) fn problem(&self) -> Problem {
        let is_etcd = self.kind == StoreKind::Etcd;
        let is_endpoint = |url: &String| {
            let rest = url.strip_prefix("http://").or(url.strip_prefix("https://"));
            rest.is_some_and(|rest| is_host_and_port(rest.trim_end_matches('/')))
        };
        let has_certificates = !self.ca_file.is_empty() || !self.cert_file.is_empty();
        let checks = [
            (self.queue_size.get() <= 1_000_000, "store.queue_size", "must be at most 1000000"),
            (is_etcd || self.endpoints.is_empty(), "store.endpoints", "has no effect unless kind = \"etcd\""),
            (
                !is_etcd
                    || ((1..=32).contains(&self.endpoints.len()) && self.endpoints.iter().all(is_endpoint)),
                "store.endpoints",
                "must list 1 to 32 addresses of etcd, such as \"http://127.0.0.1:2379\"",
            ),
            (
                !has_certificates || self.endpoints.iter().all(|url| url.starts_with("https://")),
                "store.endpoints",
                "must use https://, since certificates are given",
            ),
            (
                self.prefix.ends_with('/') && self.prefix.len() <= 256,
                "store.prefix",
                "must end with a slash, and have at most 256 bytes",
            ),
            (
                self.advertise.is_empty() || is_host_and_port(&self.advertise),
                "store.advertise",
                "must be a host and a port, such as \"10.0.0.5:4646\"",
            ),
            (
                (2..=600).contains(&self.lease_ttl.as_secs()) && self.lease_ttl.subsec_nanos() == 0,
                "store.lease_ttl",
                "must be whole seconds, from 2s to 10m",
            ),
            (
                self.cert_file.is_empty() == self.key_file.is_empty(),
                "store.cert_file",
                "and key_file go together; give both",
            ),
            (
                self.username.is_empty() == self.password_file.is_empty(),
                "store.username",
                "and password_file go together; give both",
            ),
        ];
        checks.into_iter().find(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }
}
