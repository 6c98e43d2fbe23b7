//! The `[volumes]` section.

use std::{collections::BTreeMap, num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::{
    model::State,
    volume::{ClaimRules, Release},
};

use super::drivers::{self, DIR_PLUGIN, DetachFencing, STRICT_DIR_PLUGIN};
use crate::{EngineContext, settings::count};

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

    /// The plugin's own setting decides, then a general `detach_fences = false`, then the table of drivers.
    fn detach_fencing(&self, plugin: &str, driver: &str) -> DetachFencing {
        match self.own(plugin).detach_fences {
            Some(true) => DetachFencing::Fences,
            Some(false) => DetachFencing::DoesNotFence,
            None if !self.lost.detach_fences => DetachFencing::DoesNotFence,
            None => drivers::detach_fencing(driver),
        }
    }

    /// Calls a second, and calls at once.
    pub(super) fn limits_of(&self, plugin: &str) -> (NonZeroU32, NonZeroU32) {
        let own = self.own(plugin);
        (own.calls_per_second.unwrap_or(self.calls_per_second), own.concurrency.unwrap_or(self.concurrency))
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

impl EngineContext {
    pub fn detach_fencing(&self, plugin: &str) -> DetachFencing {
        let state = self.store.snapshot();
        self.settings().volumes.detach_fencing(plugin, driver_of(&state, plugin))
    }

    pub fn claim_rules(&self, plugin: &str) -> ClaimRules {
        let all = &self.settings().volumes;
        let own = all.own(plugin);
        ClaimRules {
            release: own.release.unwrap_or(all.lost.release),
            after: own.after.unwrap_or(all.lost.after),
            detach_fences: self.detach_fencing(plugin) != DetachFencing::DoesNotFence,
            purge_wait: self.ttl() + self.settings().heartbeat.grace,
            call_timeout: own.call_timeout.unwrap_or(all.call_timeout),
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
        for (driver, own, general, expected) in cases {
            let mut settings = VolumeSettings::default();
            settings.lost.detach_fences = general;
            settings
                .plugin
                .insert("disks".into(), PluginSettings { detach_fences: own, ..Default::default() });
            assert_eq!(settings.detach_fencing("disks", driver), expected, "{driver}, {own:?}, {general}");
        }
    }
}
