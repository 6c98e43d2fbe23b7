//! `/v1/unmoor/fleet`.

use axum::extract::Path;
use serde::Deserialize;
use unmoor_state::{
    command::Command,
    drain::{DrainCommand, FleetControl},
    model::Topic,
};

use crate::{
    api::{Error, FleetDrain, Reader, Step, find_fleet_drain, wording::Audience},
    server::{
        reply::{ApiResult, json},
        request::{QueryParams, RequestContext},
    },
};

fn fleet_drain_reply(request: &RequestContext, id: &str) -> ApiResult {
    let state = request.state();
    let fleet_drain = FleetDrain::of(
        request.context(),
        &state,
        find_fleet_drain(&state, id)?,
        Audience::Operator,
        Some(Reader::operator(&|waiter| request.access.can_see(waiter))),
    );
    json(fleet_drain, state.index_of(&Topic::FleetDrains))
}

pub async fn list(request: RequestContext) -> ApiResult {
    let (state, index) = request.blocking().read(Topic::FleetDrains).await?;
    json(FleetDrain::all(request.context(), &state, Audience::Operator), index)
}

pub async fn show(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    request.blocking().read(Topic::FleetDrains).await?;
    fleet_drain_reply(&request, &id)
}

async fn control(request: &RequestContext, id: &str, control: FleetControl) -> ApiResult {
    let fleet_drain = find_fleet_drain(&request.state(), id)?.id;
    let command = Command::Drain(DrainCommand::ControlFleet { fleet_drain, control });
    request.writer().try_submit(command.audited(request.audit(request.query.text("reason")))).await?;
    fleet_drain_reply(request, &fleet_drain.to_string())
}

pub async fn pause(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    control(&request, &id, FleetControl::Pause).await
}

pub fn resume_from_query(query: &QueryParams) -> Result<FleetControl, Error> {
    let options = [
        ("repeat_steps", FleetControl::ResumeAndRepeatSteps),
        ("override_budgets", FleetControl::ResumeAndOverrideBudgets),
        ("skip_failed", FleetControl::ResumeAndSkipFailed),
    ];
    let mut given = Vec::new();
    for (name, control) in options {
        if query.flag(name)? {
            given.push((name, control));
        }
    }
    match given[..] {
        [] => Ok(FleetControl::Resume),
        [(_, control)] => Ok(control),
        [(one, _), (other, _), ..] => {
            Err(Error::invalid(format!("give `{one}` and `{other}` in two requests")))
        }
    }
}

pub async fn resume(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    control(&request, &id, resume_from_query(&request.query)?).await
}

pub async fn cancel(Path(id): Path<String>, request: RequestContext) -> ApiResult {
    control(&request, &id, FleetControl::Cancel).await
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StepReport {
    step: Step,
    #[serde(default)]
    runner: u64,
}

pub async fn step(Path((id, node)): Path<(String, String)>, request: RequestContext) -> ApiResult {
    let StepReport { step, runner } = request.body.parse()?;
    let command = step.command(&request.state(), &id, &node, runner)?;
    request.writer().try_submit(command).await?;
    fleet_drain_reply(&request, &id)
}
