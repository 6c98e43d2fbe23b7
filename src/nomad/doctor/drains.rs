//! Why the drains of a Nomad cluster are still open, and what another drain would break.

use std::{collections::BTreeMap, time::Duration};

use unmoor_state::{
    drain::{DrainPolicy, WhenNoRoom},
    explain::{Causes, Rules},
    model::{Drain, Node, NodeStatus, Stage, State, Timestamp, VolumeKey, shell_operand, shell_word},
    scheduler::Spread,
    volume::{ClaimRules, Release},
};

use super::{by_age, survey::Survey};
use crate::{
    api::{Error, Forecast, Move, Outcome, Reason, system_time},
    wire::finding::{Finding, Severity},
};

/// Nomad ends the drain of an empty node within a few seconds, or never.
const COMPLETION_TIME: Duration = Duration::from_secs(15);
/// Twice Nomad's default `healthy_deadline`.
const START_OR_STOP_TIME: Duration = Duration::from_secs(600);

/// Nomad's claims are not imported, so these apply only to those that a forecast makes.
const CLAIMS: ClaimRules = ClaimRules {
    release: Release::Always,
    after: Duration::ZERO,
    detach_fences: true,
    purge_wait: Duration::ZERO,
    call_timeout: Duration::from_secs(60),
    min_retry: Duration::ZERO,
    max_retry: Duration::ZERO,
};

/// Setting a drain anew has Nomad look at the node again.
fn set_again(node: &Node, drain: &Drain, how: &str) -> String {
    let ignore = if drain.spec.ignore_system_jobs { " -ignore-system" } else { "" };
    format!("nomad node drain -enable -yes -detach {how}{ignore} {}", node.id)
}

fn of_empty_node(survey: &Survey, node: &Node, drain: &Drain, now: Timestamp) -> Finding {
    let (id, name) = (node.id.to_string(), &node.profile.name);
    if !survey.is_whole {
        return Finding::new(
            Severity::Busy,
            "drain",
            format!("node {name} is draining, and has no work left that this token can see"),
        );
    }
    let ends = survey
        .allocs
        .iter()
        .filter(|alloc| alloc.node == id && alloc.has_ended())
        .map(|alloc| Timestamp(alloc.modify_time));
    let empty_since = ends.fold(drain.started_at, Timestamp::max);
    let text = format!("node {name} has nothing left to wait for, and its drain has not ended");
    Finding::new(by_age(empty_since, COMPLETION_TIME, now), "drain-hung", text).fixed_by(set_again(
        node,
        drain,
        "-deadline 1h",
    ))
}

fn of_busy_node(state: &State, node: &Node, claims: &[(VolumeKey, Finding)], now: Timestamp) -> Finding {
    let what = format!("node {} is draining", node.profile.name);
    let chains = Causes::new(state, &Spread, &|_| CLAIMS, now).of_node(node.id);
    let reasons = Reason::all(state, &chains, &|_| true);
    let Some(root) = Reason::root_of(&reasons) else { return Finding::new(Severity::Busy, "drain", what) };
    let trouble = Finding::waiting("drain", &format!("{what}, and waits for "), root);
    let alloc = root
        .id
        .parse()
        .ok()
        .and_then(|id| state.alloc(id))
        .filter(|alloc| alloc.is_active() || root.code == "stopping");
    let Some(alloc) = alloc.filter(|_| !root.has_advice()) else { return trouble };
    let needs =
        |key: &VolumeKey| alloc.is_active() && state.volumes_of(alloc).any(|(needed, _)| needed == *key);
    match claims.iter().find(|(key, _)| needs(key)) {
        Some((_, claim)) => {
            Finding { text: format!("{}; {}", trouble.text, claim.text), code: trouble.code, ..claim.clone() }
        }
        None if root.since + START_OR_STOP_TIME < system_time(state, now) => {
            let status = format!(
                "nomad alloc status -namespace={} {}",
                shell_word(&alloc.job.namespace),
                alloc.id.short()
            );
            Finding { severity: Severity::Stuck, ..trouble }.shown_by(status)
        }
        None => trouble,
    }
}

pub fn open(survey: &Survey, state: &State, claims: &[(VolumeKey, Finding)], now: Timestamp) -> Vec<Finding> {
    let of_node = |node: &Node| {
        let drain = node.drain.as_ref()?;
        let trouble = if state.assigned_in(node.id, Stage::Work).next().is_none() {
            of_empty_node(survey, node, drain, now)
        } else if node.status.is_connected() {
            of_busy_node(state, node, claims, now)
        } else {
            let text = format!(
                "node {} is draining, but is silent, so it cannot report that its work has stopped",
                node.profile.name
            );
            match node.status {
                NodeStatus::Down => Finding::new(
                    Severity::Stuck,
                    "drain-node-silent",
                    format!("{text}; force the drain only if the machine is off"),
                )
                .fixed_by(set_again(node, drain, "-force")),
                _ => Finding::new(
                    Severity::Busy,
                    "drain-node-silent",
                    format!("{text}; that work is still given time"),
                ),
            }
        };
        Some(Finding { since: Some(system_time(state, drain.started_at)), ..trouble })
    };
    state.draining_nodes().filter_map(|id| of_node(state.node(id)?)).collect()
}

/// Nomad stops a copy whether or not its replacement has room.
pub fn forecast(state: &State, drain: &crate::api::Drain, now: Timestamp) -> Result<Forecast, Error> {
    let policy = DrainPolicy { when_no_room: WhenNoRoom::Stop, stage_grace: Duration::from_secs(30) };
    Forecast::by_rules(state, drain, &Rules { placer: &Spread, drain: policy, claims: &|_| CLAIMS }, now)
}

/// One trouble for the copies of each group that would fare alike.
pub fn breakage(forecast: &Forecast) -> Vec<Finding> {
    let mut alike: BTreeMap<(&str, &str, &str), Vec<&Move>> = BTreeMap::new();
    for it in &forecast.moves {
        let code = match it.outcome {
            Outcome::Stuck => "would-hang",
            Outcome::Killed if it.to.is_none() => "would-lose",
            Outcome::Killed => "would-kill",
            _ if it.is_outage => "would-interrupt",
            _ => continue,
        };
        alike
            .entry((code, &it.namespace, it.name.rsplit_once('[').map_or(&it.name, |(group, _)| group)))
            .or_default()
            .push(it);
    }
    let trouble = |((code, namespace, group), moves): ((&str, &str, &str), Vec<&Move>)| {
        let (first, count) = (moves[0], moves.len());
        let what = match code {
            "would-hang" => format!("never move {count} of the copies of {group}"),
            "would-lose" => format!("stop {count} of the copies of {group} with no replacement"),
            "would-kill" => format!("stop {count} of the copies of {group} at the deadline"),
            _ => {
                format!("leave {group} with no healthy copy until a replacement is up; raise its count first")
            }
        };
        let why = first.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        let severity = if moves.iter().any(|it| it.is_outage) && code == "would-lose" {
            Severity::Critical
        } else {
            Severity::Stuck
        };
        let trouble = Finding::new(severity, code, format!("draining {} would {what}{why}", first.from));
        let status =
            format!("nomad job status -namespace={} {}", shell_word(namespace), shell_operand(&first.job));
        // The job of a move is hidden from a token that may not read it.
        if namespace.is_empty() { trouble } else { trouble.shown_by(status) }
    };
    alike.into_iter().map(trouble).collect()
}
