//! The `[volumes]` section.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::plan::{ClaimRules, Release};

use crate::{Hub, settings::count};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct VolumeSettings {
    #[serde(with = "humantime_serde")]
    pub call_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub min_retry: Duration,
    #[serde(with = "humantime_serde")]
    pub max_retry: Duration,
    pub calls_per_second: NonZeroU32,
    pub concurrency: NonZeroU32,
    pub lost: LostSettings,
    pub plugin: BTreeMap<String, PluginSettings>,
}

impl Default for VolumeSettings {
    fn default() -> Self {
        Self {
            call_timeout: Duration::from_secs(60),
            min_retry: Duration::from_millis(100),
            max_retry: Duration::from_secs(30),
            calls_per_second: count(100),
            concurrency: count(8),
            lost: LostSettings::default(),
            plugin: BTreeMap::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LostSettings {
    pub release: Release,
    #[serde(with = "humantime_serde")]
    pub after: Duration,
    pub detach_fences: bool,
}

impl Default for LostSettings {
    fn default() -> Self {
        Self { release: Release::Fenced, after: Duration::ZERO, detach_fences: true }
    }
}

/// What differs for one plugin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PluginSettings {
    pub release: Option<Release>,
    #[serde(with = "humantime_serde")]
    pub after: Option<Duration>,
    pub detach_fences: Option<bool>,
    #[serde(with = "humantime_serde")]
    pub call_timeout: Option<Duration>,
    pub calls_per_second: Option<NonZeroU32>,
    pub concurrency: Option<NonZeroU32>,
}

impl VolumeSettings {
    fn own(&self, plugin: &str) -> PluginSettings {
        self.plugin.get(plugin).copied().unwrap_or_default()
    }

    /// Calls a second, and calls at once.
    pub(super) fn limits_of(&self, plugin: &str) -> (NonZeroU32, NonZeroU32) {
        let own = self.own(plugin);
        (own.calls_per_second.unwrap_or(self.calls_per_second), own.concurrency.unwrap_or(self.concurrency))
    }
}

impl Hub {
    pub fn claim_rules(&self, plugin: &str) -> ClaimRules {
        let all = &self.settings().volumes;
        let own = all.own(plugin);
        ClaimRules {
            release: own.release.unwrap_or(all.lost.release),
            after: own.after.unwrap_or(all.lost.after),
            detach_fences: own.detach_fences.unwrap_or(all.lost.detach_fences),
            purge_wait: self.ttl() + self.settings().heartbeat.grace,
            call_timeout: own.call_timeout.unwrap_or(all.call_timeout),
            min_retry: all.min_retry,
            max_retry: all.max_retry,
        }
    }
}
