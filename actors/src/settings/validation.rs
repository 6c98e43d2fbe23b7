//! The limits of each setting.

use std::time::Duration;

use unmoor_state::gc::GcKind;

use super::Settings;

const DAY: Duration = Duration::from_secs(86_400);

/// A dotted key, and what its value must be.
type Problem = (&'static str, &'static str);

fn require(holds: bool, key: &'static str, rule: &'static str) -> Result<(), Problem> {
    if holds { Ok(()) } else { Err((key, rule)) }
}

fn is_period(value: Duration) -> bool {
    (Duration::from_millis(1)..=DAY).contains(&value)
}

fn require_period(value: Duration, key: &'static str) -> Result<(), Problem> {
    require(is_period(value), key, "must be from 1ms to 24h")
}

impl Settings {
    /// The first value that cannot work: its dotted key, and what it must be.
    pub fn problem(&self) -> Option<Problem> {
        self.validate().err()
    }

    fn validate(&self) -> Result<(), Problem> {
        let Self { heartbeat, brake, limiter, supervisor, volumes, gc, attach, .. } = self;

        let ttls = Duration::from_millis(100)..=DAY;
        require(ttls.contains(&heartbeat.min_ttl), "heartbeat.min_ttl", "must be from 100ms to 24h")?;
        require(
            heartbeat.ttl_per_node <= Duration::from_secs(1),
            "heartbeat.ttl_per_node",
            "must be at most 1s",
        )?;
        require(heartbeat.grace <= DAY, "heartbeat.grace", "must be at most 24h")?;
        require(heartbeat.failover_ttl <= DAY, "heartbeat.failover_ttl", "must be at most 24h")?;

        require((0.0..=1.0).contains(&brake.share), "brake.share", "must be from 0 to 1")?;
        require_period(brake.release_interval, "brake.release_interval")?;

        let rate = limiter.passes_per_second.get();
        require(rate <= 1_000_000, "limiter.passes_per_second", "must be at most 1000000")?;
        require_period(limiter.pass_time, "limiter.pass_time")?;

        require_period(supervisor.resync_interval, "supervisor.resync_interval")?;
        require_period(supervisor.min_backoff, "supervisor.min_backoff")?;
        require_period(supervisor.max_backoff, "supervisor.max_backoff")?;
        require(
            supervisor.min_backoff <= supervisor.max_backoff,
            "supervisor.min_backoff",
            "must not exceed max_backoff",
        )?;
        require_period(supervisor.ping_interval, "supervisor.ping_interval")?;
        require_period(supervisor.ping_timeout, "supervisor.ping_timeout")?;
        require_period(supervisor.retry_set_aside, "supervisor.retry_set_aside")?;

        require_period(volumes.call_timeout, "volumes.call_timeout")?;
        require_period(volumes.min_retry, "volumes.min_retry")?;
        require_period(volumes.max_retry, "volumes.max_retry")?;
        require(volumes.min_retry <= volumes.max_retry, "volumes.min_retry", "must not exceed max_retry")?;
        for timeout in volumes.plugin.values().filter_map(|plugin| plugin.call_timeout) {
            require(is_period(timeout), "volumes.plugin", "has a call_timeout that is not from 1ms to 24h")?;
        }

        require_period(attach.call_timeout, "attach.call_timeout")?;
        require_period(attach.min_retry, "attach.min_retry")?;
        require_period(attach.max_retry, "attach.max_retry")?;
        require(attach.min_retry <= attach.max_retry, "attach.min_retry", "must not exceed max_retry")?;
        require_period(attach.settle_time, "attach.settle_time")?;
        let rate = attach.calls_per_second.get();
        require(rate <= 1_000_000, "attach.calls_per_second", "must be at most 1000000")?;

        for kind in GcKind::ALL {
            let (interval, key) = gc.interval_and_key(kind);
            require_period(interval, key)?;
        }
        Ok(())
    }
}
