//! The `[volumes]` section.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::{
    model::State,
    volume::{ClaimRules, Release},
};

use super::{
    Settings, count,
    csi_drivers::{self, DIR_PLUGIN, DetachFencing, STRICT_DIR_PLUGIN},
};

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
    fn overrides(&self, plugin: &str) -> PluginSettings {
        self.plugin.get(plugin).copied().unwrap_or_default()
    }

    /// The plugin's own setting decides, then a general `detach_fences = false`, then the table of drivers.
    fn detach_fencing(&self, plugin: &str, driver: &str) -> DetachFencing {
        match self.overrides(plugin).detach_fences {
            Some(true) => DetachFencing::Fences,
            Some(false) => DetachFencing::DoesNotFence,
            None if !self.lost.detach_fences => DetachFencing::DoesNotFence,
            None => csi_drivers::detach_fencing(driver),
        }
    }

    pub(crate) fn calls_per_second_of(&self, plugin: &str) -> NonZeroU32 {
        self.overrides(plugin).calls_per_second.unwrap_or(self.calls_per_second)
    }

    pub(crate) fn concurrency_of(&self, plugin: &str) -> NonZeroU32 {
        self.overrides(plugin).concurrency.unwrap_or(self.concurrency)
    }

    pub(crate) fn longest_call_timeout(&self) -> Duration {
        self.plugin.values().filter_map(|plugin| plugin.call_timeout).fold(self.call_timeout, Duration::max)
    }
}

/// The name of the plugin's driver, or an empty one if no instance has reported it.
fn driver_of<'s>(state: &'s State, plugin: &str) -> &'s str {
    let driver = state.plugin(plugin).map_or("", |plugin| &plugin.provider);
    if driver != STRICT_DIR_PLUGIN {
        return driver;
    }
    // A flag decides the directory plugin's name, so its controllers can differ, and any may get the detach.
    let controllers = state.plugin_tally(plugin).controllers;
    let has_lenient_controller = controllers
        .iter()
        .filter_map(|id| state.node(*id))
        .flat_map(|node| &node.profile.plugins)
        .filter(|instance| &*instance.id == plugin && instance.kind.controls())
        .any(|instance| instance.provider == DIR_PLUGIN);
    if has_lenient_controller { DIR_PLUGIN } else { driver }
}

impl Settings {
    pub(crate) fn detach_fencing(&self, state: &State, plugin: &str) -> DetachFencing {
        self.volumes.detach_fencing(plugin, driver_of(state, plugin))
    }

    pub(crate) fn claim_rules(&self, state: &State, plugin: &str) -> ClaimRules {
        let all = &self.volumes;
        let overrides = all.overrides(plugin);
        ClaimRules {
            release: overrides.release.unwrap_or(all.lost.release),
            after: overrides.after.unwrap_or(all.lost.after),
            detach_fences: self.detach_fencing(state, plugin) != DetachFencing::DoesNotFence,
            purge_wait: self.heartbeat.ttl(state.node_count()) + self.heartbeat.grace,
            call_timeout: overrides.call_timeout.unwrap_or(all.call_timeout),
            min_retry: all.min_retry,
            max_retry: all.max_retry,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{DetachFencing::*, *};

    #[test]
    fn the_plugins_setting_outranks_the_general_one_which_outranks_the_table() {
        let cases = [
            ("ebs.csi.aws.com", None, true, Fences),
            ("ebs.csi.aws.com", None, false, DoesNotFence),
            ("ebs.csi.aws.com", Some(false), true, DoesNotFence),
            ("rbd.csi.ceph.com", None, true, DoesNotFence),
            ("rbd.csi.ceph.com", Some(true), false, Fences),
            ("seaweedfs-csi-driver", None, true, DoesNotFence),
            ("org.democratic-csi.iscsi", None, true, DoesNotFence),
            ("dir.unmoor", None, true, DoesNotFence),
            ("strict.dir.unmoor", None, true, Fences),
            ("disks.example.com", None, true, Unverified),
            ("disks.example.com", None, false, DoesNotFence),
            ("disks.example.com", Some(true), true, Fences),
            ("", None, true, Unverified),
        ];
        for (driver, overrides, general, expected) in cases {
            let mut settings = VolumeSettings::default();
            settings.lost.detach_fences = general;
            settings
                .plugin
                .insert("disks".into(), PluginSettings { detach_fences: overrides, ..Default::default() });
            assert_eq!(
                settings.detach_fencing("disks", driver),
                expected,
                "{driver}, {overrides:?}, {general}"
            );
        }
    }
}
