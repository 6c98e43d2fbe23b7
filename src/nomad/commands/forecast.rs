//! A dry run: the engine's own forecast, which assumes room, corrected by what Nomad would place.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Call, drains::by_id, wording::with_names};
use crate::{
    api::{Drain, Error, Forecast, Move, Outcome},
    nomad::{
        adapter::{Hold, room, trial_job::Trial},
        cluster::View,
        rights::TO_PLAN,
    },
    server::{ApiResult, drain_from_query, json},
};

pub async fn show(call: Call) -> ApiResult {
    let drain = drain_from_query(&call.query)?;
    let nodes = call.nodes_to_drain(&drain).await?;
    let running = call.attachment.reader().await?;
    let forecast = running.engine.forecast_async(&by_id(&drain, &nodes)).await;
    let mut forecast = forecast.map_err(|error| call.with_names(&error))?;
    for rivals in call.cluster().read(|view| rivals_for_room(view, &drain, &forecast)) {
        check_room(&call, &drain, &nodes, &mut forecast, &rivals).await?;
    }
    call.cluster().read(|view| {
        forecast.nodes = forecast.nodes.iter().map(|id| with_names(view, id)).collect();
        forecast.nodes.sort();
        for start in &mut forecast.starts {
            start.node = with_names(view, &start.node);
        }
        forecast.moves.iter_mut().for_each(|entry| rename(view, entry));
    });
    forecast.moves.sort_by_key(|entry| (entry.outcome == Outcome::Stuck, entry.after));
    forecast.waves = forecast.moves.iter().filter_map(|entry| entry.wave).max().unwrap_or(0);
    json(forecast, 1)
}

fn has_step(drain: &Drain) -> bool {
    drain.has_step || drain.hook.is_some()
}

/// The positions of the moves, in sets that need the same room at the same time.
fn rivals_for_room(view: &View, drain: &Drain, forecast: &Forecast) -> Vec<Vec<usize>> {
    let mut sets: BTreeMap<(String, &str), Vec<usize>> = BTreeMap::new();
    for (position, entry) in forecast.moves.iter().enumerate().filter(|(_, it)| it.outcome == Outcome::Moved)
    {
        let Some(alloc) = view.allocs.get(&entry.name) else { continue };
        let Some(job) = view.job_of(alloc) else { continue };
        let Some(group) = job.group(&alloc.task_group) else { continue };
        let shape = if job.has_canaries(group) {
            // Its canaries and its other allocations may be replaced at different versions.
            json!([alloc.namespace, alloc.job, alloc.task_group, alloc.is_canary()])
        } else {
            Trial { job, group, alloc, excluded: &BTreeSet::new() }.shape()
        };
        // With a step, each node is back in service before the next one needs room.
        let node = if has_step(drain) { &*entry.from } else { "" };
        sets.entry((shape.to_string(), node)).or_default().push(position);
    }
    sets.into_values().collect()
}

async fn check_room(
    call: &Call,
    drain: &Drain,
    nodes: &BTreeSet<String>,
    forecast: &mut Forecast,
    rivals: &[usize],
) -> Result<(), Error> {
    let first = &forecast.moves[rivals[0]];
    let found = call.cluster().read(|view| {
        let alloc = view.allocs.get(&first.name)?;
        Some((alloc.clone(), view.job_of(alloc)?.clone()))
    });
    let Some((alloc, job)) = found else { return Ok(()) };
    let job = room::job_of_replacement(call.cluster(), &job, &alloc).await?;
    let Some(group) = job.group(&alloc.task_group) else { return Ok(()) };
    call.require(|rights| rights.require_in(&alloc.namespace, TO_PLAN))?;
    let excluded = if has_step(drain) { &BTreeSet::from([first.from.clone()]) } else { nodes };
    let trial = Trial { job: &job, group, alloc: &alloc, excluded };
    let fit = room::ask(call.cluster(), &trial, rivals.len().try_into().unwrap_or(u32::MAX)).await?;
    for position in rivals.iter().skip(fit.count as usize) {
        let entry = &mut forecast.moves[*position];
        entry.wave = None;
        entry.reason = Some(Hold::no_room(fit.why_no_more.as_deref().unwrap_or_default()).text);
        entry.outcome = if drain.deadline.is_some() { Outcome::Killed } else { Outcome::Stuck };
        entry.after = drain.deadline.unwrap_or_default();
        forecast.takes = forecast.takes.zip(drain.deadline).map(|(takes, deadline)| takes.max(deadline));
    }
    Ok(())
}

fn rename(view: &View, entry: &mut Move) {
    if let Some(alloc) = view.allocs.get(&entry.name) {
        entry.job = alloc.job.clone();
        entry.namespace = alloc.namespace.clone();
    }
    entry.name = with_names(view, &entry.name);
    entry.from = with_names(view, &entry.from);
    entry.reason = entry.reason.as_ref().map(|text| with_names(view, &text.replace("the host", "Nomad")));
}
