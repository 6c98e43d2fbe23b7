//! Two of the routes that only the page needs: the wait for a change, and the state of every node.

use std::time::{Duration, SystemTime};

use axum::Extension;
use tokio::time::{Instant, sleep};
use unmoor_state::model::Index;

use super::Call;
use crate::{
    api::Error,
    nomad::cluster::Described,
    server::{ApiResult, Changes, ChangesQuery, Closing, GroupBy, NodeStates, json},
};

/// Another process may lead, and nothing tells this one when that changes the store.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// It changes with Nomad's objects, and with the engine's own records.
async fn index(call: &Call) -> Result<Index, Error> {
    let engine_index = call.attachment.reader().await?.engine.inspect(|_, state| state.index())?;
    Ok(call.cluster().revision() + engine_index)
}

pub async fn changes(Extension(Closing(closing)): Extension<Closing>, call: Call) -> ApiResult {
    let query = ChangesQuery::from_query(&call.query)?;
    loop {
        let index = index(&call).await?;
        let has_changed = query.seen != Some(index);
        if has_changed || Instant::now() >= query.deadline || closing.is_cancelled() {
            let outage = call.cluster().outage().map(|it| format!("Nomad cannot be followed: {}", it.why));
            return json(Changes { index, now: SystemTime::now(), mode: "nomad", outage }, index);
        }
        sleep(POLL_INTERVAL).await;
    }
}

pub async fn nodes(call: Call) -> ApiResult {
    let by = GroupBy::from_query(&call.query)?;
    let running = call.attachment.reader().await?;
    if call.cluster().outage().is_none() {
        call.cluster().describe(Described::All).await?;
        running.engine.observed_state().await?;
    }
    let mut states = running.engine.inspect(|context, state| NodeStates::of(context, state, &by))?;
    call.cluster().read(|view| {
        for row in &mut states.nodes {
            let Some(node) = view.nodes.get(&row.link.id) else { continue };
            // To the engine, both kinds of silence are the same.
            row.state = match row.state {
                "fenced" | "in-step" | "returning" => row.state,
                _ if node.is_down() => "down",
                _ if node.is_disconnected() => "disconnected",
                _ if !node.is_ready() => "initializing",
                _ if node.has_own_drain() => "draining",
                other => other,
            };
        }
    });
    json(states, 1)
}
