//! The engine's tunables. Each struct is a section of the TOML file, where they are described.

mod attach;
mod csi_drivers;
mod gc;
mod validation;
mod volumes;

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use serde::Deserialize;
use unmoor_state::{
    attached::IntentRules,
    drain::{DrainPolicy, WhenNoRoom},
    liveness::BrakeRule,
    maintenance::{FenceRules, MaintenancePolicy},
    model::{State, Timestamp},
    volume::ClaimRules,
};

pub use self::{
    attach::AttachSettings,
    csi_drivers::{DIR_PLUGIN, DetachFencing, STRICT_DIR_PLUGIN, maps_block_devices},
    gc::GcSettings,
    volumes::{LostSettings, PluginSettings, VolumeSettings},
};

/// The settings in force, which a reload replaces for every holder.
pub(crate) type SharedSettings = Arc<ArcSwap<Settings>>;

const fn count(number: u32) -> NonZeroU32 {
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
    pub attach: AttachSettings,
    /// It is put together from several sections, whose checks read files.
    #[serde(skip)]
    pub maintenance: Arc<MaintenancePolicy>,
}

impl Settings {
    pub(crate) fn intent_rules(&self, claims: ClaimRules) -> IntentRules {
        let AttachSettings { call_timeout, min_retry, max_retry, settle_time, .. } = self.attach;
        let is_fenced_by_hook = self.maintenance.fencing.is_some();
        IntentRules { claims, call_timeout, min_retry, max_retry, settle_time, is_fenced_by_hook }
    }

    pub(crate) fn fence_rules(&self, state: &State, leader_since: Timestamp) -> FenceRules {
        FenceRules {
            policy: self.maintenance.clone(),
            heartbeat_ttl: self.heartbeat.ttl(state.node_count()),
            leader_since,
            failover_ttl: self.heartbeat.failover_ttl,
        }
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
            changes_per_pass: count(32),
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
