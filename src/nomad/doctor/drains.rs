//! Why the drains of a Nomad cluster are still open, and what another drain would break.

use std::{collections::BTreeMap, time::Duration};

use unmoor_actors::dry_run::DryRunRules;
use unmoor_state::{
    drain::{DrainPolicy, WhenNoRoom},
    explain::Causes,
    model::{Drain, Node, NodeStatus, Stage, State, Timestamp, VolumeKey},
    scheduler::Spread,
    volume::{ClaimRules, Release},
};

use super::{reader::Visibility, severity_by_age, survey::Survey};
use crate::{
    api::{
        Error, Forecast, Move, Outcome, Reader, Reason, system_time,
        wording::{
            Audience,
            shell::{shell_operand, shell_word},
        },
    },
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
fn redrain_command(node: &Node, drain: &Drain, how: &str) -> String {
    let ignore = if drain.spec.ignore_system_jobs { " -ignore-system" } else { "" };
    format!("nomad node drain -enable -yes -detach {how}{ignore} {}", node.id)
}

fn of_empty_node(survey: &Survey, node: &Node, drain: &Drain, now: Timestamp) -> Finding {
    let name = &node.profile.name;
    if survey.visibility == Visibility::Partial {
        return Finding::new(
            Severity::Busy,
            "drain",
            format!("node {name} is draining, and has no work left that this token can see"),
        );
    }
    let text = format!("node {name} has nothing left to wait for, and its drain has not ended");
    let how = match time_left(drain, now) {
        None => "-no-deadline".into(),
        Some(left) => format!("-deadline {}s", left.as_secs()),
    };
    Finding::new(severity_by_age(empty_since(survey, node, drain), COMPLETION_TIME, now), "drain-hung", text)
        .fixed_by(redrain_command(node, drain, &how))
}

fn empty_since(survey: &Survey, node: &Node, drain: &Drain) -> Timestamp {
    let id = node.id.to_string();
    let ended = survey.allocs.iter().filter(|alloc| alloc.node == id && alloc.has_ended());
    ended.map(|alloc| Timestamp::from_nanos(alloc.modify_time)).fold(drain.started_at, Timestamp::max)
}

/// Setting a drain anew restarts its deadline, so it must be given what remains.
pub fn time_left(drain: &Drain, now: Timestamp) -> Option<Duration> {
    drain.force_at.map(|at| at.since(now).max(Duration::from_secs(1)))
}

/// Whether Nomad should have ended the node's drain by now.
pub fn is_hung(survey: &Survey, state: &State, node: &Node, drain: &Drain, now: Timestamp) -> bool {
    survey.visibility == Visibility::Full
        && state.assigned_in(node.id, Stage::Work).next().is_none()
        && now.since(empty_since(survey, node, drain)) > COMPLETION_TIME
}

fn of_busy_node(state: &State, node: &Node, claims: &[(VolumeKey, Finding)], now: Timestamp) -> Finding {
    let what = format!("node {} is draining", node.profile.name);
    let chains = Causes::new(state, &Spread, &|_| CLAIMS, now).of_node(node.id);
    let reasons = Reason::all(state, &chains, Reader::operator(&|_| true));
    let Some(root) = Reason::root_of(&reasons) else { return Finding::new(Severity::Busy, "drain", what) };
    let finding = Finding::waiting("drain", &format!("{what}, and waits for "), root);
    if root.has_advice() {
        return finding;
    }
    let Some(alloc) = root.id.parse().ok().and_then(|id| state.alloc(id)) else { return finding };
    if !alloc.is_active() && root.code != "stopping" {
        return finding;
    }
    let needs =
        |key: &VolumeKey| alloc.is_active() && state.volumes_of(alloc).any(|(needed, _)| needed == *key);
    match claims.iter().find(|(key, _)| needs(key)) {
        Some((_, claim)) => {
            Finding { text: format!("{}; {}", finding.text, claim.text), code: finding.code, ..claim.clone() }
        }
        None if root.since + START_OR_STOP_TIME < system_time(state, now) => {
            let status = format!(
                "nomad alloc status -namespace={} {}",
                shell_word(&alloc.job.namespace),
                alloc.id.short()
            );
            Finding { severity: Severity::Stuck, ..finding }.shown_by(status)
        }
        None => finding,
    }
}

fn of_disconnected_node(node: &Node, drain: &Drain) -> Finding {
    let code = "drain-node-silent";
    let text = format!(
        "node {} is draining, but is disconnected, so it cannot report that its allocations have stopped",
        node.profile.name
    );
    if node.status != NodeStatus::Down {
        return Finding::new(Severity::Busy, code, format!("{text}; the node may still reconnect"));
    }
    Finding::new(Severity::Stuck, code, format!("{text}; force the drain only if the machine is off"))
        .fixed_by(redrain_command(node, drain, "-force"))
}

pub fn open(survey: &Survey, state: &State, claims: &[(VolumeKey, Finding)], now: Timestamp) -> Vec<Finding> {
    let of_node = |node: &Node| {
        let drain = node.drain.as_ref()?;
        let finding = if state.assigned_in(node.id, Stage::Work).next().is_none() {
            of_empty_node(survey, node, drain, now)
        } else if node.status.is_connected() {
            of_busy_node(state, node, claims, now)
        } else {
            of_disconnected_node(node, drain)
        };
        Some(Finding { since: Some(system_time(state, drain.started_at)), ..finding })
    };
    state.draining_nodes().filter_map(|id| of_node(state.node(id)?)).collect()
}

/// Nomad stops an allocation whether or not its replacement can be placed.
pub fn forecast(state: &State, drain: &crate::api::Drain, now: Timestamp) -> Result<Forecast, Error> {
    let policy = DrainPolicy { when_no_room: WhenNoRoom::Stop, stage_grace: Duration::from_secs(30) };
    let rules =
        DryRunRules { placer: &Spread, drain: policy, claims: &|_| CLAIMS, maintenance: Default::default() };
    Forecast::by_rules(state, drain, &rules, now, Audience::Operator)
}

/// One finding for the allocations of each group that would fare alike.
pub fn predicted_problems(forecast: &Forecast) -> Vec<Finding> {
    let mut groups: BTreeMap<(&str, &str, &str), Vec<&Move>> = BTreeMap::new();
    for entry in &forecast.moves {
        let code = match entry.outcome {
            Outcome::Stuck => "would-hang",
            Outcome::Killed if entry.to.is_none() => "would-lose",
            Outcome::Killed => "would-kill",
            _ if entry.is_outage => "would-interrupt",
            _ => continue,
        };
        groups
            .entry((
                code,
                &entry.namespace,
                entry.name.rsplit_once('[').map_or(&entry.name, |(group, _)| group),
            ))
            .or_default()
            .push(entry);
    }
    let finding = |((code, namespace, group), moves): ((&str, &str, &str), Vec<&Move>)| {
        let first = moves[0];
        let count = moves.len();
        let what = match code {
            "would-hang" => format!("never move {count} of the allocations of {group}"),
            "would-lose" => format!("stop {count} of the allocations of {group} with no replacement"),
            "would-kill" => format!("stop {count} of the allocations of {group} at the deadline"),
            _ => {
                format!(
                    "leave {group} with no healthy allocation until a replacement is up; raise its count first"
                )
            }
        };
        let why = first.reason.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        let severity = if moves.iter().any(|entry| entry.is_outage) && code == "would-lose" {
            Severity::Critical
        } else {
            Severity::Stuck
        };
        let finding = Finding::new(severity, code, format!("draining {} would {what}{why}", first.from));
        let status =
            format!("nomad job status -namespace={} {}", shell_word(namespace), shell_operand(&first.job));
        // The job of a move is hidden from a token that may not read it.
        if namespace.is_empty() { finding } else { finding.shown_by(status) }
    };
    groups.into_iter().map(finding).collect()
}
