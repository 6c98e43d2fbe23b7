//! What a drain would do, allocation by allocation.

use std::collections::BTreeSet;

use unmoor_state::{
    command::Command,
    explain::explain_alloc,
    model::{Alloc, NodeId, Refusal, State, Timestamp},
};

use super::{
    engine::DryRunRules,
    recorder::{Forecast, Recorder},
    simulation::Simulation,
};

/// `start` is the command that starts the drains of `nodes`.
pub fn forecast(
    state: &State,
    start: &Command,
    nodes: &BTreeSet<NodeId>,
    rules: &DryRunRules<'_>,
    now: Timestamp,
) -> Result<Forecast, Refusal> {
    let mut simulation = Simulation::new(state, now, rules, Recorder::new(nodes, rules, now));
    simulation.run(start)?;
    let is_cut_short = simulation.is_cut_short();
    let Simulation { engine, mut recorder, .. } = simulation;
    if !is_cut_short {
        let explain =
            |alloc: &Alloc| explain_alloc(&engine.state, rules.placer, rules.claims, alloc, engine.now);
        recorder.record_stuck(&engine.state, engine.now, explain);
    }
    Ok(recorder.into_forecast(is_cut_short))
}
