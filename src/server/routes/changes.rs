//! `/v1/unmoor/changes`: one blocking query for all that the page shows, so that an open page costs next to nothing.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use tokio::time::Instant;
use unmoor_state::model::{Index, State, Topic};

use crate::{
    api::{Error, system_time},
    server::{
        reply::{ApiResult, json},
        request::{QueryParams, RequestContext},
    },
};

const DEFAULT_WAIT: Duration = Duration::from_secs(10);

const SHOWN: [Topic; 9] = [
    Topic::Nodes,
    Topic::Allocs,
    Topic::Jobs,
    Topic::Volumes,
    Topic::Plugins,
    Topic::FleetDrains,
    Topic::Maintenance,
    Topic::HostFeed,
    Topic::Access,
];

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Changes {
    /// Compare it only for equality. It may go back when another server answers.
    pub index: Index,
    /// By the server's clock, which the times in other replies are by too.
    #[serde(with = "humantime_serde")]
    pub now: SystemTime,
    pub mode: &'static str,
    /// Why the server's own picture of the cluster is out of date, if it is.
    pub outage: Option<String>,
}

/// The index that the caller has seen, and until when it waits for another.
pub struct ChangesQuery {
    pub seen: Option<Index>,
    pub deadline: Instant,
}

impl ChangesQuery {
    pub fn from_query(query: &QueryParams) -> Result<Self, Error> {
        Ok(Self {
            seen: query.parsed("index", "a whole number")?,
            deadline: Instant::now() + query.wait()?.unwrap_or(DEFAULT_WAIT),
        })
    }
}

fn index_of(state: &State) -> Index {
    SHOWN.iter().map(|topic| state.index_of(topic)).max().unwrap_or_default()
}

pub async fn wait(request: RequestContext) -> ApiResult {
    let query = ChangesQuery::from_query(&request.query)?;
    let before = request.state();
    if query.seen == Some(index_of(&before)) {
        let _permit = request.blocking().acquire_permit()?;
        request.blocking().any_change(&before, &SHOWN, query.deadline).await;
    }
    let state = request.state();
    let index = index_of(&state);
    let now = system_time(&state, request.context().clock.now());
    let mode = if state.is_attached() { "attached" } else { "standalone" };
    let outage = state.awaits_sync().then(|| "The engine lacks a full sync from its host".into());
    json(Changes { index, now, mode, outage }, index)
}
