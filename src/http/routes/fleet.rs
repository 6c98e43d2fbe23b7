//! `/v1/unmoor/fleet`.

use axum::extract::Path;
use serde::Deserialize;
use unmoor_state::{Command, Steer, Topic};

use crate::{
    Error, FleetDrain, Step,
    api::find_roll,
    http::{
        call::Call,
        reply::{Answer, json},
    },
};

fn shown(call: &Call, id: &str) -> Answer {
    let state = call.state();
    let roll = FleetDrain::of(call.hub(), &state, find_roll(&state, id)?, Some(&|waiter| call.shows(waiter)));
    json(roll, state.index_of(&Topic::Rolls))
}

pub async fn list(call: Call) -> Answer {
    let (state, index) = call.read(Topic::Rolls).await?;
    json(FleetDrain::all(call.hub(), &state), index)
}

pub async fn show(Path(id): Path<String>, call: Call) -> Answer {
    call.read(Topic::Rolls).await?;
    shown(&call, &id)
}

async fn steer(call: &Call, id: &str, steer: Steer) -> Answer {
    let roll = find_roll(&call.state(), id)?.id;
    call.write(Command::SteerRoll { roll, steer }).await?;
    shown(call, &roll.to_string())
}

pub async fn pause(Path(id): Path<String>, call: Call) -> Answer {
    steer(&call, &id, Steer::Pause).await
}

pub async fn resume(Path(id): Path<String>, call: Call) -> Answer {
    let how = match (call.flag("repeat_steps")?, call.flag("override_budgets")?) {
        (false, false) => Steer::Resume,
        (true, false) => Steer::ResumeAndRepeatSteps,
        (false, true) => Steer::ResumeAndOverrideBudgets,
        (true, true) => {
            return Err(Error::invalid("give `repeat_steps` and `override_budgets` in two requests"));
        }
    };
    steer(&call, &id, how).await
}

pub async fn cancel(Path(id): Path<String>, call: Call) -> Answer {
    steer(&call, &id, Steer::Cancel).await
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
