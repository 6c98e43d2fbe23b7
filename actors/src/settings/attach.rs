//! The `[attach]` section.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;
use unmoor_state::{attached::IntentRules, volume::ClaimRules};

use super::count;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AttachSettings {
    #[serde(with = "humantime_serde")]
    pub call_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub min_retry: Duration,
    #[serde(with = "humantime_serde")]
    pub max_retry: Duration,
    #[serde(with = "humantime_serde")]
    pub settle_time: Duration,
    pub calls_per_second: NonZeroU32,
    pub heartbeats: bool,
}

impl Default for AttachSettings {
    fn default() -> Self {
        Self {
            call_timeout: Duration::from_secs(30),
            min_retry: Duration::from_secs(1),
            max_retry: Duration::from_secs(30),
            settle_time: Duration::from_secs(300),
            calls_per_second: count(100),
            heartbeats: false,
        }
    }
}

impl AttachSettings {
    pub(crate) fn rules(&self, claims: ClaimRules) -> IntentRules {
        let Self { call_timeout, min_retry, max_retry, settle_time, .. } = *self;
        IntentRules { claims, call_timeout, min_retry, max_retry, settle_time }
    }
}
