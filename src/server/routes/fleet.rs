//! `/v1/unmoor/fleet`.

use axum::extract::Path;
use serde::Deserialize;
use unmoor_state::{
    command::Command,
    drain::{DrainCommand, FleetControl},
    model::Topic,
};

use crate::{
    api::{Error, FleetDrain, Step, find_fleet_drain},
    server::{
        call::Call,
        reply::{Answer, json},
    },
};

fn shown(call: &Call, id: &str) -> Answer {
    let state = call.state();
    let fleet_drain = FleetDrain::of(
        call.context(),
        &state,
        find_fleet_drain(&state, id)?,
        Some(&|waiter| call.shows(waiter)),
    );
    json(fleet_drain, state.index_of(&Topic::FleetDrains))
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::FleetDrains).await?;
    json(FleetDrain::all(call.context(), &state), index)
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    call.read(Topic::FleetDrains).await?;
    shown(&call, &id)
}

async fn steer(call: &Call, id: &str, steer: FleetControl) -> Answer {
    let fleet_drain = find_fleet_drain(&call.state(), id)?.id;
    call.write(Command::Drain(DrainCommand::ControlFleet { fleet_drain, steer })).await?;
    shown(call, &fleet_drain.to_string())
}

pub async fn pause(Path(id): Path<String>, call: Call) -> Answer {
    steer(&call, &id, FleetControl::Pause).await
}

pub async fn resume(Path(id): Path<String>, call: Call) -> Answer {
    let how = match (call.flag("repeat_steps")?, call.flag("override_budgets")?) {
        (false, false) => FleetControl::Resume,
        (true, false) => FleetControl::ResumeAndRepeatSteps,
        (false, true) => FleetControl::ResumeAndOverrideBudgets,
        (true, true) => {
            return Err(Error::invalid("give `repeat_steps` and `override_budgets` in two requests"));
        }
    };
    steer(&call, &id, how).await
}

pub async fn cancel(Path(id): Path<String>, call: Call) -> Answer {
    steer(&call, &id, FleetControl::Cancel).await
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct News {
    step: Step,
    #[serde(default)]
    runner: u64,
}

pub async fn step(Path((id, node)): Path<(String, String)>, call: Call) -> Answer {
    let News { step, runner } = call.typed_body()?;
    let command = step.command(&call.state(), &id, &node, runner)?;
    call.write(command).await?;
    shown(&call, &id)
}
