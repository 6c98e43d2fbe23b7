//! The `[attach]` section.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;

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
    /// The address of the Nomad cluster that `unmoor server` watches, or empty.
    pub nomad: String,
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
            nomad: String::new(),
        }
    }
}

impl AttachSettings {
    /// Nomad is quick, and shows a stop at once. So what is still at its default gets a value that suits that.
    pub fn for_nomad(&self) -> Self {
        fn unless_set<T: PartialEq>(own: T, default: T, for_nomad: T) -> T {
            if own == default { for_nomad } else { own }
        }
        let default = Self::default();
        Self {
            call_timeout: self.call_timeout,
            min_retry: unless_set(self.min_retry, default.min_retry, Duration::from_millis(500)),
            max_retry: unless_set(
                self.max_retry,
                default.max_retry,
                self.min_retry.max(Duration::from_secs(3)),
            ),
            settle_time: unless_set(self.settle_time, default.settle_time, Duration::from_secs(30)),
            calls_per_second: unless_set(self.calls_per_second, default.calls_per_second, count(1000)),
            heartbeats: false,
            nomad: String::new(),
        }
    }
}
