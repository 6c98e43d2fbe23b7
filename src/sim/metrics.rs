//! What a real server's metrics say of it.

use std::time::Duration;

use reqwest::Method;
use unmoor_actors::HeartbeatSettings;

use super::server_api::ServerMetrics;
use crate::client::{Client, ClientError};

const MAX_BYTES: usize = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Metrics(String);

impl Metrics {
    pub async fn fetch(client: &Client) -> Result<Self, ClientError> {
        let (text, _) =
            client.fetch(client.request(Method::GET, &["metrics"]).timeout(TIMEOUT), MAX_BYTES).await?;
        Ok(Self(String::from_utf8_lossy(&text).into_owned()))
    }

    /// The values of the series whose name and labels start so.
    fn values(&self, start: &str) -> impl Iterator<Item = f64> {
        let series = self.0.lines().filter_map(move |line| line.strip_prefix("unmoor_")?.strip_prefix(start));
        series.filter_map(|rest| rest.rsplit_once(' ')?.1.parse().ok())
    }

    pub fn server_metrics(&self) -> ServerMetrics {
        let sum = |start| self.values(start).sum::<f64>() as u64;
        ServerMetrics {
            records: sum("records{"),
            braked: sum("braked_nodes"),
            disconnected: sum("nodes{status=\"disconnected\""),
            passes: sum("actor_passes_total"),
            actor_restarts: sum("actor_restarts_total"),
            peak_queue: self.values("peak_dirty_keys").fold(0.0, f64::max) as usize,
        }
    }

    pub fn heartbeat(&self) -> Option<HeartbeatSettings> {
        let setting = |name: &str| {
            let seconds = self.values(&format!("heartbeat_seconds{{setting=\"{name}\"")).next()?;
            Duration::try_from_secs_f64(seconds).ok().filter(|span| span.as_secs() <= 86_400)
        };
        Some(HeartbeatSettings {
            min_ttl: setting("min_ttl")?,
            ttl_per_node: setting("ttl_per_node")?,
            grace: setting("grace")?,
            failover_ttl: setting("failover_ttl")?,
        })
    }
}
