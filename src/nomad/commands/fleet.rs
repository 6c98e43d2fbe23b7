//! Fleet drains.

use std::time::Duration;

use axum::extract::Path;
use serde::Deserialize;
use unmoor_state::drain::FleetControl;

use super::{Call, attachment::Running, drains::described, wording::with_names};
use crate::{
    api::{FleetDrain, Step, wording::Audience},
    server::{ApiResult, json, resume_from_query},
};

/// A request that would block on unmoor's own server waits this long.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub fn with_nomads_names(call: &Call, running: &Running, mut fleet: FleetDrain) -> FleetDrain {
    call.worded(running, |wording| {
        if fleet.rule.is_none() {
            // The title was cut to a length, perhaps in the middle of an ID.
            let whole_ids: Vec<&str> = fleet.title.split(' ').filter(|word| word.len() == 36).collect();
            let more = if whole_ids.len() < fleet.nodes { " …" } else { "" };
            fleet.title = with_names(wording.view, &whole_ids.join(" ")) + more;
        }
        fleet.reason = fleet.reason.take().map(|reason| wording.reason(reason));
        fleet.pause_reason = fleet.pause_reason.take().map(|text| with_names(wording.view, &text));
        fleet.overridden_budgets =
            fleet.overridden_budgets.iter().map(|text| with_names(wording.view, text)).collect();
        fleet.out = fleet.out.drain(..).map(|node| wording.node_drain(node)).collect();
    });
    fleet
}

async fn reply(call: &Call, id: &str) -> ApiResult {
    let running = call.attachment.reader().await?;
    let mut fleet = running.engine.fleet_drain(id)?;
    fleet.out = described(call, &running, fleet.out).await;
    json(with_nomads_names(call, &running, fleet), 1)
}

pub async fn list(call: Call) -> ApiResult {
    let running = call.attachment.reader().await?;
    let fleets = running
        .engine
        .inspect(|context, state| FleetDrain::all(context, state, Audience::Operator))?
        .into_iter();
    json(fleets.map(|fleet| with_nomads_names(&call, &running, fleet)).collect::<Vec<_>>(), 1)
}

pub async fn show(Path(id): Path<String>, call: Call) -> ApiResult {
    if call.query.text("index").is_some_and(|index| index != "0") {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    reply(&call, &id).await
}

async fn control(call: &Call, id: &str, control: FleetControl) -> ApiResult {
    call.change(|engine| async move { engine.control_fleet_drain(id, control).await }).await?;
    reply(call, id).await
}

pub async fn pause(Path(id): Path<String>, call: Call) -> ApiResult {
    control(&call, &id, FleetControl::Pause).await
}

pub async fn resume(Path(id): Path<String>, call: Call) -> ApiResult {
    control(&call, &id, resume_from_query(&call.query)?).await
}

pub async fn cancel(Path(id): Path<String>, call: Call) -> ApiResult {
    control(&call, &id, FleetControl::Cancel).await
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StepReport {
    step: Step,
    #[serde(default)]
    runner: u64,
}

pub async fn step(Path((id, node)): Path<(String, String)>, call: Call) -> ApiResult {
    let StepReport { step, runner } = &call.parse_body()?;
    let id = &id;
    let node = &node;
    call.change(|engine| async move { engine.report_fleet_step(id, node, step.clone(), *runner).await })
        .await?;
    reply(&call, id).await
}
