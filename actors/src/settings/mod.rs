//! The engine's tunables. Each struct is a section of the TOML file, where they are described.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::{
    drain::{DrainPolicy, WhenNoRoom},
    gc::GcKind,
    liveness::BrakeRule,
};

use crate::{GcSettings, VolumeSettings};

pub(crate) const fn count(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).expect("a default is above zero")
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub heartbeat: HeartbeatSettings,
    pub brake: BrakeSettings,
    pub drain: DrainSettings,
    pub limiter: LimiterSettings,
    pub supervisor: SupervisorSettings,
    pub volumes: VolumeSettings,
    pub gc: GcSettings,
}

impl Settings {
    /// The first value that cannot work: its dotted key, and what it must be.
    pub fn problem(&self) -> Option<(&'static str, &'static str)> {
        const DAY: Duration = Duration::from_secs(86_400);
        let Self { heartbeat, brake, limiter, supervisor, volumes, .. } = self;
        let is_period = |span: Duration| (Duration::from_millis(1)..=DAY).contains(&span);
        let period = "must be from 1ms to 24h";
        let checks = [
            (
                (Duration::from_millis(100)..=DAY).contains(&heartbeat.min_ttl),
                "heartbeat.min_ttl",
                "must be from 100ms to 24h",
            ),
            (
                heartbeat.ttl_per_node <= Duration::from_secs(1),
                "heartbeat.ttl_per_node",
                "must be at most 1s",
            ),
            (heartbeat.grace <= DAY, "heartbeat.grace", "must be at most 24h"),
            (heartbeat.failover_ttl <= DAY, "heartbeat.failover_ttl", "must be at most 24h"),
            ((0.0..=1.0).contains(&brake.share), "brake.share", "must be from 0 to 1"),
            (is_period(brake.release_interval), "brake.release_interval", period),
            (
                limiter.passes_per_second.get() <= 1_000_000,
                "limiter.passes_per_second",
                "must be at most 1000000",
            ),
            (is_period(limiter.pass_time), "limiter.pass_time", period),
            (is_period(supervisor.resync_interval), "supervisor.resync_interval", period),
            (is_period(supervisor.min_backoff), "supervisor.min_backoff", period),
            (is_period(supervisor.max_backoff), "supervisor.max_backoff", period),
            (
                supervisor.min_backoff <= supervisor.max_backoff,
                "supervisor.min_backoff",
                "must not exceed max_backoff",
            ),
            (is_period(supervisor.ping_interval), "supervisor.ping_interval", period),
            (is_period(supervisor.ping_timeout), "supervisor.ping_timeout", period),
            (is_period(supervisor.retry_set_aside), "supervisor.retry_set_aside", period),
            (is_period(volumes.call_timeout), "volumes.call_timeout", period),
            (is_period(volumes.min_retry), "volumes.min_retry", period),
            (is_period(volumes.max_retry), "volumes.max_retry", period),
            (volumes.min_retry <= volumes.max_retry, "volumes.min_retry", "must not exceed max_retry"),
            (
                volumes.plugin.values().filter_map(|own| own.call_timeout).all(is_period),
                "volumes.plugin",
                "has a call_timeout that is not from 1ms to 24h",
            ),
        ];
        let intervals = GcKind::ALL
            .map(|sweep| self.gc.interval(sweep))
            .map(|(span, key)| (is_period(span), key, period));
        checks.into_iter().chain(intervals).find(|(holds, ..)| !holds).map(|(_, key, rule)| (key, rule))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HeartbeatSettings {
    #[serde(with = "humantime_serde")]
    pub min_ttl: Duration,
    #[serde(with = "humantime_serde")]
    pub ttl_per_node: Duration,
    #[serde(with = "humantime_serde")]
    pub grace: Duration,
    #[serde(with = "humantime_serde")]
    pub failover_ttl: Duration,
}

impl HeartbeatSettings {
    pub fn ttl(&self, nodes: usize) -> Duration {
        self.min_ttl.max(self.ttl_per_node.saturating_mul(nodes.try_into().unwrap_or(u32::MAX)))
    }
}

impl Default for HeartbeatSettings {
    fn default() -> Self {
        Self {
            min_ttl: Duration::from_secs(10),
            ttl_per_node: Duration::from_millis(1),
            grace: Duration::from_secs(10),
            failover_ttl: Duration::from_secs(60),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BrakeSettings {
    pub enabled: bool,
    pub share: f64,
    pub min_nodes: NonZeroU32,
    #[serde(with = "humantime_serde")]
    pub hold: Duration,
    #[serde(with = "humantime_serde")]
    pub release_interval: Duration,
}

impl BrakeSettings {
    pub fn rule(&self) -> Option<BrakeRule> {
        self.enabled.then_some(BrakeRule { share: self.share, min_nodes: self.min_nodes.get() as usize })
    }
}

impl Default for BrakeSettings {
    fn default() -> Self {
        Self {
            enabled: true,
            share: 0.55,
            min_nodes: count(5),
            hold: Duration::from_secs(120),
            release_interval: Duration::from_secs(1),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DrainSettings {
    pub when_no_room: WhenNoRoom,
    #[serde(with = "humantime_serde")]
    pub stage_grace: Duration,
    #[serde(with = "humantime_serde")]
    pub deadline_coalescing: Duration,
}

impl DrainSettings {
    pub fn policy(&self) -> DrainPolicy {
        DrainPolicy { when_no_room: self.when_no_room, stage_grace: self.stage_grace }
    }
}

impl Default for DrainSettings {
    fn default() -> Self {
        Self {
            when_no_room: WhenNoRoom::Hold,
            stage_grace: Duration::from_secs(30),
            deadline_coalescing: Duration::ZERO,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimiterSettings {
    pub passes_per_second: NonZeroU32,
    pub burst: NonZeroU32,
    pub keys_per_pass: NonZeroU32,
    pub changes_per_pass: NonZeroU32,
    #[serde(with = "humantime_serde")]
    pub pass_time: Duration,
}

impl LimiterSettings {
    pub(crate) fn period(&self) -> Duration {
        Duration::from_secs(1) / self.passes_per_second.get()
    }
}

impl Default for LimiterSettings {
    fn default() -> Self {
        Self {
            passes_per_second: count(1000),
            burst: count(100),
            keys_per_pass: count(512),
            changes_per_pass: count(2048),
            pass_time: Duration::from_millis(20),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SupervisorSettings {
    #[serde(with = "humantime_serde")]
    pub min_backoff: Duration,
    #[serde(with = "humantime_serde")]
    pub max_backoff: Duration,
    #[serde(with = "humantime_serde")]
    pub ping_interval: Duration,
    #[serde(with = "humantime_serde")]
    pub ping_timeout: Duration,
    pub set_aside_after: NonZeroU32,
    #[serde(with = "humantime_serde")]
    pub retry_set_aside: Duration,
    #[serde(with = "humantime_serde")]
    pub resync_interval: Duration,
}

impl SupervisorSettings {
    /// After this a commit counts as hung. An actor answers no ping while it waits for one, so it is well below that.
    pub fn commit_timeout(&self) -> Duration {
        self.ping_timeout / 2
    }

    /// The pause after that many failures in a row.
    pub fn backoff(&self, failures: u32) -> Duration {
        self.min_backoff.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(self.max_backoff)
    }
}

impl Default for SupervisorSettings {
    fn default() -> Self {
        Self {
            min_backoff: Duration::from_millis(10),
            max_backoff: Duration::from_secs(5),
            ping_interval: Duration::from_secs(5),
            ping_timeout: Duration::from_secs(30),
            set_aside_after: count(3),
            retry_set_aside: Duration::from_secs(60),
            resync_interval: Duration::from_secs(60),
        }
    }
}
