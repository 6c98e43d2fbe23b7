//! The `[gc]` section.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::{
    gc::{GcKind, GcThresholds},
    model::Timestamp,
};

use super::count;

macro_rules! settings {
    ($($key:ident: $minutes:expr,)*) => {
        /// The `[gc]` section.
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct GcSettings {
            pub batch_size: NonZeroU32,
            $(#[serde(with = "humantime_serde")] pub $key: Duration,)*
        }

        impl Default for GcSettings {
            fn default() -> Self {
                Self { batch_size: count(256), $($key: Duration::from_secs(60 * $minutes),)* }
            }
        }
    };
}

// Each default is in minutes.
settings! {
    eval_threshold: 60,
    batch_eval_threshold: 24 * 60,
    eval_interval: 5,
    job_threshold: 4 * 60,
    job_interval: 5,
    deployment_threshold: 60,
    deployment_interval: 5,
    node_threshold: 24 * 60,
    node_interval: 5,
    plugin_threshold: 60,
    plugin_interval: 5,
    claim_threshold: 5,
    claim_interval: 5,
    token_threshold: 60,
    token_interval: 5,
}

impl GcSettings {
    pub(crate) fn interval(&self, kind: GcKind) -> Duration {
        self.interval_and_key(kind).0
    }

    pub(super) fn interval_and_key(&self, kind: GcKind) -> (Duration, &'static str) {
        match kind {
            GcKind::Jobs => (self.job_interval, "gc.job_interval"),
            GcKind::Evals => (self.eval_interval, "gc.eval_interval"),
            GcKind::Deployments => (self.deployment_interval, "gc.deployment_interval"),
            GcKind::Plugins => (self.plugin_interval, "gc.plugin_interval"),
            GcKind::Claims => (self.claim_interval, "gc.claim_interval"),
            GcKind::Tokens => (self.token_interval, "gc.token_interval"),
            GcKind::Nodes => (self.node_interval, "gc.node_interval"),
        }
    }

    pub(crate) fn thresholds(&self, now: Timestamp) -> GcThresholds {
        GcThresholds {
            now,
            job: self.job_threshold,
            eval: self.eval_threshold,
            batch_eval: self.batch_eval_threshold,
            deployment: self.deployment_threshold,
            plugin: self.plugin_threshold,
            claim: self.claim_threshold,
            token: self.token_threshold,
            node: self.node_threshold,
        }
    }
}
